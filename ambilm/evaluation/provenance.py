"""What a result was made from: the weights, the data and the settings. Nothing here imports torch.

Each is named by its content and never by its path, so a result still stands once its folders have moved.
"""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, Self

from ambilm.errors import UserError
from ambilm.pipelines.corpus.manifest import MANIFEST
from ambilm.records.location import Location
from ambilm.runs.checkpoints import last_saved
from ambilm.runs.folder import Run

if TYPE_CHECKING:
    from ambilm.runs.stored_model import StoredModel


class Settled(Protocol):
    """What provenance reads of `base.ResultSettings`."""

    input_files: ClassVar[tuple[str, ...]]
    second_model_key: ClassVar[str | None]
    method_revision: ClassVar[int]

    @property
    def in_study(self) -> bool: ...
    def input_locations(self) -> dict[str, str]: ...
    def files_read(self, key: str, location: str) -> list[str]: ...
    def reads_holdout(self) -> bool: ...
    def settings(self) -> dict[str, Any]: ...


@dataclass(frozen=True)
class Provenance:
    """Stored under `provenance` in a result. None stands for what is unknown, and differs from nothing."""

    weights: str | None
    inputs: Mapping[str, str | None]
    """By the setting that names them: the fingerprints of its files, of its corpus or of a second model."""
    settings: Mapping[str, Any] | None
    """The others that can move the result, where they differ from their defaults."""
    revision: int | None = None

    @classmethod
    def of(cls, weights: str | None, config: Settled) -> Self:
        """This reads the input files whole."""
        inputs = {key: fingerprint(config, key) for key in config.input_locations()}
        if (key := config.second_model_key) and (second := getattr(config, key)):
            inputs[key] = _second_model_digest(second)
        return cls(weights, inputs, _without(config.settings(), inputs), config.method_revision)

    @classmethod
    def for_model(cls, model: "StoredModel", config: Settled) -> Self:
        """With the corpus of the model's run, if that is what `config` reads."""
        made = cls.of(model.weights_digest(), config)
        trained_on = model.checkpoint and model.checkpoint.record.data
        holdout = {"holdout": trained_on[0].split()[1]} if trained_on and config.reads_holdout() else {}
        return replace(made, inputs={**made.inputs, **holdout})

    @classmethod
    def stored(cls, result: Mapping[str, Any], config: Settled) -> Self:
        """A result of the first release has only its `settings`, from which `config` tells the paths."""
        if values := result.get("provenance"):
            return cls(
                values.get("weights"),
                values.get("inputs", {}),
                values.get("settings"),
                values.get("revision"),
            )
        if (settings := result.get("settings")) is None:
            return cls(None, {}, None)
        inputs = dict.fromkeys(
            key for key in (*config.input_files, config.second_model_key) if key in settings
        )
        return cls(None, {str(key): None for key in inputs}, _without(settings, inputs))

    def other_settings(self, now: "Provenance") -> str | None:
        """The first setting in which this differs from `now`, as in "limit=1 (now 10)"."""
        if self.settings is None or now.settings is None:
            return None
        was, wanted = {**self.settings, **self._given}, {**now.settings, **now._given}
        key = next((key for key in was | wanted if was.get(key) != wanted.get(key)), None)
        return key and f"{key}={was.get(key, 'its default')} (now {wanted.get(key, 'its default')})"

    @property
    def _given(self) -> dict[str, str]:
        """The inputs that have a setting to themselves."""
        return {key: "given" for key in self.inputs if key.isidentifier() and key != "holdout"}

    def difference(self, now: "Provenance") -> str | None:
        """How this was made otherwise than `now`, as the end of "It was made with ..."."""
        if settings := self.other_settings(now):
            return f"other settings: {settings}"
        if self.revision and now.revision and self.revision != now.revision:
            return "another version of its method"
        if self.weights and now.weights and self.weights != now.weights:
            return "other weights"
        for key, digest in self.inputs.items():
            if digest and now.inputs.get(key) not in (None, digest):
                return f"another `{key}` than is there now"
        return None


def fingerprint(config: Settled, key: str) -> str | None:
    """Of a corpus, or of the bytes of the files that the input `key` stands for.

    Remote data is not fetched for this, and is known by its address. None if there is nothing at the path.
    """
    from ambilm.pipelines.corpus.corpus import Corpus
    from ambilm.pipelines.readers.sources import local_files

    location = config.input_locations()[key]
    if not Location(location).is_local:
        return Location(location).identity
    try:
        if Path(location, MANIFEST).expanduser().is_file():
            return Corpus.open(location).fingerprint[:16]
        digests = []
        for path in (path for name in config.files_read(key, location) for path in local_files(name)):
            with path.open("rb") as file:
                digests.append(hashlib.file_digest(file, "sha256").hexdigest())
    except (UserError, OSError):  # whoever reads the data says what is wrong with it
        return None
    return hashlib.sha256(json.dumps(digests).encode()).hexdigest()[:32]


def _second_model_digest(name: str) -> str | None:
    from ambilm.runs.stored_model import open_model

    if (run := Run.at(name)).exists():
        return record.weights_digest if (record := last_saved(run)) else None
    return open_model(name).weights_digest() if run.path.is_dir() else None


def _without(settings: Mapping[str, Any], keys: Mapping[Any, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if key not in keys}
