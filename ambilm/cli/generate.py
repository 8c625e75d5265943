"""`ambilm generate`."""

import json
from typing import Annotated, Any, Literal

import typer
from typer import Option

from ambilm.cli.flags import ConfigCommand, Model, flags_of

commands = typer.Typer()


class _Generate(ConfigCommand):
    def config_flags(self) -> list[Any]:
        from ambilm.inference.config import GenerationConfig

        return flags_of(GenerationConfig, unset=["max_tokens"])  # a text with masks refuses that one


@commands.command(cls=_Generate)
def generate(
    context: typer.Context,
    model: Model,
    text: Annotated[
        str, Option(help="A prompt to continue, or a text with <mask> where tokens are missing.")
    ],
    precision: Annotated[
        Literal["auto", "fp32", "bf16"], Option(help="The precision of the weights.")
    ] = "fp32",
    as_json: Annotated[bool, Option("--json", help="Print JSON, with each mask's likeliest tokens.")] = False,
) -> None:
    """Continue a text, or fill its masks, by the method that suits the model."""
    from ambilm.inference.config import GenerationConfig

    config = GenerationConfig.parse(context.obj, "these options")  # before the slow import
    from ambilm.inference.model import load

    loaded = load(model, precision)
    written = loaded.generate(text, **context.obj)
    if as_json:
        masks = [
            [{"token": token, "probability": probability} for token, probability in mask]
            for mask in loaded.fill(text, r_bidir=config.r_bidir)
        ]
        print(json.dumps({"prompt": text, "text": written, "masks": masks}))
    else:
        print(written)
