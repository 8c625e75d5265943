"""What all the report's figures are made of: panels, points with error bars, baselines and legends."""

import math
import textwrap
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ambilm.io.units import short
from ambilm.stats.laws.scales import count_scales
from ambilm.studies.config import budget_label
from ambilm.studies.report.columns import Column
from ambilm.studies.report.curves import CONTROL_COLOUR, Curve, colour_of
from ambilm.studies.report.findings import Findings
from ambilm.studies.report.scores import Axis
from ambilm.studies.report.tables import describe_baseline

_AXIS_TITLES = {"parameters": "Parameters", "tokens": "Training tokens", "flops": "Training FLOPs"}
CONTROL_STYLE: dict[str, Any] = {"color": CONTROL_COLOUR, "marker": "x"}
_CONTROL = "control"
_RED = "#B00020"
_MARKERS = "osD^vPX*"  # one fewer than the colours, so that pairs do not repeat
_MOST_NAMED = 3


def panel_grid(count: int, height: float, across: int | None = None) -> tuple[Figure, list[Axes]]:
    across = across or {4: 2, 7: 4, 8: 4}.get(count, min(count, 3))
    down = math.ceil(count / across)
    figure = Figure(figsize=(1.5 + 3.8 * across, 0.5 + height * down))
    figure.set_layout_engine("constrained", wspace=0.06, hspace=0.08)
    panels = [figure.add_subplot(down, across, index + 1) for index in range(count)]
    for panel in panels:
        panel.grid(alpha=0.25)
        panel.spines[["top", "right"]].set_visible(False)
    return figure, panels


def add_legend(figure: Figure, found: Findings, failed: Sequence[str] = ()) -> None:
    """Add one legend for all the panels, say what the bars are, and name the runs that failed."""
    drawn: dict[str, Artist] = {}
    for panel in figure.axes:
        handles, labels = panel.get_legend_handles_labels()
        drawn |= dict(zip(labels, handles, strict=True))
    labels = [label for label in (*found.table.objectives, _CONTROL) if label in drawn]
    if labels:
        figure.legend([drawn[label] for label in labels], labels, loc="outside right upper", frameon=False)

    note = f"Bars: 95% intervals over {found.intervals_over}. Hollow: not clearly better than the baseline "
    note += "or the control, stuck at the unigram loss, or outdated."
    if failed:
        more = f" and {len(failed) - _MOST_NAMED} more" if len(failed) > _MOST_NAMED else ""
        note += f"\nFailed, and not drawn: {', '.join(failed[:_MOST_NAMED])}{more}"
    wrapped = textwrap.fill(note, int(14 * figure.get_figwidth()))
    figure.supxlabel(wrapped, color=_RED if failed else "grey", size="small")


def title_of(column: Column) -> str:
    baseline = describe_baseline(column)
    direction = f"{'higher' if column.higher_is_better else 'lower'} is better"
    subtitle = f"{direction}; baseline {baseline}" if baseline else direction
    return f"{textwrap.fill(column.title, 44)}\n{subtitle}"


def style_of(objective: str, objectives: Sequence[str]) -> dict[str, Any]:
    """Return the colour and marker that an objective keeps across all figures."""
    marker = _MARKERS[objectives.index(objective) % len(_MARKERS)]
    return {"color": colour_of(objective, objectives), "marker": marker}


def draw_curve(panel: Axes, curve: Curve, axis: Axis, objectives: Sequence[str]) -> None:
    """Draw a curve's means with their intervals. Points that share a scale are not joined."""
    style = style_of(curve.objective, objectives)
    style["markersize"] = 5
    x = [mean.at(axis) for mean in curve.points]
    y = [mean.value for mean in curve.points]
    errors = [mean.half_width or 0 for mean in curve.points]
    line = "-" if count_scales(x) == len(x) else "none"
    panel.errorbar(x, y, errors, linestyle=line, linewidth=1.2, capsize=2, label=curve.objective, **style)
    for mean in curve.points:
        if not mean.is_sound:
            panel.plot(mean.at(axis), mean.value, markerfacecolor="white", zorder=3, **style)
    # A control has spent nothing, so it is drawn where the runs beside it are.
    controls = [(mean.at(axis), mean.control) for mean in curve.points if mean.control]
    if controls:
        x = [place for place, _ in controls]
        y = [control.value for _, control in controls]
        errors = [control.half_width or 0 for _, control in controls]
        panel.errorbar(x, y, errors, linestyle="-.", linewidth=0.8, label=_CONTROL, **CONTROL_STYLE)


def draw_baseline(panel: Axes, column: Column, vertical: bool = False) -> None:
    """Draw the baseline, unless it is so far off that it would squeeze the scores. The title has it too."""
    known = [score.measured.baseline.value for score in column.scores if score.measured.baseline]
    if not known:
        return
    low, high = panel.get_xlim() if vertical else panel.get_ylim()
    baseline = fmean(known)
    if 2 * low - high < baseline < 2 * high - low:
        draw = panel.axvline if vertical else panel.axhline
        draw(baseline, color="grey", linestyle="--", linewidth=1)


def label_axis(panel: Axes, axis: Axis) -> None:
    def spell(value: float, _: object) -> str:
        return budget_label(value) if axis == "flops" and value else short(value)

    panel.set_xlabel(_AXIS_TITLES[axis])
    panel.xaxis.set_major_formatter(spell)
