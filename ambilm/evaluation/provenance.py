"""Working out what a result is made from, by reading its inputs. Nothing here imports torch."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from ambilm.errors import UserError
from ambilm.evaluation.base import ResultSettings
from ambilm.pipelines.corpus.manifest import MANIFEST
from ambilm.records.corpus_id import FINGERPRINT_LENGTH
from ambilm.records.location import Location
from ambilm.records.provenance import HOLDOUT, Provenance, Wanted
from ambilm.runs.checkpoints import last_saved
from ambilm.runs.folder import Run

if TYPE_CHECKING:
    from ambilm.runs.stored_model import StoredModel


def wanted_by(config: ResultSettings, weights: str | None = None) -> Wanted:
    """Describe the result that `config` would give now. This reads its input files whole."""
    return Wanted(config.registered_name(), _provenance(config, weights), config.question_layout())


def provenance_for(model: "StoredModel", config: ResultSettings) -> Provenance:
    """Return the provenance of scoring `model` now, with its own corpus if that is what `config` reads."""
    provenance = _provenance(config, model.weights_digest())
    trained_on = model.checkpoint.record.data if model.checkpoint else None
    if trained_on and config.reads_holdout():
        return replace(provenance, inputs={**provenance.inputs, HOLDOUT: trained_on[0].fingerprint})
    return provenance


def fingerprint(config: ResultSettings, key: str) -> str | None:
    """Return the fingerprint of the corpus or of the files that the input `key` stands for.

    Remote data is not fetched for this, and is known by its address. None means that nothing is at the path.
    """
    from ambilm.pipelines.corpus.corpus import Corpus

    location = config.input_locations()[key]
    if not Location(location).is_local:
        return Location(location).identity
    try:
        if Path(location, MANIFEST).expanduser().is_file():
            return Corpus.open(location).fingerprint[:FINGERPRINT_LENGTH]
        return digest_of_files(config.files_read(key, location))
    except (UserError, OSError):  # whoever reads the data says what is wrong with it
        return None


def digest_of_files(locations: Iterable[str]) -> str:
    """Return a digest of the bytes of the local files at these paths, patterns or folders."""
    from ambilm.pipelines.readers.sources import local_files

    digests = []
    for location in locations:
        for path in local_files(location):
            with path.open("rb") as file:
                digests.append(hashlib.file_digest(file, "sha256").hexdigest())
    return hashlib.sha256(json.dumps(digests).encode()).hexdigest()[:32]


def _provenance(config: ResultSettings, weights: str | None) -> Provenance:
    inputs = {key: fingerprint(config, key) for key in config.input_locations()}
    second_key = config.second_model_key
    if second_key and getattr(config, second_key):
        inputs[second_key] = _second_model_digest(getattr(config, second_key))
    settings = {key: value for key, value in config.settings().items() if key not in inputs}
    return Provenance(weights, inputs, settings, config.method_revision)


def _second_model_digest(name: str) -> str | None:
    from ambilm.runs.stored_model import open_model

    run = Run.at(name)
    if run.exists():
        record = last_saved(run)
        return record.weights_digest if record else None
    return open_model(name).weights_digest() if run.path.is_dir() else None
