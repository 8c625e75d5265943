"""`ambilm generate`."""

import json
from typing import Annotated, Literal

import typer
from typer import Argument, Option

commands = typer.Typer()


@commands.command()
def generate(
    context: typer.Context,
    model: Annotated[
        str, Argument(metavar="MODEL", help="A run, a checkpoint, or a Hugging Face name or folder.")
    ],
    text: Annotated[
        str, Option(help="A prompt to continue, or a text with <mask> where tokens are missing.")
    ],
    max_tokens: Annotated[int | None, Option(help="The most tokens to add.", show_default="50")] = None,
    temperature: Annotated[float, Option(help="0 is greedy; above that, tokens are sampled.")] = 0.0,
    top_k: Annotated[int | None, Option(help="Sample from only so many of the likeliest tokens.")] = None,
    top_p: Annotated[
        float, Option(help="Sample from only the likeliest tokens that have this probability.")
    ] = 1.0,
    beams: Annotated[int, Option(help="The width of a beam search.")] = 1,
    steps: Annotated[
        int | None, Option(help="Passes over which masks are filled.", show_default="one each")
    ] = None,
    r_bidir: Annotated[
        float | None, Option(help="The share of the text that is read bidirectionally.")
    ] = None,
    seed: Annotated[int, Option(help="Decides the samples.")] = 0,
    precision: Annotated[
        Literal["auto", "fp32", "bf16"], Option(help="The precision of the weights.")
    ] = "fp32",
    as_json: Annotated[bool, Option("--json", help="Print JSON, with each mask's likeliest tokens.")] = False,
) -> None:
    """Continue a text, or fill its masks, by the method that suits the model."""
    from ambilm.inference.config import GenerationConfig

    settings = {
        key: context.params[key] for key in GenerationConfig.model_fields if context.params[key] is not None
    }
    GenerationConfig.parse(settings, "these options")  # before the slow import
    from ambilm.inference.model import load

    loaded = load(model, precision)
    written = loaded.generate(text, **settings)
    if as_json:
        masks = [
            [{"token": token, "probability": chance} for token, chance in mask]
            for mask in loaded.fill(text, r_bidir=r_bidir)
        ]
        print(json.dumps({"prompt": text, "text": written, "masks": masks}))
    else:
        print(written)
