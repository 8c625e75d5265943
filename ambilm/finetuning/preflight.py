"""All that can be worked out, and refused, before torch is imported."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ambilm.changes import MayChange, changeable_keys
from ambilm.distributed.launch import is_main_rank
from ambilm.errors import UserError
from ambilm.finetuning.config import FinetuneConfig
from ambilm.finetuning.folder import Folder
from ambilm.finetuning.splits import Splits, draw, read_splits
from ambilm.finetuning.tasks import Encoded, Setup, Task, task_class
from ambilm.io.progress import say
from ambilm.models.config import ModelSpec
from ambilm.objectives import Objective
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
    folder: Folder
    identity: dict[str, Any]
    """The model, data and settings that all the trials in one folder must share."""

    @property
    def splits(self) -> dict[str, Encoded[Any]]:
        return {"train": self.train} | {split_name(prefix): dev for prefix, dev in self.dev.items()}


def split_name(prefix: str) -> str:
    return f"dev-{prefix.rstrip('/')}" if prefix else "dev"


def resolve_finetune(start: StoredModel, config: FinetuneConfig, folder: Folder) -> ResolvedFinetune:
    tell = say if is_main_rank() else lambda message: None
    most = start.spec.max_positions
    if config.max_length and config.max_length > most:
        raise UserError(f"{start.name} reads at most {most} tokens. Lower --max-length, or leave it out.")
    if config.task == "seq2seq" and "token" not in start.spec.heads:
        raise UserError(f"{start.name} has no head that predicts tokens. Use a pre-trained language model.")
    objective, splits = start.last_objective, read_splits(config, tell)
    passed_on = config.model_dump(include=set(Setup.model_fields) - {"max_length"})
    length = config.max_length or start.seq_len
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
    identity = _identity(start, config, splits)
    resolved = ResolvedFinetune(config, start, objective, spec, task, train, dev, folder, identity)
    for name, split in resolved.splits.items():
        for warning in split.warnings(name, task.setup):
            tell(warning)
    folder.check(identity, config.trials())
    return resolved


def _identity(start: StoredModel, config: FinetuneConfig, splits: Splits) -> dict[str, Any]:
    if start.checkpoint:
        model = hashlib.sha256(json.dumps(start.checkpoint.record.files).encode()).hexdigest()[:32]
    else:
        model = str(Path(start.name).resolve()) if Path(start.name).exists() else start.name
    # The data is compared by its content, so its files may move.
    fixed = config.model_dump(mode="json", exclude=changeable_keys(FinetuneConfig, MayChange.ON_RESUME))
    return fixed | {"model": model, "data": splits.digest()}
