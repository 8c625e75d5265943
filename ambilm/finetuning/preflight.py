"""All that can be worked out, and refused, before torch is imported."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ambilm.distributed.launch import is_main_rank
from ambilm.errors import UserError
from ambilm.evaluation.provenance import provenance_for
from ambilm.evaluation.storing import check_replaces
from ambilm.finetuning.config import Attention, FinetuneConfig
from ambilm.finetuning.folder import Folder
from ambilm.finetuning.identity import Identity
from ambilm.finetuning.items import Item
from ambilm.finetuning.reading.splits import TRAIN, draw, read_splits, unseen_items
from ambilm.finetuning.scoring import ScoredItems
from ambilm.finetuning.tasks import Encoded, Setup, Task, task_class
from ambilm.finetuning.tasks.contrastive import Field
from ambilm.huggingface.sentence_files import Recipe
from ambilm.inference.embedding import check_pooling
from ambilm.io.progress import say
from ambilm.io.storage import checksum
from ambilm.models.config import ModelSpec
from ambilm.objectives import Objective
from ambilm.records.provenance import Provenance
from ambilm.runs.stored_model import StoredModel


@dataclass(frozen=True, eq=False)
class Reading:
    """How the trials of an attention read the data. Both attentions share one wherever they can."""

    task: Task[Any]
    spec: ModelSpec
    """The pre-trained model with the task's heads and dropout."""
    splits: Mapping[str, Encoded[Any]]
    """Every split by name, with the training items as `train`."""


@dataclass(frozen=True)
class ResolvedFinetune:
    """A config applied to a model and its data: what every trial of the grid starts from."""

    config: FinetuneConfig
    start: StoredModel
    """The pre-trained model."""
    objective: Objective
    readings: Mapping[Attention, Reading]
    scored: Mapping[str, ScoredItems]
    """The items that count in each dev and test split, by its name."""
    folder: Folder
    identity: Identity
    """The model, data and settings that all the trials in one folder must share."""
    provenance: Provenance

    def was_cut_otherwise(self) -> bool:
        """Tell whether an earlier release's trials read other tokens of some item."""
        for reading in self.readings.values():
            if any(reading.task.was_cut_otherwise(split.rows) for split in reading.splits.values()):
                return True
        return False

    def cuts(self) -> dict[str, dict[str, int]]:
        """Count the truncated items of each split, under the attention that cuts the most."""
        counts: dict[str, Counter[str]] = defaultdict(Counter)
        for reading in self.readings.values():
            for name, split in reading.splits.items():
                counts[name] |= Counter(split.cuts)
        return {name: dict(each) for name, each in counts.items()}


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
    items = {TRAIN: draw(splits.train, config.limit), **splits.held_out}
    readings = _readings(start, config, task, items)
    encoded, scored = readings[config.attention[0]].splits, {}
    for name, places in unseen_items(config, splits, tell).items():
        candidates = None
        if config.task == "contrastive":
            candidates = np.array(list(Field([row for [row] in encoded[name].rows]).sizes()))
        scored[name] = ScoredItems.of(folder.task, items[TRAIN], items[name], places, candidates)
    identity = Identity.of(start, config, splits, made)
    if not chosen:
        folder = _free_folder(folder, identity)
    warnings: list[str] = []
    for reading in readings.values():
        for name, split in reading.splits.items():
            warnings += split.warnings(name, task.setup)
    for warning in dict.fromkeys(warnings):
        tell(warning)
    folder.check(identity)
    return ResolvedFinetune(config, start, objective, readings, scored, folder, identity, made)


def _readings(
    start: StoredModel, config: FinetuneConfig, task: Task[Any], items: Mapping[str, Sequence[Item]]
) -> dict[Attention, Reading]:
    model = start.spec.config.model_copy(update={"dropout": config.dropout, "attention_dropout": None})
    readings: dict[Attention, Reading] = {}
    for attention in config.attention:
        own = task.under(attention)
        reading = next((each for each in readings.values() if each.task is own), None)
        if reading is None:
            # An end token that was added to the vocabulary must be learnt, so every token is an output.
            changes = {"config": model, "heads": own.heads(), "output_size": start.spec.vocab_size}
            splits = {name: own.encode(each) for name, each in items.items()}
            reading = Reading(own, start.spec.model_copy(update=changes), splits)
        readings[attention] = reading
    return readings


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
