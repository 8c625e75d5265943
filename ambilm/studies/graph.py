"""The plan: from a study's spec and its choices to its runs and jobs. Nothing here touches a disk."""

import fnmatch
import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from ambilm.cluster.job import JobId
from ambilm.errors import UserError, suggest
from ambilm.runs.saved import SavedWork
from ambilm.studies.cells import cells_of, trial_cells
from ambilm.studies.job_record import TUNE
from ambilm.studies.kinds.base import KINDS, JobSpec
from ambilm.studies.runs import StudyRuns
from ambilm.studies.spec import StudySpec, refuse_namesakes
from ambilm.studies.tuning.choices import Choice
from ambilm.studies.tuning.grid import Point, points_of
from ambilm.studies.tuning.search import with_effort_of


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
class Study(StudyRuns):
    """The runs and jobs that a study asks for."""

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

    def digest(self, job: JobId) -> str:
        spec = self.jobs[job]
        inputs = [spec.role, spec.inputs(), [self.digest(needed) for needed in spec.needs]]
        return hashlib.sha256(json.dumps(inputs, sort_keys=True).encode()).hexdigest()[:32]

    def is_settled(self, job: JobSpec) -> bool:
        """Tell whether the settings of a job, and of all that it needs, are final."""
        if not self.tuned_first(job.cell) <= self.choices.keys():
            return False
        return all(self.is_settled(self.jobs[needed]) for needed in job.needs)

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
