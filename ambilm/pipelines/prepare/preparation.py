"""Raw text to a corpus.

1. Each part (one job of `--part I/N`, or else the only one) reads its share of the sources, tokenises it and
   spills it to disk, sorted by a hash of the text.
2. The merge gathers each range of hashes from all the spills, and packs it into one shard.
3. The shards move into place, and the manifest after them.

Memory is bounded by one spill file and one shard a worker, and both steps resume from what is on disk.
"""

import json
import re
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import asdict, astuple
from pathlib import Path
from typing import get_args

from ambilm.document import SPECIAL_SLOTS
from ambilm.errors import UserError, suggest
from ambilm.io.atomic import write_atomically
from ambilm.io.progress import say
from ambilm.io.storage import checksum
from ambilm.pipelines.corpus.block import dump_array
from ambilm.pipelines.corpus.manifest import FORMAT, MANIFEST, STAGING, TOKENIZER, UNIGRAM, Manifest, Packing
from ambilm.pipelines.corpus.summary import Summary, inspect
from ambilm.pipelines.prepare import staging
from ambilm.pipelines.prepare.parts import Part, tokenise_part
from ambilm.pipelines.prepare.shard_writer import ShardOptions, ShardWriter
from ambilm.pipelines.prepare.spill import Spill
from ambilm.pipelines.readers.rows import Format, Reading, Trace, Unit
from ambilm.pipelines.readers.sources import SourceFile, find_sources
from ambilm.pipelines.readers.texts import read_source
from ambilm.pipelines.tokenizer import Tokenizer
from ambilm.pipelines.tokenizer_files import FILES
from ambilm.processes.children import usable_cores
from ambilm.records.location import Location
from ambilm.records.stamp import stamp

SEQ_LENS = range(SPECIAL_SLOTS + 1, (1 << 20) + 1)
TOKENIZER_SAMPLE = 100_000_000
"""A tokenizer is trained on at most about this many characters, spread over the sources."""


def prepare(
    sources: str | Path | Sequence[str | Path],
    out: str | Path,
    *,
    tokenizer: str | Path | Tokenizer,
    seq_len: int,
    holdout: float = 0.01,
    packing: Packing = "documents",
    text_field: str | None = None,
    split: Unit | None = None,
    format: Format | None = None,
    encoding: str | None = None,
    skip_bad: bool = False,
    part: tuple[int, int] | None = None,
    workers: int | None = None,
    overwrite: bool = False,
    quiet: bool = False,
) -> Summary | None:
    """Tokenise, shuffle and pack `sources` into the folder `out`, resuming if that was interrupted.

    `tokenizer` is a hub name, a path or `train:SIZE`. With `part=(i, n)` only that share is tokenised and
    None is returned; the same call without `part` then merges the parts.
    """
    workers = usable_cores() if workers is None else workers
    _check(str(out), seq_len, holdout, packing, part, workers)
    out = Path(out).expanduser()
    reading = Reading(text_field, split, format, encoding, skip_bad)
    staging.check_destination(out, overwrite)
    names = [str(name) for name in ([sources] if isinstance(sources, str | Path) else sources)]
    files = find_sources(names, exclude=out)
    size = _size_to_train(tokenizer)
    loaded = tokenizer if isinstance(tokenizer, Tokenizer) else None if size else Tokenizer.load(tokenizer)
    plan = {
        "sources": _describe_sources(names),
        "source queries": _describe_queries(names),
        "--tokenizer": f"fingerprint {loaded.fingerprint}" if loaded else tokenizer,
        **{
            f"--{key.replace('_', '-')}": value for key, value in asdict(reading).items() if key != "skip_bad"
        },
    }
    created, share = not out.exists(), Part(out, *part) if part else None
    try:
        with staging.lock(out, share):
            try:
                parts = _parts_to_run(out, share, overwrite)
                for each in parts:
                    staging.start_or_resume(each, plan, overwrite)
                loaded = loaded or _trained_tokenizer(parts, files, reading, size, quiet)
                spills = []
                for each in parts:
                    spills += tokenise_part(each, files, reading, loaded, workers, quiet)
                if share:
                    return None
                options = ShardOptions(seq_len, packing, holdout, loaded.vocabulary.size)
                staging.publish(_merge(out, spills, loaded, options, workers, quiet), out)
            except BaseException:
                if not share:
                    staging.remove_if_empty(out, created)
                raise
        shutil.rmtree(out / STAGING)
    except OSError as error:
        raise UserError(
            f"Cannot write to {out}: {error}. Once that is fixed, the command resumes."
        ) from error
    return inspect(out)


