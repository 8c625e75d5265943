"""The figures of what happened along training: the losses, and the evaluations that have an `at`."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ambilm.example import Floats
from ambilm.studies.report.columns import Column
from ambilm.studies.report.curves import Curve, colour_of
from ambilm.studies.report.findings import Findings
from ambilm.studies.report.history import LINES_PER_POINT, History
from ambilm.studies.report.panels import (
    add_legend,
    draw_baseline,
    draw_curve,
    label_axis,
    panel_grid,
    style_of,
    title_of,
)
from ambilm.studies.report.scores import Axis, RunLabel, group_by
from ambilm.studies.report.trend import Lead

_AXES: tuple[Axis, ...] = ("tokens", "flops")
_FEWEST_POINTS = 20
_DODGE = 0.012  # of the axis, between two rivals' bars at the same point


def along_figure(found: Findings, column: Column, histories: Mapping[str, History]) -> Figure:
    """Draw one column along training. Each scale has a row: the scores on both axes, and the paired leads."""
    objectives = found.table.objectives
    scales = list(dict.fromkeys(score.run.scale for score in column.scores))
    across = len(_AXES) + bool(found.leads[column])
    figure, panels = panel_grid(across * len(scales), 3.4, across=across)
    unused_panels = iter(panels)
    has_switches = False
    for scale in scales:
        of_scale = [mean for mean in found.means[column] if mean.run.scale == scale]
        for axis in _AXES:
            panel = next(unused_panels)
            for objective, means in group_by(of_scale, lambda mean: mean.run.objective).items():
                points = sorted(means, key=lambda mean: mean.share)
                draw_curve(panel, Curve(objective, scale.budget, points), axis, objectives)
                for switch in histories[points[-1].run.name].switches:
                    has_switches = True
                    place = switch.flops if axis == "flops" else switch.tokens
                    panel.axvline(place, color=colour_of(objective, objectives), linestyle=":", linewidth=1)
            panel.set(title=str(scale), xlim=(0, None))
            label_axis(panel, axis)
            draw_baseline(panel, column)
        if found.leads[column]:
            leads = [lead for lead in found.leads[column] if lead.rival.run.scale == scale]
            _draw_leads(next(unused_panels), leads, objectives)
    switches = "\nA dotted line marks where that objective switches its phase." if has_switches else ""
    figure.suptitle(title_of(column) + switches)
    add_legend(figure, found)
    return figure


def _draw_leads(panel: Axes, leads: Sequence[Lead], objectives: Sequence[str]) -> None:
    """Draw how far the final leader is ahead of each rival. A settled lead stays level above 0, or grows."""
    if not leads:
        panel.set_axis_off()
        return
    by_rival = group_by(leads, lambda lead: lead.rival.run.objective)
    longest = max(lead.leader.at("tokens") for lead in leads)
    for index, (rival, own) in enumerate(by_rival.items()):
        aside = _DODGE * longest * (index - (len(by_rival) - 1) / 2)
        x = [lead.leader.at("tokens") + aside for lead in own]
        errors = [lead.high - lead.lead if math.isfinite(lead.high) else 0 for lead in own]
        style = style_of(rival, objectives)
        panel.errorbar(
            x, [lead.lead for lead in own], errors, linewidth=1.2, markersize=5, capsize=2, **style
        )
    panel.axhline(0, color="black", linewidth=0.8)
    panel.set(title=f"Lead of {leads[0].leader.run.objective} over each, paired", xlim=(0, None))
    label_axis(panel, "tokens")


def training_figure(runs: Sequence[RunLabel], histories: Mapping[str, History]) -> Figure | None:
    """Draw the losses, with a panel for each objective, since two objectives' losses do not compare."""
    started = [run for run in runs if len(histories[run.name].losses)]
    if not started:
        return None
    sizes = list(dict.fromkeys(run.size for run in runs))
    by_objective = group_by(started, lambda run: run.objective)
    figure, panels = panel_grid(len(by_objective), 2.8)
    handles = {}
    for panel, (objective, own) in zip(panels, by_objective.items(), strict=True):
        for run in own:
            tokens, loss = _smoothed(histories[run.name].losses).T
            colour = colormaps["viridis"](0.85 * sizes.index(run.size) / max(len(sizes) - 1, 1))
            style = "." if len(tokens) == 1 else "-"
            (handles[run.size],) = panel.plot(tokens, loss, style, color=colour, linewidth=1)
        panel.set(title=objective, ylabel="loss")
        label_axis(panel, "tokens")
    figure.suptitle("Training loss, smoothed (not comparable between objectives)")
    labels = [size for size in sizes if size in handles]
    lines = [handles[size] for size in labels]
    figure.legend(lines, labels, title="size", loc="outside right upper", frameon=False)
    return figure


def _smoothed(lines: Floats) -> Floats:
    """Average neighbouring lines: [lines, 2] -> [points, 2]."""
    count = min(max(len(lines) // LINES_PER_POINT, _FEWEST_POINTS), len(lines))
    return np.array([part.mean(0) for part in np.array_split(lines, count)])
