"""`ambilm generate`, `embed` and `export`: using a pre-trained model."""

import json
from dataclasses import asdict
from typing import Annotated

import typer
from typer import Option

import ambilm
from ambilm.cli.flags import Model, Nproc, Precision, flags_of, with_flags

commands = typer.Typer()


# A text with masks refuses --max-tokens, so the command must be able to tell whether it was given.
@commands.command(cls=with_flags(lambda: flags_of(ambilm.GenerationConfig, unset=["max_tokens"])))
def generate(
    context: typer.Context,
    model: Model,
    text: Annotated[
        str,
        Option(help="A prompt to continue, or a text with a <mask> for each missing token, or one <gap>."),
    ],
    precision: Annotated[Precision, Option(help="The precision of the weights.")] = "fp32",
    as_json: Annotated[bool, Option("--json", help="Print JSON, with each mask's likeliest tokens.")] = False,
) -> None:
    """Continue a text, or fill its masks, by the method that suits the model."""
    config = ambilm.GenerationConfig.parse(context.obj, "these options")  # fail before torch is imported
    loaded = ambilm.load(model, precision)
    written = loaded.generate(text, **context.obj)
    if as_json:
        filled = loaded.fill(text, r_bidir=config.r_bidir)
        masks = [[{"token": token, "probability": share} for token, share in mask] for mask in filled]
        print(json.dumps({"prompt": text, "text": written, "masks": masks}))
    else:
        print(written)


@commands.command(cls=with_flags(lambda: flags_of(ambilm.EmbedConfig)))
def embed(
    context: typer.Context,
    model: Model,
    data: Annotated[str, Option(metavar="PATH", help="The texts: a line each, or rows as `prepare` reads.")],
    out: Annotated[str, Option(metavar="FILE.npy", help="It gets a row for each text, in order.")],
    overwrite: Annotated[bool, Option("--overwrite", help="Replace that file.")] = False,
    nproc: Nproc = 1,
) -> None:
    """Write an embedding of each text to a file that numpy reads."""
    from ambilm.distributed.launch import is_main_rank

    count, width = ambilm.embed(model, data, out, overwrite=overwrite, nproc=nproc, **context.obj).shape
    if is_main_rank():
        print(f"Wrote {count:,} embeddings of width {width:,} to {out}")


@commands.command()
def export(
    model: Model,
    out: Annotated[str, Option(metavar="DIR", help="The folder to write.")],
    overwrite: Annotated[bool, Option("--overwrite", help="Replace an earlier export in DIR.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print the result as JSON.")] = False,
) -> None:
    """Write a model that transformers loads without ambilm, and check its logits."""
    result = ambilm.export(model, out, overwrite=overwrite)
    if as_json:
        print(json.dumps(asdict(result), default=str))
        return
    print(f"Exported {result.path} as {result.architecture}, with {result.attention} attention.")
    print(f"In transformers its logits differ from ambilm's by at most {result.logit_difference:.1e}.")
    for item in result.left_out:
        print(f"Left out: {item}")
    print(f"{result.path / 'README.md'} shows how to prompt it.")
