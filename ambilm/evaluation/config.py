"""What to evaluate and how, and which models each choice makes sense for. Nothing here imports torch."""

import hashlib
import json
import re
from abc import abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, field_validator, model_validator

from ambilm.changes import MayChange, free_keys, non_default
from ambilm.inference.config import Share
from ambilm.inference.methods import (
    Kind,
    refuse_filling,
    refuse_kind,
    refuse_prefix,
    resolve_kind,
    stepping,
)
from ambilm.io.storage import is_url, without_secrets
from ambilm.models.config import Precision
from ambilm.objectives import Abilities
from ambilm.settings import Settings

DEFAULT_TASKS = ("record", "hellaswag", "piqa", "winogrande", "storycloze_2016", "openbookqa")
_PATHS = ("data", "shots_from")


def path_as_text(value: Any) -> Any:
    return str(value) if isinstance(value, Path) else value


def one_or_many(value: Any) -> Any:
    """A number, or text with commas, as a list."""
    if isinstance(value, str):
        return [part.strip() for part in value.split(",")]
    return [value] if isinstance(value, int | float) and not isinstance(value, bool) else value


def without_repeats(values: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(dict.fromkeys(values))


class EvaluationConfig(Settings):
    """What the three evaluations share."""

    evaluation: ClassVar[str]

    data: str | None = None
    """What to evaluate on."""
    limit: PositiveInt | None = None
    """Use only the first so many items."""
    name: Annotated[str | None, MayChange.ALWAYS] = Field(
        None, pattern=r"^[A-Za-z0-9_][A-Za-z0-9_.-]{0,119}$"
    )
    """What the result is stored under. Unset, a name made from the evaluation, the data and the settings."""
    r_bidir: tuple[Share, ...] = ()
    """The share of the given text that is read bidirectionally: a value or a sweep."""
    seed: int = Field(0, ge=0, lt=2**32)
    """Decides every draw, together with the item that it is for."""
    precision: Precision = "fp32"
    """The precision in which the model is loaded."""
    batch_tokens: Annotated[PositiveInt, MayChange.ALWAYS] = 4096
    """The most slots in one forward pass. It changes speed and memory, never the result."""

    @abstractmethod
    def refusal(self, abilities: Abilities) -> str | None:
        """Why this makes no sense for a model with these abilities, and what does. None if it is fine."""

    def settings(self) -> dict[str, Any]:
        """The values that were changed and that can move the result."""
        values = self.model_dump(
            mode="json", exclude_defaults=True, exclude=free_keys(type(self), MayChange.ALWAYS)
        )
        return values | {key: location(values[key]) for key in _PATHS if key in values}

    def result_name(self) -> str:
        if self.name or not (settings := self.settings()):
            return self.name or self.evaluation
        digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:8]
        data = re.sub(r"[^A-Za-z0-9_.]+", "_", Path(settings.get("data", "")).stem)[:40]
        return "-".join(filter(None, (self.evaluation, data, digest)))

    _from_path = field_validator(*_PATHS, "candidates", mode="before", check_fields=False)(path_as_text)
    _from_one_or_many = field_validator("r_bidir", "tasks", mode="before", check_fields=False)(one_or_many)
    _drop_repeats = field_validator("r_bidir", "tasks", check_fields=False)(without_repeats)


class TextConfig(EvaluationConfig):
    """An evaluation on documents."""

    data: str | None = None
    """A prepared corpus, whose held-out split is used, or raw text. Unset, the corpus that the run read."""
    text_field: str | None = None
    """The key or column that holds the text."""
    split: Literal["file", "line", "paragraph"] | None = None
    """What one document is in plain text. Unset, a file."""
    encoding: str | None = None
    """The encoding of files that are not Unicode."""
    window: int | None = Field(None, ge=2)
    """The most tokens of text that are read together. Unset, as many as in training."""


class LikelihoodConfig(EvaluationConfig):
    """An evaluation that asks how likely a text is."""

    kind: Kind | None = None
    """Unset, the first of `exact`, `bound` and `pseudo` that the model can give."""
    samples: PositiveInt = 16
    """The draws of masks that estimate the bound, for each window."""

    def refusal(self, abilities: Abilities) -> str | None:
        if refusal := refuse_kind(abilities, self.kind):
            return refusal
        kind = resolve_kind(abilities, self.kind)
        if kind != "bound" and non_default(self, "samples"):
            return f"--samples is for a diffusion model's bound, but this score is {kind}. Leave it out."
        if kind != "exact" and self.r_bidir:
            return f"--r-bidir is for left-to-right scores, but this one is {kind}. Leave it out."
        return refuse_prefix(abilities, self.r_bidir) if kind == "exact" else None


class PerplexityConfig(TextConfig, LikelihoodConfig):
    """Perplexity and bits per byte, of whole documents, of their ends, or of one stream."""

    evaluation = "perplexity"

    suffix: float | None = Field(None, gt=0, lt=1)
    """Score only this last share of each document, given the rest. The paper's is 0.2."""
    stride: PositiveInt | None = None
    """How far a window moves on. Unset, half a window, and in a stream a whole one."""
    stream: bool = False
    """WikiText's protocol: one text, cut into windows with no start token. `limit` counts windows."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.r_bidir and self.suffix is None:
            raise ValueError("--r-bidir needs a prefix that is not scored. Add --suffix 0.2.")
        if self.stream and (self.suffix or self.split):
            raise ValueError("a stream has no documents, so it goes with neither --suffix nor --split.")
        return self


class InfillConfig(TextConfig):
    """How often one hidden token is restored."""

    evaluation = "infill"

    scoring: Literal["direct", "full"] = "direct"
    """`direct` asks the model for the token. `full` scores the whole text with each candidate in the gap."""
    candidates: str | None = None
    """For `full`: the masked model that proposes. Unset, the model itself."""
    top_k: PositiveInt = 32
    """For `full`: how many candidates are scored."""
    gaps: PositiveInt = 1
    """How many tokens of each document are hidden, each by itself."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.scoring == "direct" and non_default(self, "candidates", "top_k"):
            raise ValueError("--candidates and --top-k are for full-sequence scoring. Add --scoring full.")
        return self

    def refusal(self, abilities: Abilities) -> str | None:
        if self.scoring == "direct":
            return refuse_filling(abilities, self.r_bidir)
        if stepping(abilities) is None:
            return "Full-sequence scoring reads left to right, and this model cannot. Use --scoring direct."
        if self.candidates is None and abilities.filling is None:
            return "This model cannot propose candidates. Name a masked model with --candidates MODEL."
        return refuse_prefix(abilities, self.r_bidir)


class ZeroshotConfig(LikelihoodConfig):
    """Benchmarks answered by priming alone."""

    evaluation = "zeroshot"

    data: str | None = None
    """A local multiple-choice file, or its folder, instead of lm-eval's tasks."""
    tasks: tuple[Annotated[str, Field(min_length=1)], ...] = ()
    """lm-eval's tasks, by name or as YAML files. Unset, the paper's six."""
    shots: NonNegativeInt = 0
    """Solved examples before each question."""
    shots_from: str | None = None
    """For `data`: the file that the solved examples come from. Unset, the other rows of `data`."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.data and self.tasks:
            raise ValueError("give either --data or --tasks. The layout of a local file is recognised.")
        if self.shots_from and not (self.data and self.shots):
            raise ValueError("--shots-from needs --data and --shots.")
        return self


def location(path: str) -> str:
    return without_secrets(path) if is_url(path) else str(Path(path).expanduser().resolve())
