"""From `--data` and `--dev` to the training items and the dev items."""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from ambilm.errors import UserError
from ambilm.finetuning.catalogue import TASKS, find_files
from ambilm.finetuning.config import FinetuneConfig
from ambilm.finetuning.items import Item, ItemReader

_ONE_HELD_OUT_IN = 10


@dataclass(frozen=True)
class Splits:
    train: list[Item]
    dev: Mapping[str, list[Item]]
    """By the prefix of their metrics' names. The split whose prefix is "" ranks the trials."""

    def digest(self) -> str:
        """Equal for equal items, wherever and however they were saved."""
        digest = hashlib.sha256()
        for items in (self.train, *self.dev.values()):
            for item in items:
                digest.update(json.dumps([item.texts, item.answers, item.options, item.start]).encode())
            digest.update(b"\n")
        return digest.hexdigest()[:32]


def read_splits(config: FinetuneConfig, tell: Callable[[str], object]) -> Splits:
    """Without a dev file, some training items are held out. Notes and warnings go to `tell`."""
    source = ItemReader(config.task, config.text_fields, config.label_field, config.encoding, tell)
    train_file, dev_files = find_files(config.task, config.data, config.dev)
    train, dev = source.read(train_file), {prefix: source.read(file) for prefix, file in dev_files.items()}
    if not dev:
        # By the first text, so that neither a duplicate nor a passage's other questions land on both sides.
        held = [_stable_hash(item.texts[0] or item.texts[-1]) % _ONE_HELD_OUT_IN == 0 for item in train]
        if TASKS[config.task].kind == "classification":  # a class must not go missing from training
            stays = {item.answers for item, out in zip(train, held, strict=True) if not out}
            held = [out and item.answers in stays for item, out in zip(train, held, strict=True)]
        dev[""] = [item for item, out in zip(train, held, strict=True) if out]
        train = [item for item, out in zip(train, held, strict=True) if not out]
        if not (train and dev[""]):
            raise UserError(f"{config.data} has too few different texts to hold some out. Give --dev a file.")
        tell(f"There is no dev file, so {len(dev['']):,} of {len(held):,} items are held out. See --dev.")
    known = {(item.texts, item.options) for item in train}
    if seen := sum((item.texts, item.options) in known for item in dev[""]):
        tell(f"warning: {seen:,} of {len(dev['']):,} dev items are also in the training data.")
    return Splits(train, dev)


def draw(items: Sequence[Item], limit: int | None) -> list[Item]:
    """`limit` pseudo-random items, since files are often sorted by label. A larger limit only adds items."""
    chosen = sorted(range(len(items)), key=lambda index: _stable_hash(str(index)))[:limit]
    return [items[index] for index in sorted(chosen)]


def _stable_hash(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest())
