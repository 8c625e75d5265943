"""How far a grid has come: the trials that its folder holds, and those that it still needs."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from ambilm.finetuning.choosing import choosers, kept_trial
from ambilm.finetuning.config import Trial
from ambilm.finetuning.preflight import ResolvedFinetune
from ambilm.finetuning.scoring import score_trial
from ambilm.finetuning.tasks.base import Predictions


class GridProgress:
    """The outcomes of a grid's trials. Only rank 0, which writes the folder, calls it."""

    def __init__(self, resolved: ResolvedFinetune) -> None:
        self.config, self.folder, self.splits = resolved.config, resolved.folder, resolved.scored
        self.readings = resolved.readings

    @cached_property
    def outcomes(self) -> dict[Trial, dict[str, Any]]:
        """Each finished trial's record. One of an earlier release is scored again from its predictions."""
        records = self.folder.records()
        for trial, record in records.items():
            if "parts" not in record:
                record |= score_trial(
                    self.splits, {split: self.predicted(trial, split) for split in self.splits}
                )
        return records

    def predicted(self, trial: Trial, split: str) -> Sequence[Any]:
        reading = self.readings[trial.attention]
        return self.folder.predicted(trial, split, reading.task, reading.splits[split].rows)

    def trials(self) -> list[Trial]:
        """List the trials that the scores so far call for, with those that have run."""
        return choosers(self.config, self.outcomes)["whole"].trials()

    def pending(self) -> list[Trial]:
        """List the trials that have not run, and after those the best one again if its model is not there."""
        waiting = [trial for trial in self.trials() if trial not in self.outcomes]
        if waiting:
            return waiting
        best = kept_trial(self.config, self.outcomes)
        return [] if self.folder.saved_trial() == best else [best]

    def finish(
        self, trial: Trial, training: Mapping[str, Any], predictions: Mapping[str, Predictions]
    ) -> dict[str, Any]:
        """Score and record a trial, and keep its model if it is the best so far. Return its record."""
        predicted = {split: [line["prediction"] for line in lines] for split, lines in predictions.items()}
        record = {**trial._asdict(), **score_trial(self.splits, predicted), **training}
        if trial.lr not in self.config.lr:
            record["added"] = True
        self.outcomes[trial] = record
        self.folder.finish(trial, record, predictions, keep=kept_trial(self.config, self.outcomes) == trial)
        return record
