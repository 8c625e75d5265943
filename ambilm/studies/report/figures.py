"""The report's figures: scores by objective, scaling curves and training curves."""

import math
import textwrap
from collections.abc import Mapping, Sequence
from statistics import fmean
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
from ambilm.stats.laws.law import ScalingLaw
from ambilm.stats.laws.scales import count_scales
from ambilm.studies.analysis.laws import Laws
from ambilm.studies.analysis.results import AXES, Axis, Column, group_by
from ambilm.studies.analysis.scores import Score
from ambilm.studies.analysis.verdicts import Contest, Standing
from ambilm.studies.cells import budget_label
from ambilm.studies.charts import COLOURS
from ambilm.studies.report.tables import TableCell, baseline_of, intervals_over
from ambilm.studies.study import Study

_TITLES = {"parameters": "Parameters", "tokens": "Training tokens", "flops": "Training FLOPs"}
_RED = "#B00020"
_MARKERS = "osD^vPX*"  # one fewer than the colours, so that pairs do not repeat
_LINES_PER_POINT, _FEWEST_POINTS, _MOST_POINTS = 5, 20, 500


def overview_figure(
    study: Study, columns: Sequence[Column], held: Sequence[Contest], failed: Sequence[str]
) -> Figure:
    """One panel for each of `columns`: against scale, or where there is only one, by objective."""
    figure, panels = panel_grid(len(columns), 3.3)
    scores = [score for column in columns for score in column.scores]
    for panel, column in zip(panels, columns, strict=True):
        panel.set_title(title_of(column), fontsize="medium")
        scales = list(group_by(column.scores, "scale"))
        if len(scales) > 1:
            axis = "flops" if study.config.budgets else _varying_axes(scores)[0]
            _draw_curves(panel, study, column, held, axis, {})
        else:
            _draw_dots(panel, study, column, _standings(column, held))
            if scales and len(group_by(study.cells, "scale")) > 1:
                panel.set_xlabel(f"At {scales[0]}")
    return finish(figure, study, columns, failed)


def scaling_figure(study: Study, found: Laws, held: Sequence[Contest], failed: Sequence[str]) -> Figure:
    """One panel for each measure of scale that differs between the runs."""
    axes = _varying_axes(found.column.scores)
    figure, panels = panel_grid(len(axes), 3.7)
    for panel, axis in zip(panels, axes, strict=True):
        panel.sharey(panels[0])
        _draw_curves(panel, study, found.column, held, axis, found.laws)
    figure.suptitle(title_of(found.column))
    return finish(figure, study, [found.column], failed)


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


def finish(figure: Figure, study: Study, columns: Sequence[Column], failed: Sequence[str]) -> Figure:
    """Add one legend for all the panels, say what the bars are, and name the runs that failed."""
    drawn: dict[str, Artist] = {}
    for panel in figure.axes:
        handles, labels = panel.get_legend_handles_labels()
        drawn |= dict(zip(labels, handles, strict=True))
    if labels := sorted(drawn, key=study.objectives.index):
        figure.legend([drawn[label] for label in labels], labels, loc="outside right upper", frameon=False)
    note = (
        f"Bars: 95% intervals over {intervals_over(columns)}. Hollow: not clearly better than the baseline."
    )
    if failed:
        more = f" and {len(failed) - 3} more" if len(failed) > 3 else ""
        note += f"\nFailed, and not drawn: {', '.join(failed[:3])}{more}"
    figure.supxlabel(
        textwrap.fill(note, int(14 * figure.get_figwidth())), color=_RED if failed else "grey", size="small"
    )
    return figure


def title_of(column: Column) -> str:
    baseline = f"; baseline {baseline_of(column)}" if baseline_of(column) else ""
    better = "lower" if column.lower_is_better else "higher"
    return f"{textwrap.fill(column.title, 44)}\n{better} is better{baseline}"


def style_of(study: Study, objective: str) -> dict[str, Any]:
    """An objective keeps its colour across all figures."""
    index = study.objectives.index(objective)
    return {"color": COLOURS[index % len(COLOURS)], "marker": _MARKERS[index % len(_MARKERS)]}


def draw_points(
    panel: Axes, study: Study, objective: str, standings: Sequence[Standing], axis: Axis, joined: bool = True
) -> None:
    """Means with their intervals."""
    if not standings:
        return
    style, points = style_of(study, objective), sorted(standings, key=lambda each: _place(each, axis))
    x, y = [_place(each, axis) for each in points], [each.mean for each in points]
    line = "-" if joined and count_scales(x) == len(x) else "none"  # sizes that share a scale are not joined
    errors = [each.reach or 0 for each in points]
    panel.errorbar(
        x, y, errors, linestyle=line, linewidth=1.2, markersize=5, capsize=2, label=objective, **style
    )
    for each in (each for each in points if each.at_baseline):
        panel.plot(_place(each, axis), each.mean, markerfacecolor="white", markersize=5, zorder=3, **style)


def draw_baseline(panel: Axes, column: Column, vertical: bool = False) -> None:
    """Unless it is so far off that it would squeeze the scores together. The title has it anyway."""
    low, high = panel.get_xlim() if vertical else panel.get_ylim()
    known = [score.baseline for score in column.scores if score.baseline is not None]
    if known and 2 * low - high < (value := fmean(known)) < 2 * high - low:
        (panel.axvline if vertical else panel.axhline)(value, color="grey", linestyle="--", linewidth=1)


