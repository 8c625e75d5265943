"""All that can be worked out, and refused, before torch is imported."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from ambilm.distributed.launch import is_main_rank
from ambilm.errors import UserError
from ambilm.evaluation.provenance import provenance_for
from ambilm.evaluation.storing import check_replaces
from ambilm.finetuning.config import FinetuneConfig
from ambilm.finetuning.folder import Folder
from ambilm.finetuning.identity import Identity
from ambilm.finetuning.reading.splits import draw, read_splits
from ambilm.finetuning.tasks import Encoded, Setup, Task, task_class
from ambilm.huggingface.sentence_files import Recipe
from ambilm.inference.embedding import check_pooling
from ambilm.io.progress import say
from ambilm.io.storage import checksum
from ambilm.models.config import ModelSpec
from ambilm.objectives import Objective
from ambilm.records.provenance import Provenance
from ambilm.runs.stored_model import StoredModel


@dataclass(frozen=True)
class ResolvedFinetune:
    """A config applied to a model and its data: what every trial of the grid starts from."""

    config: FinetuneConfig
    start: StoredModel
    """The pre-trained model."""
    objective: Objective
    spec: ModelSpec
    """That model with the task's heads and dropout."""
    task: Task[Any]
    train: Encoded[Any]
    dev: Mapping[str, Encoded[Any]]
    """The dev splits, by the prefix of their metrics' names: "" for the main one."""
    test: Encoded[Any] | None
    folder: Folder
    identity: Identity
    """The model, data and settings that all the trials in one folder must share."""
    provenance: Provenance

    @property
    def splits(self) -> dict[str, Encoded[Any]]:
        dev = {split_name(prefix): dev for prefix, dev in self.dev.items()}
        return {"train": self.train} | dev | ({"test": self.test} if self.test else {})


def split_name(prefix: str) -> str:
    return f"dev-{prefix.rstrip('/')}" if prefix else "dev"


def resolve_finetune(
    start: StoredModel, config: FinetuneConfig, folder: Folder, chosen: bool = True
) -> ResolvedFinetune:
    """Unless the user has `chosen` the folder, one with another model's trials is left for a new one."""
    tell = say if is_main_rank() else lambda message: None
    most = start.spec.max_positions
    if config.max_length and config.max_length > most:
        raise UserError(f"{start.name} reads at most {most} tokens. Lower --max-length, or leave it out.")
    if config.task == "seq2seq" and "token" not in start.spec.heads:
        raise UserError(f"{start.name} has no head that predicts tokens. Use a pre-trained language model.")
    made = provenance_for(start, config)
    check_replaces(start, config, made)
    objective, splits = start.last_objective, read_splits(config, tell)
    passed_on = config.model_dump(include=set(Setup.model_fields) - {"max_length", "instructions"})
    length = config.max_length or start.seq_len
    if config.task == "contrastive":
        recipe = _recipe(start, config, tell)
        passed_on["pooling"] = config.pooling or recipe.pooling
        length = config.max_length or min(recipe.max_length or length, most)
        for attention in config.attention:
            check_pooling(passed_on["pooling"], attention)
    setup = Setup(**passed_on, texts=len(splits.train[0].texts), max_length=length)
    task = task_class(config.task)(setup, start.tokenizer, objective.abilities()).fitted(splits.train)
    changes = {
        "config": start.spec.config.model_copy(update={"dropout": config.dropout, "attention_dropout": None}),
        "heads": task.heads(),
        "output_size": start.spec.vocab_size,  # an end token that was added to the vocabulary must be learnt
    }
    spec = start.spec.model_copy(update=changes)
    train = task.encode(draw(splits.train, config.limit))
    dev = {prefix: task.encode(items) for prefix, items in splits.dev.items()}
    test = task.encode(splits.test) if splits.test else None
    identity = Identity.of(start, config, splits, made)
    if not chosen:
        folder = _free_folder(folder, identity)
    resolved = ResolvedFinetune(
        config, start, objective, spec, task, train, dev, test, folder, identity, made
    )
    for name, split in resolved.splits.items():
        for warning in split.warnings(name, task.setup):
            tell(warning)
    folder.check(identity, config.trials())
    return resolved


def _free_folder(folder: Folder, identity: Identity) -> Folder:
    """Leave the default folder to another model's trials, and in a study to other data's too."""
    conflict = folder.conflict(identity)
    causes = ("model", "data") if identity.config.in_study else ("model",)
    if conflict is None or conflict.cause not in causes:
        return folder
    digests = " ".join([identity.manifest.weights, *identity.manifest.items])
    return folder.beside(identity, checksum(digests.encode()).hex()[:8])


def _recipe(start: StoredModel, config: FinetuneConfig, tell: Callable[[str], object]) -> Recipe:
    """How the model has embedded texts so far, of which tuning keeps the pooling and the length."""
    try:
        recipe = start.recipe()
    except UserError as error:
        if not config.pooling:
            raise UserError(f"{error} To tune its backbone alone, give --pooling.") from None
        return Recipe()
    if lost := [
        *(f"the prompt '{each}'" for each in recipe.prompts.values()),
        *["lowercasing"] * recipe.lowercase,
    ]:
        fix = "To keep that, put it into the texts, both for tuning and afterwards."
        tell(f"warning: the tuned model does without {' and '.join(lost)} of {start.name}. {fix}")
    return recipe
