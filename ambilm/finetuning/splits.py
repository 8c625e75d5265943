"""From `--data` and `--dev` to the training items and the dev items."""

import hashlib
import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ambilm.errors import UserError
from ambilm.finetuning.catalogue import TASKS, task_name
from ambilm.finetuning.config import FinetuneConfig
from ambilm.finetuning.items import Item, ItemReader
from ambilm.pipelines.readers.sources import is_hidden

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
    train_file, dev_files = _find_files(config)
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


def _find_files(config: FinetuneConfig) -> tuple[str, dict[str, str]]:
    """The training file, and the dev files by prefix. A folder may hold the task's own, as GLUE's does."""
    folder, dev = Path(config.data).expanduser(), {"": config.dev} if config.dev else {}
    if not folder.is_dir():
        return config.data, dev
    within = (path for path in _entries(folder) if path.is_dir() and task_name(path.name) == config.task)
    folder = next(within, folder)
    if (train := _file_named(folder, "train|training")) is None:
        fix = "Give --data the training file."
        raise UserError(f"{folder} has no file or folder whose name begins with 'train'. {fix}")
    if not dev:
        found = {prefix: _file_named(folder, stems) for prefix, stems in TASKS[config.task].dev.items()}
        dev = {prefix: file for prefix, file in found.items() if file and found[""]}
    return train, dev


def _file_named(folder: Path, stems: str) -> str | None:
    """The one entry whose name begins with a match of the regex `stems`, if there is one."""
    found = [path for path in _entries(folder) if re.match(rf"({stems})([-._ ]|$)", path.name, re.IGNORECASE)]
    exact = [path for path in found if re.fullmatch(stems, path.stem, re.IGNORECASE)]
    found = exact or found  # MRPC has dev_ids.tsv beside dev.tsv
    if len(found) > 1:
        fix = "Name the files with --data and --dev, each a path or a quoted glob."
        raise UserError(f"{folder} has both {found[0].name} and {found[1].name}. {fix}")
    return str(found[0]) if found else None


def _entries(folder: Path) -> list[Path]:
    try:
        return sorted(path for path in folder.iterdir() if not is_hidden(path.name))
    except OSError as error:
        raise UserError(f"Cannot read {folder}: {error.strerror}.") from None


def _stable_hash(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest())
