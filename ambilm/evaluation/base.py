"""What every evaluation is: settings, a way to read its inputs, and a way to score a model on them."""

import hashlib
import json
import re
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self, get_origin

from pydantic import Field, PrivateAttr, ValidationInfo, field_validator

from ambilm.changes import MayChange, changeable_keys
from ambilm.evaluation.results import Scores
from ambilm.models.config import FastSetting, Precision
from ambilm.objectives import Abilities
from ambilm.records.location import Location
from ambilm.registry import Registry
from ambilm.settings import Settings

if TYPE_CHECKING:
    from ambilm.evaluation.trained_on import TrainedOn
    from ambilm.inference.model import LanguageModel
    from ambilm.runs.stored_model import StoredModel

_RESULT_NAME = r"^[A-Za-z0-9_][A-Za-z0-9_.-]{0,119}$"
# The command line and a study's entry put these beside an evaluation's own settings.
_RESERVED_KEYS = {"model", "nproc", "json", "as_json", "help", "method", "show", "format"}


def without_repeats(values: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(dict.fromkeys(values))


@dataclass(frozen=True)
class TestItem:
    """One of the things that a result scores, for checking whether a corpus holds it."""

    place: str
    texts: Sequence[str]
    contents: Sequence[object]
    """What its item scores' ids, or their clusters, are made from."""


class ResultSettings(Settings):
    """Settings that lead to a result which is stored in a run: an evaluation's, or fine-tuning's."""

    input_files: ClassVar[tuple[str, ...]] = ()
    """The fields that each hold one path or URL to read. A study checks that it exists, and mounts it."""
    second_model_key: ClassVar[str | None] = None
    """The field that names a second model, if any. In a study it may name one of the study's objectives."""
    needs_control: ClassVar[bool] = False
    """Whether an untrained model can score above the metrics' baselines. A study then scores one too."""

    method_revision: ClassVar[int] = 1
    """Raised when a change to the method moves its scores, so that a study makes its results again."""

    name: Annotated[str | None, MayChange.ALWAYS] = Field(None, pattern=_RESULT_NAME)
    """What the result is stored under in the model's run. Unset, a name made from the settings."""

    _in_study: bool = PrivateAttr(False)

    def refusal(self, abilities: Abilities) -> str | None:
        """Why a model with these abilities cannot be scored and what to use instead, or None if it can."""
        return None

    # The rest is not public. It is what a study asks before it queues a job, and how results are named.

    @property
    def in_study(self) -> bool:
        """Whether a study's job runs it. No result with other settings may then replace its own."""
        return self._in_study

    def for_study(self) -> Self:
        (copy := self.model_copy())._in_study = True
        return copy

    def scored_as(self, abilities: Abilities) -> str:
        """Say how a model is scored. Two models for which this differs may get no verdict between them."""
        return ""

    def shows_answer(self, abilities: Abilities) -> bool:
        """Tell whether a model sees part of any answer of several tokens, so that it can earn no verdict."""
        return False

    def longest_input(self) -> int | None:
        """The tokens that the model must be able to read at once, if a setting fixes that."""
        return None

    def reads_holdout(self) -> bool:
        """Whether it reads the held-out split of the corpus that the model was trained on."""
        return False

    def missing_package(self) -> str | None:
        """What this Python lacks in order to run it, as a message."""
        return None

    def uses_hub(self) -> bool:
        """Whether it reads from the Hugging Face cache, which a container must then see."""
        return any(Location(location).is_dataset for location in self.input_locations().values())

    def second_model_refusal(self, name: str, abilities: Abilities) -> str | None:
        """As `refusal`, for the model that `second_model_key` names."""
        return None

    def input_locations(self) -> dict[str, str]:
        """The `input_files` that are set, by field."""
        return {key: str(value) for key in self.input_files if (value := getattr(self, key))}

    def files_read(self, key: str, location: str) -> list[str]:
        """The paths that an input leads to, if it reads only part of a folder or also a file beside one."""
        return [location]

    def test_items(self) -> list[TestItem] | None:
        """What it scores, if that is known without a model."""
        return None

    def question_layout(self) -> str | None:
        """The layout in which its file of questions is read, if it has such a file."""
        return None

    @classmethod
    def registered_name(cls) -> str:
        """What its results have under `evaluation`."""
        raise NotImplementedError

    def result_name(self) -> str:
        """What its result is stored under."""
        raise NotImplementedError

    def settings(self) -> dict[str, Any]:
        """The values that differ from their defaults and can move the result."""
        free = changeable_keys(type(self), MayChange.ALWAYS)
        values = self.model_dump(mode="json", exclude_defaults=True, exclude=free)
        for key, path in self.input_locations().items():
            if key in values:  # one file must give one result name, from whichever folder it is named
                values[key] = Location(path).identity
        return values

    def settings_digest(self) -> str:
        return hashlib.sha256(json.dumps(self.settings(), sort_keys=True).encode()).hexdigest()[:8]

    @field_validator("*", mode="before")
    @classmethod
    def _accept_shorthands(cls, value: Any, info: ValidationInfo) -> Any:
        """Take a `Path` for text, and one number or text with commas for a list."""
        value = str(value) if isinstance(value, Path) else value
        if get_origin(cls.model_fields[str(info.field_name)].annotation) not in (tuple, list):
            return value
        if isinstance(value, str):
            return [part.strip() for part in value.split(",")]
        return [value] if isinstance(value, int | float) and not isinstance(value, bool) else value


class Evaluation(ResultSettings):
    """Subclasses add their settings as fields, and implement `score` and usually `read`.

    Each field becomes a flag of `ambilm eval NAME` and a key of a study's entry, with its docstring as help.
    """

    precision: Precision = "fp32"
    """The precision in which the model is loaded. bf16 is faster and less repeatable."""
    fast_paths: Annotated[FastSetting, MayChange.ALWAYS] = "auto"
    """As `train.fast_paths`. Unless it is false, a GPU also takes the products of an fp32 model in TF32."""

    def read(self) -> Any:
        """Read and check the inputs for `score`, raising `UserError` for a bad one.

        This runs before the weights are loaded, and also in `submit` before a study is queued.
        """
        return None

    @abstractmethod
    def score(self, model: "LanguageModel", inputs: Any) -> Scores:
        """Measure `model` on what `read` returned. Every rank calls this, and all must ask the same of it."""

    # The rest is not public. The built-in evaluations override it, and `evaluate` calls it.

    needs_token_head: ClassVar[bool] = True

    def read_for(self, model: "StoredModel") -> Any:
        """What the job itself reads: `read`, and anything that needs the model's tokenizer or a download."""
        return self.read()

    def find_trained_on(self, model: "StoredModel", inputs: Any) -> "TrainedOn | None":
        """Find how much of what `read_for` returned the model was trained on, if that can be told."""
        return None

    def score_sweep(self, model: "LanguageModel", inputs: Any) -> Scores:
        """`score`, once for each value of a setting that can be swept."""
        return Scores.require(self.score(model, inputs))

    @classmethod
    def registered_name(cls) -> str:
        """A built-in's name. For a user's class `module:Class`, so that it is the same however it is run."""
        names = (name for name, each in EVALUATIONS.built_in.items() if each is cls)
        return next(names, f"{cls.__module__}:{cls.__name__}")

    def result_name(self) -> str:
        """Equal only for equal settings, so that a result is replaced only by a repeat."""
        stem = self.registered_name().replace(":", ".")
        if self.name or not (settings := self.settings()):
            return self.name or stem
        data = re.sub(r"[^A-Za-z0-9_.]+", "_", Path(str(settings.get("data", ""))).stem)[:40]
        return "-".join(filter(None, (stem, data, self.settings_digest())))

    @classmethod
    def __pydantic_init_subclass__(cls, **kwargs: Any) -> None:
        if taken := _RESERVED_KEYS & cls.model_fields.keys():
            fix = f"Rename that field of {cls.__name__}"
            raise TypeError(f"ambilm itself uses the name '{min(taken)}'. {fix}")


EVALUATIONS = Registry[Evaluation](
    "evaluation", Evaluation, "ambilm.evaluation.builtin", plugin_group="ambilm.evaluations"
)
