"""`status`: a study's difference, with the progress of each run."""

from dataclasses import dataclass, replace
from statistics import median

from ambilm.studies.diff import ACTIVE, State, StudyDiff
from ambilm.studies.graph import Study
from ambilm.studies.state import RunState
from ambilm.studies.study import read_difference


@dataclass(frozen=True)
class JobStatus:
    run: str
    task: str
    state: State
    detail: str | None = None
    """The first real error, why it waits, or why it does not apply."""
    step: int | None = None
    steps: int | None = None
    eta: float | None = None
    """Seconds of training left at the recent pace, without any wait in the queue."""
    slurm_id: str | None = None
    log: str | None = None

    @property
    def active(self) -> bool:
        return self.state in ACTIVE


def status(study: Study) -> list[JobStatus]:
    """List each run's training, and then each evaluation of each run. Any trials come first."""
    return statuses(read_difference(study))


def statuses(diff: StudyDiff) -> list[JobStatus]:
    entries = []
    for job, found in diff.jobs.items():
        state = diff.snapshot.job(job)
        entry = JobStatus(
            run=job.run,
            task=job.task,
            state=found.state,
            detail=found.reason,
            slurm_id=state.record.slurm_id,
            log=str(diff.study.files(job).log) if state.has_log else None,
        )
        if diff.study.jobs[job].trains:
            entry = _with_progress(entry, diff.snapshot.run(job.run))
        entries.append(entry)
    return entries


def _with_progress(entry: JobStatus, run: RunState) -> JobStatus:
    if run.work.config is None:
        return entry
    steps = run.work.config.steps
    if run.finished and (entry.state == "done" or not run.recent):
        return replace(entry, step=run.finished.step, steps=steps)
    latest = run.recent[0] if run.recent else {}
    step = latest.get("step", 0)
    entry = replace(entry, step=step, steps=steps)
    paces = [line["seconds_per_step"] for line in run.recent if "seconds_per_step" in line]
    if paces and entry.state in ("waiting", "running"):
        entry = replace(entry, eta=median(paces) * (steps - step))
    stuck_for = latest.get("steps_at_unigram_loss")
    if stuck_for and entry.state == "running":
        entry = replace(entry, detail=f"at the unigram loss for {stuck_for:,} steps")
    return entry
