"""The snapshot: what a study's folder and SLURM's queue hold, each read once."""

import os
import socket
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any, Literal

from ambilm.cluster import backlog, slurm
from ambilm.cluster.backlog import FEEDER
from ambilm.cluster.ending import Ending, explain_ending, last_attempt_in
from ambilm.cluster.job import Attempt, JobId
from ambilm.errors import UserError
from ambilm.evaluation.provenance import wanted_by
from ambilm.io.locks import Holder
from ambilm.io.progress import say
from ambilm.models.config import ModelConfig
from ambilm.pipelines.corpus.corpus import Corpus
from ambilm.records import migrate
from ambilm.records.provenance import Wanted
from ambilm.records.result import Result
from ambilm.records.run import RunRecord
from ambilm.runs.checkpoints import CheckpointRecord
from ambilm.runs.folder import Run
from ambilm.runs.saved import SavedWork
from ambilm.studies.cells import Cell
from ambilm.studies.controls import CONTROL
from ambilm.studies.evaluations import Entry
from ambilm.studies.job_record import TRAIN, TUNE, JobRecord, recorded_jobs, submitter
from ambilm.studies.runs import StudyRuns
from ambilm.studies.spec import StudySpec
from ambilm.studies.tuning.choices import Choice, read_choices
from ambilm.studies.tuning.grid import TRIAL

_LINES_FOR_PACE = 20


@dataclass(frozen=True)
class RunState:
    """What one run's folder holds. The default is a run that has not begun."""

    work: SavedWork = field(default_factory=SavedWork)
    finished: CheckpointRecord | None = None
    """The record of its last checkpoint, if that ended the budget which it had then."""
    results: Mapping[tuple[str, int], Result] = field(default_factory=dict)
    """The headers of its results, by label and step. Their item scores stay on disk."""
    recent: tuple[Mapping[str, Any], ...] = ()
    """For a trial or an unfinished run, its latest lines of metrics, with the last one first."""

    @property
    def exists(self) -> bool:
        return self.work.config is not None

    @property
    def saved(self) -> CheckpointRecord | None:
        return self.work.last


@dataclass(frozen=True)
class JobState:
    """What is known of one job. The default is a job that was never submitted."""

    record: JobRecord = field(default_factory=JobRecord)
    queued: slurm.Queued | None = None
    """What SLURM says of it, unless SLURM has forgotten it."""
    attempts: tuple[Attempt, ...] = ()
    """The attempts that have ended since it was submitted."""
    has_log: bool = False
    ending: Ending | None = None
    """What its log says, if it has one, has not succeeded and is not in the queue."""

    @property
    def exit_code(self) -> int | None:
        return self.attempts[-1].exit_code if self.attempts else None

    @property
    def in_queue(self) -> bool:
        return self.queued is not None and not self.queued.ended


class Lookups:
    """Facts that are costly or seldom needed. Each is read when it is first asked for, and only then."""

    def __init__(self) -> None:
        self.exists: Callable[[Path], bool] = cache(Path.exists)
        self.corpus: Callable[[str], Corpus | None] = cache(_corpus_if_readable)
        self._wanted: dict[tuple[str, str], Wanted] = {}

    def wanted(self, entry: Entry, without_second_model: bool) -> Wanted:
        """Describe the result that an evaluation would give now, which takes reading its input files."""
        config = entry.config
        if without_second_model:
            config = config.model_copy(update={str(config.second_model_key): None})
        key = entry.method, config.model_dump_json(exclude={"name"})
        if key not in self._wanted:
            self._wanted[key] = wanted_by(config)
        return self._wanted[key]


@dataclass(frozen=True)
class Snapshot:
    """The state of a study at one moment. The default is that of an empty folder."""

    choices: Mapping[str, Choice] = field(default_factory=dict)
    """The recorded choices by search, whether or not the study's file still leads to them."""
    runs: Mapping[str, RunState] = field(default_factory=dict)
    jobs: Mapping[JobId, JobState] = field(default_factory=dict)
    backlog: frozenset[JobId] = frozenset()
    """The jobs that wait for room in the queue."""
    slurm: Literal["answered", "failed", "absent"] = "answered"
    submitter: Holder | None = None
    """Another process that is running the study's jobs without SLURM."""
    lookups: Lookups = field(default_factory=Lookups, compare=False)

    def run(self, name: str) -> RunState:
        return self.runs.get(name) or RunState()

    def job(self, job: JobId) -> JobState:
        return self.jobs.get(job) or JobState()

    def begun_earlier(self) -> dict[str, RunRecord]:
        """Find the stored settings of the runs that release 0.1.0 began, or left in the queue, by name."""
        begun = {}
        for job, state in self.jobs.items():
            record = state.record
            if job.task != TRAIN or not record.earlier_rules or record.settings is None:
                continue
            is_queued = state.in_queue or job in self.backlog
            if self.slurm != "answered" and record.slurm_id:
                is_queued |= not state.attempts
            if self.run(job.run).exists or (is_queued and not record.cancelled):
                begun[job.run] = RunRecord.of(record.settings)
        return begun


