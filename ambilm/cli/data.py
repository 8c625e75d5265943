"""`ambilm prepare` and `ambilm inspect`."""

import json
import re
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Literal

import typer
from typer import Argument, Option

from ambilm.errors import UserError
from ambilm.io.progress import say

if TYPE_CHECKING:
    from ambilm.pipelines.corpus.summary import Summary

commands = typer.Typer()

_READING = "Reading"
_RUNNING = "Running"


@commands.command()
def prepare(
    sources: Annotated[
        list[str],
        Argument(metavar="SOURCE...", help="Files, folders, archives, globs, URLs or hf:NAME datasets."),
    ],
    out: Annotated[str, Option(metavar="DATA", help="The folder to write.")],
    tokenizer: Annotated[str, Option(metavar="NAME|PATH|train:SIZE", help="A tokenizer to load or train.")],
    seq_len: Annotated[int, Option(help="Slots in a row.")],
    holdout: Annotated[float, Option(help="The fraction of documents to hold out.")] = 0.01,
    packing: Annotated[
        Literal["documents", "stream"], Option(help="Best fit, or one continuous stream for XLNet's memory.")
    ] = "documents",
    text_field: Annotated[
        str | None,
        Option(help="The key or column that holds the text.", show_default="text", rich_help_panel=_READING),
    ] = None,
    split: Annotated[
        Literal["file", "line", "paragraph"] | None,
        Option(help="What one document is in plain text.", show_default="file", rich_help_panel=_READING),
    ] = None,
    format: Annotated[
        Literal["text", "json", "csv", "tsv"] | None,
        Option(help="Read text files as this, whatever they look like.", rich_help_panel=_READING),
    ] = None,
    encoding: Annotated[
        str | None, Option(help="The encoding of files that are not Unicode.", rich_help_panel=_READING)
    ] = None,
    skip_bad: Annotated[
        bool, Option("--skip-bad", help="Count and skip rows that cannot be read.", rich_help_panel=_READING)
    ] = False,
    part: Annotated[
        str | None,
        Option(
            metavar="I/N",
            help="Tokenise only part I of N, from 0. Run again without --part to merge.",
            rich_help_panel=_RUNNING,
        ),
    ] = None,
    workers: Annotated[
        int | None, Option(help="Processes to use.", show_default="all cores", rich_help_panel=_RUNNING)
    ] = None,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace the corpus in --out.", rich_help_panel=_RUNNING)
    ] = False,
) -> None:
    """Tokenise, shuffle and pack raw text into shards that serve every objective."""
    from ambilm.pipelines.prepare import preparation

    summary = preparation.prepare(
        sources,
        out,
        tokenizer=tokenizer,
        seq_len=seq_len,
        holdout=holdout,
        packing=packing,
        text_field=text_field,
        split=split,
        format=format,
        encoding=encoding,
        skip_bad=skip_bad,
        part=None if part is None else _parse_part(part),
        workers=workers,
        overwrite=overwrite,
    )
    if summary:
        print(_describe(summary))
    else:
        say(f"Part {part} is done. When all are, run the same command without --part to merge them.")


@commands.command()
def inspect(
    data: Annotated[str, Argument(metavar="DATA", help="A prepared corpus: a folder or a URL.")],
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
) -> None:
    """Describe a prepared corpus."""
    from ambilm.pipelines.corpus.summary import inspect as summarise

    summary = summarise(data)
    print(json.dumps(asdict(summary)) if as_json else _describe(summary))


def _parse_part(part: str) -> tuple[int, int]:
    if not (numbers := re.fullmatch(r"([0-9]{1,6})/([0-9]{1,6})", part)):
        raise UserError(f"--part takes an index and a count, as in 0/8, not '{part}'.")
    return int(numbers[1]), int(numbers[2])


def _describe(summary: "Summary") -> str:
    splits = {"train": summary.train, "holdout": summary.holdout}
    return "\n".join(
        [
            summary.location,
            f"  {'':8}{'documents':>15}{'tokens':>18}{'blocks':>12}{'shards':>8}",
            *(
                f"  {name:8}{split.documents:15,}{split.tokens:18,}{split.blocks:12,}{split.shards:8,}"
                for name, split in splits.items()
            ),
            f"  {'skipped':8}{summary.skipped:15,}",
            f"  rows of {summary.seq_len:,} slots, {summary.rows_per_block} a block, packed as "
            f"{summary.packing}, {summary.padding:.1%} padding",
            f"  vocabulary of {summary.vocab_size:,}, fingerprint {summary.fingerprint}",
        ]
    )
