"""From a trial's predictions to its scores, on the items that are a test of it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, Self, TypedDict

import numpy as np

from ambilm.evaluation.item_ids import content_ids
from ambilm.evaluation.results import Metric, as_numbers, with_baseline
from ambilm.example import Ints
from ambilm.finetuning.catalogue import TaskSpec
from ambilm.finetuning.copies import clusters_of, halves_of
from ambilm.finetuning.items import Item
from ambilm.finetuning.reading.splits import DEV, TEST, metric_prefix
from ambilm.finetuning.tasks.baselines import TaskBaseline, baseline
from ambilm.stats.items import Array

Part = Literal["whole", "first_half", "second_half"]
"""The items of dev by which a choice is made."""
HALVES: tuple[Part, Part] = ("first_half", "second_half")
CLEARLY = 3.0
"""The standard errors by which one score is clearly above another, even as the best of a dozen."""


class PartScore(TypedDict):
    """A trial's headline metric on one part of dev. It is all that choosing knows of the trial."""

    value: float
    stderr: float
    beats_baseline: bool
    """Whether it is clearly better than the baseline on the same items, or the task has no baseline."""


@dataclass(frozen=True)
class ScoredItems:
    """Some items of a split, which are scored from the predictions for the whole split."""

    task: TaskSpec
    train: Sequence[Item]
    """The items that were trained on, which decide the baseline's answer."""
    split: Sequence[Item]
    places: Ints
    """[items]: their indices in `split`."""
    clusters: list[int]
    """[items]: equal for items that are not independent, and numbered from 0."""
    candidates: Ints | None = None
    """[split]: for `contrastive`, how many candidates each item has."""

    @classmethod
    def of(
        cls,
        task: TaskSpec,
        train: Sequence[Item],
        split: Sequence[Item],
        places: Sequence[int],
        candidates: Ints | None = None,
    ) -> Self:
        clusters = clusters_of([split[place] for place in places], task)
        return cls(task, train, split, np.array(places, np.int64), clusters, candidates)

    @cached_property
    def items(self) -> list[Item]:
        return [self.split[place] for place in self.places]

    @cached_property
    def halves(self) -> tuple[Self, Self]:
        """Its two halves. A lone cluster, on which nothing may be chosen, is both of them."""
        if max(self.clusters) == 0:
            return self, self
        half_of_item = halves_of(self.items, self.clusters, self.task)
        return self._only(half_of_item == 0), self._only(half_of_item == 1)

    def metric(self, name: str, by_seed: Sequence[Sequence[Any]]) -> Metric:
        """Return the mean over seeds of a metric, from each seed's predictions for the whole split.

        Its standard error covers the sample of items, which the seeds share, and the sample of seeds.
        """
        declared, answers = self.task.metrics[name], [item.answers for item in self.items]
        measured = []
        for predictions in by_seed:
            own = [predictions[place] for place in self.places]
            measured.append(declared.measure(own, answers, self.clusters))
        mean = mean_over_seeds(measured)

        repeats = [each.item_scores for each in measured if each.item_scores]
        scores = replace(
            repeats[0],
            totals=np.concatenate([each.totals for each in repeats]),
            ids=self._ids,
            clusters=np.array(self.clusters) if max(self.clusters) + 1 < len(self.clusters) else None,
            accuracy=False,
        )
        floor = self._baselines[name]
        if floor is None:
            return replace(mean, item_scores=scores)
        if floor.totals is not None:
            scores = scores.with_baseline(floor.totals)
        return with_baseline(replace(mean, item_scores=scores), (floor.value, floor.name))

    def part_score(self, predictions: Sequence[Any]) -> PartScore:
        metric = self.metric(self.task.headline, [predictions])
        return PartScore(
            value=metric.value, stderr=metric.stderr or 0.0, beats_baseline=self._beats_baseline(metric)
        )

    def _beats_baseline(self, metric: Metric) -> bool:
        """Pair the model with the baseline item by item, since the baseline's score varies with them too."""
        scores = metric.item_scores
        if metric.baseline is None or scores is None:
            return True
        gains = scores.totals[0] - (metric.baseline if scores.baseline is None else scores.baseline)
        if not metric.higher_is_better:
            gains = -gains
        gain = Metric.mean(
            np.bincount(self.clusters, gains), np.bincount(self.clusters), higher_is_better=True
        )
        return gain.stderr is not None and gain.value > CLEARLY * gain.stderr

    @cached_property
    def _ids(self) -> Array:
        return content_ids(item.content for item in self.items)

    @cached_property
    def _baselines(self) -> dict[str, TaskBaseline | None]:
        candidates = None if self.candidates is None else self.candidates[self.places]
        found = {}
        for name in self.task.metrics:
            found[name] = baseline(self.task, name, self.train, self.items, candidates)
        return found

    def _only(self, wanted: Array) -> Self:
        clusters = np.unique(np.array(self.clusters)[wanted], return_inverse=True)[1]
        return replace(self, places=self.places[wanted], clusters=clusters.tolist())


def mean_over_seeds(metrics: Sequence[Metric]) -> Metric:
    """Return the mean, with the standard errors over items and over seeds added in squares."""
    values = np.array([metric.value for metric in metrics])
    by_items = np.mean([(metric.stderr or 0.0) ** 2 for metric in metrics])
    by_seeds = values.var(ddof=1) / len(values) if len(values) > 1 else 0.0
    mean = math.fsum(values) / len(values)
    return Metric(mean, math.sqrt(by_items + by_seeds), higher_is_better=metrics[0].higher_is_better)


def score_trial(splits: Mapping[str, ScoredItems], predicted: Mapping[str, Sequence[Any]]) -> dict[str, Any]:
    """Return the scores for a trial's record, from what it `predicted` for each of the `splits`."""
    scores: dict[str, Any] = {"metrics": {}}
    for name, split in splits.items():
        metrics = {
            metric_prefix(name) + key: split.metric(key, [predicted[name]]) for key in split.task.metrics
        }
        scores.setdefault("test_metrics" if name == TEST else "metrics", {}).update(as_numbers(metrics))
    parts = {"whole": splits[DEV], **dict(zip(HALVES, splits[DEV].halves, strict=True))}
    scores["parts"] = {name: part.part_score(predicted[DEV]) for name, part in parts.items()}
    return scores
