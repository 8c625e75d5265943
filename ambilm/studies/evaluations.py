"""An entry of a study's `evaluations`: a method, and the settings that its command would take as flags."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from ambilm.errors import UserError, suggest
from ambilm.evaluation.config import EvaluationConfig, InfillConfig, PerplexityConfig, ZeroshotConfig
from ambilm.finetuning.config import FinetuneConfig
from ambilm.io.storage import is_url
from ambilm.objectives import Objective

FORMAT = 1
_METHODS: dict[str, type[EvaluationConfig | FinetuneConfig]] = {
    "perplexity": PerplexityConfig,
    "infill": InfillConfig,
    "zeroshot": ZeroshotConfig,
    "finetune": FinetuneConfig,
}


@dataclass(frozen=True)
class Evaluation:
    label: str
    method: str
    values: Mapping[str, Any]
    config: EvaluationConfig | FinetuneConfig
    shown: tuple[str, ...]
    """The metrics that the report draws. Empty means the headline."""

    @classmethod
    def parse(cls, label: str, entry: Mapping[str, Any]) -> Self:
        values = dict(entry)
        method, shown = str(values.pop("method", label)), values.pop("show", [])
        if method not in _METHODS:
            raise UserError(f"The evaluation '{label}' needs a `method`. {suggest(method, _METHODS)}")
        if "name" in values:
            raise UserError(f"The label '{label}' is that evaluation's name. Remove its `name`.")
        config = _METHODS[method].parse({**values, "name": label}, f"the evaluation '{label}'")
        metrics = shown if isinstance(shown, list) else [shown]
        return cls(label, method, values, config, tuple(map(str, metrics)))

    def stored(self) -> dict[str, Any]:
        return {"format": FORMAT, "method": self.method, **self.values}

    def refusal(self, objective: Objective) -> str | None:
        return self.config.refusal(objective.abilities())

    def paths(self) -> list[Path]:
        """The local files and folders that it reads. A pattern stands for the folder that it starts in."""
        found = []
        for key in ("data", "dev", "shots_from"):
            if (value := self.values.get(key)) and not is_url(value) and not value.startswith("hf:"):
                path = Path(value).expanduser().absolute()
                while set(str(path)) & set("*?[{") and not path.exists():
                    path = path.parent
                found.append(path)
        return found
