"""The output folder, from which a stopped or a larger grid also resumes. Nothing here imports torch."""

import json
import re
import shutil
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ambilm.errors import UserError
from ambilm.finetuning.catalogue import TaskSpec
from ambilm.finetuning.config import Attention, Trial
from ambilm.finetuning.identity import Conflict, Identity, Manifest
from ambilm.finetuning.tasks.base import Predictions, Rows, Task
from ambilm.io.atomic import write_atomically
from ambilm.io.progress import say
from ambilm.records import migrate
from ambilm.records.result import Result
from ambilm.records.stamp import VERSION_KEY, stamp
from ambilm.runs.checkpoints import Checkpoint, DamagedCheckpoint
from ambilm.settings import read_record

FORMAT = 1
"""The format of a trial's record, and of what its checkpoint says about the task."""
_MANIFEST_FORMAT = 2
MODEL = "model"
_MANIFEST = "finetune.json"
_FIX = "Remove it, and run the command again."


def trial_of(values: Mapping[str, Any]) -> Trial:
    return Trial(*(values[axis] for axis in Trial._fields))


@dataclass(frozen=True)
class Folder:
    path: Path
    task: TaskSpec

    @property
    def model(self) -> Path:
        return self.path / MODEL

    @property
    def candidate(self) -> Path:
        """The checkpoint of the trial that is being scored. It becomes `model` if it is the best so far."""
        return self.path / ".candidate"

    @property
    def result_file(self) -> Path:
        return self.path / "result.json"

    def paused(self, trial: Trial) -> list[Path]:
        """The checkpoints of a trial that a signal stopped, oldest first."""
        return sorted(self.path.glob(f"paused-{trial.name}-step-*"))

    def pause_path(self, trial: Trial, step: int) -> Path:
        return self.path / f"paused-{trial.name}-step-{step:09d}"

    def check(self, identity: Identity) -> None:
        """Refuse a folder in which this grid would mix with, or replace, something else."""
        if not (self.path / _MANIFEST).exists():
            if any(not path.name.startswith(".") for path in self.path.glob("*")):
                raise UserError(f"{self.path} is not empty, and holds no fine-tuning. Choose another --out.")
            return
        conflict = self.conflict(identity)
        if conflict:
            raise UserError(f"{self.path} holds trials with {conflict.reason}. Choose another --out.")
        config, left_out = identity.config, []
        given = set(config.trials())
        for trial, record in sorted(self.records().items()):
            may_be_added = record.get("added") and config.most_added_rates
            if (trial._replace(lr=config.lr[0]) if may_be_added else trial) not in given:
                left_out.append(trial)
        if left_out:
            problem = f"{self.path} holds the trial {left_out[0].name}, which this grid leaves out"
            raise UserError(f"{problem}. A grid can only grow: include it, or choose another --out.")

    def conflict(self, identity: Identity) -> Conflict | None:
        """Return the first way in which the trials here differ from those of `identity`."""
        stored = self._manifest_of_trials()
        return identity.conflict(stored) if stored else None

    def beside(self, identity: Identity, suffix: str) -> "Folder":
        """Return the folder next to this one that has the trials of `identity`, or else one with `suffix`."""
        for path in sorted(self.path.parent.iterdir()):
            if re.fullmatch(re.escape(self.path.name) + "-[0-9a-f]{8}", path.name):
                stored = replace(self, path=path)._manifest_of_trials()
                if stored and not identity.conflict(stored):
                    return replace(self, path=path)
        return replace(self, path=self.path.with_name(f"{self.path.name}-{suffix}"))

    def finished_with_other_items(self, identity: Identity) -> Result | None:
        """Return the grid's result if it is finished, and its files were then parsed otherwise than now.

        Such a result stands unless it is outdated, but cannot be worked out again from the predictions.
        """
        if not (self._has_other_items(identity) and self.result_file.is_file() and self.saved_trial()):
            return None
        result = Result.read(self.result_file)
        is_whole = self.records().keys() >= set(identity.config.trials())
        return result if is_whole and not result.outdated else None

    def begin(self, identity: Identity, was_cut_otherwise: bool) -> None:
        """Prepare the folder. With `was_cut_otherwise`, an earlier release cut off options in this data."""
        if self._has_other_items(identity):
            self._set_trials_aside()
        if self.task.kind in ("tagging", "qa"):
            fault = "The causal trials here asked about a word or an answer before they had read it"
            self._set_faulty_trials_aside(["causal"], "at_end", "first-token", fault)
        if was_cut_otherwise:
            fault = "The trials here read long questions without the whole of their options"
            self._set_faulty_trials_aside(["causal", "bidirectional"], "keeps_option", "cut-options", fault)
        _write(self.path / _MANIFEST, _MANIFEST_FORMAT, identity.manifest.model_dump())
        (self.path / "trials").mkdir(exist_ok=True)
        shutil.rmtree(self.candidate, ignore_errors=True)

    def _has_other_items(self, identity: Identity) -> bool:
        stored = self._manifest_of_trials()
        return stored is not None and stored.items != identity.manifest.items

    def _set_trials_aside(self) -> None:
        """Keep trials that read other items out of the ranking. A second call completes a killed one."""
        stored = self._manifest_of_trials()
        assert stored
        earlier = self.path / "earlier" / "-".join(digest[:8] for digest in stored.items)
        while (earlier / "trials").exists():  # these items were set aside once before
            earlier = earlier.with_name(f"{earlier.name}+")
        earlier.mkdir(parents=True, exist_ok=True)
        write_atomically(earlier / _MANIFEST, (self.path / _MANIFEST).read_bytes())
        for pattern in (MODEL, "predictions*.jsonl", self.result_file.name, "paused-*", "trials"):
            for path in self.path.glob(pattern):
                path.rename(earlier / path.name)
        say(
            "warning: this ambilm reads other items from these files than the one that began the grid, so "
            f"the grid starts again. Its earlier trials are in {earlier}."
        )

    def _set_faulty_trials_aside(
        self, attentions: Collection[Attention], correction: str, name: str, fault: str
    ) -> None:
        """Move an earlier release's trials of these `attentions` to `earlier/NAME`, and say their `fault`.

        A checkpoint is such a trial's if its setup lacks the key `correction`.
        """
        paths = []
        for path in (self.model, *self.path.glob("paused-*")):
            tuned = _finetuned(path)
            if tuned and tuned["attention"] in attentions and not tuned["setup"].get(correction):
                paths.append(path)
        for trial, record in self.records().items():
            if trial.attention in attentions and "parts" not in record:
                paths += self.path.glob(f"trials/{trial.name}.*.jsonl")
                # The record goes last, so that a kill loses no file.
                paths.append(self.path / "trials" / f"{trial.name}.json")
        if not paths:
            return
        earlier = self.path / "earlier" / name
        (earlier / "trials").mkdir(parents=True, exist_ok=True)
        for path in (*self.path.glob(self.result_file.name), *self.path.glob("predictions*.jsonl"), *paths):
            path.rename(earlier / path.relative_to(self.path))
        say(f"{fault}, so they run again. The earlier ones are in {earlier}.")

    def _manifest_of_trials(self) -> Manifest | None:
        """Read the manifest, unless no trial has left anything that it describes."""
        file = self.path / _MANIFEST
        has_trials = any(self.path.glob("trials/*.json")) or any(self.path.glob("paused-*"))
        if not (has_trials and file.exists()):
            return None
        stored = read_record(file, _MANIFEST_FORMAT, (), _FIX)
        try:
            return Manifest.model_validate(migrate.finetuning(stored, self.result_file))
        except (ValueError, KeyError):
            raise UserError(f"{file} is damaged: some of its keys are missing. Restore it.") from None

    def records(self) -> dict[Trial, dict[str, Any]]:
        """Read the record of each finished trial."""
        records = map(_read_trial, sorted(self.path.glob("trials/*.json")))
        return {trial_of(record): record for record in records}

    def saved_trial(self) -> Trial | None:
        """Return the trial whose model is here, if one is."""
        tuned = _finetuned(self.model)
        return trial_of(tuned) if tuned else None

    def finish(
        self, trial: Trial, record: Mapping[str, Any], predictions: Mapping[str, Predictions], keep: bool
    ) -> None:
        """Record a trial. With `keep`, the candidate becomes the model."""
        self.result_file.unlink(missing_ok=True)
        for split, lines in predictions.items():
            text = "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines)
            write_atomically(self.path / "trials" / f"{trial.name}.{split}.jsonl", text)
        _write(self.path / "trials" / f"{trial.name}.json", FORMAT, record)
        if keep:
            shutil.rmtree(self.model, ignore_errors=True)
            self.candidate.rename(self.model)
        for path in (self.candidate, *self.paused(trial)):
            shutil.rmtree(path, ignore_errors=True)

    def predicted(self, trial: Trial, split: str, task: Task[Any], items: Rows[Any]) -> list[Any]:
        """Return what a finished trial answered to each of the `items` of a split."""
        file = self.path / "trials" / f"{trial.name}.{split}.jsonl"
        with suppress(FileNotFoundError, ValueError, LookupError, TypeError):
            lines = file.read_bytes().splitlines()
            return [task.answer(rows, json.loads(line)) for rows, line in zip(items, lines, strict=True)]
        raise UserError(
            f"{file} is missing or damaged. Remove {trial.name}.json beside it, to run that trial again."
        )

    def conclude(self, result: Mapping[str, Any], splits: Iterable[str]) -> None:
        """Write the best trial's predictions for each of `splits`, and last of all result.json."""
        best = trial_of(result["best"])
        for split in splits:
            lines = (self.path / "trials" / f"{best.name}.{split}.jsonl").read_bytes()
            write_atomically(self.path / f"predictions{f'-{split}'.removeprefix('-dev')}.jsonl", lines)
        write_atomically(self.result_file, json.dumps(result, indent=2) + "\n")


def _finetuned(checkpoint: Path) -> Mapping[str, Any] | None:
    """Return what a checkpoint says about its trial and task, or None if it is missing or damaged."""
    try:
        return Checkpoint.open(checkpoint).record.finetuned
    except DamagedCheckpoint:
        return None


def _write(file: Path, format: int, values: Mapping[str, Any]) -> None:
    write_atomically(file, json.dumps({**stamp(format), **values}, indent=2) + "\n")


def _read_trial(file: Path) -> dict[str, Any]:
    values = read_record(file, FORMAT, (*Trial._fields, "metrics"), _FIX)
    return {key: value for key, value in values.items() if key not in ("format", VERSION_KEY)}
