"""What the rows of a run look like, from its corpora or, where those cannot be read, from made-up text."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache

import numpy as np

from ambilm.document import SPECIAL_SLOTS, Document, Vocabulary
from ambilm.errors import UserError
from ambilm.example import Example
from ambilm.io.progress import say
from ambilm.models.config import ModelSpec
from ambilm.objectives import Context, Objective
from ambilm.pipelines.corpus.corpus import Corpus
from ambilm.pipelines.corpus.mix import CorpusMix
from ambilm.pipelines.loader.masker import check_compatible
from ambilm.runs.config import DataSource, RunConfig
from ambilm.studies.config import StudyConfig
from ambilm.training.budget import LANES_FOR_A_BUDGET, SAMPLED_STEPS, Sample, passes

_LANES_FOR_AN_ESTIMATE = 2
_NOTICEABLE = 1.1  # a ratio of passes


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
        self._lanes = LANES_FOR_A_BUDGET if study.match == "flops" else _LANES_FOR_AN_ESTIMATE
        self._open = cache(self._open_now)
        self._samples: dict[tuple[str, int], Sample] = {}

    def of(self, config: RunConfig) -> Workload:
        if data := self._open(config.data.sources):
            check_compatible(data, config.objective, config.data.isolate_documents)
            seq_len, vocab_size = data.seq_len, data.vocabulary.size
        else:
            assert self._assumed
            seq_len, vocab_size = self._assumed.seq_len, self._assumed.vocab_size
        return Workload(config.model_spec(vocab_size, seq_len), seq_len, data)

    def flops_per_step(self, config: RunConfig) -> float:
        workload, lanes = self.of(config), LANES_FOR_A_BUDGET if config.train.flops else self._lanes
        key = config.model_dump_json(include={"objective": True, "data": True, "model": {"window"}}), lanes
        if key not in self._samples:
            self._samples[key] = (
                Sample.draw(config, workload.data, lanes)
                if workload.data
                else Sample.of(_made_up_rows(config.objective, workload), config.model.window)
            )
        return self._samples[key].flops_per_step(workload.spec, config.train.global_batch)

    def passes(self, config: RunConfig, steps: int) -> float | None:
        """Over the corpus that the run repeats most. None if that cannot be read."""
        return passes(config, data, steps) if (data := self._open(config.data.sources)) else None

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


def unequal_repeats(runs: Iterable[tuple[str, str, float | None]]) -> Iterator[str]:
    """Warn of each size at which one objective repeats the data more. `runs`: size, objective, passes."""
    sizes: dict[str, list[tuple[float, str]]] = {}
    for size, objective, count in runs:
        if count is not None:
            sizes.setdefault(size, []).append((count, objective))
    for size, counts in sizes.items():
        (fewest, rarely), (most, often) = min(counts), max(counts)
        if most > _NOTICEABLE * max(fewest, 1):
            yield (
                f"At {size}, {often} reads the data {most:.3g} times and {rarely} {fewest:.3g} times. "
                "Repeated text teaches less, so the comparison measures that too. Use more data."
            )


def _made_up_rows(objective: Objective, workload: Workload) -> Iterator[Example]:
    """A masked row for each sampled step, each of one synthetic document that fills it."""
    size, slots = workload.spec.vocab_size, np.arange(workload.seq_len - SPECIAL_SLOTS)
    vocabulary = Vocabulary(size, end=0, mask=1, cls=0, sep=0, special=(0, 1))
    documents = [Document(id, 2 + slots % (size - 2), slots % 4 < 3, slots % 24 == 0) for id in range(2)]
    unigram, rng = np.full(size, 1 / size, np.float32), np.random.default_rng(0)
    contexts = (
        Context(vocabulary, documents, unigram, step / SAMPLED_STEPS, workload.spec.added_tokens)
        for step in range(SAMPLED_STEPS)
    )
    return (objective.example(documents[0], context, rng) for context in contexts)
