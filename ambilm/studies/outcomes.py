"""What a study's runs have finished, and whether each result is what the study file now asks for."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path

from ambilm.errors import UserError
from ambilm.evaluation.provenance import wanted_by
from ambilm.records.provenance import Wanted
from ambilm.records.result import Result
from ambilm.records.run import RunRecord
from ambilm.runs.checkpoints import (
    Checkpoint,
    CheckpointRecord,
    Counters,
    DamagedCheckpoint,
    checkpoint_path,
    complete_checkpoints,
    last_saved,
)
from ambilm.studies.cells import Cell
from ambilm.studies.study import Study


@dataclass(frozen=True)
class Outcome:
    """A run that has reached the end of its budget in the study."""

    record: CheckpointRecord
    """Of its last checkpoint, which may have been deleted since."""
    has_weights: bool
    can_resume: bool
    """Whether an earlier checkpoint could make those weights again."""
    damage: str | None
    """What is wrong with that checkpoint, if it is there and cannot be used."""
    results: dict[str, Result]
    """By label, those that stand."""
    stale: dict[str, str]
    """By label, why a stored result does not."""
    unkept: set[str]
    """The evaluations along training whose checkpoint it does not have."""


def outcomes(study: Study) -> dict[str, Outcome]:
    """By the names of the runs that have finished. Each input file is read once."""

    @cache
    def wanted(label: str, second_run: str | None) -> Wanted:
        config = study.evaluations[label].config
        second = {str(config.second_model_key): second_run} if second_run else {}
        return wanted_by(config.model_copy(update=second))

    found = {}
    for cell in study.cells:
        if not (record := _final_record(study, cell)):
            continue
        results, stale, unkept = {}, {}, set()
        kept = {each.step: each for each in complete_checkpoints(cell.run)}
        for label, entry in study.evaluations.items():
            step, weights = record.step, record.weights_digest if record.files else None
            if entry.share < 1:
                step = cell.step_at(entry.share, record.fork_step, record.step)
                weights = kept[step].record.weights_digest if step in kept else None
                unkept |= set() if weights else {label}
            if not (entry.share < 1 and study.refusal(cell, label)) and (
                result := cell.run.evaluation(label, step)
            ):
                second = study.second_run(cell, label)
                now = wanted(label, second and str(second.run.path))
                if difference := result.why_stale(now.with_weights(weights)):
                    stale[label] = f"its result was made with {difference.reason}"
                else:
                    results[label] = result
        has_weights, can_resume = record.step in kept, any(each.resumable for each in kept.values())
        damage = None if has_weights else _damage(checkpoint_path(cell.run, record.step))
        found[cell.name] = Outcome(record, has_weights, can_resume, damage, results, stale, unkept)
    return found


def _damage(path: Path) -> str | None:
    """None if it was deleted, with or without its record."""
    try:
        if any(path.glob("*.distcp")):
            Checkpoint.open(path)
    except DamagedCheckpoint as error:
        return str(error)
    return None


def _final_record(study: Study, cell: Cell) -> CheckpointRecord | None:
    """None also if the study now gives the run a larger budget than it finished."""
    record = last_saved(cell.run)
    if not (record and record.finished) and not (record := _record_from_metrics(study, cell)):
        return None
    job = study.job(cell)
    if study.matched_budget(cell):  # its steps were worked out by `submit`
        stored = RunRecord.read(job.settings_file) if job.settings_file.is_file() else None
        grown = stored and study.matched_budget_grew(cell, stored.tracking.tags.get("matched_to"))
        return None if stored and (grown or stored.steps > record.step) else record
    if cell.config.train.tokens and not record.seq_len:
        return record
    return None if cell.config.train.total_steps(record.seq_len or 1) > record.step else record


def _record_from_metrics(study: Study, cell: Cell) -> CheckpointRecord | None:
    """For a run of the first release whose checkpoints were deleted. It kept no record beside them."""
    from ambilm.pipelines.corpus.corpus import Corpus

    run = cell.run
    if not (run.exists() and run.has_results()) or run.saved_file.exists():
        return None
    settings, line = run.record(), next(run.metrics_backwards(), {})
    if (step := line.get("step")) != settings.steps or not any(run.results.glob(f"*-{step}.json")):
        return None
    try:
        corpus = Corpus.open(cell.config.data.sources[0].path)
    except UserError as error:
        raise UserError(
            f"{cell.name} has no checkpoint, so only its corpus can tell its size. {error}"
        ) from None
    return CheckpointRecord(
        step=settings.steps,
        seq_len=corpus.seq_len,
        config=settings,
        counters=Counters(tokens=line["tokens"], flops=line["flops"]),
        model=cell.config.model_spec(corpus.vocabulary.size, corpus.seq_len).model_dump(),
    )
