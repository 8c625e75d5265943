"""The corpora that a model has read: in its own run, and in the runs that it was started from."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from ambilm.errors import UserError
from ambilm.evaluation.texts import corpus_among
from ambilm.records.corpus_id import CorpusId
from ambilm.records.run import RunRecord
from ambilm.runs.checkpoints import RECORD, Checkpoint, last_saved
from ambilm.runs.folder import Run

if TYPE_CHECKING:
    from ambilm.pipelines.corpus.corpus import Corpus
    from ambilm.runs.stored_model import StoredModel

_Training = tuple[RunRecord, list[CorpusId]]
"""A run's config, which says where its corpora were last seen, and the identities of those."""


@dataclass
class Lineage:
    """All that can be opened of a model's training data."""

    corpora: dict[str, "Corpus"] = field(default_factory=dict)
    """The corpora by their fingerprints."""
    is_whole: bool = True
    """False if a corpus or a starting model is gone, or if a starting model came from elsewhere."""


def lineage_of(model: "StoredModel") -> Lineage:
    """Follow `init_from` and `fork_from` back from the model, as far as their runs can be opened."""
    lineage, visited = Lineage(), set()
    training = None
    if model.checkpoint:
        record = model.checkpoint.record
        training = model.run.record() if model.run else record.config, list(record.data or [])
    while training:
        config, identities = training
        for source in config.data.sources:
            corpus = corpus_among(identities, source.path)
            if corpus:
                lineage.corpora[corpus.fingerprint] = corpus
        if not all(_is_open(identity, lineage) for identity in identities):
            lineage.is_whole = False
        parent = config.fork_from or config.init_from
        if parent is None:
            return lineage
        training = None if parent in visited else _training_at(Path(parent).expanduser())
        visited.add(parent)
    lineage.is_whole = False
    return lineage


def _is_open(identity: CorpusId, lineage: Lineage) -> bool:
    return any(identity.names(fingerprint) for fingerprint in lineage.corpora)


def _training_at(path: Path) -> _Training | None:
    """Read what a run or a checkpoint was trained on. A run knows that even without checkpoints."""
    run = Run(path.parent.parent if path.parent.name == "checkpoints" else path)
    try:
        saved = last_saved(run) if run.exists() else None
        if saved:
            return run.record(), list(saved.data or [])
        if (path / RECORD).is_file():
            record = Checkpoint.open(path).record
            return record.config, list(record.data or [])
    except (UserError, OSError):
        return None
    return None
