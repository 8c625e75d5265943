"""The folder of an unfinished preparation: who may work in it, and how it becomes the corpus."""

import json
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from ambilm.errors import UserError
from ambilm.io.atomic import sync, write_atomically
from ambilm.io.locks import holder, locked
from ambilm.pipelines.corpus.manifest import MANIFEST, SPLITS, STAGING, TOKENIZER, UNIGRAM
from ambilm.pipelines.prepare.parts import Part
from ambilm.records import migrate
from ambilm.records.stamp import stamp
from ambilm.settings import read_record

_PLAN = "plan.json"
_PLAN_FORMAT = 2


def check_destination(out: Path, overwrite: bool) -> None:
    """Only a corpus is ever replaced, and only when asked."""
    if out.exists() and not out.is_dir():
        raise UserError(f"{out} is a file. Give --out a new or empty folder.")
    # Other tools write a manifest.json too. A damaged one is ours if the rest of the layout is.
    if (out / MANIFEST).is_file() and (out / UNIGRAM).is_file():
        if not overwrite:
            raise UserError(f"{out} already holds a corpus. Choose another --out, or pass --overwrite.")
    elif out.is_dir() and any(out.iterdir()) and not (out / STAGING).is_dir():
        raise UserError(f"{out} holds files that are not a corpus. Give --out a new or empty folder.")


def started_parts(out: Path) -> list[Part]:
    names = (re.fullmatch(r"part-(\d+)-of-(\d+)", path.name) for path in (out / STAGING).glob("part-*"))
    return [Part(out, int(name[1]), int(name[2])) for name in names if name]


@contextmanager
def lock(out: Path, part: Part | None) -> Iterator[None]:
    """Keep other processes off one part, or with None off everything. Different parts may run at once."""
    refusal = f"Another `ambilm prepare` is working in {out}. Wait for it to end."
    whole = out / STAGING / "lock"
    with locked(whole.with_name(f"lock-{part.index}") if part else whole, refusal):
        # Each side takes its own lock before it looks at the other's, so they cannot both go ahead.
        if any(map(holder, [whole] if part else whole.parent.glob("lock-*[0-9]"))):
            raise UserError(refusal)
        yield


def start_or_resume(part: Part, plan: Mapping[str, Any], overwrite: bool) -> None:
    """Set up a part's folder for the arguments in `plan`, keeping earlier work if it had the same ones."""
    folder = part.folder
    if part.has_work():
        stored = read_record(
            folder / _PLAN, _PLAN_FORMAT, ["sources"], f"Remove {folder} to start this part again."
        )
        saved = migrate.preparation_plan(stored, plan)
        changed = [key for key in plan if saved.get(key) != plan[key]]
        if changed and not overwrite:
            raise UserError(
                f"{part.out} holds an unfinished preparation with other {changed[0]} "
                f"({saved.get(changed[0])}). Repeat that to resume it, or pass --overwrite to start again."
            )
        if changed:
            shutil.rmtree(folder)
    elif folder.exists():
        shutil.rmtree(folder)
    folder.mkdir(exist_ok=True)
    write_atomically(folder / _PLAN, json.dumps({**stamp(_PLAN_FORMAT), **plan}))


def publish(packed: Path, out: Path) -> None:
    """Move a finished corpus into place. No manifest is there while old and new files are mixed."""
    (out / MANIFEST).unlink(missing_ok=True)
    sync(out)
    for name in (*SPLITS, TOKENIZER):
        if (out / name).exists():
            shutil.rmtree(out / name)
        if (packed / name).exists():
            sync(packed / name)
            (packed / name).rename(out / name)
    (packed / UNIGRAM).replace(out / UNIGRAM)
    sync(out)
    (packed / MANIFEST).replace(out / MANIFEST)
    sync(out)


def remove_if_empty(out: Path, created: bool) -> None:
    """After a failure that saved no work, leave things as they were found."""
    if not any(part.has_work() for part in started_parts(out)):
        shutil.rmtree(out / STAGING, ignore_errors=True)
        if created:
            with suppress(OSError):
                out.rmdir()
