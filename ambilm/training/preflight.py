"""A config checked against its data, its starting point and its run folder. Nothing here imports torch."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ambilm.distributed.layout import check_layout
from ambilm.errors import UserError
from ambilm.io.storage import without_secrets
from ambilm.models.config import ModelConfig, ModelSpec
from ambilm.pipelines.corpus.corpus import Corpus
from ambilm.pipelines.loader.loader import check_compatible
from ambilm.runs.checkpoints import Checkpoint, complete_checkpoints
from ambilm.runs.config import DataSource, RunConfig
from ambilm.runs.folder import Run
from ambilm.runs.stored_model import StoredModel, find_checkpoint, open_model
from ambilm.settings import flatten

_SAME_IN_A_FORK = ("model.", "data.", "train.seed", "train.global_batch")
_SAME_ON_RESUME = (*_SAME_IN_A_FORK, "objective.", "optimizer.", "init_from", "fork_from")
_FREE = ("data.workers", "data.prefetch")
_FREE_AFTER_IMPORT = {"dropout", "init_std", "max_positions", "segment_types"}


@dataclass(frozen=True)
class ResolvedConfig:
    config: RunConfig
    """With the budget in steps, and the corpora's places in full."""
    corpora: Sequence[tuple[Corpus, float]]
    spec: ModelSpec
    start: StoredModel | None = None
    fork: Checkpoint | None = None

    @property
    def steps(self) -> int:
        return self.config.train.total_steps(self.corpora[0][0].seq_len)

    @property
    def milestones(self) -> set[int]:
        optimizer = self.config.optimizer
        before_decay = [optimizer.decay_start(self.steps)] if optimizer.schedule == "wsd" else []
        return {*self.config.checkpoint.milestones, *before_decay}

    def data_identity(self) -> list[str]:
        """What the corpora hold and how they are mixed, wherever they lie."""
        total = sum(weight for _, weight in self.corpora)
        return [
            f"corpus {corpus.fingerprint[:16]} at {weight / total:.6g}" for corpus, weight in self.corpora
        ]

    def check_resumes(self, checkpoint: Checkpoint) -> None:
        if differences := self._differences(checkpoint, _SAME_ON_RESUME):
            raise UserError(
                f"{checkpoint.path.parent.parent} was started with other settings:{differences}\n"
                "Give the same ones to resume it, or choose another --out."
            )
        cut_short = checkpoint.step == self.steps != checkpoint.record["config"]["train"]["steps"]
        if checkpoint.step > self.steps or cut_short:
            raise UserError(f"{checkpoint.path} leaves nothing of a budget of {self.steps} steps. Raise it.")

    def _check_forks(self, parent: Checkpoint) -> None:
        same = (*_SAME_IN_A_FORK, "objective.") if self.config.objective.needs().memory else _SAME_IN_A_FORK
        if differences := self._differences(parent, same):
            raise UserError(f"A fork must keep these settings of {parent.path}:{differences}")
        if parent.step >= self.steps:
            raise UserError(
                f"{parent.path} is at step {parent.step}, which leaves none of {self.steps} steps."
            )

    def _differences(self, checkpoint: Checkpoint, prefixes: tuple[str, ...]) -> str:
        if "data" not in checkpoint.record:
            raise UserError(f"{checkpoint.path} is not from pre-training. Use init_from to take its weights.")
        before = flatten(checkpoint.record["config"]) | {"data.sources": checkpoint.record["data"]}
        now = flatten(self.config.model_dump(mode="json")) | {"data.sources": self.data_identity()}
        # A key that the checkpoint lacks is from a later release, unless it is a new part of a mixture.
        keys = {*before, *(key for key in now if key.endswith(".objective.name"))}
        return _describe(before, now, [key for key in keys if key.startswith(prefixes) and key not in _FREE])


