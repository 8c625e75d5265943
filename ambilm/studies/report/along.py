"""Evaluations along training, against tokens and FLOPs."""

from collections.abc import Iterator
from itertools import accumulate

import numpy as np
from matplotlib.figure import Figure

from ambilm.objectives.combined.schedule import Schedule
from ambilm.runs.checkpoints import last_saved
from ambilm.studies.analysis.results import Axis, Column, group_by
from ambilm.studies.analysis.verdicts import Standing
from ambilm.studies.cells import Cell
from ambilm.studies.report.figures import (
    draw_baseline,
    draw_points,
    finish,
    label_axis,
    panel_grid,
    style_of,
    title_of,
)
from ambilm.studies.study import Study

_AXES: tuple[Axis, ...] = ("tokens", "flops")


def along_figure(study: Study, column: Column) -> Figure:
    """A row of two panels for each scale."""
    scales, cells = group_by(column.scores, "scale"), {cell.name: cell for cell in study.cells}
    figure, panels = panel_grid(len(_AXES) * len(scales), 3.0, across=len(_AXES))
    for panel, (scale, axis) in zip(
        panels, ((scale, axis) for scale in scales for axis in _AXES), strict=True
    ):
        for objective, scores in group_by(scales[scale], "objective").items():
            finite = [score for score in scores if np.isfinite(score.value)]
            draw_points(
                panel, study, objective, list(map(Standing.of, group_by(finite, "share").values())), axis
            )
            for switch in _switches(cells[scores[0].run], axis):
                panel.axvline(switch, color=style_of(study, objective)["color"], linestyle=":", linewidth=1)
        panel.set(title=scale, xlim=(0, None))
        label_axis(panel, axis)
        draw_baseline(panel, column)
    figure.suptitle(f"{title_of(column)}\nA dotted line marks where that objective switches its phase.")
    return finish(figure, study, [column], ())


def _switches(cell: Cell, axis: Axis) -> Iterator[float]:
    """The tokens or FLOPs at which a schedule's phase ends, or an ending takes over."""
    record, objective = last_saved(cell.run), cell.config.objective
    trunk = cell.trunk if cell.trunk and cell.trunk.config.objective != objective else None
    if record and trunk and (line := trunk.run.line_at(record.fork_step)):
        yield line[axis]
    if record and isinstance(objective, Schedule) and (lines := cell.run.spread_metrics(500)):
        steps, spent = ([0, *(line[key] for line in lines)] for key in ("step", axis))
        for share in accumulate(phase.share for phase in objective.phases[:-1]):
            yield float(np.interp(share * record.step, steps, spent))
