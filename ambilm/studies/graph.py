"""The plan: from a study's spec and its choices to its runs and jobs. Nothing here touches a disk."""

import fnmatch
import hashlib
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from ambilm.cluster.job import JobId
from ambilm.errors import UserError, suggest
from ambilm.records.run import RunRecord
from ambilm.runs.saved import SavedWork
from ambilm.studies.cells import cells_of, trial_cells
from ambilm.studies.controls import CONTROL, CONTROLS, controls_of
from ambilm.studies.job_record import TUNE
from ambilm.studies.kinds.base import KINDS, JobSpec
from ambilm.studies.runs import StudyRuns
from ambilm.studies.spec import StudySpec, refuse_namesakes
from ambilm.studies.tuning.choices import Choice
from ambilm.studies.tuning.grid import Point
from ambilm.studies.tuning.tuner import Tuner


@dataclass(frozen=True)
class Choices:
    """What a study has decided that its file leaves open. The default is a study that has not begun."""

    tuned: Mapping[str, Choice] = field(default_factory=dict)
    """The recorded choices, by the label of their search, whether or not the file still leads to them."""
    saved: Mapping[str, SavedWork] = field(default_factory=dict)
    """The checkpoints of each run. With `budgets` they decide which run a larger one forks from."""
    earlier: Mapping[str, RunRecord] = field(default_factory=dict)
    """The stored settings of the runs and trials that began under release 0.1.0, by name."""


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

        def wave(job: JobSpec) -> float:
            return len(self.tuned_first(job.cell)) if job.trial_of else math.inf

        return _in_order(sorted(listed, key=wave))

    def with_trials(self, widened: Mapping[str, Sequence[Point]]) -> "Study":
        """Return the study with the trials of each search, which are its grid's unless it was `widened`."""
        trials = []
        for label, search in self.searches.items():
            points = widened.get(label) or search.first_points()
            if label in self.choices:
                points = [trial.values for trial in self.choices[label].trials]
            trials += trial_cells(self.spec, label, search, points)
        return replace(self, trials=tuple(trials))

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

        The pattern `tune` stands for all the trials, and `controls` for all the controls.
        """
        own = [job for job in self.jobs.values() if not job.trial_of]
        selected, tuned = set[JobId](), set[str]()
        for pattern in patterns:
            if pattern == TUNE.task and self.searches:
                tuned.update(self.searches)
                continue
            named = [job for job in own if fnmatch.filter(job.names(), pattern)]
            if not pattern.startswith((CONTROLS, CONTROL)):
                named = [job for job in named if not job.is_optional]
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
    tuner = Tuner(spec.config, spec.layers, choices.tuned, choices.earlier)
    cells = cells_of(spec, tuner, choices.saved, choices.earlier.keys())
    if not choices.earlier:
        tuner.require_use_of_everything(cell.tuning for cell in cells)
    controls = controls_of(cells, spec.evaluations)
    study = Study(
        spec=spec,
        config=spec.config,
        folder=spec.folder,
        evaluations=spec.evaluations,
        cells=tuple(cells),
        trials=(),
        controls=tuple(controls),
        searches=tuner.searches(),
        choices=tuner.choices,
        earlier=frozenset(choices.earlier),
    ).with_trials({})
    refuse_namesakes([cell.name for cell in (*study.trials, *cells, *controls)])
    return study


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
