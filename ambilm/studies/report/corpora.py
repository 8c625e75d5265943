"""The size of the data that each finished run drew from, so that a law can count its repeats."""

from functools import cache

from ambilm.errors import UserError
from ambilm.pipelines.corpus.corpus import Corpus
from ambilm.pipelines.corpus.mix import CorpusMix
from ambilm.runs.checkpoints import CheckpointRecord
from ambilm.runs.config import RunConfig
from ambilm.stats.laws.repeats import Corpora, Source
from ambilm.training.budget import passes_over_each


class CorpusSizes:
    """Measures the corpora of a study's runs, and opens each only once."""

    def __init__(self) -> None:
        self._open = cache(Corpus.open)

    def of_run(self, config: RunConfig, record: CheckpointRecord) -> Corpora | None:
        """Return each corpus's share and size, or None if what the run read is no longer there to measure.

        A size is in the run's own count of tokens, so that its tokens over it are its passes. A fork reads on
        in its parent's order, and its step and its tokens both include the parent's.
        """
        try:
            data = CorpusMix((self._open(source.path), source.weight) for source in config.data.sources)
            if record.data is not None and data.identity() != record.data:  # a rebuilt record has none
                return None
            passes = passes_over_each(config, data, record.step)
        except UserError:
            # Where the record names no corpus either, nothing shows a repeat, and every token counts as new.
            return None if record.data else ()

        shares: dict[str, float] = {}
        sizes = {}
        for corpus, count in zip(data.identity(), passes, strict=True):  # a mix may list one corpus twice
            shares[corpus.fingerprint] = shares.get(corpus.fingerprint, 0) + corpus.share
            sizes[corpus.fingerprint] = round(record.counters.tokens * corpus.share / count)
        return tuple(Source(share, sizes[fingerprint]) for fingerprint, share in shares.items())
