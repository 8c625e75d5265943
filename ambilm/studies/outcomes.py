"""What a run has finished, and whether each of its results is what the study's file now asks for."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from ambilm.records.provenance import Wanted
from ambilm.records.result import Result
from ambilm.runs.checkpoints import CheckpointRecord, checkpoint_path
from ambilm.studies.cells import Cell
from ambilm.studies.evaluations import Entry
from ambilm.studies.job_record import MatchedBudget
from ambilm.studies.state import Snapshot


@dataclass(frozen=True)
class Outcome:
    """A run that has reached the end of its budget in the study."""

    record: CheckpointRecord
    """The record of its last checkpoint, which may have been deleted since."""
    has_weights: bool
    can_resume: bool
    """Whether an earlier checkpoint could make those weights again."""
    damage: str | None
    """What is wrong with its last checkpoint, if that is there and cannot be used."""
    results: dict[str, Result]
    """The results that stand, by label."""
    outdated: dict[str, str]
    """What is wrong with those of its `results` whose scorer has since been corrected, by label."""
    stale: dict[str, str]
    """Why each of its other results does not stand, by label."""
    unkept: set[str]
    """The labels of the evaluations along training whose checkpoint it does not have."""

    def can_score(self, entry: Entry) -> bool:
        """Tell whether it has the weights that an evaluation scores."""
        return self.has_weights if entry.share == 1 else entry.label not in self.unkept


def outcome_of(
    cell: Cell, entries: Mapping[str, Entry], second_runs: Mapping[str, Cell | None], snapshot: Snapshot
) -> Outcome | None:
    """Judge a run and its results. None means that it has yet to reach the budget that it has now."""
    run = snapshot.run(cell.name)
    record = run.finished
    if record is None or _has_grown(cell, record, snapshot):
        return None
    results, outdated, stale, unkept = {}, {}, {}, set()
    for label, entry in entries.items():
        step, weights = record.step, record.weights_digest if record.files else None
        if entry.share < 1:
            if cell.refusal(entry):
                continue
            step = cell.step_at(entry.share, record.fork_step, record.step)
            checkpoint = run.work.checkpoint_at(step)
            weights = checkpoint.record.weights_digest if checkpoint else None
            if checkpoint is None:
                unkept.add(label)
        result = run.results.get((label, step))
        if result is None:
            continue
        difference = result.why_stale(
            wanted_of(entry, second_runs.get(label), snapshot).with_weights(weights)
        )
        if difference and difference.reason != result.outdated:
            stale[label] = f"its result was made with {difference.reason}"
            continue
        results[label] = result
        if result.outdated:
            outdated[label] = f"its result was made with {result.outdated}"
    return Outcome(
        record=record,
        has_weights=run.work.checkpoint_at(record.step) is not None,
        can_resume=any(each.resumable for each in run.work.checkpoints),
        damage=run.work.damage.get(checkpoint_path(cell.run, record.step).name),
        results=results,
        outdated=outdated,
        stale=stale,
        unkept=unkept,
    )


def wanted_of(entry: Entry, second_run: Cell | None, snapshot: Snapshot) -> Wanted:
    """Describe the result that an evaluation would give now, but for the weights that it scores."""
    wanted = snapshot.lookups.wanted(entry, without_second_model=second_run is not None)
    if second_run is None:
        return wanted
    saved = snapshot.run(second_run.name).saved
    second = {str(entry.config.second_model_key): saved.weights_digest if saved else None}
    provenance = replace(wanted.provenance, inputs={**wanted.provenance.inputs, **second})
    return replace(wanted, provenance=provenance)


def steps_wanted(cell: Cell, snapshot: Snapshot) -> int | None:
    """Find the number of steps that the study's file now gives a run, if that is known without the data.

    A budget that is matched in FLOPs is known once the run has been submitted with it.
    """
    if cell.matched:
        budgets = snapshot.job(cell.training).record.budgets
        return next((each.steps for each in reversed(budgets) if each.matched == cell.matched), None)
    if not cell.config.train.tokens:
        return cell.config.train.steps
    run = snapshot.run(cell.name)
    records = [run.finished, *(version.record for version in run.work.versions())]
    seq_len = next((record.seq_len for record in records if record and record.seq_len), None)
    return cell.config.train.total_steps(seq_len) if seq_len else None


def matched_budget_at(cell: Cell, steps: int | None, snapshot: Snapshot) -> MatchedBudget | None:
    """Find the matched budget that gave a run this number of steps, or else its latest."""
    budgets = snapshot.job(cell.training).record.budgets
    for budget in reversed(budgets):
        if budget.steps == steps:
            return budget.matched
    return budgets[-1].matched if budgets else None


def _has_grown(cell: Cell, finished: CheckpointRecord, snapshot: Snapshot) -> bool:
    steps = steps_wanted(cell, snapshot)
    if steps is not None:
        return steps > finished.step
    return cell.matched is not None and cell.matched.exceeds(matched_budget_at(cell, finished.step, snapshot))
