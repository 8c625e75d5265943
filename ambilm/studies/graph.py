"""The plan: from a study's spec and its choices to its runs and jobs. Nothing here touches a disk."""

import fnmatch
import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from ambilm.cluster.job import JobFiles, JobId
from ambilm.errors import UserError, suggest
from ambilm.runs.saved import SavedWork
from ambilm.studies.cells import Cell, cells_of, trial_cells
from ambilm.studies.config import StudyConfig, budget_label
from ambilm.studies.evaluations import Entry
from ambilm.studies.job_record import TUNE
from ambilm.studies.kinds.base import KINDS, JobSpec
from ambilm.studies.spec import StudySpec, refuse_namesakes
from ambilm.studies.tuning.choices import Choice
from ambilm.studies.tuning.grid import Point, points_of
from ambilm.studies.tuning.search import Search, with_effort_of


@dataclass(frozen=True)
class Choices:
    """What a study has decided that its file leaves open. The default is a study that has not begun."""

    tuned: Mapping[str, Choice] = field(default_factory=dict)
    """The values that each objective's trials chose."""
    points: Mapping[str, Sequence[Point]] = field(default_factory=dict)
    """The values that each objective tries, where widening has added to its grid."""
    saved: Mapping[str, SavedWork] = field(default_factory=dict)
    """The checkpoints of each run. With `budgets` they decide which run a larger one forks from."""


@dataclass(frozen=True)
class Study:
    """The runs and jobs that a study asks for."""

    spec: StudySpec
    config: StudyConfig
    folder: Path
    evaluations: Mapping[str, Entry]
    cells: tuple[Cell, ...]
    """Its own runs, with each trunk before its endings. They lack the values that have yet to be chosen."""
    trials: tuple[Cell, ...]
    searches: Mapping[str, Search]
    """By objective, for those that are tuned."""
    choices: Mapping[str, Choice]
    """By objective, for those whose trials have chosen."""

    @property
    def name(self) -> str:
        return self.config.name

    @cached_property
    def objectives(self) -> list[str]:
        """The labels of its objectives, with each ending after its trunk."""
        return list(dict.fromkeys(cell.objective for cell in self.cells))

    @cached_property
    def jobs(self) -> Mapping[JobId, JobSpec]:
        """Every job, whether it applies or not. The trials' come first, and each follows those it needs."""
        kinds = sorted(KINDS.built_in.values(), key=lambda kind: not kind.trains)
        listed = [job for kind in kinds for job in kind.jobs_of(self)]
        tasks: dict[str, list[str]] = {}
        for job in listed:
            tasks.setdefault(job.id.run, []).append(job.id.task)
        for of_one_run in tasks.values():
            refuse_namesakes(of_one_run)
        return _in_order(sorted(listed, key=lambda job: job.trial_of is None))

    def files(self, job: JobId) -> JobFiles:
        return self.spec.files(job)

    def digest(self, job: JobId) -> str:
        """Make a digest of a job's inputs, and of those of all the jobs that it needs."""
        spec = self.jobs[job]
        inputs = [spec.role, spec.inputs(), [self.digest(needed) for needed in spec.needs]]
        return hashlib.sha256(json.dumps(inputs, sort_keys=True).encode()).hexdigest()[:32]

    def evaluations_of(self, cell: Cell) -> Mapping[str, Entry]:
        """Return a run's evaluations by label. A trial has only the one that chooses."""
        if not cell.trial_of:
            return self.evaluations
        return {search.by.label: search.by for search in self.searches.values() if search.by}

    def refusal(self, cell: Cell, label: str) -> str | None:
        """Say why an evaluation makes no sense for a run, if it does not."""
        return cell.refusal(self.evaluations_of(cell)[label])

    def second_run(self, cell: Cell, label: str) -> Cell | None:
        """Find the run of the same scale and seed whose objective an evaluation names as its second model."""
        second = self.evaluations_of(cell)[label].second_model()
        return self._cells_by_place.get((cell.scale, second, cell.seed)) if second else None

    def tuned_first(self, cell: Cell | None) -> set[str]:
        """Name the objectives whose trials must choose before this run can start."""
        if cell is None or cell.trial_of:
            return set()
        return {cell.own_objective, (cell.matched_to or cell).own_objective} & self.searches.keys()

    def is_settled(self, job: JobSpec) -> bool:
        """Tell whether the settings of a job, and of all that it needs, are final."""
        if not self.tuned_first(job.cell) <= self.choices.keys():
            return False
        return all(self.is_settled(self.jobs[needed]) for needed in job.needs)

    def tags(self, cell: Cell, parent: str | None) -> dict[str, str]:
        """Make a run's tags for MLflow, where `parent` is the study's run. Nothing reads them back."""
        tags = {"study": self.name, "size": cell.size, "objective": cell.objective, "seed": str(cell.seed)}
        more = {
            "budget": cell.budget and budget_label(cell.budget),
            "matched_to": cell.matched and str(cell.matched),
            "trial_of": cell.trial_of,
            "mlflow.parentRunId": parent,
        }
        return tags | {key: value for key, value in more.items() if value}

    def select(self, patterns: Sequence[str]) -> set[JobId]:
        """Find the jobs that the patterns of `--only` name, with the jobs and the trials that those need.

        The pattern `tune` stands for all the trials.
        """
        own = [job for job in self.jobs.values() if not job.trial_of]
        selected, tuned = set[JobId](), set[str]()
        for pattern in patterns:
            if pattern == TUNE.task and self.searches:
                tuned.update(self.searches)
                continue
            named = [job for job in own if fnmatch.filter(job.names(), pattern)]
            if not named:
                known = {*self.config.sizes, *self.objectives, *(job.id.task for job in own)}
                raise UserError(f"--only {pattern} matches no job of the study. {suggest(pattern, known)}")
            selected.update(job.id for job in named if not job.inapplicable)
        for job in reversed(own):
            if job.id in selected:
                selected.update(job.needs)
                tuned.update(self.tuned_first(job.cell))
        return selected | {job.id for job in self.jobs.values() if job.trial_of in tuned}

    @cached_property
    def _cells_by_place(self) -> dict[tuple[str, str, int], Cell]:
        return {(cell.scale, cell.objective, cell.seed): cell for cell in self.cells}


def build_study(spec: StudySpec, choices: Choices) -> Study:
    searches = with_effort_of(spec.searches, choices.tuned)
    trials = []
    for objective, search in searches.items():
        if objective in choices.tuned:
            points: Sequence[Point] = [trial.values for trial in choices.tuned[objective].trials]
        else:
            points = choices.points.get(objective) or points_of(search.grid)
        trials += trial_cells(spec, searches, objective, points)
    cells = cells_of(spec, choices.tuned, choices.saved)
    refuse_namesakes([cell.name for cell in cells])
    return Study(
        spec=spec,
        config=spec.config,
        folder=spec.folder,
        evaluations=spec.evaluations,
        cells=tuple(cells),
        trials=tuple(trials),
        searches=searches,
        choices=choices.tuned,
    )


def _in_order(jobs: Sequence[JobSpec]) -> dict[JobId, JobSpec]:
    """Keep the order of `jobs`, except that each comes after those that it needs."""
    by_id, ordered = {job.id: job for job in jobs}, dict[JobId, JobSpec]()

    def add(job: JobSpec) -> None:
        if job.id not in ordered:
            for needed in job.needs:
                add(by_id[needed])
            ordered[job.id] = job

    for job in jobs:
        add(job)
    return ordered