def _check(
    out: str, seq_len: int, holdout: float, packing: str, part: tuple[int, int] | None, workers: int
) -> None:
    if Location(out).is_url:
        raise UserError("--out must be a local folder. Copy the finished corpus to remote storage as it is.")
    if seq_len not in SEQ_LENS:
        raise UserError(f"--seq-len must be from {SEQ_LENS[0]} to {SEQ_LENS[-1]:,}, not {seq_len}.")
    if not 0 <= holdout < 1:
        raise UserError(f"--holdout is a fraction from 0 up to 1, such as 0.01, not {holdout:g}.")
    if packing not in get_args(Packing):
        raise UserError(f"There is no packing '{packing}'. {suggest(packing, get_args(Packing))}")
    if part and not 0 <= part[0] < part[1]:
        raise UserError(f"There is no part {part[0]}/{part[1]}: parts count from 0, as in 0/8 to 7/8.")
    if workers < 1:
        raise UserError(f"--workers must be 1 or more, not {workers}.")


def _parts_to_run(out: Path, share: Part | None, overwrite: bool) -> list[Part]:
    """The one part asked for, or else all the parts of the preparation that is under way."""
    started = staging.started_parts(out)
    counts = {part.count for part in started if part.has_work()}
    if share:
        if counts - {share.count} and not overwrite:
            raise UserError(
                f"{out} holds a preparation in {max(counts - {share.count})} parts, not {share.count}. "
                "Keep that number to resume it, or pass --overwrite to start again."
            )
        for stale in (part for part in started if part.count != share.count):
            shutil.rmtree(stale.folder, ignore_errors=True)
        return [share]
    count = max(counts, default=1)
    parts = [Part(out, index, count) for index in range(count)]
    if counts and (missing := [str(p.index) for p in parts if not p.has_work()]):
        say(f"Of {count} parts, these have not run and are done here first: {', '.join(missing)}.")
    return parts


def _describe_sources(names: Sequence[str]) -> str:
    """The sources as the user named them, which a resumed preparation must repeat.

    The files that they match are left out, so that one may be fixed or removed before the work resumes.
    """
    full = []
    for location in map(Location, names):
        full.append(str(Path(location.text).absolute() if location.is_local else location))
    rest = f" and {len(full) - 1:,} more, hash {checksum(ascii(full).encode()).hex()[:8]}" if full[1:] else ""
    return full[0] + rest


def _describe_queries(names: Sequence[str]) -> str:
    """A digest of the sources' URLs with their queries, which `_describe_sources` does not show."""
    identities = [location.identity for location in map(Location, names) if location.is_url]
    return f"hash {checksum(ascii(identities).encode()).hex()[:8]}"


def _size_to_train(tokenizer: object) -> int:
    """The SIZE of `train:SIZE`, or 0 for any other tokenizer."""
    if not (isinstance(tokenizer, str) and tokenizer.startswith("train:")):
        return 0
    if not re.fullmatch(r"train:[1-9][0-9]{0,11}", tokenizer):
        raise UserError(f"'{tokenizer}' needs a number of tokens after the colon, as in train:32000.")
    return int(tokenizer.removeprefix("train:"))


