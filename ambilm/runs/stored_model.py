"""MODEL, as commands take it: a run folder, one checkpoint, or a Hugging Face name or folder."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ambilm.errors import UserError
from ambilm.io.progress import say
from ambilm.models.config import ModelSpec
from ambilm.objectives import Objective, objective_from
from ambilm.pipelines.tokenizer import Tokenizer
from ambilm.registry import untrusted
from ambilm.runs.checkpoints import (
    RECORD,
    Checkpoint,
    DamagedCheckpoint,
    checkpoint_paths,
    complete_checkpoints,
    has_saved_before,
)
from ambilm.runs.folder import Run

if TYPE_CHECKING:
    from ambilm.huggingface.sentence_files import Recipe
    from ambilm.models.weights import Weights


@dataclass(frozen=True)
class StoredModel:
    """A model on disk or on the hub. Opening one imports no torch, and `weights()` reads tensors lazily."""

    name: str
    spec: ModelSpec
    tokenizer: Tokenizer
    objective_settings: Mapping[str, Any]
    weights: Callable[..., "Weights"]
    """With `heads_matter=False`, it does not warn of the heads that a Hugging Face model lacks."""
    weights_digest: Callable[[], str]
    """Equal for the same stored weights, wherever they lie."""
    seq_len: int
    """The length of its training rows. It may have positions beyond that, which it has never practised."""
    finetuned: Mapping[str, Any]
    """The `attention` and the `setup` that it was fine-tuned with. Empty if it was only pre-trained."""
    checkpoint: Checkpoint | None = None
    foreign: bool = False
    """Whether it is neither one of ambilm's checkpoints nor one of its exports."""

    @property
    def has_task_head(self) -> bool:
        """Whether it was fine-tuned for anything but writing text."""
        return self.finetuned.get("setup", {}).get("task") not in (None, "seq2seq")

    def recipe(self) -> "Recipe":
        """How it was trained to embed a text, by ambilm or by sentence-transformers."""
        from ambilm.huggingface.files import Files
        from ambilm.huggingface.sentence_files import Recipe, read_recipe

        if pooling := (setup := self.finetuned.get("setup", {})).get("pooling"):
            return Recipe(pooling, normalize=True, max_length=setup["max_length"])
        return Recipe() if self.checkpoint else read_recipe(Files(self.name))

    @property
    def objective(self) -> Objective:
        """What it was pre-trained with. A name in a stranger's checkpoint never causes an import."""
        with untrusted():
            return objective_from(self.objective_settings)

    @property
    def last_objective(self) -> Objective:
        """What a checkpoint's last step was trained with, which matters halfway through a schedule."""
        if self.checkpoint is None or self.finetuned:  # a fine-tuned model's steps are its task's
            return self.objective
        return self.objective.at(max(self.checkpoint.step - 1, 0) / self.checkpoint.record.total_steps)

    @property
    def run(self) -> Run | None:
        """The run that the checkpoint lies in, if it still does."""
        if self.checkpoint is None:
            return None
        folder = self.checkpoint.path.resolve().parent
        return run if (run := Run(folder.parent)).exists() and folder == run.checkpoints else None


def open_model(name: str | Path) -> StoredModel:
    if checkpoint := find_checkpoint(Path(name)):
        record, spec = checkpoint.record, checkpoint.spec
        return StoredModel(
            str(name),
            spec,
            Tokenizer.load(checkpoint.path / "tokenizer"),
            record.config.objective,
            lambda heads_matter=True: _weights(checkpoint),
            lambda: record.weights_digest,
            seq_len=record.seq_len or spec.max_positions,
            finetuned=record.finetuned or {},
            checkpoint=checkpoint,
        )

    from ambilm.huggingface import open_pretrained

    pretrained = open_pretrained(str(name))
    tokenizer = Tokenizer.load(str(name))
    spec = pretrained.spec
    imported = pretrained.imported(tokenizer.vocabulary.end, tokenizer.leading_tokens())
    size = max(spec.vocab_size, tokenizer.vocabulary.size)
    spec = spec.model_copy(update={"vocab_size": size, "imported": imported})

    def with_added_tokens(heads_matter: bool = True) -> "Weights":
        from ambilm.models.weights import initial_weights

        return initial_weights(spec, seed=0, start=pretrained.weights(heads_matter))

    return StoredModel(
        str(name),
        spec,
        tokenizer,
        pretrained.objective,
        with_added_tokens,
        pretrained.files.digest,
        seq_len=pretrained.exported.get("seq_len", spec.max_positions),
        finetuned=pretrained.exported.get("finetuned", {}),
        foreign=not pretrained.exported,
    )


def find_checkpoint(path: Path) -> Checkpoint | None:
    """The checkpoint at `path`, a run's newest complete one, or a fine-tuning's best. Otherwise None."""
    run = Run(path := path.expanduser())
    if (path / "finetune.json").is_file():
        if not (path / "model" / RECORD).exists():
            raise UserError(f"The fine-tuning in {path} has no model yet. Run its command again.")
        return Checkpoint.open(path / "model")
    if (path / RECORD).exists() or path in checkpoint_paths(Run(path.parent.parent)):
        return Checkpoint.open(path)
    if not run.exists():
        return None
    if not (found := complete_checkpoints(run)):
        if paths := checkpoint_paths(run):
            Checkpoint.open(paths[-1])  # which names the damage
        if has_saved_before(run):
            raise UserError(f"The run {path} has saved before, but {run.checkpoints} is now empty or gone.")
        raise UserError(f"The run {path} has no complete checkpoint yet.")
    if found[-1].path != (newest := checkpoint_paths(run)[-1]):
        try:
            Checkpoint.open(newest)
        except DamagedCheckpoint as error:
            say(f"warning: {error}")
    if found[-1].step < (steps := run.record().steps):
        say(f"warning: {path} is unfinished; using its checkpoint at step {found[-1].step} of {steps}.")
    return found[-1]


def _weights(checkpoint: Checkpoint) -> "Weights":
    from ambilm.runs.tensor_store import read_tensors

    checkpoint.verify([name for name in checkpoint.record.files if name.startswith("model")])
    return read_tensors(checkpoint, "model.")
