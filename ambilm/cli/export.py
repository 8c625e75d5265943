"""`ambilm export`."""

import json
from dataclasses import asdict
from typing import Annotated

import typer
from typer import Argument, Option

commands = typer.Typer()


@commands.command()
def export(
    model: Annotated[
        str, Argument(metavar="MODEL", help="A run folder, a checkpoint, or a Hugging Face name or folder.")
    ],
    out: Annotated[str, Option(metavar="DIR", help="The folder to write.")],
    overwrite: Annotated[bool, Option("--overwrite", help="Replace an earlier export in DIR.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print the result as JSON.")] = False,
) -> None:
    """Write a model that transformers loads without ambilm, and check its logits."""
    from ambilm.exporting.export import export

    result = export(model, out, overwrite=overwrite)
    if as_json:
        print(json.dumps(asdict(result), default=str))
        return
    print(f"Exported {result.path} as {result.architecture}, with {result.attention} attention.")
    print(f"In transformers its logits differ from ambilm's by at most {result.logit_difference:.1e}.")
    for item in result.left_out:
        print(f"Left out: {item}")
    print(f"{result.path / 'README.md'} shows how to prompt it.")
