"""The published speeds of GPT-style models on H100 SXM cards in bf16, which the estimates are held against.

llm.c's is in the heading of scripts/run_gpt2_1558M.sh in github.com/karpathy/llm.c. llm-foundry's are in
scripts/train/benchmarking/README.md in github.com/mosaicml/llm-foundry.
"""

from dataclasses import dataclass

from ambilm.runs.config import RunConfig
from ambilm.runs.presets import load_config


@dataclass(frozen=True)
class PublishedRun:
    name: str
    layers: int
    width: int
    heads: int
    seq_len: int
    ranks: int
    micro_batch: int
    micro_batches: int
    tokens_per_s: float
    """A GPU's."""
    recompute: bool = False

    def config(self) -> RunConfig:
        """Return ambilm's causal run of the same shape and batch."""
        overrides = {
            "model.layers": self.layers,
            "model.width": self.width,
            "model.heads": self.heads,
            "train.global_batch": self.ranks * self.micro_batch * self.micro_batches,
            "train.micro_batch": self.micro_batch,
            "parallel.recompute": self.recompute,
        }
        return load_config("125m", "nxtuni", overrides=overrides)


RUNS = (
    PublishedRun("llm.c 1.6B", 48, 1600, 25, 1024, 8, 16, 8, 2**20 / 2.80 / 8),  # it gives a step's seconds
    PublishedRun("llm-foundry 1B", 24, 2048, 16, 1024, 8, 18, 4, 48_910),
    PublishedRun("llm-foundry 760M", 24, 1536, 12, 1024, 8, 48, 2, 78_581),
    PublishedRun("llm-foundry 3B", 32, 2560, 32, 1024, 8, 20, 6, 27_046),
    PublishedRun("llm-foundry 7B, recomputed", 32, 4096, 32, 1024, 8, 64, 2, 10_203, recompute=True),
    PublishedRun("llm-foundry 7B", 32, 4096, 32, 2048, 8, 6, 1, 10_643),
    PublishedRun("llm-foundry 7B", 32, 4096, 32, 2048, 128, 6, 1, 10_475),
)
