"""How much each objective's score moved with each tuned setting."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ambilm.studies.report.panels import panel_grid
from ambilm.studies.tuning.choices import Choice
from ambilm.studies.tuning.grid import numeric_keys


def sensitivity_figure(choices: Mapping[str, Choice]) -> Figure | None:
    """Draw the trials, with a panel for each objective, since their losses do not compare."""
    if not choices:
        return None
    figure, panels = panel_grid(len(choices), 3.0)
    for panel, (objective, choice) in zip(panels, choices.items(), strict=True):
        _draw(panel, choice)
        direction = "higher" if choice.higher_is_better else "lower"
        panel.set(title=objective, ylabel=f"{choice.metric}\n({direction} is better)")
    figure.suptitle("Trials, on validation text (a ring marks the choice, a cross one that diverged)")
    return figure


def _draw(panel: Axes, choice: Choice) -> None:
    """Draw the scores against the key with the most values, with a curve for each choice of the others."""
    points = [trial.values for trial in choice.trials]
    key = max(choice.values, key=lambda key: len({str(point[key]) for point in points}))
    place = _x_axis(panel, key, [point[key] for point in points], key in numeric_keys(points))
    curves: dict[str, list[tuple[float, float]]] = {}
    for trial in choice.trials:
        others = ", ".join(f"{k.rpartition('.')[2]} {value}" for k, value in trial.values.items() if k != key)
        x, y = place[str(trial.values[key])], math.nan if trial.score is None else trial.score
        curves.setdefault(others, []).append((x, y))
        if trial.values == choice.values:
            panel.plot(x, y, "ko", fillstyle="none", markersize=12)
    for label, curve in curves.items():
        (line,) = panel.plot(*zip(*sorted(curve), strict=True), ".-", label=label)
        lost = [x for x, y in curve if math.isnan(y)]
        worst = [0.03 if choice.higher_is_better else 0.97] * len(lost)  # as a share of the panel's height
        panel.plot(lost, worst, "x", color=line.get_color(), transform=panel.get_xaxis_transform())
    panel.margins(0.1)
    if len(curves) > 1:
        panel.legend(fontsize="small", frameon=False)


def _x_axis(panel: Axes, key: str, values: Sequence[Any], numeric: bool) -> dict[str, float]:
    """Set up the axis, and return where each value lies on it, by the value's text."""
    texts = dict.fromkeys(map(str, values))
    place = {text: float(text) if numeric else float(index) for index, text in enumerate(texts)}
    panel.set(xlabel=key, xscale="log" if numeric and min(values) > 0 else "linear")
    panel.set_xticks(list(place.values()), list(place))
    panel.minorticks_off()
    return place
