"""The difference between a study's plan and its snapshot. `status` prints it, and `submit` applies it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Literal

from ambilm.cluster.backlog import FEEDER
from ambilm.cluster.job import JobId
from ambilm.errors import UserError
from ambilm.records.provenance import Wanted
from ambilm.studies.cells import Cell
from ambilm.studies.controls import CONTROLS
from ambilm.studies.graph import Choices, Study, build_study
from ambilm.studies.job_record import TUNE
from ambilm.studies.kinds.base import Facts, JobSpec, Output
from ambilm.studies.outcomes import Outcome, outcome_of, wanted_of
from ambilm.studies.runs import StudyRuns
from ambilm.studies.spec import StudySpec
from ambilm.studies.state import JobState, Snapshot
from ambilm.studies.tuning.trials import Tuning, review_trials

State = Literal[
    "new",
    "waiting",
    "held",
    "running",
    "done",
    "stale",
    "outdated",
    "changed",
    "failed",
    "stopped",
    "blocked",
    "not applicable",
    "unknown",
]
ACTIVE = frozenset({"waiting", "held", "running"})
FINISHED = frozenset({"done", "outdated", "not applicable"})
"""The states of the jobs that a finished study has."""
_BROKEN = frozenset({"failed", "stopped", "blocked"})


class Action(Enum):
    """What `submit` does about a job."""

    KEEP = auto()
    START = auto()
    RESTORE = auto()
    """It puts the job's run back as it was under an earlier budget."""
    REFUSE = auto()
    """It starts nothing at all, and gives the job's `refusal`."""


@dataclass(frozen=True)
class JobDiff:
    """Where one job stands, and what is to be done about it."""

    state: State
    reason: str | None = None
    """Text for the user: the first real error, why it waits, or why it does not apply."""
    action: Action = Action.KEEP
    refusal: str | None = None
    cancelled: bool = False
    deferred: bool = False
    """Whether it is waiting for the trials, and so has been given nothing yet."""

    @property
    def under_way(self) -> bool:
        return self.state in ACTIVE and not self.deferred


@dataclass(frozen=True)
class StudyDiff:
    """A study with the choices that it has made, its snapshot, and the difference between the two."""

    study: Study
    snapshot: Snapshot
    outcomes: Mapping[str, Outcome]
    """The runs, trials and controls that have finished, by name."""
    tuning: Tuning
    jobs: Mapping[JobId, JobDiff]
    """In the order of `study.jobs`."""

    def to(self, action: Action) -> list[JobSpec]:
        """List the jobs that call for this action."""
        return [self.study.jobs[job] for job, diff in self.jobs.items() if diff.action is action]

    def wanted(self, cell: Cell, label: str) -> Wanted:
        """Describe the result that an evaluation of a run would give now, but for the run's weights."""
        entry = self.study.evaluations_of(cell)[label]
        return wanted_of(entry, self.study.second_run(cell, label), self.snapshot)

    def require_unchanged(self) -> None:
        """Refuse to report finished work that is not what the study's file now asks for."""
        for job, diff in self.jobs.items():
            is_reported = job.run in self.outcomes or diff.action is Action.RESTORE
            if diff.state == "changed" and is_reported and not self.study.jobs[job].trial_of:
                raise UserError(f"{self.study.files(job).name} {diff.reason}")
        first_on_corpus: dict[object, Cell] = {}
        for cell in (*self.study.cells, *self.study.controls):
            outcome = self.outcomes.get(cell.name)
            if outcome is None:
                continue
            for label, reason in outcome.stale.items():
                stale = f"The evaluation '{label}' of {cell.name} is stale: {reason}."
                raise UserError(f"{stale} Submit the study again.")
            if outcome.record.data:
                first = first_on_corpus.setdefault(cell.config.data.sources, cell)
                if self.outcomes[first.name].record.data != outcome.record.data:
                    both = f"{first.name} and {cell.name}"
                    raise UserError(f"{both} were trained on different preparations of one corpus.")


