"""A config checked against its data, its starting point and its run folder. Nothing here imports torch."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ambilm.changes import Change, MayChange, forbidden_changes
from ambilm.distributed.launch import is_main_rank
from ambilm.distributed.layout import check_layout
from ambilm.errors import UserError
from ambilm.io.progress import say
from ambilm.models.config import ModelConfig, ModelSpec
from ambilm.pipelines.corpus.corpus import Corpus
from ambilm.pipelines.corpus.mix import CorpusMix
from ambilm.pipelines.loader.masker import check_compatible
from ambilm.records import migrate
from ambilm.records.corpus_id import describe_corpora
from ambilm.runs.checkpoints import Checkpoint, checkpoint_path
from ambilm.runs.config import BUDGETS, DataSource, RunConfig
from ambilm.runs.folder import Run
from ambilm.runs.saved import SavedWork
from ambilm.runs.stored_model import StoredModel, find_checkpoint, open_model
from ambilm.training.budget import Sample, steps_for
from ambilm.training.restart import plateau_step, restart_point


@dataclass(frozen=True)
class ResolvedConfig:
    config: RunConfig
    """With the budget in steps, and absolute paths to the corpora."""
    data: CorpusMix
    spec: ModelSpec
    start: StoredModel | None = None
    """What `init_from` names. Both this and `fork` are None once the run has a checkpoint of its own."""
    fork: Checkpoint | None = None
    plateau: int | None = None
    """The step that the run goes back to, because its budget has grown."""
    keeps_earlier_preset: bool = False
    """Whether a preset has changed since this run, or its starting point, began with it."""

    @property
    def steps(self) -> int:
        return self.config.train.total_steps(self.data.seq_len)

    @property
    def milestones(self) -> set[int]:
        """The steps whose checkpoints are never pruned."""
        optimizer = self.config.optimizer
        before_decay = [optimizer.decay_start(self.steps)] if optimizer.schedule == "wsd" else []
        return {*self.config.checkpoint.milestones, *before_decay}

    def check_resumes(self, checkpoint: Checkpoint) -> None:
        self.check_same_run(checkpoint)
        cut_short = checkpoint.step == self.steps != checkpoint.record.total_steps
        if checkpoint.step > self.steps or cut_short:
            raise UserError(f"{checkpoint.path} leaves nothing of a budget of {self.steps} steps. Raise it.")

    def check_same_run(self, checkpoint: Checkpoint) -> None:
        """That only its record exists is enough."""
        changes = forbidden_changes(checkpoint.record.config.values, self.config, MayChange.ON_RESUME)
        changes = [each for each in changes if not (each.key == "fork_from" and self._same_parent(each))]
        if self.plateau == 0:  # a fork that starts again has a new decay, which need not be the same share
            changes = [each for each in changes if each.key != "optimizer.decay"]
        if changes := self._by_content(changes, checkpoint):
            raise UserError(
                f"{checkpoint.path.parent.parent} was started with other settings:{_listed(changes)}\n"
                "Give the same ones to resume it, or choose another --out."
            )

    def _same_parent(self, change: Change) -> bool:
        """The parent's folder may have moved. Only a fork that starts again may name another of its steps."""
        before, now = (Path(path or "").parts[-3:] for path in (change.before, change.now))
        return before[:2] == now[:2] and len(now) == 3 and (before == now or self.plateau == 0)

    def _check_forks(self, parent: Checkpoint) -> None:
        if changes := self._by_content(self.config.changes_in_a_fork(parent.record.config.values), parent):
            raise UserError(f"A fork must keep these settings of {parent.path}:{_listed(changes)}")
        if not parent.resumable:
            raise UserError(f"{parent.path} has no optimizer state. Use init_from to take its weights.")
        if parent.step >= self.steps:
            raise UserError(
                f"{parent.path} is at step {parent.step}, which leaves none of {self.steps} steps."
            )

    def _by_content(self, changes: Sequence[Change], checkpoint: Checkpoint) -> list[Change]:
        """`changes`, with the corpora compared by what they hold, so that they may have moved."""
        before, now = checkpoint.record.data, self.data.identity()
        if before is None:
            raise UserError(f"{checkpoint.path} is not from pre-training. Use init_from to take its weights.")
        changes = [each for each in changes if not each.key.startswith("data.sources")]
        if before != now:
            changes.append(Change("data.sources", describe_corpora(before), describe_corpora(now)))
        return changes