def _trained_tokenizer(
    parts: Sequence[Part], files: Sequence[SourceFile], reading: Reading, size: int, quiet: bool
) -> Tokenizer:
    """The tokenizer that the parts have already trained, or else a new one, saved in each part's folder.

    Training is deterministic, so parts that each train their own agree. The merge checks that they did.
    """
    saved = [part.folder / TOKENIZER for part in parts if part.has_work()]
    if len({(folder / FILES[0]).read_bytes() for folder in saved}) > 1:
        raise UserError(
            "The parts trained different tokenizers, so the sources changed between them. "
            f"Delete {parts[0].folder.parent} and start again."
        )
    if saved:
        tokenizer = Tokenizer.load(saved[0])
    else:
        if not quiet:
            say(f"Training a tokenizer of {size:,} tokens.")
        tokenizer = Tokenizer.train(_sample(files, reading), size)
        if tokenizer.vocabulary.size < size:
            say(f"The text is enough for only {tokenizer.vocabulary.size:,} of the {size:,} tokens.")
    for part in parts:
        if not part.has_work():
            tokenizer.save(part.folder / TOKENIZER)
    return tokenizer


def _sample(files: Sequence[SourceFile], reading: Reading) -> Iterator[str]:
    """Text to train a tokenizer on. Each file, smallest first, fills up to an equal share of what is left."""
    left, trace = TOKENIZER_SAMPLE, Trace()
    chosen = files[:: max(sum(file.size for file in files) // (100 * left), 1)]
    for place, file in enumerate(sorted(chosen, key=lambda file: file.size)):
        floor = left - left // (len(chosen) - place)
        for item in read_source(file, reading, trace):
            if isinstance(item, str):
                item = item[: left - floor]
                left -= len(item)
                yield from (item[at : at + (1 << 18)] for at in range(0, len(item), 1 << 18))
            if left <= floor:
                break


def _merge(
    out: Path, spills: Sequence[Spill], tokenizer: Tokenizer, options: ShardOptions, workers: int, quiet: bool
) -> Path:
    """Pack the spills into a complete corpus inside the staging folder, and return where."""
    skipped = sum(spill.skipped for spill in spills)
    filled = [spill for spill in spills if spill.documents]
    if not filled:
        shutil.rmtree(out / STAGING)
        raise UserError(f"The sources hold no text ({skipped:,} rows were skipped), so there is no corpus.")
    # Shards of an interrupted merge are kept only if nothing that shaped them has changed since.
    inputs = [astuple(options), [(str(s.path.relative_to(out)), s.path.stat().st_mtime_ns) for s in filled]]
    folder = out / STAGING / f"merge-{checksum(json.dumps(inputs).encode()).hex()}"
    for stale in set(folder.parent.glob("merge-*")) - {folder}:
        shutil.rmtree(stale)
    writer = ShardWriter(filled, folder, options)
    shards, counts = writer.write(workers, quiet)
    if unknown := int(counts[list(tokenizer.vocabulary.special)].sum()):
        share = unknown / counts.sum()
        say(f"The tokenizer cannot spell some text: {unknown:,} training tokens ({share:.2%}) are unknown.")
    tokenizer.save(folder / TOKENIZER)
    write_atomically(folder / UNIGRAM, dump_array(counts))
    names = [UNIGRAM, *(f"{TOKENIZER}/{name}" for name in FILES)]
    manifest = Manifest(
        **stamp(FORMAT),
        seq_len=options.seq_len,
        packing=options.packing,
        rows_per_block=writer.rows_per_block,
        skipped=skipped,
        tokenizer=tokenizer.fingerprint,
        vocabulary=tokenizer.vocabulary,
        checksums={name: checksum((folder / name).read_bytes()).hex() for name in names},
        train=tuple(shards["train"]),
        holdout=tuple(shards["holdout"]),
    )
    write_atomically(folder / MANIFEST, manifest.model_dump_json(indent=1) + "\n")
    return folder
