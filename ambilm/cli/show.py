"""`ambilm show`."""

import json
from pathlib import Path
from typing import Annotated

import typer

commands = typer.Typer()


@commands.command()
def show(
    objectives: Annotated[
        list[str], typer.Argument(metavar="OBJECTIVE...", help="Objectives, presets or YAML files.")
    ],
    text: Annotated[str, typer.Option(help="The document to mask.")],
    tokenizer: Annotated[
        str | None, typer.Option(help="A Hugging Face name or a path. By default each word is a token.")
    ] = None,
    seed: Annotated[int, typer.Option(help="Seeds the draws.")] = 0,
    count: Annotated[int, typer.Option(help="How many examples to draw of each objective.")] = 1,
    overrides: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="Set a parameter, such as mask_rate=0.3."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print a line of JSON for each draw.")] = False,
    plot: Annotated[Path | None, typer.Option(help="Also draw them into a PNG, SVG or PDF file.")] = None,
) -> None:
    """Print the inputs, positions, targets and attention that an objective makes of a text."""
    from ambilm.preview.show import show
    from ambilm.runs.presets import parse_overrides

    values = parse_overrides(overrides or [])
    draws = show(objectives, text, tokenizer=tokenizer, seed=seed, count=count, overrides=values, plot=plot)
    for draw in draws:
        print(json.dumps(draw.as_json()) if as_json else f"{draw}\n")