def difference(spec: StudySpec, snapshot: Snapshot) -> StudyDiff:
    """Compare what a study asks for with what it has."""
    saved = {name: run.work for name, run in snapshot.runs.items()}
    study = build_study(spec, Choices(snapshot.choices, saved, snapshot.begun_earlier()))
    for cell in study.cells:
        error = spec.layers.unsuited.get((cell.size, cell.objective))
        if error and not cell.earlier_rules:
            raise UserError(f"In the run {cell.name}: {error}")
    tuning = review_trials(study, snapshot)
    study = study.with_trials(tuning.points)
    facts = Facts(study, snapshot, _outcomes(study, snapshot))

    jobs: dict[JobId, JobDiff] = {}
    broken_trials: dict[str, str] = {}
    for job in study.jobs.values():
        diff = jobs[job.id] = _compare(job, facts, tuning, jobs, {**broken_trials, **tuning.obstacles})
        if job.trial_of and diff.state in _BROKEN:
            broken_trials.setdefault(job.trial_of, f"needs {job.id.run}")
    return StudyDiff(study, snapshot, facts.outcomes, tuning, jobs)


def _outcomes(study: Study, snapshot: Snapshot) -> dict[str, Outcome]:
    outcomes = {}
    for cell in (*study.trials, *study.cells, *study.controls):
        entries = study.evaluations_of(cell)
        second_runs = {label: study.second_run(cell, label) for label in entries}
        outcome = outcome_of(cell, entries, second_runs, snapshot)
        if outcome:
            outcomes[cell.name] = outcome
    return outcomes


def _compare(
    job: JobSpec, facts: Facts, tuning: Tuning, earlier: Mapping[JobId, JobDiff], obstacles: Mapping[str, str]
) -> JobDiff:
    """Judge one job. `earlier` has those that it needs, and `obstacles` why some trials cannot choose."""
    has_diverged = job.id.run in tuning.diverged
    if has_diverged and not job.trains:
        return JobDiff("not applicable", "diverged")
    if job.inapplicable:
        return JobDiff("not applicable", job.inapplicable)
    choice = facts.study.choices.get(job.trial_of or "")
    if choice and not has_diverged:  # the choice stands, even if the trials' folders have been removed
        return JobDiff("done", "chosen" if job.id.run == choice.run else None)
    if choice:
        return JobDiff("done", "diverged")

    # A trial that has diverged has done its part.
    output = Output("done", "diverged") if has_diverged else job.output(facts)
    if output.state == "impossible":
        return JobDiff("not applicable", output.reason)
    submission = _submission(job.id, facts)
    diff = _with_output(submission, output)

    # The output of a run that is about to be put back is not the one that this job will be judged by.
    awaits_restoring = not job.trains and any(earlier[need].action is Action.RESTORE for need in job.needs)
    if submission.under_way or (output.state != "missing" and not awaits_restoring):
        conflict = job.conflict(facts, submission.under_way)
        if conflict:
            diff = replace(diff, action=Action.REFUSE, refusal=conflict.message)
            is_shown = conflict.is_edit and not diff.under_way
            return replace(diff, state="changed", reason=conflict.message) if is_shown else diff
    if output.state == "set aside" and diff.state not in (*ACTIVE, "unknown"):
        return JobDiff("changed", f"{output.reason}. `ambilm submit` puts that run back.", Action.RESTORE)

    if job.is_optional and diff.state == "new":
        reason = f"Its runs began under release 0.1.0. `ambilm submit --only {CONTROLS}` makes it."
        return JobDiff("not applicable", reason, Action.START)

    for needed in job.needs:
        if earlier[needed].state in _BROKEN and diff.state in ("new", "waiting", "stopped", "unknown"):
            diff = replace(diff, state="blocked", reason=f"needs {needed.run}", deferred=False)
    for search in sorted(facts.study.tuned_first(job.cell) & obstacles.keys()):
        if diff.state in ("new", "stopped") and not diff.cancelled:
            diff = replace(diff, state="blocked", reason=obstacles[search])
    return replace(diff, action=_action(job, diff, [earlier[needed].action for needed in job.needs]))


