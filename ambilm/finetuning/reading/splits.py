"""From `--data`, `--dev` and `--test` to the items of each split."""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from ambilm.errors import UserError
from ambilm.evaluation.base import TestItem
from ambilm.finetuning.catalogue import TASKS, find_files
from ambilm.finetuning.config import FinetuneConfig
from ambilm.finetuning.copies import clusters_of, input_of
from ambilm.finetuning.entities import entity_type
from ambilm.finetuning.items import Item, Unlabelled
from ambilm.finetuning.reading.reader import ItemReader

TRAIN, DEV, TEST = "train", "dev", "test"
_ONE_HELD_OUT_IN = 10


@dataclass(frozen=True)
class Splits:
    train: list[Item]
    dev: Mapping[str, list[Item]]
    """By the prefix of their metrics' names. The split whose prefix is "" ranks the trials."""
    test: list[Item] | None = None

    def digest(self) -> str:
        """Of the items that trials are trained on and chosen by."""
        return digest_of(self.train, *self.dev.values())

    @property
    def held_out(self) -> dict[str, list[Item]]:
        """The dev and test splits by name: `dev`, then any such as `dev-mismatched`, then any `test`."""
        named = {f"{DEV}-{prefix}".rstrip("-/"): items for prefix, items in self.dev.items()}
        return named | ({TEST: self.test} if self.test else {})


def metric_prefix(split: str) -> str:
    """Return what the names of a split's metrics begin with, which is nothing but for a second dev file."""
    own_name = split.partition("-")[2]
    return f"{own_name}/" if own_name else ""


def digest_of(*splits: Sequence[Item]) -> str:
    """Equal for equal items, wherever and however they were saved."""
    digest = hashlib.sha256()
    for items in splits:
        for item in items:
            digest.update(json.dumps([item.texts, item.answers, item.options, item.start]).encode())
        digest.update(b"\n")
    return digest.hexdigest()[:32]


def reader_of(config: FinetuneConfig, tell: Callable[[str], object]) -> ItemReader:
    fields = config.text_fields, config.label_field
    return ItemReader(config.task, *fields, config.encoding, tell, tags=config.tags)


def as_test_items(items: Sequence[Item]) -> list[TestItem]:
    """A lone answer is searched for too, since it may be a target text."""
    return [
        TestItem(item.place, [" ".join((*item.texts, *item.options)), *item.answers[:1]], [item.content])
        for item in items
    ]


def read_splits(config: FinetuneConfig, tell: Callable[[str], object]) -> Splits:
    """Without a dev file, some training items are held out. Notes and warnings go to `tell`."""
    source = reader_of(config, tell)
    train_file, dev_files = find_files(config.task, config.data, config.dev)
    train, dev = source.read(train_file), {prefix: source.read(file) for prefix, file in dev_files.items()}
    if not dev:
        # By the first text, so that neither a duplicate nor a passage's other questions land on both sides.
        held = [_stable_hash(item.texts[0] or item.texts[-1]) % _ONE_HELD_OUT_IN == 0 for item in train]
        if TASKS[config.task].kind == "classification":  # a class must not go missing from training
            stays = {item.answers for item, out in zip(train, held, strict=True) if not out}
            held = [out and item.answers in stays for item, out in zip(train, held, strict=True)]
        if TASKS[config.task].kind == "tagging":  # nor a type of entity
            types = [{entity_type(tag) for tag in item.answers} for item in train]
            kept = set[str]().union(*(own for own, out in zip(types, held, strict=True) if not out))
            held = [out and own <= kept for own, out in zip(types, held, strict=True)]
        dev[""] = [item for item, out in zip(train, held, strict=True) if out]
        train = [item for item, out in zip(train, held, strict=True) if not out]
        if not (train and dev[""]):
            raise UserError(f"{config.data} has too few different texts to hold some out. Give --dev a file.")
        tell(f"There is no dev file, so {len(dev['']):,} of {len(held):,} items are held out. See --dev.")
    return Splits(train, dev, _read_test(source, config.test) if config.test else None)


def unseen_items(
    config: FinetuneConfig, splits: Splits, tell: Callable[[str], object]
) -> dict[str, list[int]]:
    """Return, for each dev and test split, the indices of the items that are scored.

    An item that is in the training data is no test, and nor is one of another split that is also in dev,
    which chooses the setting. The whole training file counts, so that every `limit` is scored alike.
    """
    task = TASKS[config.task]
    seen = {input_of(item, task) for item in splits.train}
    unseen = {}
    for name, items in splits.held_out.items():
        inputs = [input_of(item, task) for item in items]
        unseen[name] = [index for index, each in enumerate(inputs) if each not in seen]
        where = "the training data" if name == DEV else "the training data or in dev"
        if not unseen[name]:
            fix = f"Give --{TEST if name == TEST else DEV} a file of other items."
            raise UserError(f"Every {name} item is also in {where}, so none is a test of the model. {fix}")
        left_out = len(items) - len(unseen[name])
        if left_out:
            tell(f"{left_out:,} of {len(items):,} {name} items are also in {where}, and are not scored.")
        if name == DEV:
            seen.update(inputs)

    dev = [splits.dev[""][index] for index in unseen[DEV]]
    if len(config.trials()) > 1 and max(clusters_of(dev, task)) == 0:
        raise UserError(
            "Dev has only one distinct item that is not in the training data, so it cannot both choose among "
            "the trials and score them. Give --dev a larger file."
        )
    return unseen


def _read_test(source: ItemReader, path: str) -> list[Item]:
    try:
        items = source.read(path)
    except Unlabelled:
        items = []
    if not any(any(item.answers) for item in items):  # a `qa` file hides its answers as empty lists
        raise UserError(
            f"The test file {path} has no labels, so it cannot be scored. Publishers often "
            "withhold them, as GLUE does, and the hub then writes -1. Give --test a file that is labelled as "
            "the training data is, or get predictions for this one from `ambilm predict`."
        )
    return items


def draw(items: Sequence[Item], limit: int | None) -> list[Item]:
    """`limit` pseudo-random items, since files are often sorted by label. A larger limit only adds items."""
    chosen = sorted(range(len(items)), key=lambda index: _stable_hash(str(index)))[:limit]
    return [items[index] for index in sorted(chosen)]


def _stable_hash(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest())
