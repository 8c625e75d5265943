"""The points of a study's scaling curves in MLflow, worked out from the study's folder.

MLflow joins the points of one run's metric along its step. So each curve becomes a run, each chart a metric,
and the step is the parameter count or the compute.

An evaluation's job sees neither the study's file nor the other evaluations' data. So `submit`, `report` and
`sync` leave what it needs to know in the folder, as a `Listing`.
"""

import json
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean
from typing import NamedTuple, Self

from pydantic import BaseModel

from ambilm.io.atomic import write_atomically
from ambilm.io.storage import checksum
from ambilm.models.parameters import count_parameters
from ambilm.records.result import Result
from ambilm.runs.checkpoints import CheckpointRecord, last_saved
from ambilm.runs.folder import Run
from ambilm.runs.tracking import megaflops
from ambilm.settings import read_record
from ambilm.studies.analysis.results import INEXACT, plain_metric
from ambilm.studies.outcomes import outcomes
from ambilm.studies.study import Study

FORMAT = 1
LISTING_FILE = ".curves.json"
COLOURS = ("#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#56B4E9", "#7F3C8D", "#8C564B", "#7F7F7F")
"""Of the objectives, in MLflow and in the report. The first six are Okabe and Ito's, for the colour-blind."""

_Point = tuple[str, int, float]  # chart, x, y


class FinalState(BaseModel, defer_build=True):
    """Where a run's training ended."""

    step: int
    parameters: int
    flops: int
    budget: str | None

    @classmethod
    def of(cls, record: CheckpointRecord) -> Self:
        budget = record.config.tracking.tags.get("budget")
        size, flops = count_parameters(record.spec), record.counters.flops
        return cls(step=record.step, parameters=size, flops=flops, budget=budget)


class ListedRun(BaseModel, defer_build=True):
    tags: dict[str, str]
    final: FinalState | None
    """None if it had yet to finish."""
    stands: dict[str, bool]
    """By the `_identity` of each result that it had: whether that is one which the study asks for."""


class Listing(BaseModel, defer_build=True):
    """A study as it was when its file was last read."""

    format: int = FORMAT
    study: str
    experiment: str
    shown: dict[str, tuple[str, ...]]
    """By evaluation, the metrics to draw. Empty means the headline."""
    runs: dict[str, ListedRun]

    @classmethod
    def of(cls, study: Study) -> Self:
        # Read before they are judged, so that a result which arrives meanwhile is not taken for a stale one.
        stored = {cell.name: _identities(cell.run, study.evaluations) for cell in study.cells}
        finished, runs = outcomes(study), {}
        for cell in study.cells:
            tags, outcome = cell.config.tracking.tags | study.tags(cell, None), finished.get(cell.name)
            stands = dict.fromkeys(stored[cell.name], False)
            if outcome:
                stands |= dict.fromkeys(map(_identity, outcome.results.values()), True)
            if "trial_of" not in tags:
                final = FinalState.of(outcome.record) if outcome else None
                runs[cell.name] = ListedRun(tags=tags, final=final, stands=stands)
        shown = {label: entry.shown for label, entry in study.evaluations.items() if entry.share == 1}
        return cls(
            study=study.name, experiment=study.cells[0].config.tracking.experiment, shown=shown, runs=runs
        )

    def save(self, folder: Path) -> None:
        with suppress(OSError):  # a folder that is only read has no jobs to tell
            write_atomically(folder / LISTING_FILE, self.model_dump_json())

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        if not (file := folder / LISTING_FILE).is_file():
            return None
        return cls.model_validate(read_record(file, FORMAT, (), "Remove it."))


@dataclass(frozen=True)
class Curve:
    """One line, in each of the charts where it has points."""

    name: str
    position: int
    """In the legend."""
    tags: dict[str, str]
    points: list[_Point]

    def digest(self) -> str:
        return checksum(json.dumps(asdict(self)).encode()).hex()


class _Score(NamedTuple):
    """One run's, or the mean over a size's seeds."""

    parameters: int
    flops: float
    value: float
    higher_is_better: bool | None


