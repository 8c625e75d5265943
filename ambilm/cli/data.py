"""`ambilm prepare`, `inspect`, `overlap` and `show`: from raw text to what a model is trained on."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer
from typer import Argument, Option

import ambilm
from ambilm.cli.flags import AsJson, Encoding, Json, ReadingOption, RunningOption
from ambilm.errors import UserError
from ambilm.io.progress import say

if TYPE_CHECKING:
    from ambilm.pipelines.corpus.summary import Summary

commands = typer.Typer()
_SHOWN_ITEMS = 10


@commands.command()
def prepare(
    context: typer.Context,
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
        str | None, ReadingOption(help="The key or column that holds the text.", show_default="text")
    ] = None,
    split: Annotated[
        Literal["file", "line", "paragraph"] | None,
        ReadingOption(help="What one document is in plain text.", show_default="file"),
    ] = None,
    format: Annotated[
        Literal["text", "json", "csv", "tsv"] | None,
        ReadingOption(help="Read text files as this, whatever they look like."),
    ] = None,
    encoding: Encoding = None,
    skip_bad: Annotated[
        bool, ReadingOption("--skip-bad", help="Count and skip rows that cannot be read.")
    ] = False,
    part: Annotated[
        str | None,
        RunningOption(
            metavar="I/N", help="Tokenise only part I of N, from 0. Run again without --part to merge."
        ),
    ] = None,
    workers: Annotated[int | None, RunningOption(help="Processes to use.", show_default="all cores")] = None,
    overwrite: Annotated[bool, RunningOption("--overwrite", help="Replace the corpus in --out.")] = False,
) -> None:
    """Tokenise, shuffle and pack raw text into shards that serve every objective."""
    arguments = dict(context.params)  # each flag is the argument of the same name
    arguments["part"] = None if part is None else _parse_part(part)
    if summary := ambilm.prepare(**arguments):
        print(_describe(summary))
    else:
        say(f"Part {part} is done. When all are, run the same command without --part to merge them.")


@commands.command()
def inspect(
    data: Annotated[str, Argument(metavar="DATA", help="A prepared corpus: a folder or a URL.")],
    as_json: AsJson = False,
) -> None:
    """Describe a prepared corpus."""
    summary = ambilm.inspect(data)
    print(json.dumps(asdict(summary)) if as_json else _describe(summary))


@commands.command()
def overlap(
    data: Annotated[str, Argument(metavar="DATA", help="A prepared corpus: a folder or a URL.")],
    against: Annotated[
        list[str],
        Option(metavar="PATH", help="Test data, or a study for all of its own. It may be repeated."),
    ],
    out: Annotated[
        Path | None, Option(metavar="FILE", help="Save the result for `report --without`.")
    ] = None,
    words: Annotated[int, Option(help="How many words in a row an item must share with the corpus.")] = 13,
    layout: Annotated[
        str | None,
        ReadingOption(
            help="zeroshot, similarity, retrieval, text, or a task of `finetune`.", show_default="recognised"
        ),
    ] = None,
    text_fields: Annotated[
        str | None,
        ReadingOption(metavar="A[,B...]", help="Take these columns of any table as an item's text."),
    ] = None,
    split: Annotated[
        Literal["file", "line", "paragraph"] | None,
        ReadingOption(help="What one item is in plain text.", show_default="file"),
    ] = None,
    encoding: Encoding = None,
    workers: Annotated[int | None, RunningOption(help="Processes to use.", show_default="all cores")] = None,
    as_json: Json = False,
) -> None:
    """Find the test items that occur in a corpus's training split."""
    reading: dict[str, Any] = {
        "layout": layout,
        "text_fields": text_fields or (),
        "split": split,
        "encoding": encoding,
    }
    result = ambilm.overlap(data, against, out, words=words, workers=workers, **reading)
    print(json.dumps(result) if as_json else "\n".join(_describe_overlap(result)))


@commands.command()
def show(
    objectives: Annotated[
        list[str], Argument(metavar="OBJECTIVE...", help="Objectives, presets or YAML files.")
    ],
    text: Annotated[str, Option(help="The document to mask.")],
    tokenizer: Annotated[
        str | None, Option(help="A Hugging Face name or a path. By default each word is a token.")
    ] = None,
    seed: Annotated[int, Option(help="Seeds the draws.")] = 0,
    count: Annotated[int, Option(help="How many examples to draw of each objective.")] = 1,
    overrides: Annotated[
        list[str] | None,
        Option("--set", metavar="KEY=VALUE", help="Set a parameter, such as mask_rate=0.3."),
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print a line of JSON for each draw.")] = False,
    plot: Annotated[Path | None, Option(help="Also draw them into a PNG, SVG or PDF file.")] = None,
) -> None:
    """Print the inputs, positions, targets and attention that an objective makes of a text."""
    from ambilm.runs.presets import parse_overrides

    values = parse_overrides(overrides or [])
    draws = ambilm.show(
        objectives, text, tokenizer=tokenizer, seed=seed, count=count, overrides=values, plot=plot
    )
    for draw in draws:
        print(json.dumps(draw.as_json()) if as_json else f"{draw}\n")


def _parse_part(part: str) -> tuple[int, int]:
    if not (numbers := re.fullmatch(r"([0-9]{1,6})/([0-9]{1,6})", part)):
        raise UserError(f"--part takes an index and a count, as in 0/8, not '{part}'.")
    return int(numbers[1]), int(numbers[2])


def _describe_overlap(result: Mapping[str, Any]) -> Iterator[str]:
    for source in result["sources"]:
        found, count = source["found"], source["items"]
        share = f"{len(found):,} of {count:,} items ({len(found) / count:.1%})"
        yield f"{source['name']} ({source['layout']}): {share} share {result['words']} words with the corpus."
        yield from (f"  {item['place']}: {item['run']}" for item in found[:_SHOWN_ITEMS])
        if len(found) > _SHOWN_ITEMS:
            yield f"  and {len(found) - _SHOWN_ITEMS:,} more, which --json and --out list."
        if source["too_short"]:
            yield f"  {source['too_short']:,} have fewer words, so they cannot be found. See --words."


def _describe(summary: "Summary") -> str:
    lines = [summary.location, f"  {'':8}{'documents':>15}{'tokens':>18}{'blocks':>12}{'shards':>8}"]
    for name, split in (("train", summary.train), ("holdout", summary.holdout)):
        lines.append(f"  {name:8}{split.documents:15,}{split.tokens:18,}{split.blocks:12,}{split.shards:8,}")
    lines += [
        f"  {'skipped':8}{summary.skipped:15,}",
        f"  rows of {summary.seq_len:,} slots, {summary.rows_per_block} a block, packed as "
        f"{summary.packing}, {summary.padding:.1%} padding",
        f"  vocabulary of {summary.vocab_size:,}, fingerprint {summary.fingerprint}",
    ]
    return "\n".join(lines)
