"""What all the trials in one fine-tuning folder must share: the settings, the model and the data."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from pydantic import BaseModel

from ambilm.changes import MayChange, changeable_keys, forbidden_changes
from ambilm.finetuning.config import FinetuneConfig
from ambilm.finetuning.reading.splits import Splits, digest_of
from ambilm.records import migrate
from ambilm.records.location import Location
from ambilm.records.provenance import Provenance
from ambilm.runs.stored_model import StoredModel


class DataId(BaseModel, frozen=True, defer_build=True):
    """Labelled data, known by its files. Equal items count too, so that it may be saved in another format."""

    files: dict[str, str | None] | None
    """The fingerprint of the files that each setting names. Remote data has none."""
    encoding: str | None
    items: str
    """A digest of the items as they were parsed."""

    def is_same(self, other: "DataId") -> bool:
        same_files = self.files is not None and (self.files, self.encoding) == (other.files, other.encoding)
        return same_files or self.items == other.items


class Manifest(BaseModel, frozen=True, defer_build=True):
    """What `finetune.json` holds."""

    settings: dict[str, Any]
    weights: str
    data: DataId
    """The training and dev data."""
    test: DataId | None

    @property
    def items(self) -> list[str]:
        return [data.items for data in (self.data, self.test) if data]


class Conflict(NamedTuple):
    """Why new trials may not join those in a folder."""

    cause: str
    """`settings`, `model` or `data`."""
    reason: str
    """The end of the sentence "It holds trials with ..."."""


@dataclass(frozen=True)
class Identity:
    """The trials that are about to run."""

    config: FinetuneConfig
    manifest: Manifest
    former_weights: str
    """What a folder may call the same model, if it is from before weights had a digest."""

    @classmethod
    def of(cls, start: StoredModel, config: FinetuneConfig, splits: Splits, made: Provenance) -> Self:
        test = None
        if splits.test:
            test = _data_id(config, made.inputs, ("test",), digest_of(splits.test))
        manifest = Manifest(
            settings=config.model_dump(
                mode="json", exclude=changeable_keys(FinetuneConfig, MayChange.ON_RESUME)
            ),
            weights=made.weights or start.weights_digest(),
            data=_data_id(config, made.inputs, ("data", "dev"), splits.digest()),
            test=test,
        )
        files = start.checkpoint.record.files if start.checkpoint else None
        return cls(config, manifest, migrate.first_release_model_id(start.name, files))

    def conflict(self, stored: Manifest) -> Conflict | None:
        """Return the first way in which the `stored` trials differ from these."""
        now = self.manifest
        for change in forbidden_changes(stored.settings, self.config, MayChange.ON_RESUME):
            return Conflict("settings", f"{change.key}={change.before}")
        if stored.weights not in (now.weights, self.former_weights):
            return Conflict("model", "another model")
        if not stored.data.is_same(now.data):
            return Conflict("data", "other data")
        # Only the best trial's model is kept, so the others cannot be scored on a test file afterwards.
        if stored.test and now.test and not stored.test.is_same(now.test):
            return Conflict("data", "scores on another --test file")
        if stored.test and not now.test:
            return Conflict("data", "scores on a --test file, which this command leaves out")
        if now.test and not stored.test:
            return Conflict("data", "no scores on a --test file")
        return None


def _data_id(
    config: FinetuneConfig, fingerprints: Mapping[str, str | None], keys: tuple[str, ...], items: str
) -> DataId:
    locations = {key: location for key, location in config.input_locations().items() if key in keys}
    known = all(Location(location).is_local and fingerprints[key] for key, location in locations.items())
    files = {key: fingerprints[key] for key in locations} if known else None
    return DataId(files=files, encoding=config.encoding, items=items)