def resolve_config(config: RunConfig, run: Run, processes: int) -> ResolvedConfig:
    """Refuse all that can be refused before work starts. It writes nothing."""
    check_layout(config.parallel, config.model, processes)
    if config.train.global_batch < (replicas := processes // config.parallel.model_ranks):
        raise UserError(
            f"train.global_batch={config.train.global_batch} leaves some of {replicas} replicas no row."
        )
    _check_folder(run)
    corpora = [(Corpus.open(source.path), source.weight) for source in config.data.sources]
    check_compatible(corpora, config.objective, config.data.isolate_documents)
    corpus = corpora[0][0]
    config = _resolve(config, corpora)

    latest = next(reversed(complete_checkpoints(run)), None)
    start = open_model(config.init_from) if config.init_from and not latest else None
    fork = _find_fork(config.fork_from) if config.fork_from and not latest else None
    if start:
        _check_start(start, config.model, corpus)
    origin = latest or start or fork
    sizes = (origin.spec.vocab_size, origin.spec.output_size) if origin else (corpus.vocabulary.size, None)
    resolved = ResolvedConfig(
        config, corpora, config.model_spec(sizes[0], corpus.seq_len, sizes[1]), start, fork
    )
    if latest:
        resolved.check_resumes(latest)
    if fork:
        resolved._check_forks(fork)
    if late := [step for step in config.checkpoint.milestones if step > resolved.steps]:
        raise UserError(f"checkpoint.milestones has step {late[0]}, but the run ends at {resolved.steps}.")
    return resolved


def guess_micro_batch(config: RunConfig, seq_len: int, replicas: int, on_gpu: bool) -> int:
    """Rows whose activations take about 16 GB on a GPU or 1.5 GB on a CPU; fewer, to fill a pipeline."""
    model, parallel = config.model, config.parallel
    per_token = (34 if on_gpu else 68) * model.width * model.layers / parallel.tensor
    rows = math.ceil(config.train.global_batch / replicas)
    most = min((16e9 if on_gpu else 1.5e9) / per_token / seq_len, rows / (4 * parallel.pipeline - 3))
    return math.ceil(rows / math.ceil(rows / max(int(most), 1)))


def _resolve(config: RunConfig, corpora: Sequence[tuple[Corpus, float]]) -> RunConfig:
    budget = {"steps": config.train.total_steps(corpora[0][0].seq_len), "tokens": None}
    sources = tuple(
        DataSource(path=without_secrets(corpus.location), weight=weight) for corpus, weight in corpora
    )
    changes: dict[str, Any] = {
        "train": config.train.model_copy(update=budget),
        "data": config.data.model_copy(update={"sources": sources}),
    }
    return config.model_copy(update=changes)


def _check_folder(run: Run) -> None:
    if run.path.is_file():
        raise UserError(f"{run.path} is a file. Give --out a folder.")
    if run.exists():
        run.settings()
    elif taken := [
        path for path in (run.metrics_file, run.checkpoints, run.path / "tokenizer") if path.exists()
    ]:
        raise UserError(f"{run.path} is not a run, yet holds {taken[0].name}. Choose another --out.")


def _find_fork(name: str) -> Checkpoint:
    if checkpoint := find_checkpoint(Path(name)):
        return checkpoint
    raise UserError(f"fork_from: there is no run or checkpoint at {name}.")


def _check_start(start: StoredModel, model: ModelConfig, corpus: Corpus) -> None:
    if start.tokenizer.fingerprint != corpus.tokenizer().fingerprint:
        raise UserError(
            f"The corpus was prepared with another tokenizer than that of {start.name}. "
            f"Prepare it with --tokenizer {start.name}."
        )
    before, now = (
        flatten({"model": each.model_dump() | {"kv_heads": each.kv_groups, "mlp_width": each.inner_width}})
        for each in (start.spec.config, model)
    )
    if differences := _describe(
        before, now, [f"model.{key}" for key in ModelConfig.model_fields.keys() - _FREE_AFTER_IMPORT]
    ):
        raise UserError(
            f"{start.name} has another architecture:{differences}\nLeave out the size preset and these keys."
        )


def _describe(before: Mapping[str, Any], now: Mapping[str, Any], keys: Sequence[str]) -> str:
    changed = sorted(key for key in keys if before.get(key) != now.get(key))
    return "".join(f"\n  {key}: was {before.get(key)}, now {now.get(key)}" for key in changed)