def curves_of(listing: Listing, folder: Path) -> list[Curve]:
    """One for each objective. With budgets, that is against compute, and each budget has one against size."""
    points: dict[tuple[str, str], list[_Point]] = defaultdict(list)
    # MLflow groups the charts by what precedes the slash, and has room for about 20 characters of a name.
    for (title, objective, budget), means in _means(listing, folder).items():
        for score in _best([(each.parameters, each) for each in means]):
            points[objective, budget].append((f"parameters/{title}", score.parameters, score.value))
        # All sizes at one budget spend about the same, so they compete for one point.
        for score in _best([(0 if budget else megaflops(each.flops), each) for each in means]):
            points[objective, ""].append((f"MFLOPs/{title}", megaflops(score.flops), score.value))

    objectives = list(dict.fromkeys(run.tags["objective"] for run in listing.runs.values()))
    budgets = list(dict.fromkeys(["", *(budget for _, budget in points)]))
    curves = []
    for (objective, budget), own in points.items():
        index = objectives.index(objective)
        name, tags = objective, {"objective": objective, "mlflow.runColor": COLOURS[index % len(COLOURS)]}
        if budget:
            name, tags = f"{objective} at {budget}", tags | {"budget": budget}
        curves.append(Curve(name, budgets.index(budget) * len(objectives) + index, tags, own))
    return curves


def _best(scores: Sequence[tuple[int, _Score]]) -> Iterator[_Score]:
    """The best score at each x. Of several, none if nothing says which way is better."""
    for x in sorted({x for x, _ in scores}):
        rivals = sorted((score for at, score in scores if at == x), key=lambda score: score.value)
        directions = {score.higher_is_better for score in rivals}
        if len(rivals) == 1 or directions == {False}:
            yield rivals[0]
        elif directions == {True}:
            yield rivals[-1]


def _means(listing: Listing, folder: Path) -> dict[tuple[str, str, str], list[_Score]]:
    """By chart title, objective and budget: each size's mean over its seeds, if that is a number."""
    seeds: dict[tuple[tuple[str, str, str], str], list[_Score]] = defaultdict(list)
    for name, listed in listing.runs.items():
        run, final, size = Run(folder / name), listed.final, listed.tags["size"]
        if not final:
            if not ((record := last_saved(run)) and record.finished):
                continue
            final = FinalState.of(record)
        budget = listed.tags.get("budget") or final.budget or ""
        for label, shown in listing.shown.items():
            result = run.evaluation(label, final.step)
            # One that is newer than the listing stands if a job of the study made it.
            if result and listed.stands.get(_identity(result), result.in_study):
                for metric in _metrics_to_draw(result, shown):
                    value = result.metrics[metric].value
                    direction = result.metrics[metric].higher_is_better
                    line = _title(label, metric, result), listed.tags["objective"], budget
                    seeds[line, size].append(_Score(final.parameters, final.flops, value, direction))
    means = defaultdict(list)
    for (line, _), scores in seeds.items():
        if all(math.isfinite(each.value) for each in scores):
            flops, value = fmean(each.flops for each in scores), fmean(each.value for each in scores)
            means[line].append(scores[0]._replace(flops=flops, value=value))
    return means


def _metrics_to_draw(result: Result, shown: Sequence[str]) -> list[str]:
    names = list(result.metrics)
    return [name for name in names if plain_metric(name) in map(plain_metric, shown)] if shown else names[:1]


def _title(label: str, metric: str, result: Result) -> str:
    """Scores share a chart only if they share this, so it names a kind of likelihood that is not exact."""
    words = [] if label == plain_metric(metric) else [label]
    if (
        (kind := result.kind) in INEXACT
        and metric == plain_metric(metric)
        and not result.metrics[metric].is_accuracy
    ):
        words.append(kind)
    return " ".join([*words, metric]).replace("/", " ")  # a slash would start another group of charts


def _identities(run: Run, labels: Iterable[str]) -> list[str]:
    """Of the results at the run's furthest checkpoint."""
    if not (record := last_saved(run)):
        return []
    return [_identity(result) for label in labels if (result := run.evaluation(label, record.step))]


def _identity(result: Result) -> str:
    """Equal for a result and a repeat of it."""
    made = [result.name, result.step, result.evaluation, asdict(result.provenance)]
    return checksum(json.dumps(made, sort_keys=True).encode()).hex()
