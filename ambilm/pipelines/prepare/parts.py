"""The first half of preparation: one part's share of the sources to spill files, resumably."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np

from ambilm.errors import UserError
from ambilm.io.atomic import write_atomically
from ambilm.io.progress import Progress, say
from ambilm.pipelines.corpus.block import Table
from ambilm.pipelines.corpus.manifest import STAGING
from ambilm.pipelines.prepare.spill import DOCUMENT, FlaggedTokens, Spill, tokenise, write_spill
from ambilm.pipelines.readers.rows import Reading, Skipped, Trace
from ambilm.pipelines.readers.sources import SourceFile
from ambilm.pipelines.readers.texts import read_source
from ambilm.pipelines.tokenizer import Tokenizer
from ambilm.processes.pool import map_in_order

BATCH_CHARACTERS = 1 << 18
SPILL_TOKENS = 1 << 23
_MOST_GROWTH = 16
_NAMED = {True: 1000, False: 10}
"""How many skipped rows get a message of their own: unreadable ones (True), and empty ones (False)."""
_MEGABYTE = 1_000_000


@dataclass(frozen=True)
class Part:
    """Share `index` of `count` of the sources, in the preparation of the corpus `out`."""

    out: Path
    index: int
    count: int

    @property
    def folder(self) -> Path:
        return self.out / STAGING / f"part-{self.index}-of-{self.count}"

    def has_work(self) -> bool:
        """Whether it has finished at least one spill file."""
        return _spill_path(self.folder, 0).with_suffix(".json").exists()

    def share(self, sources: list[SourceFile]) -> tuple[list[SourceFile], tuple[int, int]]:
        """Its files, with the first row that it takes from each and the step to the next.

        Parts take whole files or, if there are fewer files than parts, some rows of every file.
        """
        if len(sources) >= self.count:
            return sources[self.index :: self.count], (0, 1)
        return sources, (self.index, self.count)


@dataclass(frozen=True)
class Receipt:
    """Saved beside a finished spill file: what it holds, and the file and row at which to resume after it."""

    documents: int
    tokens: int
    skipped: int
    bad: int
    """Those of the skipped rows that were not merely empty."""
    source: int
    row: int
    stamp: str
    """A hash of the names, sizes and dates of the files up to `source`, so that an edit is noticed."""


@dataclass
class _Batch:
    """Texts for one call of the tokenizer. Reading goes on at row `row` of file number `source`."""

    source: int
    row: int
    texts: list[str] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)
    size: int = 0
    """Characters in `texts`."""
    read: int = 0
    """Bytes of the sources read so far."""


_Tokenised = tuple[_Batch, Table, FlaggedTokens]


def tokenise_part(
    part: Part, sources: list[SourceFile], reading: Reading, tokenizer: Tokenizer, workers: int, quiet: bool
) -> list[Spill]:
    """Bring the part's folder up to date with its share of the sources, and return its spill files."""
    folder, (files, rows) = part.folder, part.share(sources)
    stamps = _stamps(files, rows)
    receipts = _valid_receipts(folder, stamps, reading)
    source, row = (receipts[-1].source, receipts[-1].row) if receipts else (0, 0)
    if source < len(files):
        if receipts:
            say(f"Resuming at {files[source].name}, after {sum(r.documents for r in receipts):,} documents.")
        tokenizer.encode_batch(["Builds the tables that forked workers then share."])
        total, done = (sum(file.size for file in some) // _MEGABYTE for some in (files, files[:source]))
        title = "Tokenising (MB)" if part.count == 1 else f"Tokenising part {part.index}/{part.count} (MB)"
        batches = _batches(files, rows, reading, source, row)
        results = map_in_order(partial(_tokenise, tokenizer), batches, workers)
        with closing(results), Progress(title, total or None, done=done, quiet=quiet) as progress:
            _spill(part, receipts, results, stamps, progress)
    return [Spill(_spill_path(folder, n), each.documents, each.skipped) for n, each in enumerate(receipts)]


def spill_tokens(written: int) -> int:
    """The size of the next spill file, after so many in all parts together.

    Every shard reads a piece of every file, so in a large corpus the files grow, as the shards do.
    """
    return SPILL_TOKENS * min(1 + written // _MOST_GROWTH, _MOST_GROWTH)


def _spill(
    part: Part, receipts: list[Receipt], results: Iterator[_Tokenised], stamps: list[str], bar: Progress
) -> None:
    """Collect tokenised batches into spill files, adding a receipt for each."""
    held: list[tuple[Table, FlaggedTokens]] = []
    documents = tokens = skipped = bad = 0
    seen = dict.fromkeys(_NAMED, 0)
    for batch, table, flagged in results:
        for skip in batch.skipped:
            seen[skip.bad] += 1
            if seen[skip.bad] <= _NAMED[skip.bad]:
                say(f"Skipped {skip.place}: {skip.reason}.")
        held.append((table, flagged))
        kept = int(np.count_nonzero(table["length"]))
        documents, tokens = documents + kept, tokens + len(flagged)
        skipped += len(batch.skipped) + len(table) - kept
        bad += sum(skip.bad for skip in batch.skipped)
        if tokens >= spill_tokens(len(receipts) * part.count) or batch.source == len(stamps) - 1:
            path = _spill_path(part.folder, len(receipts))
            write_spill(path, held)
            receipt = Receipt(documents, tokens, skipped, bad, batch.source, batch.row, stamps[batch.source])
            write_atomically(path.with_suffix(".json"), json.dumps(asdict(receipt)))
            receipts.append(receipt)
            held, documents, tokens, skipped, bad = [], 0, 0, 0, 0
        bar.advance(batch.read // _MEGABYTE - bar.done)
    if any(seen[kind] > most for kind, most in _NAMED.items()):
        say(f"Skipped {seen[True]:,} bad rows and {seen[False]:,} empty ones in all.")


def _batches(
    files: Sequence[SourceFile], rows: tuple[int, int], reading: Reading, source: int, row: int
) -> Iterator[_Batch]:
    """Batches from row `row` of file `source` on. The last has `source == len(files)`, to mark the end."""
    batch, before = _Batch(source, row), sum(file.size for file in files[:source])
    (first, step), trace = rows, Trace()
    for place in range(source, len(files)):
        for item in islice(read_source(files[place], reading, trace), first + row * step, None, step):
            row += 1
            if isinstance(item, str):
                batch.texts.append(item)
                batch.size += len(item)
            else:
                batch.skipped.append(item)
                batch.size += len(item.place)
            if batch.size >= BATCH_CHARACTERS:
                yield replace(batch, source=place, row=row, read=before + trace.consumed)
                batch = _Batch(place, row)
        before, row = before + files[place].size, 0
    if reading.split and not trace.plain:
        say("--split had no effect: it applies to plain text, and none was read.")
    if reading.text_field and not trace.structured:
        say("--text-field had no effect: only plain text was read. --format can say otherwise.")
    yield replace(batch, source=len(files), row=0, read=before)


def _tokenise(tokenizer: Tokenizer, batch: _Batch) -> _Tokenised:
    return replace(batch, texts=[]), *tokenise(tokenizer, batch.texts)


def _stamps(files: Sequence[SourceFile], rows: tuple[int, int]) -> list[str]:
    """A hash of the files up to each one, and a last one that also says that no file follows."""
    running, stamps = hashlib.sha256(repr(rows).encode()), []
    for identity in [*((file.name, file.size, file.version) for file in files), None]:
        running.update(ascii(identity).encode())
        stamps.append(running.hexdigest()[:32])
    return stamps


def _valid_receipts(folder: Path, stamps: Sequence[str], reading: Reading) -> list[Receipt]:
    """The receipts before the first that is stale or lacks its file. The rest are deleted, latest first."""
    receipts: list[Receipt] = []
    saved = sorted(folder.glob("spill-*.json"))
    for number, path in enumerate(saved):
        receipt, spill = _read_receipt(path), _spill_path(folder, number)
        size = receipt.documents * DOCUMENT.itemsize + receipt.tokens * 4
        whole = path == spill.with_suffix(".json") and spill.exists() and spill.stat().st_size == size
        current = receipt.source < len(stamps) and stamps[receipt.source] == receipt.stamp
        if not (whole and current and (reading.skip_bad or not receipt.bad)):
            say("Some saved work no longer matches the sources, and is done again.")
            break
        receipts.append(receipt)
    for path in reversed(saved[len(receipts) :]):
        path.unlink()
    return receipts


def _read_receipt(path: Path) -> Receipt:
    try:
        return Receipt(**json.loads(path.read_bytes()))
    except (ValueError, TypeError):
        raise UserError(f"{path} is damaged. Remove it, and the work after it is done again.") from None


def _spill_path(folder: Path, number: int) -> Path:
    return folder / f"spill-{number:07d}.bin"
