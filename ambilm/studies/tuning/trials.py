"""Reviewing a study's trials: which values each objective tries, and what it chooses from their scores."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ambilm.errors import Diverged, suggest
from ambilm.records.corpus_id import CorpusId
from ambilm.studies.cells import Cell, trial_cells
from ambilm.studies.outcomes import Outcome, outcome_of
from ambilm.studies.runs import StudyRuns
from ambilm.studies.spec import StudySpec
from ambilm.studies.state import Snapshot
from ambilm.studies.tuning.choices import Choice, Trial, shared_settings
from ambilm.studies.tuning.grid import Point, numeric_keys
from ambilm.studies.tuning.search import Search

_DIVERGED_LOSS = 100.0  # nats. No trained model comes near, and a perplexity would overflow not far above
_ESCAPE = "Search other values, or set them in its own entry of `objectives`."


@dataclass
class Tuning:
    """Where the trials of a study stand."""

    points: dict[str, list[Point]] = field(default_factory=dict)
    """The values that each search tries, for those that have no recorded choice."""
    diverged: set[str] = field(default_factory=set)
    """The names of the trials that have lost by diverging."""
    choices: dict[str, Choice] = field(default_factory=dict)
    """The choices of the searches whose trials are over, which the study has yet to record."""
    obstacles: dict[str, str] = field(default_factory=dict)
    """Why a search cannot choose though its trials have run, by its label."""
    most_to_come: int = 0
    """How many more trials widening could add."""


@dataclass(frozen=True)
class _TrialScore:
    value: float
    metric: str
    higher_is_better: bool
    data: list[CorpusId] | None
    """The corpora that the trial was trained on."""


def review_trials(study: StudyRuns, snapshot: Snapshot) -> Tuning:
    tuning = Tuning()
    for label, search in study.searches.items():
        if label in study.choices:
            tuning.diverged.update(trial.run for trial in study.choices[label].trials if trial.score is None)
            continue
        try:
            _review_search(study.spec, label, search, snapshot, tuning)
        except _CannotChoose as error:
            tuning.obstacles[label] = str(error)
    return tuning


class _CannotChoose(Exception):
    """The trials have run, and give no choice."""


def _review_search(spec: StudySpec, label: str, search: Search, snapshot: Snapshot, tuning: Tuning) -> None:
    """Each round scores the trials so far, and adds one beyond each edge at which the best one lies."""
    entries = {search.by.label: search.by} if search.by else {}
    points = tuning.points[label] = search.first_points()
    if not points:
        return
    for rounds_left in range(search.tune.widen, -1, -1):
        cells = trial_cells(spec, label, search, points)
        finished, is_over = [], search.is_ready
        for cell in cells:
            outcome = outcome_of(cell, entries, {}, snapshot)
            if _has_diverged(cell, outcome, snapshot):
                tuning.diverged.add(cell.name)
            elif outcome and _is_scored(cell, outcome, search):
                finished.append((cell, outcome))
            else:
                is_over = False
        if not is_over:
            tuning.most_to_come += rounds_left * len(_widening_keys(points))
            return
        scores = {cell.name: _score(search, cell, outcome, snapshot) for cell, outcome in finished}
        tried = {cell.name: point for cell, point in zip(cells, points, strict=True)}
        best, choice = _choose(search, tried, scores)
        further = _further_points(search, best, points) if rounds_left else []
        if not further:
            if choice is None:
                raise _CannotChoose(f"every trial of {label} diverged. {_ESCAPE}")
            tuning.choices[label] = choice
            return
        points += further


def _is_scored(cell: Cell, outcome: Outcome, search: Search) -> bool:
    """A score from a scorer that has since been corrected does not count."""
    if search.by is None:
        return True
    if search.by.label in outcome.outdated and not outcome.has_weights:
        raise _CannotChoose(f"{cell.name} has an outdated score and no weights. Remove its folder.")
    return search.by.label in outcome.results.keys() - outcome.outdated.keys()


def _validation_loss(cell: Cell, snapshot: Snapshot, default: float | None) -> float | None:
    """A loss that was not finite is stored as None. `default` stands for one that was never measured."""
    recent = snapshot.run(cell.name).recent
    loss: float | None = recent[0].get("val_loss", default) if recent else default
    return loss


def _has_diverged(cell: Cell, outcome: Outcome | None, snapshot: Snapshot) -> bool:
    if outcome is None:
        return snapshot.run(cell.name).exists and snapshot.job(cell.training).exit_code == Diverged.exit_code
    loss = _validation_loss(cell, snapshot, default=0.0)
    return loss is None or loss > _DIVERGED_LOSS


def _score(search: Search, cell: Cell, outcome: Outcome, snapshot: Snapshot) -> _TrialScore:
    if not search.by:
        loss = _validation_loss(cell, snapshot, default=None)
        if loss is None:
            fix = "Remove its folder and submit again, with a corpus that holds out enough text."
            raise _CannotChoose(f"{cell.name} has finished without a validation loss. {fix}")
        return _TrialScore(loss, "val_loss", higher_is_better=False, data=outcome.record.data)
    result = outcome.results[search.by.label]
    name = search.by.shown[0] if search.by.shown else result.headline
    metric = result.metrics.get(name)
    if metric is None or metric.higher_is_better is None:
        ranked = [each for each, known in result.metrics.items() if known.higher_is_better is not None]
        raise _CannotChoose(
            f"tune.by has no metric '{name}' that is known to be better high or low. {suggest(name, ranked)}"
        )
    return _TrialScore(
        metric.value, f"{search.by.label}: {name}", metric.higher_is_better, outcome.record.data
    )


def _choose(
    search: Search, tried: Mapping[str, Point], scores: Mapping[str, _TrialScore]
) -> tuple[Point, Choice | None]:
    """Find the best point, which in a tie is the first. If all diverged, it is that of the lowest rate."""
    scores = {name: each for name, each in scores.items() if math.isfinite(each.value)}
    if not scores:
        return min(tried.values(), key=lambda point: point.get("optimizer.lr", 0)), None
    winner = min(scores, key=lambda name: scores[name].value * (-1 if scores[name].higher_is_better else 1))
    trials = []
    for name, point in tried.items():
        trials.append(Trial(run=name, values=point, score=scores[name].value if name in scores else None))
    choice = Choice(
        values=tried[winner],
        at_edge=list(search.open_edges(tried[winner], list(tried.values()))),
        metric=scores[winner].metric,
        higher_is_better=scores[winner].higher_is_better,
        trials=trials,
        search=search.identity(),
        config=shared_settings(search.base),
        data=scores[winner].data,
    )
    return tried[winner], choice


def _further_points(search: Search, best: Point, tried: Sequence[Point]) -> list[Point]:
    """List a point beyond each edge, but for those that are no valid setting, such as a mask rate above 1."""
    further = []
    for key, value in search.open_edges(best, tried).items():
        point = best | {key: value}
        if key in _widening_keys(tried) and point not in tried and search.may_try(point):
            further.append(point)
    return further


def _widening_keys(points: Sequence[Point]) -> list[str]:
    """Another batch size might not suit the ranks, which nobody has checked, so its edge is only flagged."""
    return [key for key in numeric_keys(points) if key != "train.global_batch"]
