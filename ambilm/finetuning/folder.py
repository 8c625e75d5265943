"""The output folder, from which a stopped or a larger grid also resumes. Nothing here imports torch."""

import json
import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ambilm.errors import UserError
from ambilm.finetuning.catalogue import TaskSpec
from ambilm.finetuning.config import Trial
from ambilm.finetuning.tasks.base import Predictions
from ambilm.io.atomic import write_atomically
from ambilm.runs.checkpoints import Checkpoint, DamagedCheckpoint
from ambilm.settings import read_record

FORMAT = 1
MODEL = "model"
_MANIFEST = "finetune.json"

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

    def paused(self, trial: Trial) -> list[Path]:
        """The checkpoints of a trial that a signal stopped, oldest first."""
        return sorted(self.path.glob(f"paused-{trial.name}-step-*"))

    def pause_path(self, trial: Trial, step: int) -> Path:
        return self.path / f"paused-{trial.name}-step-{step:09d}"

    def check(self, identity: Mapping[str, Any], trials: Sequence[Trial]) -> None:
        """Refuse a folder in which this grid would mix with, or replace, something else."""
        if not (self.path / _MANIFEST).exists():
            if any(not path.name.startswith(".") for path in self.path.glob("*")):
                raise UserError(f"{self.path} is not empty, and holds no fine-tuning. Choose another --out.")
            return
        if key := self.conflict(identity):
            before = _read(self.path / _MANIFEST).get(key)
            changes = {"model": "another model", "weights": "another model", "data": "other data"}
            # Only the best trial's model is kept, so the others cannot be scored on a test file afterwards.
            changes["test"] = "scores on another --test file" if before else "no scores on a --test file"
            if key == "test" and not identity[key]:
                changes["test"] = "scores on a --test file, which this command leaves out"
            change = changes.get(key, f"{key}={before}")
            raise UserError(f"{self.path} holds trials with {change}. Choose another --out.")
        if left_out := sorted(self.outcomes().keys() - set(trials)):
            problem = f"{self.path} holds the trial {left_out[0].name}, which this grid leaves out"
            raise UserError(f"{problem}. A grid can only grow: include it, or choose another --out.")

    def conflict(self, identity: Mapping[str, Any]) -> str | None:
        """The first key of `identity` that the trials here do not share."""
        if not ((self.path / _MANIFEST).exists() and (self.outcomes() or any(self.path.glob("paused-*")))):
            return None
        before = _read(self.path / _MANIFEST)
        ignored = "model" if "weights" in before else "weights"
        return next((key for key in identity if key != ignored and before.get(key) != identity[key]), None)

    def begin(self, identity: Mapping[str, Any]) -> None:
        _write(self.path / _MANIFEST, identity)
        (self.path / "trials").mkdir(exist_ok=True)
        shutil.rmtree(self.candidate, ignore_errors=True)

    def outcomes(self) -> Outcomes:
        records = map(_read, sorted(self.path.glob("trials/*.json")))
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
        (self.path / "result.json").unlink(missing_ok=True)
        for split, lines in predictions.items():
            text = "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines)
            write_atomically(self.path / "trials" / f"{trial.name}.{split}.jsonl", text)
        _write(self.path / "trials" / f"{trial.name}.json", {**trial._asdict(), **outcome})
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
        write_atomically(self.path / "result.json", json.dumps(result, indent=2) + "\n")


def _write(file: Path, values: Mapping[str, Any]) -> None:
    write_atomically(file, json.dumps({"format": FORMAT, **values}, indent=2) + "\n")


def _read(file: Path) -> dict[str, Any]:
    keys = () if file.name == _MANIFEST else (*Trial._fields, "metrics")
    values = read_record(file, FORMAT, keys, "Remove it, and run the command again.")
    del values["format"]
    return values
