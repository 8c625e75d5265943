"""What a budget comes to on given data: the FLOPs of a step, and the passes. Nothing here imports torch."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from ambilm.example import Example
from ambilm.models.config import ModelSpec
from ambilm.models.flops import Work, training_flops
from ambilm.pipelines.corpus.mix import CorpusMix
from ambilm.pipelines.loader.batches import BatchStream
from ambilm.pipelines.loader.masker import Masker
from ambilm.runs.config import RunConfig

SAMPLED_STEPS = 100
"""A sample is a whole run in miniature, so that it meets every phase of a schedule."""
LANES_FOR_A_BUDGET = 16
"""Rows sampled at each step, where the FLOPs set a run's length."""


@dataclass(frozen=True)
class Sample:
    """The work of some of a run's rows."""

    work: Work
    rows: int

    @classmethod
    def of(cls, rows: Iterable[Example], window: int | None = None) -> Self:
        work = Work(window=window)
        return cls(work, len([work.add(row) for row in rows]))

    @classmethod
    def draw(cls, config: RunConfig, data: CorpusMix, lanes: int = LANES_FOR_A_BUDGET) -> Self:
        """With a fixed seed, so that all seeds, and a run that resumes, get the same budget."""
        masker = Masker(data, config.objective, config.data.isolate_documents)
        stream = BatchStream(
            masker, seed=0, global_batch=lanes, steps=range(SAMPLED_STEPS), lanes=range(lanes)
        )
        return cls.of((row for rows in stream.without_torch() for row in rows), config.model.window)

    def flops_per_step(self, spec: ModelSpec, global_batch: int) -> float:
        return training_flops(spec, self.work) / self.rows * global_batch


def steps_for(flops: float, flops_per_step: float) -> int:
    return max(round(flops / flops_per_step), 1)


def passes(config: RunConfig, data: CorpusMix, steps: int) -> float:
    """How often a run of `steps` reads the corpus that it repeats most."""
    return max(passes_over_each(config, data, steps))


def passes_over_each(config: RunConfig, data: CorpusMix, steps: int) -> list[float]:
    """Return how often a run of `steps` reads each corpus of its mix."""
    shapes = Masker(data, config.objective, config.data.isolate_documents).corpus_shapes()
    rows = steps * config.train.global_batch / sum(shape.weight for shape in shapes)
    return [rows * shape.weight / (shape.blocks * shape.rows) for shape in shapes]
