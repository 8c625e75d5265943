"""Draws as a figure: an attention grid each, with inputs on the left and predictions on the right."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.patches import Patch

from ambilm.errors import UserError
from ambilm.preview.draw import Draw

_MOST_PANELS = 36
_MOST_LABELS = 64
_BLIND, _SEES, _SEES_AND_PREDICTS, _HIDDEN = "#f0f0f0", "#b5c9de", "#2b6299", "#c2410c"


def plot_draws(draws: Sequence[Draw], path: Path) -> None:
    if len(draws) > _MOST_PANELS:
        raise UserError(f"--plot has room for {_MOST_PANELS} draws, not {len(draws)}. Lower --count.")
    if path.suffix.lower() not in (".png", ".svg", ".pdf", ".jpg", ".jpeg"):
        raise UserError(f"--plot takes a .png, .svg, .pdf or .jpg file, not {path}.")
    rows = math.isqrt(len(draws))
    columns = math.ceil(len(draws) / rows)
    side = max(2.2, 0.2 * min(max(len(draw.example) for draw in draws), _MOST_LABELS))
    size = max((side + 1.9) * columns, 6), (side + 1.0) * rows + 0.4
    figure = Figure(size, layout=ConstrainedLayoutEngine(h_pad=0.12))
    for number, draw in enumerate(draws, 1):
        _panel(figure.add_subplot(rows, columns, number), draw)
    legend = [
        Patch(color=_SEES_AND_PREDICTS, label="seen by a slot that predicts"),
        Patch(color=_SEES, label="seen by a slot without loss"),
    ]
    figure.legend(handles=legend, loc="outside lower center", ncols=2, frameon=False)
    try:
        figure.savefig(path, dpi=min(120, 4000 / figure.get_figwidth()))
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}. Choose another --plot file.") from None


def _panel(axes: Axes, draw: Draw) -> None:
    example, predictions = draw.example, draw.predictions()
    shade = example.visible() * np.array([2 if text else 1 for text in predictions])[:, None]
    colours = ListedColormap([_BLIND, _SEES, _SEES_AND_PREDICTS])
    axes.imshow(shade, cmap=colours, vmin=0, vmax=2, interpolation="nearest")
    axes.set_title(draw.title(), fontweight="bold", parse_math=False)
    axes.spines[:].set_visible(False)
    axes.tick_params(which="both", length=0)
    if len(example) > _MOST_LABELS:
        return
    slots = np.arange(len(example))
    axes.set_xticks(slots, map(str, example.positions), fontsize=7)
    axes.set_xlabel("position id", fontsize=8)
    axes.set_yticks(slots, draw.inputs(), fontsize=9, parse_math=False)
    axes.hlines(slots[1:] - 0.5, -0.5, len(slots) - 0.5, color="white", linewidth=1)
    axes.vlines(slots[1:] - 0.5, -0.5, len(slots) - 0.5, color="white", linewidth=1)
    for label, token in zip(axes.get_yticklabels(), example.tokens, strict=True):
        if token < 0 or token == draw.tokenizer.vocabulary.mask:
            label.set_color(_HIDDEN)
    for slot, text in enumerate(predictions):
        if text:
            axes.text(len(slots) - 0.3, slot, f"→ {text}", va="center", fontsize=9, parse_math=False)