def label_axis(panel: Axes, axis: Axis) -> None:
    panel.set_xlabel(_TITLES[axis])
    panel.xaxis.set_major_formatter(
        lambda value, _: budget_label(value) if axis == "flops" and value else short(value)
    )


def _standings(column: Column, held: Sequence[Contest]) -> dict[str, list[Standing]]:
    """By objective, one for each scale."""
    found: dict[str, list[Standing]] = {}
    for contest in (contest for contest in held if contest.column is column):
        for objective, standing in (contest.standings | contest.aside).items():
            found.setdefault(objective, []).append(standing)
    return found


def _place(standing: Standing, axis: Axis) -> float:
    return fmean(_along(standing.scores, axis))


def _varying_axes(scores: Sequence[Score]) -> list[Axis]:
    """The measures of scale that differ between some objective's runs, or else just `parameters`."""
    groups = group_by(scores, "objective").values()
    varying = [axis for axis in AXES if any(count_scales(_along(own, axis)) > 1 for own in groups)]
    return varying or [AXES[0]]


def _along(scores: Sequence[Score], axis: Axis) -> list[int]:
    """Each score's parameters, tokens or FLOPs."""
    return [getattr(score, axis) for score in scores]


def _draw_dots(
    panel: Axes, study: Study, column: Column, standings: Mapping[str, Sequence[Standing]]
) -> None:
    """For scores at one scale: a row for each objective."""
    for row, objective in enumerate(study.objectives):
        if objective in standings:
            [each], style = standings[objective], style_of(study, objective)
            panel.errorbar(
                each.mean, row, xerr=each.reach, capsize=2, mfc="white" if each.at_baseline else None, **style
            )
            text = TableCell(each.mean).number
            panel.annotate(
                text, (each.mean, row), (0, 6), textcoords="offset points", ha="center", size="small"
            )
        else:
            x_as_fraction = panel.get_yaxis_transform()
            panel.text(0.02, row, "no score", transform=x_as_fraction, va="center", color="grey")
    panel.margins(x=0.15)
    draw_baseline(panel, column, vertical=True)
    panel.set_yticks(range(len(study.objectives)), study.objectives)
    panel.set_ylim(len(study.objectives) - 0.5, -0.7)


def _draw_curves(
    panel: Axes,
    study: Study,
    column: Column,
    held: Sequence[Contest],
    axis: Axis,
    laws: Mapping[str, ScalingLaw],
) -> None:
    """For each objective, its scales and any law. With budgets: a curve for each, or each one's best size."""
    best, named = min if column.lower_is_better else max, set()
    for objective, standings in _standings(column, held).items():
        budgets: dict[float | None, list[Standing]] = {}
        for each in standings:
            budgets.setdefault(each.scores[0].budget, []).append(each)
        if axis == "flops" and study.config.budgets:
            budgets = {None: [best(sizes, key=lambda each: each.mean) for sizes in budgets.values()]}
        for budget, points in budgets.items():
            draw_points(panel, study, objective, points, axis)
            if budget and budget not in named:
                named.add(budget)
                _name_budget(panel, budget, best(points, key=lambda each: each.mean), axis)
            if law := laws.get(objective):
                _draw_law(panel, column, law, points, axis, style_of(study, objective)["color"])
    _scale_axis(panel, axis, _along(column.scores, axis))
    draw_baseline(panel, column)
    finite = [score.value for score in column.scores if math.isfinite(score.value)]
    if column.is_perplexity and finite and max(finite) > 4 * min(finite):
        panel.set_yscale("log")
        panel.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        panel.yaxis.set_major_formatter("{x:,g}")
        panel.yaxis.set_minor_formatter(NullFormatter())


def _name_budget(panel: Axes, budget: float, best: Standing, axis: Axis) -> None:
    offset = (0, 6 if best.scores[0].higher_is_better else -12)  # points, to the outside of the curve
    place = _place(best, axis), best.mean
    panel.annotate(
        budget_label(budget), place, offset, textcoords="offset points", ha="center", size="x-small"
    )


def _draw_law(
    panel: Axes, column: Column, law: ScalingLaw, points: Sequence[Standing], axis: Axis, colour: str
) -> None:
    """Against FLOPs, its best for each. Against parameters, only where the points share tokens or FLOPs."""
    budget = points[0].scores[0].budget
    if axis == "flops" or (axis == "parameters" and (budget or law.fixed_tokens)):
        places = [_place(each, axis) for each in points]
        grid = np.geomspace(min(places), max(places), 16)
        losses = (law.predict(**{"flops": budget, axis: x}).loss.value for x in grid)
        panel.plot(grid, list(map(column.from_fitted, losses)), ":", color=colour, linewidth=1)


def _scale_axis(panel: Axes, axis: Axis, values: Sequence[float]) -> None:
    low, high = min(values), max(values)
    margin = max((high / low) ** 0.08, math.sqrt(4 * low / high))  # a factor of 4 or more holds two ticks
    panel.set(xscale="log", xlim=(low / margin, high * margin))
    panel.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 100 * low else (1,)))
    label_axis(panel, axis)
    panel.xaxis.set_minor_formatter(NullFormatter())