def read_snapshot(study: StudyRuns, queue: bool = True) -> Snapshot:
    """Read a study's state. Without `queue`, SLURM is not asked, and its jobs are judged by their logs.

    The backlog is read first, then the queue, then the results. A job that moves on in between is still seen.
    """
    spec = study.spec
    waiting = backlog.waiting(spec.folder)
    records = {job: JobRecord.read(spec.files(job)) for job in recorded_jobs(spec.folder)}
    answer: Literal["answered", "failed", "absent"] = "answered" if queue else "absent"
    jobs = {job: JobState(record) for job, record in records.items()}
    if queue:
        try:
            jobs = _with_queue(records)
            helpers = [job for job in (FEEDER, TUNE) if job in jobs]
            if waiting and not any(jobs[job].in_queue for job in helpers):  # one may just have been replaced
                jobs |= _with_queue({job: JobRecord.read(spec.files(job)) for job in helpers})
        except slurm.SlurmError as error:
            say(f"warning: {error}")
            answer = "failed" if slurm.available() else "absent"
    holder = submitter(spec.folder)
    if holder == (socket.gethostname(), os.getpid()):
        holder = None  # `submit` is asking, before it starts anything
    jobs = {job: _with_attempts(spec, job, state) for job, state in jobs.items()}
    lookups = Lookups()
    choices = read_choices(spec.folder) if spec.config.tune else {}
    return Snapshot(choices, _read_runs(study, lookups), jobs, frozenset(waiting), answer, holder, lookups)


def _with_queue(records: Mapping[JobId, JobRecord]) -> dict[JobId, JobState]:
    known = slurm.look_up([record.slurm_id for record in records.values() if record.slurm_id])
    jobs = {}
    for job, record in records.items():
        queued = known.get(record.slurm_id or "")
        jobs[job] = JobState(record, queued if queued and queued.is_job(job) else None)
    return jobs


def _with_attempts(spec: StudySpec, job: JobId, state: JobState) -> JobState:
    files = spec.files(job)
    state = replace(
        state, attempts=files.attempts()
    )  # after the queue, so that they have any that just ended
    code = state.exit_code
    if state.in_queue or code == 0:
        return replace(state, has_log=files.log.is_file())
    log = last_attempt_in(files.log)
    if log is None:
        return state
    first_error = Run(spec.folder / job.run).first_error() if job.task == TRAIN else None
    ending = explain_ending(log, state.queued.state if state.queued else "", code, first_error)
    return replace(state, has_log=True, ending=ending)


def _read_runs(study: StudyRuns, lookups: Lookups) -> dict[str, RunState]:
    runs = {}
    for cell in study.cells:
        if cell.run.path.is_dir():
            state = _read_run(cell.run, study.evaluations, is_trial=False)
            runs[cell.name] = state if state.saved else _without_checkpoints(cell, state, lookups)
    if study.controls:  # which of them count depends on the rules that the runs began under
        for path in study.folder.glob(f"{CONTROL}*/"):
            runs.setdefault(path.name, _read_run(Run(path), study.evaluations, is_trial=False))
    if study.trials:  # which of them count depends on their scores, so all are read
        entries = study.evaluations_of(study.trials[0])
        for path in study.folder.glob(f"{TRIAL}*/"):
            runs[path.name] = _read_run(Run(path), entries, is_trial=True)
    return runs


def _read_run(run: Run, entries: Mapping[str, Entry], is_trial: bool) -> RunState:
    work = SavedWork.read(run)
    finished = work.last if work.last and work.last.finished else None
    results = {}
    for file in run.results.glob("*-step-*.json"):
        label, _, step = file.stem.rpartition("-step-")
        if label in entries and step.isdecimal():
            results[label, int(step)] = run.read_result(file)
    recent: tuple[Mapping[str, Any], ...] = ()
    if work.config and (is_trial or not finished or finished.step != work.config.steps):
        recent = tuple(islice(run.metrics_backwards(), _LINES_FOR_PACE))
    return RunState(work, finished, results, recent)


def _without_checkpoints(cell: Cell, state: RunState, lookups: Lookups) -> RunState:
    """A run that kept no record beside its checkpoints may have finished before those were deleted."""
    config = state.work.config
    if not (config and state.recent) or not any(step == config.steps for _, step in state.results):
        return state
    values = migrate.final_checkpoint(config.values, state.recent[0])
    if values is None:
        return state
    location = cell.config.data.sources[0].path
    corpus = lookups.corpus(location)
    if corpus is None:
        raise UserError(
            f"{cell.name} has no checkpoint, so only its corpus can tell its size. {location} cannot be read."
        )
    as_stored = cell.config.model_copy(update={"model": ModelConfig.parse(config.values["model"])})
    model = as_stored.model_spec(corpus.vocabulary.size, corpus.seq_len).model_dump()
    finished = CheckpointRecord.model_validate(values | {"seq_len": corpus.seq_len, "model": model})
    return replace(state, finished=finished)


def _corpus_if_readable(location: str) -> Corpus | None:
    try:
        return Corpus.open(location)
    except UserError:
        return None
