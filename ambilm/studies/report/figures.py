"""The report's figures: scores by objective, scaling curves and training curves."""

import math
import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from ambilm.example import Floats
from ambilm.io.units import short
from ambilm.runs.folder import Run
from ambilm.studies.analysis.fits import count_scales, mean_interval
from ambilm.studies.analysis.results import AXES, Axis, Column, Fit, Score, group_by
from ambilm.studies.report.tables import TableCell
from ambilm.studies.study import Study

_TITLES = {"parameters": "Parameters", "tokens": "Training tokens", "flops": "Training FLOPs"}
# Okabe and Ito's colours, for colour-blind readers. With one marker more than colours, pairs do not repeat.
_COLOURS = ("#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#56B4E9", "#000000")
_RED = "#B00020"
_MARKERS = "osD^vPX*"
_LINES_PER_POINT, _FEWEST_POINTS, _MOST_POINTS = 5, 20, 500


def overview_figure(study: Study, columns: Sequence[Column], failed: Sequence[str]) -> Figure:
    """One panel for each of `columns`: against scale, or where there is only one size, by objective."""
    figure, panels = panel_grid(len(columns), 3.3)
    scores = [score for column in columns for score in column.scores]
    for panel, column in zip(panels, columns, strict=True):
        panel.set_title(_title(column), fontsize="medium")
        if len(study.config.sizes) > 1:
            _draw_curves(panel, study, column, _varying_axes(scores)[0], ())
        else:
            _draw_dots(panel, study, column)
    return _finish(figure, study, failed)


def scaling_figure(study: Study, column: Column, fits: Sequence[Fit], failed: Sequence[str]) -> Figure:
    """One panel for each measure of scale that differs between the runs."""
    axes = _varying_axes(column.scores)
    figure, panels = panel_grid(len(axes), 3.5)
    for panel, axis in zip(panels, axes, strict=True):
        panel.sharey(panels[0])
        _draw_curves(panel, study, column, axis, fits)
    figure.suptitle(_title(column))
    return _finish(figure, study, failed)


