"""The trials that a study's searches call for, given the scores of those that have finished.

They are a study of their own in the same folder, so that they are planned, run and watched as any runs are.
"""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

from ambilm.errors import Diverged, UserError, suggest
from ambilm.records.corpus_id import CorpusId
from ambilm.runs.folder import Run
from ambilm.studies.cells import Cell
from ambilm.studies.job import TRAIN, Job
from ambilm.studies.outcomes import Outcome, outcomes
from ambilm.studies.study import Study
from ambilm.studies.tuning.choices import Choice, Trial, shared_settings
from ambilm.studies.tuning.grid import TRIAL, Point, beyond_edges, label_of, numeric_keys, points_of
from ambilm.studies.tuning.search import Search

_DIVERGED_LOSS = 100.0  # nats. No trained model comes near, and a perplexity would overflow not far above
_ESCAPE = "Search other values, or set them in its own entry of `objectives`."


@dataclass(frozen=True)
class Score:
    value: float
    metric: str
    higher_is_better: bool
    data: list[CorpusId] | None
    """What its run was trained on."""


@dataclass(frozen=True)
class Trials:
    study: Study
    """Each cell's `trial_of` is its objective."""
    diverged: set[str]
    """The names of the runs that have lost in that way."""
    lacking: list[Job]
    """The jobs whose outcome a choice still waits for."""
    choices: Mapping[str, Choice]
    """For the objectives whose trials are over, and which the study has yet to record."""
    obstacles: Mapping[str, str]
    """By objective, why its trials cannot choose though they have run."""
    most_to_come: int
    """How many more trials widening could add."""


def trials_of(study: Study) -> Trials:
    """Each round scores the trials so far, and adds one beyond each edge at which a best one lies."""
    points = {objective: points_of(search.grid) for objective, search in study.searches.items()}
    points |= {name: [trial.values for trial in choice.trials] for name, choice in study.choices.items()}
    diverged = {each.run for choice in study.choices.values() for each in choice.trials if each.score is None}
    choices, obstacles, lacking = dict[str, Choice](), dict[str, str](), list[Job]()
    trials, rounds, to_come = _as_study(study, points), 0, 0
    searching = [name for name in points if name not in study.choices]
    while searching:
        finished, widening = outcomes(trials), []
        for objective in searching:
            search, cells = study.searches[objective], [c for c in trials.cells if c.trial_of == objective]
            diverged |= {cell.name for cell in cells if _has_diverged(trials, cell, finished.get(cell.name))}
            sound = [(cell, finished.get(cell.name)) for cell in cells if cell.name not in diverged]
            if due := [job for cell, outcome in sound for job in _lacking(trials, cell, outcome)]:
                lacking += due
                to_come += (search.tune.widen - rounds) * len(_widening_keys(points[objective]))
                continue
            try:
                scores = {cell.name: _score(search, cell, outcome) for cell, outcome in sound if outcome}
            except UserError as error:
                obstacles[objective] = str(error)
                continue
            tried = dict(zip((cell.name for cell in cells), points[objective], strict=True))
            best, choice = _choose(search, tried, scores)
            if rounds < search.tune.widen and (more := _further_points(search, best, points[objective])):
                points[objective] += more
                widening.append(objective)
            elif choice:
                choices[objective] = choice
            else:
                obstacles[objective] = f"every trial of {objective} diverged. {_ESCAPE}"
        trials, rounds, searching = _as_study(study, points), rounds + 1, widening
    return Trials(trials, diverged, lacking, choices, obstacles, to_come)


def _as_study(study: Study, points: Mapping[str, list[Point]]) -> Study:
    cells, reference = [], None
    for objective, search in study.searches.items():
        size, seed, own_loss = str(search.tune.size), search.base.train.seed, search.by is None
        reference = reference or Cell(size, objective, seed, search.base, Run(study.folder / TRIAL))
        for point in points[objective]:
            run = Run(study.folder / f"{TRIAL}{size}-{(label := f'{objective}-{label_of(point)}')}")
            cells.append(
                Cell(
                    size, label, seed, search.config_at(point), run, trial_of=objective, by_own_loss=own_loss
                )
            )
    by = {search.by.label: search.by for search in study.searches.values() if search.by}
    config = study.config.model_copy(update={"match": "flops" if study.config.match == "flops" else "none"})
    return Study(config, study.folder, tuple(cells), by, reference=reference)


def _lacking(trials: Study, cell: Cell, outcome: Outcome | None) -> list[Job]:
    tasks = [TRAIN, *(label for label in trials.evaluations if not cell.by_own_loss)]
    done = [TRAIN, *outcome.results] if outcome else []
    return [trials.job(cell, task) for task in tasks if task not in done]


def _has_diverged(trials: Study, cell: Cell, outcome: Outcome | None) -> bool:
    if not outcome:
        return cell.run.exists() and trials.job(cell).exits()[-1:] == [Diverged.exit_code]
    loss = next(cell.run.metrics_backwards(), {}).get("val_loss", 0.0)
    return loss is None or loss > _DIVERGED_LOSS


def _score(search: Search, cell: Cell, outcome: Outcome) -> Score:
    if not search.by:
        if (loss := next(cell.run.metrics_backwards(), {}).get("val_loss")) is None:
            fix = "Remove its folder and submit again, with a corpus that holds out enough text."
            raise UserError(f"{cell.name} has finished without a validation loss. {fix}")
        return Score(loss, "val_loss", higher_is_better=False, data=outcome.record.data)
    result = outcome.results[search.by.label]
    metric = next(iter(search.by.shown or result.metrics))
    directions = {name: each.higher_is_better for name, each in result.metrics.items()}
    if (direction := directions.get(metric)) is None:
        advice = suggest(metric, [name for name, known in directions.items() if known is not None])
        raise UserError(f"tune.by has no metric '{metric}' that is known to be better high or low. {advice}")
    return Score(result.metrics[metric].value, f"{search.by.label}: {metric}", direction, outcome.record.data)


def _choose(
    search: Search, tried: Mapping[str, Point], scores: Mapping[str, Score]
) -> tuple[Point, Choice | None]:
    """The best point, which in a tie is the first. If all diverged, it is the one with the lowest rate."""
    scores = {name: each for name, each in scores.items() if math.isfinite(each.value)}
    if not scores:
        return min(tried.values(), key=lambda point: point.get("optimizer.lr", 0)), None
    winner = min(scores, key=lambda name: scores[name].value * (-1 if scores[name].higher_is_better else 1))
    values = {name: scores[name].value if name in scores else None for name in tried}
    return tried[winner], Choice(
        values=tried[winner],
        at_edge=list(beyond_edges(tried[winner], list(tried.values()))),
        metric=scores[winner].metric,
        higher_is_better=scores[winner].higher_is_better,
        trials=[Trial(run=name, values=point, score=values[name]) for name, point in tried.items()],
        search=search.identity(),
        config=shared_settings(search.base),
        data=scores[winner].data,
    )


def _further_points(search: Search, best: Point, tried: list[Point]) -> list[Point]:
    """Without those that are no valid setting, such as a mask rate above 1."""
    further = []
    for key, value in beyond_edges(best, tried).items():
        with suppress(UserError):
            point = best | {key: value}
            if key in _widening_keys(tried) and point not in tried and search.config_at(point):
                further.append(point)
    return further


def _widening_keys(points: list[Point]) -> list[str]:
    """Another batch size might not suit the ranks, which nobody has checked, so its edge is only flagged."""
    return [key for key in numeric_keys(points) if key != "train.global_batch"]
