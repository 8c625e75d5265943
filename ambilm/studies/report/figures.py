"""The figures of final scores: every evaluation side by side, and each one's scaling curves with its laws."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from ambilm.stats.laws.law import ScalingLaw
from ambilm.stats.laws.scales import count_scales
from ambilm.studies.config import budget_label
from ambilm.studies.report.columns import Column
from ambilm.studies.report.curves import Curve, best_first, colour_of, curves_of
from ambilm.studies.report.findings import Findings
from ambilm.studies.report.laws import ColumnLaws
from ambilm.studies.report.panels import (
    CONTROL_STYLE,
    add_legend,
    draw_baseline,
    draw_curve,
    label_axis,
    panel_grid,
    style_of,
    title_of,
)
from ambilm.studies.report.scores import AXES, Axis, Score, group_by
from ambilm.studies.report.tables import TableCell


def overview_figure(found: Findings, failed: Sequence[str] = ()) -> Figure | None:
    """Draw a panel for each column with scores: against scale, or where it has only one, by objective."""
    columns = [column for column in found.columns if column.scores]
    if not columns:
        return None
    scores = [score for column in columns for score in column.scores]
    axis = "flops" if scores[0].run.budget else _varying_axes(scores)[0]
    figure, panels = panel_grid(len(columns), 3.3)
    for panel, column in zip(panels, columns, strict=True):
        panel.set_title(title_of(column), fontsize="medium")
        if len({score.run.scale for score in column.scores}) > 1:
            _draw_curves(panel, found, column, axis, {})
        else:
            _draw_dots(panel, found, column)
    add_legend(figure, found, failed)
    return figure


def scaling_figure(found: Findings, laws: ColumnLaws, failed: Sequence[str] = ()) -> Figure:
    """Draw a panel for each measure of scale that differs between the column's runs."""
    axes = _varying_axes(laws.column.scores)
    figure, panels = panel_grid(len(axes), 3.7)
    for panel, axis in zip(panels, axes, strict=True):
        panel.sharey(panels[0])
        _draw_curves(panel, found, laws.column, axis, laws.laws)
    figure.suptitle(title_of(laws.column))
    add_legend(figure, found, failed)
    return figure


def _varying_axes(scores: Sequence[Score]) -> list[Axis]:
    """List the measures of scale that differ between some objective's runs, or else just `parameters`."""
    objectives = group_by(scores, lambda score: score.run.objective).values()
    varying: list[Axis] = []
    for axis in AXES:
        if any(count_scales([score.at(axis) for score in own]) > 1 for own in objectives):
            varying.append(axis)
    return varying or ["parameters"]


def _draw_dots(panel: Axes, found: Findings, column: Column) -> None:
    """Draw the scores of a single scale, with a row for each objective and then for each control."""
    objectives = found.table.objectives
    means = {mean.run.objective: mean for mean in found.means[column]}
    controls = {mean.control.run.objective: mean.control for mean in means.values() if mean.control}
    rows = [(name, means.get(name), style_of(name, objectives)) for name in objectives]
    rows += [(name, control, CONTROL_STYLE) for name, control in controls.items()]
    for row, (_, mean, style) in enumerate(rows):
        if mean is None:
            x_as_fraction = panel.get_yaxis_transform()
            panel.text(0.02, row, "no score", transform=x_as_fraction, va="center", color="grey")
            continue
        face = None if mean.is_sound else "white"
        panel.errorbar(mean.value, row, xerr=mean.half_width, capsize=2, markerfacecolor=face, **style)
        text = TableCell(mean.value).number
        panel.annotate(text, (mean.value, row), (0, 6), textcoords="offset points", ha="center", size="small")
    panel.margins(x=0.15)
    draw_baseline(panel, column, vertical=True)
    panel.set_yticks(range(len(rows)), [name for name, _, _ in rows])
    panel.set_ylim(len(rows) - 0.5, -0.7)
    if len(found.table.scales) > 1:
        panel.set_xlabel(f"At {column.scores[0].run.scale}")


def _draw_curves(
    panel: Axes, found: Findings, column: Column, axis: Axis, laws: Mapping[str, ScalingLaw]
) -> None:
    objectives = found.table.objectives
    named_budgets = set()
    for curve in curves_of(column, found.means[column], axis):
        draw_curve(panel, curve, axis, objectives)
        if curve.budget and curve.budget not in named_budgets:
            named_budgets.add(curve.budget)
            _name_budget(panel, column, curve, axis)
        if curve.objective in laws:
            colour = colour_of(curve.objective, objectives)
            _draw_law(panel, column, laws[curve.objective], curve, axis, colour)
    if named_budgets:
        panel.margins(y=0.1)  # room for the name of the outermost
    _use_log_x(panel, axis, [score.at(axis) for score in column.scores])
    draw_baseline(panel, column)
    finite = [score.value for score in column.scores if math.isfinite(score.value)]
    if column.is_perplexity and finite and max(finite) > 4 * min(finite):
        panel.set_yscale("log")
        panel.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        panel.yaxis.set_major_formatter("{x:,g}")
        panel.yaxis.set_minor_formatter(NullFormatter())


def _name_budget(panel: Axes, column: Column, curve: Curve, axis: Axis) -> None:
    """Write a curve's budget at its best point, on the outside of the curve."""
    assert curve.budget
    best = best_first(column, curve.points)[0]
    place = best.at(axis), best.value
    offset = 0, 6 if column.higher_is_better else -12
    text = budget_label(curve.budget)
    panel.annotate(text, place, offset, textcoords="offset points", ha="center", size="x-small")


def _draw_law(panel: Axes, column: Column, law: ScalingLaw, curve: Curve, axis: Axis, colour: str) -> None:
    """Draw the law's optimum against FLOPs. Against size, draw it where the points share tokens or FLOPs."""
    grid = np.geomspace(curve.points[0].at(axis), curve.points[-1].at(axis), 16)
    draws = law.draws.point
    if axis == "flops":
        losses = draws.optimum(grid)[2][:, 0]
    elif axis == "parameters" and (curve.budget or law.fixed_tokens):
        losses = draws.loss(grid, law.fixed_tokens or (curve.budget or 0) / draws.cost(grid))
    else:
        return
    values = [column.from_loss(loss) for loss in losses]
    panel.plot(grid, values, ":", color=colour, linewidth=1)


def _use_log_x(panel: Axes, axis: Axis, values: Sequence[float]) -> None:
    low, high = min(values), max(values)
    margin = max((high / low) ** 0.08, math.sqrt(4 * low / high))  # a factor of 4 or more holds two ticks
    panel.set(xscale="log", xlim=(low / margin, high * margin))
    panel.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 100 * low else (1,)))
    label_axis(panel, axis)
    panel.xaxis.set_minor_formatter(NullFormatter())
