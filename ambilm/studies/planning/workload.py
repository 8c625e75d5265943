"""What the rows of a run look like, from its corpora or, where those cannot be read, from made-up text."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

import numpy as np

from ambilm.document import SPECIAL_SLOTS, Document, Vocabulary
from ambilm.errors import UserError
from ambilm.example import Example
from ambilm.io.progress import say
from ambilm.models.config import ModelSpec
from ambilm.models.flops import Work, training_flops
from ambilm.objectives import Context, Objective
from ambilm.pipelines.corpus.corpus import Corpus
from ambilm.pipelines.corpus.mix import CorpusMix
from ambilm.pipelines.loader.batches import BatchStream
from ambilm.pipelines.loader.masker import Masker, check_compatible
from ambilm.runs.config import DataSource, RunConfig
from ambilm.studies.config import StudyConfig

# The sample is a whole run in miniature, so that it meets every phase of a schedule.
_STEPS = 100
_LANES = {"estimate": 2, "budget": 16}
"""Rows sampled at each step: more where the FLOPs set a run's length, and are not just reported."""


@dataclass(frozen=True)
class Workload:
    """The model and the data of one run, as far as its cost depends on them."""

    spec: ModelSpec
    seq_len: int
    data: CorpusMix | None
    """None where the corpus cannot be read, and the study's `assume` stands in for it."""


class Workloads:
    """Opens each corpus and samples each objective once. Unless it `needs_data`, a corpus may be missing."""

    def __init__(self, study: StudyConfig, *, needs_data: bool, warn: bool = True) -> None:
        self._warn = warn
        self._assumed = None if needs_data else study.assume
        self._lanes = _LANES["budget" if study.match == "flops" else "estimate"]
        self._open = cache(self._open_now)
        self._samples: dict[str, tuple[Work, int]] = {}  # the work of so many rows

    def of(self, config: RunConfig) -> Workload:
        if data := self._open(config.data.sources):
            check_compatible(data, config.objective, config.data.isolate_documents)
            seq_len, vocab_size = data.seq_len, data.vocabulary.size
        else:
            assert self._assumed
            seq_len, vocab_size = self._assumed.seq_len, self._assumed.vocab_size
        return Workload(config.model_spec(vocab_size, seq_len), seq_len, data)

    def flops_per_step(self, config: RunConfig) -> float:
        """The mean FLOPs of a step, from a sample with a fixed seed, so all seeds get the same budget."""
        workload = self.of(config)
        key = config.model_dump_json(include={"objective", "data"})
        if key not in self._samples:
            rows = (
                _real_rows(config, workload.data, self._lanes)
                if workload.data
                else _made_up_rows(config.objective, workload)
            )
            work = Work()
            self._samples[key] = work, len([work.add(row) for row in rows])
        work, count = self._samples[key]
        return training_flops(workload.spec, work) / count * config.train.global_batch

    def _open_now(self, sources: tuple[DataSource, ...]) -> CorpusMix | None:
        try:
            corpora = [(Corpus.open(source.path), source.weight) for source in sources]
        except UserError as error:
            if not self._assumed:
                raise
            if self._warn:
                say(
                    f"warning: {error} Assuming full rows of {self._assumed.seq_len:,} slots and a "
                    f"vocabulary of {self._assumed.vocab_size:,} (see `assume` in the study file)."
                )
            return None
        return CorpusMix(corpora)


def _real_rows(config: RunConfig, data: CorpusMix, lanes: int) -> Iterator[Example]:
    masker = Masker(data, config.objective, config.data.isolate_documents)
    stream = BatchStream(masker, seed=0, global_batch=lanes, steps=range(_STEPS), lanes=range(lanes))
    return (row for rows in stream.without_torch() for row in rows)


def _made_up_rows(objective: Objective, workload: Workload) -> Iterator[Example]:
    """A masked row for each sampled step, each of one synthetic document that fills it."""
    size, slots = workload.spec.vocab_size, np.arange(workload.seq_len - SPECIAL_SLOTS)
    vocabulary = Vocabulary(size, end=0, mask=1, cls=0, sep=0, special=(0, 1))
    documents = [Document(id, 2 + slots % (size - 2), slots % 4 < 3, slots % 24 == 0) for id in range(2)]
    unigram, rng = np.full(size, 1 / size, np.float32), np.random.default_rng(0)
    contexts = (Context(vocabulary, documents, unigram, step / _STEPS) for step in range(_STEPS))
    return (objective.example(documents[0], context, rng) for context in contexts)
