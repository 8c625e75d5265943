"""A result's metrics as the terminal shows them, with ± for half of the 95% interval."""

import math
import re
from collections.abc import Callable, Iterator, Mapping

from ambilm.records.result import StoredMetric
from ambilm.stats.items import ItemScores
from ambilm.stats.paired import NORMAL_95, estimate


def metric_lines(
    metrics: Mapping[str, StoredMetric],
    item_scores: Callable[[str], ItemScores | None],
    unit: str,
    also_over: str = "",
) -> Iterator[str]:
    """Yield a line for each metric, and then one that says what ± means. `unit` is in the singular."""
    width, has_interval = max(map(len, metrics)), False
    for name, metric in metrics.items():
        line = f"  {name:{width}}{metric.value:12.4f}"
        half = half_interval(metric, item_scores(name))
        if half is not None:
            line += f" ± {half:.4f}"
            has_interval = True
        if metric.baseline:
            line += f"  ({metric.baseline.name} baseline {metric.baseline.value:.4f})"
        yield line
    if has_interval:
        units = re.sub(r"(?<![aeiou])y$", "ie", unit) + "s"
        yield f"± is half of the 95% interval over {units}{also_over}."


def half_interval(metric: StoredMetric, items: ItemScores | None) -> float | None:
    """Return half of a metric's 95% interval, as a study's report has it, or None if it has no interval."""
    if items is None:
        return None if metric.stderr is None else NORMAL_95 * metric.stderr
    found = estimate([items])
    return found.high - found.mean if math.isfinite(found.high) else None
