"""Scaling curves and training curves."""

import math
from collections.abc import Sequence
from itertools import cycle
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from ambilm.studies.fits import count_scales, mean_interval
from ambilm.studies.results import AXES, Axis, Column, Fit, group_by
from ambilm.studies.study import Study
from ambilm.studies.units import short

_TITLES = {"parameters": "Parameters", "tokens": "Training tokens", "flops": "Training FLOPs"}
# Okabe and Ito's colours, for colour-blind readers. With one marker more than colours, pairs do not repeat.
_COLOURS = ("#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#56B4E9", "#000000")
_MARKERS = "osD^vPX*"
_MOST_POINTS = 500


def scaling_figure(study: Study, column: Column, fits: Sequence[Fit], failed: Sequence[str]) -> Figure:
    """One panel for each measure of scale. An objective keeps its colour across all figures."""
    labels = dict.fromkeys(cell.objective for cell in study.cells)
    styles = {
        label: {"color": colour, "marker": marker}
        for label, colour, marker in zip(labels, cycle(_COLOURS), cycle(_MARKERS))
    }
    figure = Figure(figsize=(12, 3.8), layout="constrained")
    panels = figure.subplots(1, len(AXES), sharey=True)
    for panel, axis in zip(panels, AXES, strict=True):
        for fit in fits:
            if fit.column is column and fit.axis == axis:
                _draw_objective(panel, fit, styles[fit.objective])
        _scale_axis(panel, axis, [getattr(score, axis) for score in column.scores])
    finite = [score.value for score in column.scores if math.isfinite(score.value)]
    if column.is_perplexity and finite and max(finite) > 4 * min(finite):
        panels[0].set_yscale("log")
        panels[0].yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        panels[0].yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,g}"))
        panels[0].yaxis.set_minor_formatter(NullFormatter())
    panels[0].set_ylabel(column.metric.replace("_", " "))
    figure.suptitle(f"{column.title} ({'lower' if column.lower_is_better else 'higher'} is better)")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right center", frameon=False)
    if failed:
        more = f" and {len(failed) - 4} more" * (len(failed) > 4)
        figure.supxlabel(
            f"Failed, and not drawn: {', '.join(failed[:4])}{more}", color="#B00020", fontsize="small"
        )
    return figure


def training_figure(study: Study) -> Figure | None:
    """One panel for each objective, since the losses of two objectives do not measure the same thing."""
    curves = [
        (cell, [line for line in cell.run.metrics() if line["loss"] is not None]) for cell in study.cells
    ]
    if not (curves := [(cell, lines) for cell, lines in curves if lines]):
        return None
    objectives, sizes = list(dict.fromkeys(cell.objective for cell, _ in curves)), list(study.config.sizes)
    across = min(len(objectives), 3)
    down = math.ceil(len(objectives) / across)
    figure = Figure(figsize=(12, 0.5 + 2.8 * down), layout="constrained")
    panels = {
        label: figure.add_subplot(down, across, index, title=label)
        for index, label in enumerate(objectives, 1)
    }
    handles = {}
    for cell, lines in curves:
        parts = np.array_split(
            [(line["tokens"], line["loss"]) for line in lines], min(len(lines), _MOST_POINTS)
        )
        colour = colormaps["viridis"](0.85 * sizes.index(cell.size) / max(len(sizes) - 1, 1))
        points = np.array([part.mean(0) for part in parts]).T
        (handles[cell.size],) = panels[cell.objective].plot(
            *points, "." if len(lines) == 1 else "-", color=colour, linewidth=1
        )
    for panel in panels.values():
        panel.set(xlabel=_TITLES["tokens"], ylabel="loss")
        panel.xaxis.set_major_formatter(FuncFormatter(lambda value, _: short(value)))
        _tidy(panel)
    figure.suptitle("Training loss (not comparable between objectives)")
    figure.legend(handles.values(), handles, title="size", loc="outside right center", frameon=False)
    return figure


def _draw_objective(panel: Axes, fit: Fit, style: dict[str, Any]) -> None:
    column = fit.column
    scores = [each for each in column.scores if each.objective == fit.objective and math.isfinite(each.value)]
    if not scores:
        return
    points = sorted(
        (
            float(np.mean([getattr(each, fit.axis) for each in seeds])),
            *mean_interval([each.value for each in seeds]),
        )
        for seeds in group_by(scores, "size").values()
    )
    x, y, reach = zip(*points, strict=True)
    bound = scores[0].kind == "bound"
    panel.errorbar(
        x,
        y,
        [each or math.nan for each in reach] if any(reach) else None,
        linestyle="-" if count_scales(x) == len(x) else "none",
        linewidth=1.2,
        capsize=2,
        markersize=5,
        markerfacecolor="white" if bound else None,
        label=fit.objective + " (bound)" * bound,
        **style,
    )
    if fit.law:
        along = np.geomspace(x[0], x[-1], 32)
        panel.plot(
            along,
            [column.from_fitted(each) for each in fit.law(along)],
            ":",
            color=style["color"],
            linewidth=1,
        )


def _scale_axis(panel: Axes, axis: Axis, values: Sequence[float]) -> None:
    low, high = min(values), max(values)
    margin = max(
        (high / low) ** 0.08, math.sqrt(4 * low / high)
    )  # at least a factor of 4, so that noise looks small
    panel.set(xscale="log", xlim=(low / margin, high * margin), xlabel=_TITLES[axis])
    panel.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 100 * low else (1,)))
    panel.xaxis.set_major_formatter(
        FuncFormatter(lambda value, _: f"{value:.0e}".replace("e+", "e") if axis == "flops" else short(value))
    )
    panel.xaxis.set_minor_formatter(NullFormatter())
    _tidy(panel)


def _tidy(panel: Axes) -> None:
    panel.grid(alpha=0.25)
    panel.spines[["top", "right"]].set_visible(False)