def training_figure(study: Study) -> Figure | None:
    """One panel for each objective, since the losses of two objectives do not measure the same thing."""
    losses = (_losses(cell.run) for cell in study.cells)
    if not (curves := [(cell, lines) for cell, lines in zip(study.cells, losses, strict=True) if len(lines)]):
        return None
    objectives, sizes = list(dict.fromkeys(cell.objective for cell, _ in curves)), list(study.config.sizes)
    figure, cells = panel_grid(len(objectives), 2.8)
    panels = dict(zip(objectives, cells, strict=True))
    handles = {}
    for cell, lines in curves:
        count = min(max(len(lines) // _LINES_PER_POINT, _FEWEST_POINTS), len(lines), _MOST_POINTS)
        parts = np.array_split(lines, count)
        colour = colormaps["viridis"](0.85 * sizes.index(cell.size) / max(len(sizes) - 1, 1))
        points = np.array([part.mean(0) for part in parts]).T
        style = "." if len(lines) == 1 else "-"
        (handles[cell.size],) = panels[cell.objective].plot(*points, style, color=colour, linewidth=1)
    for objective, panel in panels.items():
        panel.set(title=objective, xlabel=_TITLES["tokens"], ylabel="loss")
        panel.xaxis.set_major_formatter(lambda value, _: short(value))
    figure.suptitle("Training loss, smoothed (not comparable between objectives)")
    figure.legend(handles.values(), handles, title="size", loc="outside right upper", frameon=False)
    return figure


def _losses(run: Run) -> Floats:
    """[lines, 2]: tokens and loss, for no more of the run's lines than its curve can show."""
    lines = run.spread_metrics(_LINES_PER_POINT * _MOST_POINTS)
    return np.array([(line["tokens"], line["loss"]) for line in lines if line.get("loss") is not None])


def panel_grid(count: int, height: float) -> tuple[Figure, list[Axes]]:
    across = {4: 2, 7: 4, 8: 4}.get(count, min(count, 3))
    down = math.ceil(count / across)
    figure = Figure(figsize=(1.5 + 3.8 * across, 0.5 + height * down))
    figure.set_layout_engine("constrained", wspace=0.06, hspace=0.08)
    panels = [figure.add_subplot(down, across, index + 1) for index in range(count)]
    for panel in panels:
        panel.grid(alpha=0.25)
        panel.spines[["top", "right"]].set_visible(False)
    return figure, panels


def _finish(figure: Figure, study: Study, failed: Sequence[str]) -> Figure:
    """Add one legend for all the panels, and name the runs that failed."""
    drawn: dict[str, Artist] = {}
    for panel in figure.axes:
        handles, labels = panel.get_legend_handles_labels()
        drawn |= dict(zip(labels, handles, strict=True))
    if labels := sorted(drawn, key=study.objectives.index):
        figure.legend([drawn[label] for label in labels], labels, loc="outside right upper", frameon=False)
    if failed:
        more = f" and {len(failed) - 3} more" if len(failed) > 3 else ""
        note = f"Failed, and not drawn: {', '.join(failed[:3])}{more}"
        figure.supxlabel(note, color=_RED, fontsize="small")
    return figure


def _title(column: Column) -> str:
    return f"{textwrap.fill(column.title, 44)}\n({'lower' if column.lower_is_better else 'higher'} is better)"


def _style(study: Study, objective: str) -> dict[str, Any]:
    """An objective keeps its colour across all figures."""
    index = study.objectives.index(objective)
    return {"color": _COLOURS[index % len(_COLOURS)], "marker": _MARKERS[index % len(_MARKERS)], "capsize": 2}


def _varying_axes(scores: Sequence[Score]) -> list[Axis]:
    """The measures of scale that differ between some objective's runs, or else just `parameters`."""
    groups = group_by(scores, "objective").values()
    varying = [axis for axis in AXES if any(count_scales(_along(own, axis)) > 1 for own in groups)]
    return varying or [AXES[0]]


def _along(scores: Sequence[Score], axis: Axis) -> list[int]:
    """Each score's parameters, tokens or FLOPs."""
    return [getattr(score, axis) for score in scores]


def _draw_dots(panel: Axes, study: Study, column: Column) -> None:
    """For a study of one size: a row for each objective, with its mean and 95% interval over seeds."""
    groups = group_by([score for score in column.scores if math.isfinite(score.value)], "objective")
    for row, objective in enumerate(study.objectives):
        if scores := groups.get(objective):
            mean, half_width = mean_interval([score.value for score in scores])
            panel.errorbar(mean, row, xerr=half_width, **_style(study, objective))
            text = TableCell(mean).number
            panel.annotate(text, (mean, row), (0, 6), textcoords="offset points", ha="center", size="small")
        else:
            x_as_fraction = panel.get_yaxis_transform()
            panel.text(0.02, row, "no score", transform=x_as_fraction, va="center", color="grey")
    panel.margins(x=0.15)
    panel.set_yticks(range(len(study.objectives)), study.objectives)
    panel.set_ylim(len(study.objectives) - 0.5, -0.7)


def _draw_curves(panel: Axes, study: Study, column: Column, axis: Axis, fits: Sequence[Fit]) -> None:
    """For each objective: its mean and 95% interval over seeds at each size, and any fitted law."""
    laws = {fit.objective: fit.law for fit in fits if fit.column is column and fit.axis == axis}
    drawn = [score for score in column.scores if math.isfinite(score.value)]
    for objective, scores in group_by(drawn, "objective").items():
        sizes, style = group_by(scores, "size").values(), _style(study, objective)
        points = [(np.mean(_along(seeds, axis)), *mean_interval([s.value for s in seeds])) for seeds in sizes]
        x, y, half_widths = zip(*sorted(points), strict=True)
        errors = [each or math.nan for each in half_widths] if any(half_widths) else None
        line = "-" if count_scales(x) == len(x) else "none"  # sizes that share a scale are not joined
        panel.errorbar(x, y, errors, linestyle=line, linewidth=1.2, markersize=5, label=objective, **style)
        if law := laws.get(objective):
            grid = np.geomspace(x[0], x[-1], 32)
            fitted = [column.from_fitted(each) for each in law(grid)]
            panel.plot(grid, fitted, ":", color=style["color"], linewidth=1)
    _scale_axis(panel, axis, _along(column.scores, axis))
    finite = [score.value for score in drawn]
    if column.is_perplexity and finite and max(finite) > 4 * min(finite):
        panel.set_yscale("log")
        panel.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        panel.yaxis.set_major_formatter("{x:,g}")
        panel.yaxis.set_minor_formatter(NullFormatter())


def _scale_axis(panel: Axes, axis: Axis, values: Sequence[float]) -> None:
    low, high = min(values), max(values)
    margin = max((high / low) ** 0.08, math.sqrt(4 * low / high))  # a factor of 4 or more holds two ticks
    panel.set(xscale="log", xlim=(low / margin, high * margin), xlabel=_TITLES[axis])
    panel.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 100 * low else (1,)))
    label = (lambda value: f"{value:.0e}".replace("e+", "e")) if axis == "flops" else short
    panel.xaxis.set_major_formatter(lambda value, _: label(value))
    panel.xaxis.set_minor_formatter(NullFormatter())
