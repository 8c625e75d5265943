"""Refusing the edits to a study's file that would pass off existing work as something else."""

import re
from collections.abc import Sequence
from pathlib import Path

from ambilm.changes import Change, MayChange, forbidden_changes
from ambilm.errors import UserError, without_secrets
from ambilm.evaluation.provenance import fingerprint
from ambilm.pipelines.corpus.corpus import Corpus
from ambilm.records.corpus_id import CorpusId
from ambilm.records.run import RunRecord
from ambilm.runs.checkpoints import last_saved
from ambilm.runs.config import BUDGETS, TrainConfig
from ambilm.settings import read_yaml
from ambilm.studies.cells import Cell
from ambilm.studies.evaluations import STEP, stored_entry
from ambilm.studies.job import TRAIN
from ambilm.studies.study import Study


def refuse_changes(study: Study, cell: Cell, task: str) -> None:
    """Refuse a job whose existing results came from other settings than the study file now gives."""
    job = study.job(cell, task)
    if not job.settings_file.is_file():
        return
    if task == TRAIN:
        changes = _training_changes(study, cell, RunRecord.read(job.settings_file))
        fix = "give the changed size or objective a new label"
    else:
        changes, fix = _evaluation_changes(study, cell, task), "give the evaluation a new label"
    if changes:
        if cell.trial_of:
            folders = ", ".join(
                each.name for each in study.cells if each.trial_of == cell.trial_of and each.run.exists()
            )
            fix = f"to tune it anew remove these from {study.folder}: {folders}"
        details = without_secrets(
            ", ".join(f"{key}={before!r} (now {now!r})" for key, before, now in changes)
        )
        raise UserError(f"{job.name} ran with {details}. Change the study back, or {fix}.")


def _training_changes(study: Study, cell: Cell, stored: RunRecord) -> list[Change]:
    """A budget may grow, and a corpus may move."""
    allowed = {"fork_from"}  # `submit` works it out from the rest
    if stored.fork_from:
        allowed.add("init_from")
    if cell.is_ending and study.matched_budget(cell):  # `submit` works that out too, and `match` covers it
        allowed.add("optimizer.decay")
    record = last_saved(cell.run)
    before = TrainConfig.parse(stored.values["train"], str(study.job(cell).settings_file))
    seq_len = (record and record.seq_len) or study.config.assume.seq_len
    if study.matched_budget(cell) or cell.config.train.total_steps(seq_len) >= before.total_steps(seq_len):
        allowed |= {f"train.{key}" for key in BUDGETS}
    if cell.trial_of and not study.matched_budget(cell):  # a stretched schedule is no fair trial
        allowed = {"fork_from"}
    changes = [
        c for c in forbidden_changes(stored.values, cell.config, MayChange.ALWAYS) if c.key not in allowed
    ]
    moved = [each for each in changes if re.fullmatch(r"data\.sources\[\d+\]\.path", each.key)]
    if record and record.data and all(_may_be_among(each.now, record.data) for each in moved):
        changes = [each for each in changes if each not in moved]
    match = Change("match", stored.tracking.tags.get("matched_to"), study.matched_budget(cell))
    same = match.before == match.now or (study.matched_budget_grew(cell, match.before) and not cell.trial_of)
    return changes if same else [*changes, match]


def _may_be_among(location: str, identity: Sequence[CorpusId]) -> bool:
    """A report needs no corpus, and `submit` has opened it already."""
    try:
        return Corpus.open(location).is_among(identity)
    except UserError:
        return True


def _evaluation_changes(study: Study, cell: Cell, label: str) -> list[Change]:
    """Input files may move, since a result's provenance has their content."""
    now, file = study.evaluations[label], study.job(cell, label).settings_file
    if "method" not in (stored := read_yaml(file)):
        raise UserError(f"{file} is damaged: it has no `method`. Restore it, or remove it.")
    if stored["method"] != now.method:
        return [Change("method", stored["method"], now.method)]
    before = stored_entry(file, stored)
    values = before.config.model_dump(mode="json")
    if (second := study.second_run(cell, label)) and Path(before.second_model() or "").name == second.name:
        values[str(now.config.second_model_key)] = now.second_model()  # the job was given that run's folder
    record = last_saved(cell.run)
    result = cell.run.evaluation(label, stored.get(STEP, record.step)) if record else None
    by_content = result and result.provenance.by_content
    for key, path in now.config.input_locations().items():
        if (old := values.get(key)) and old != path and fingerprint(now.config, key):
            # Without provenance, only a file that has kept its name and left its old place counts as moved.
            moved = Path(old).name == Path(path).name and not Path(old).exists()
            values[key] = path if by_content or moved else old
    return forbidden_changes(values, now.config, MayChange.ALWAYS)


def refuse_new_budget(study: Study, cell: Cell) -> None:
    """For a run that is under way, which would otherwise end at the budget that it was given."""
    job, train = study.job(cell), cell.config.train
    stored = RunRecord.read(job.settings_file)
    was, now = stored.tracking.tags.get("matched_to"), study.matched_budget(cell)
    if was != now or (not now and (stored.train.steps, stored.train.tokens) != (train.steps, train.tokens)):
        raise UserError(f"{job.name} is under way with a smaller budget. Let it finish, or cancel the study.")


def refuse_orphans(study: Study, cell: Cell, task: str) -> None:
    """Refuse a job whose results came from a run that has since been removed, and would be retrained."""
    if task == TRAIN and not cell.is_ending:  # a smaller budget may have been added since
        return
    for source in study.prerequisites(cell, task):
        if not source.run.exists():
            made = cell.run.path if task == TRAIN else f"its result in {cell.run.path / 'evaluations'}"
            name = study.job(cell, task).name
            raise UserError(f"{name} came from {source.run_name}, which is gone. Remove {made} too.")
