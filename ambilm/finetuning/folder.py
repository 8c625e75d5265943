"""The output folder, from which a stopped or a larger grid also resumes. Nothing here imports torch."""

import json
import re
import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ambilm.errors import UserError
from ambilm.finetuning.catalogue import TaskSpec
from ambilm.finetuning.config import Trial
from ambilm.finetuning.identity import Conflict, Identity, Manifest
from ambilm.finetuning.tasks.base import Predictions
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

Outcomes = dict[Trial, dict[str, Any]]
"""Each finished trial's record: at least its `metrics` on dev, and with a test file its `test_metrics`."""


def best_trial(outcomes: Outcomes, task: TaskSpec) -> Trial:
    """The trial with the best headline metric. A tie goes by the settings, not by which ran first."""
    return min(outcomes, key=lambda trial: (task.sort_key(outcomes[trial]["metrics"][task.headline]), trial))


def trial_of(values: Mapping[str, Any]) -> Trial:
    return Trial(*(values[axis] for axis in Trial._fields))


@dataclass(frozen=True)
class Folder:
    path: Path
    task: TaskSpec
    """Its headline metric decides which trial is the best."""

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

    def check(self, identity: Identity, trials: Sequence[Trial]) -> None:
        """Refuse a folder in which this grid would mix with, or replace, something else."""
        if not (self.path / _MANIFEST).exists():
            if any(not path.name.startswith(".") for path in self.path.glob("*")):
                raise UserError(f"{self.path} is not empty, and holds no fine-tuning. Choose another --out.")
            return
        conflict = self.conflict(identity)
        if conflict:
            raise UserError(f"{self.path} holds trials with {conflict.reason}. Choose another --out.")
        left_out = sorted(self.outcomes().keys() - set(trials))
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

    def finished_with_other_items(self, identity: Identity, trials: Sequence[Trial]) -> Result | None:
        """Return the grid's result if it is finished, and its files were then parsed otherwise than now.

        Such a result stands, but cannot be worked out again from the trials' predictions.
        """
        if self._has_other_items(identity) and self.result_file.is_file() and not self.pending(trials):
            return Result.read(self.result_file)
        return None

    def begin(self, identity: Identity) -> None:
        if self._has_other_items(identity):
            self._set_trials_aside()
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

    def outcomes(self) -> Outcomes:
        records = map(_read_trial, sorted(self.path.glob("trials/*.json")))
        return {trial_of(record): record for record in records}

    def pending(self, trials: Sequence[Trial]) -> list[Trial]:
        """The trials that have not run; after those, the best one again if its model is not here."""
        outcomes = self.outcomes()
        if waiting := [trial for trial in trials if trial not in outcomes]:
            return waiting
        try:
            saved = trial_of(Checkpoint.open(self.model).record.finetuned or {})
        except DamagedCheckpoint:
            saved = None
        best = best_trial(outcomes, self.task)
        return [] if saved == best else [best]

    def finish(self, trial: Trial, outcome: dict[str, Any], predictions: dict[str, Predictions]) -> None:
        """Record a trial, and keep the candidate as the model if it is the best so far."""
        self.result_file.unlink(missing_ok=True)
        for split, lines in predictions.items():
            text = "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines)
            write_atomically(self.path / "trials" / f"{trial.name}.{split}.jsonl", text)
        _write(self.path / "trials" / f"{trial.name}.json", FORMAT, {**trial._asdict(), **outcome})
        if best_trial(self.outcomes(), self.task) == trial:
            shutil.rmtree(self.model, ignore_errors=True)
            self.candidate.rename(self.model)
        for path in (self.candidate, *self.paused(trial)):
            shutil.rmtree(path, ignore_errors=True)

    def predicted(self, trial: Trial, split: str, count: int) -> list[Any]:
        """What a finished trial predicted for each of the `count` items of a split."""
        file = self.path / "trials" / f"{trial.name}.{split}.jsonl"
        with suppress(FileNotFoundError, ValueError, LookupError, TypeError):
            if (
                len(found := [json.loads(line)["prediction"] for line in file.read_bytes().splitlines()])
                == count
            ):
                return found
        raise UserError(
            f"{file} is missing or damaged. Remove {trial.name}.json beside it, to run that trial again."
        )

    def conclude(self, result: Mapping[str, Any], splits: Sequence[str]) -> None:
        """Write the best trial's predictions for each of `splits`, and last of all result.json."""
        best = best_trial(self.outcomes(), self.task)
        for split in splits:
            lines = (self.path / "trials" / f"{best.name}.{split}.jsonl").read_bytes()
            write_atomically(self.path / f"predictions{f'-{split}'.removeprefix('-dev')}.jsonl", lines)
        write_atomically(self.result_file, json.dumps(result, indent=2) + "\n")


def _write(file: Path, format: int, values: Mapping[str, Any]) -> None:
    write_atomically(file, json.dumps({**stamp(format), **values}, indent=2) + "\n")


def _read_trial(file: Path) -> dict[str, Any]:
    values = read_record(file, FORMAT, (*Trial._fields, "metrics"), _FIX)
    return {key: value for key, value in values.items() if key not in ("format", VERSION_KEY)}
