"""What an evaluation's job needs to know of its study, in order to bring MLflow's curves up to date.

That job sees neither the study's file nor the other evaluations' data. So `submit`, `report` and `sync` leave
a `Listing` in the study's folder. It is only a copy of what they know, and each of them writes it anew.
"""

from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from pydantic import BaseModel

from ambilm import __version__
from ambilm.errors import UserError
from ambilm.io.atomic import write_atomically
from ambilm.models.parameters import count_parameters
from ambilm.records.provenance import Wanted
from ambilm.runs.checkpoints import CheckpointRecord, last_saved
from ambilm.runs.folder import Run
from ambilm.settings import read_record
from ambilm.studies.report.scores import (
    Amounts,
    EvaluationLabel,
    RunLabel,
    Score,
    ScoreTable,
    scores_in,
    with_control,
)

FORMAT = 2
LISTING_FILE = ".curves.json"


@dataclass(frozen=True)
class FinalModel:
    """The model that a run ended its training with."""

    step: int
    amounts: Amounts
    weights: str | None
    """The digest of its weights, if that is known."""

    @classmethod
    def of(cls, record: CheckpointRecord) -> Self:
        amounts = Amounts(count_parameters(record.spec), record.counters.tokens, record.counters.flops)
        return cls(record.step, amounts, record.weights_digest if record.files else None)


@dataclass(frozen=True)
class ListedRun:
    """One of the study's runs, as it was when the listing was written."""

    label: RunLabel
    wanted: dict[str, Wanted]
    """The result that the study asks of it under each evaluation."""
    final: FinalModel | None
    """None if it had yet to finish."""
    saved_step: int
    """The step that it had saved. If it had yet to finish, an end at that step was of a smaller budget."""
    controls: dict[str, str] = field(default_factory=dict)
    """The name of its control's run, under each evaluation that needs one."""


class Listing(BaseModel, defer_build=True):
    """A study's runs and evaluations, as they were when its file was last read."""

    format: int = FORMAT
    ambilm_version: str = __version__
    study: str
    experiment: str
    evaluations: list[EvaluationLabel]
    """The evaluations at the end of training."""
    runs: list[ListedRun]
    controls: list[ListedRun] = []

    def save(self, folder: Path) -> None:
        with suppress(OSError):  # a folder that is only read has no jobs to tell
            write_atomically(folder / LISTING_FILE, self.model_dump_json())

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        """Read the listing in a study's folder. A study that MLflow does not track has none."""
        file = folder / LISTING_FILE
        if not file.is_file():
            return None
        values = read_record(file, FORMAT, (), "Remove it.")
        if values["format"] < FORMAT:
            raise UserError("the study was submitted by an earlier release")
        return cls.model_validate(values)

    def read_scores(self, folder: Path) -> ScoreTable:
        """Read the final scores that stand now, from the results' headers alone."""
        of_controls = {listed.label.name: self._scores_of(listed, folder) for listed in self.controls}
        scores = []
        for listed in self.runs:
            for name, own in self._scores_of(listed, folder).items():
                control = listed.controls.get(name)
                scores += with_control(own, of_controls[control].get(name, [])) if control else own
        return ScoreTable([listed.label for listed in self.runs], self.evaluations, scores)

    def _scores_of(self, listed: ListedRun, folder: Path) -> dict[str, list[Score]]:
        """Read the final scores of one run or control, by evaluation."""
        run = Run(folder / listed.label.name)
        final = listed.final or _finished_since(run, listed.saved_step)
        scores = {}
        for evaluation in self.evaluations:
            if final and evaluation.name in listed.wanted:
                result = run.evaluation(evaluation.name, final.step)
                wanted = listed.wanted[evaluation.name].with_weights(final.weights)
                if result and not result.why_stale(wanted):
                    scores[evaluation.name] = scores_in(result, listed.label, evaluation, final.amounts)
        return scores


def _finished_since(run: Run, step: int) -> FinalModel | None:
    record = last_saved(run)
    return FinalModel.of(record) if record and record.finished and record.step > step else None
