"""`choices.json` in a study's folder: the values that each objective's trials chose, and on what evidence."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from ambilm.changes import MayChange, forbidden_changes
from ambilm.errors import UserError
from ambilm.io.atomic import write_atomically
from ambilm.records import migrate
from ambilm.records.corpus_id import CorpusId
from ambilm.records.stamp import stamp
from ambilm.runs.config import BUDGETS, RunConfig
from ambilm.settings import read_record
from ambilm.studies.config import TRIAL_SEED

FORMAT = 2
FILE = "choices.json"
_EARLIER = " under 0.1.0"
_FREE = (*(f"train.{key}" for key in (*BUDGETS, "seed")), "data.sources")
"""A longer study keeps its choices, and a corpus may move."""


class Trial(BaseModel, frozen=True, defer_build=True):
    run: str
    values: dict[str, Any]
    score: float | None
    """None if it diverged."""


class Choice(BaseModel, frozen=True, defer_build=True):
    values: dict[str, Any]
    at_edge: list[str]
    """The keys for which a better value may lie beyond those that were tried."""
    metric: str
    higher_is_better: bool
    trials: list[Trial]
    search: dict[str, Any]
    """The study's `tune`, as it applied to this objective."""
    config: dict[str, Any]
    """The settings that its trials shared."""
    data: list[CorpusId] | None = None
    """`CorpusMix.identity()`."""

    @property
    def run(self) -> str:
        """The name of the trial that won."""
        return next(trial.run for trial in self.trials if trial.values == self.values)

    def describe(self) -> str:
        return ", ".join(f"{key}={value}" for key, value in self.values.items())

    def difference(self, search: Mapping[str, Any], config: RunConfig) -> str | None:
        """Say how it was made otherwise than it would be now, if it was."""
        for key, value in search.items():
            if self.search.get(key) != value:
                name = "other trials' choices" if key == "given" else f"tune.{key}"
                return f"{name}={self.search.get(key)} (now {value})"
        for key, before, now in forbidden_changes(self.config, config, MayChange.ALWAYS):
            if not key.startswith((*_FREE, *self.values, *(search["given"] or ()))):
                return f"{key}={before} (now {now})"
        return None


def shared_settings(config: RunConfig) -> dict[str, Any]:
    """Dump a config for `Choice.config`, without the addresses, which may hold secrets."""
    return config.model_dump(mode="json", exclude={"tracking": True, "data": {"sources"}})


def earlier_label(objective: str) -> str:
    """Make the label of the search that release 0.1.0 ran for an objective."""
    return f"{objective}{_EARLIER}"


def read_choices(folder: Path) -> dict[str, Choice]:
    """Read the recorded choices, by the label of their search."""
    if not (file := folder / FILE).is_file():
        return {}
    fix = "Restore it, or remove it to choose again from the trials."
    stored = read_record(file, FORMAT, ["objectives"], fix)
    try:
        choices = {}
        for label, values in migrate.choices(stored)["objectives"].items():
            choice = Choice.model_validate(values)
            is_earlier = choice.config["train"]["seed"] != TRIAL_SEED
            choices[earlier_label(label.removesuffix(_EARLIER)) if is_earlier else label] = choice
        return choices
    except (ValueError, TypeError, AttributeError, KeyError):
        raise UserError(f"{file} is damaged. {fix}") from None


def write_choices(folder: Path, choices: Mapping[str, Choice]) -> None:
    objectives = {name: choice.model_dump() for name, choice in choices.items()}
    write_atomically(folder / FILE, json.dumps({**stamp(FORMAT), "objectives": objectives}, indent=2) + "\n")