def resolve_config(
    config: RunConfig,
    run: Run,
    processes: int,
    parent_is_due: bool = False,
    work: SavedWork | None = None,
    data: CorpusMix | None = None,
) -> ResolvedConfig:
    """Make every check that needs no process group, for a job of `processes` ranks. It writes nothing.

    With `parent_is_due`, `fork_from` is not opened, since a study has yet to train it.
    A caller that has read the run's `work` or opened its `data` can pass those.
    """
    check_layout(config.parallel, config.model, processes)
    if config.train.global_batch < (replicas := processes // config.parallel.model_ranks):
        raise UserError(
            f"train.global_batch={config.train.global_batch} leaves some of {replicas} replicas no row."
        )
    _check_folder(run)
    work = work or SavedWork.read(run)
    given, config = config, _as_begun(config, work, parent_is_due)
    keeps_earlier_preset = config != given
    data = data or CorpusMix((Corpus.open(source.path), source.weight) for source in config.data.sources)
    check_compatible(data, config.objective, config.data.isolate_documents)
    config = _resolve(config, data)

    plateau = plateau_step(run, work, steps := config.train.total_steps(data.seq_len))
    latest = restart_point(run, work, steps, plateau)
    start = open_model(config.init_from) if config.init_from and not latest else None
    fork = _find_fork(config.fork_from) if config.fork_from and not (latest or parent_is_due) else None
    if start:
        _check_start(start, config.model, data)
    origin = latest or start or fork
    spec = config.model_spec(data.vocabulary.size, data.seq_len, origin=origin.spec if origin else None)
    if not origin and _began_with_init_std(config, work):
        model = spec.config.model_copy(update={"embedding_std": config.model.init_std})
        spec = spec.model_copy(update={"config": model})
    if spec.added_tokens and (taken := list(filter(data.tokenizer().has, spec.added_tokens))):
        raise UserError(f"The objective asks for the token {taken[0]}, which the tokenizer has. Rename it.")
    was = origin.spec if origin and not (start and start.foreign) else spec
    if was.output_size < min(was.vocab_size, spec.output_size) and spec.config.tied_output and is_main_rank():
        say(
            "warning: the objective's tokens make the mask token predictable, which moves its tied embedding."
        )
    resolved = ResolvedConfig(config, data, spec, start, fork, plateau, keeps_earlier_preset)
    if latest:
        resolved.check_resumes(latest)
    elif plateau == 0 and (record := work.last):
        resolved.check_same_run(Checkpoint(checkpoint_path(run, record.step), record))
    if fork:
        resolved._check_forks(fork)
    if late := [step for step in config.checkpoint.milestones if step > resolved.steps]:
        raise UserError(f"checkpoint.milestones has step {late[0]}, but the run ends at {resolved.steps}.")
    return resolved


def sources_of(data: CorpusMix) -> tuple[DataSource, ...]:
    """As a run's config stores them."""
    return tuple(DataSource(path=corpus.name, weight=weight) for corpus, weight in data.weighted)


def _as_begun(config: RunConfig, work: SavedWork, parent_is_due: bool) -> RunConfig:
    """A command goes on meaning what it did when it began the run, or the one that it starts from."""
    if not config.has_earlier_meaning:
        return config
    if begun := work.last.config if work.last else work.config:
        return config.as_begun(begun.values, MayChange.ON_RESUME)
    if config.fork_from and not parent_is_due:
        return config.as_begun(_find_fork(config.fork_from).record.config.values, MayChange.IN_A_FORK)
    if config.init_from:
        model = open_model(config.init_from).spec.config.model_dump(mode="json")
        return config.as_begun({"model": model}, MayChange.WITH_INIT_FROM)
    return config


def _began_with_init_std(config: RunConfig, work: SavedWork) -> bool:
    """Tell whether release 0.1.0 queued or began this run, which then keeps its initial weights."""
    if config.model.init != "normal" or config.model.embedding_std:
        return False
    if work.config and not forbidden_changes(work.config.values, config, MayChange.ON_RESUME):
        stored = work.config.values["model"]
    else:
        stored = {}
    return any(map(migrate.lacks_embedding_std, (stored, config.model.model_fields_set)))


def _resolve(config: RunConfig, data: CorpusMix) -> RunConfig:
    if config.train.flops:
        spec = config.model_spec(data.vocabulary.size, data.seq_len)
        per_step = Sample.draw(config, data).flops_per_step(spec, config.train.global_batch)
        steps = steps_for(config.train.flops, per_step)
    else:
        steps = config.train.total_steps(data.seq_len)
    budget = dict.fromkeys(BUDGETS) | {"steps": steps}
    changes: dict[str, Any] = {
        "train": config.train.model_copy(update=budget),
        "data": config.data.model_copy(update={"sources": sources_of(data)}),
    }
    return config.model_copy(update=changes)


def _check_folder(run: Run) -> None:
    if run.path.is_file():
        raise UserError(f"{run.path} is a file. Give --out a folder.")
    if run.exists():
        return
    if taken := [
        path for path in (run.metrics_file, run.checkpoints, run.path / "tokenizer") if path.exists()
    ]:
        raise UserError(f"{run.path} is not a run, yet holds {taken[0].name}. Choose another --out.")


def _find_fork(name: str) -> Checkpoint:
    if checkpoint := find_checkpoint(Path(name)):
        return checkpoint
    raise UserError(f"fork_from: there is no run or checkpoint at {name}.")


def _check_start(start: StoredModel, model: ModelConfig, data: CorpusMix) -> None:
    if start.tokenizer.fingerprint != data.tokenizer().fingerprint:
        raise UserError(
            f"The corpus was prepared with another tokenizer than that of {start.name}. "
            f"Prepare it with --tokenizer {start.name}."
        )
    # An unset size and the same size spelled out are one architecture.
    before, now = (
        each.model_copy(
            update={"kv_heads": each.kv_groups, "mlp_width": each.inner_width, "head_dim": each.head_width}
        )
        for each in (start.spec.config, model)
    )
    if changes := forbidden_changes(before.model_dump(), now, MayChange.WITH_INIT_FROM, "model"):
        raise UserError(
            f"{start.name} has another architecture:{_listed(changes)}\n"
            "Leave out the size preset and these keys."
        )


def _listed(changes: Sequence[Change]) -> str:
    return "".join(f"\n  {change}" for change in changes)