def _with_output(submission: JobDiff, output: Output) -> JobDiff:
    """What is on disk comes before what the queue and the log say."""
    if output.state == "done":
        return JobDiff("done", output.reason)
    if output.state == "stale" and submission.state in ("new", "stopped"):
        return JobDiff("stale", output.reason)
    if output.state == "outdated" and submission.state in ("new", "stopped"):
        return JobDiff("outdated", output.reason)
    if output.state == "damaged" and submission.state == "new":
        return JobDiff("failed", output.reason)
    return submission


def _action(job: JobSpec, diff: JobDiff, of_needs: list[Action]) -> Action:
    if Action.RESTORE in of_needs:  # what it lacks is known only once that run is back
        return Action.KEEP
    if Action.START in of_needs and not job.trains:  # it is of weights that more training will replace
        return Action.START
    return Action.KEEP if diff.under_way or diff.state == "done" else Action.START


def _submission(job: JobId, facts: Facts) -> JobDiff:
    """Say where a job's latest submission stands, whatever it has made."""
    snapshot = facts.snapshot
    state = snapshot.job(job)
    record = state.record
    if job in snapshot.backlog:
        if _is_fed(snapshot):
            return JobDiff("waiting", "for room in the queue")
        return JobDiff("stopped", "never queued")
    if record.deferred:
        return _deferred(state, snapshot)
    if not record.is_submitted:
        return JobDiff("new")
    if record.slurm_id:
        # Away from the cluster, the log is all there is.
        if snapshot.slurm == "failed" or (snapshot.slurm == "absent" and not state.attempts):
            return JobDiff("unknown", "SLURM cannot be asked")
        if state.queued and state.queued.held:
            release = f"`scontrol release {record.slurm_id}` lets it start"
            return JobDiff("held", f"{state.queued.reason}: {release}")
        if state.queued and state.queued.state == "PENDING":
            return JobDiff("waiting", "requeued" if state.attempts else state.queued.reason)
        if state.in_queue:
            return JobDiff("running")
    elif record.is_run_by(snapshot.submitter) and not state.attempts:
        return JobDiff("running" if state.has_log else "waiting")
    return _ended(state, facts.study, job)


def _is_fed(snapshot: Snapshot) -> bool:
    """Tell whether some job will queue the backlog. If SLURM does not say, one is assumed to."""
    return snapshot.slurm != "answered" or snapshot.job(FEEDER).in_queue or snapshot.job(TUNE).in_queue


def _deferred(state: JobState, snapshot: Snapshot) -> JobDiff:
    """A job that follows the trials is started by a local `submit`, or else by the job TUNE."""
    if state.record.cancelled:
        return JobDiff("stopped", "cancelled", cancelled=True)
    tuner = snapshot.job(TUNE)
    if state.record.host:
        will_start = state.record.is_run_by(snapshot.submitter)
    else:
        tuner_is_due = TUNE in snapshot.backlog and _is_fed(snapshot)
        will_start = snapshot.slurm != "answered" or tuner.in_queue or tuner_is_due
    if will_start:
        return JobDiff("waiting", "for the trials", deferred=True)
    if not state.record.host and tuner.exit_code:
        cause = tuner.ending.reason if tuner.ending else f"exit code {tuner.exit_code}"
        return JobDiff("failed", f"after the trials: {cause}")
    return JobDiff("stopped", "never started")


def _ended(state: JobState, study: StudyRuns, job: JobId) -> JobDiff:
    slurm_state = state.queued.state if state.queued else None
    if state.exit_code == 0:  # its output has since been removed or outdated, or its budget has grown
        return JobDiff("new")
    if state.record.cancelled or slurm_state == "CANCELLED":
        return JobDiff("stopped", "cancelled", cancelled=True)
    if state.ending:
        ending = state.ending
        return JobDiff("failed" if ending.failed else "stopped", ending.reason, cancelled=ending.cancelled)
    if slurm_state is None:
        return JobDiff("stopped", "never started")
    question = f"Can the nodes write to {study.files(job).log.parent}?"
    return JobDiff("failed", f"SLURM says {slurm_state}, and there is no log. {question}")
