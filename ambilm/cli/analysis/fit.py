"""`ambilm fit`."""

import json
from typing import Annotated

import typer
from typer import Argument, Option

from ambilm.cli.flags import AsJson

commands = typer.Typer()


@commands.command()
def fit(
    points: Annotated[
        str,
        Argument(
            metavar="POINTS.csv",
            help="A row for each run: parameters, tokens and loss, and perhaps flops, objective, seed and "
            "unique_tokens.",
        ),
    ],
    parameters: Annotated[
        str | None, Option(metavar="COUNT", help="Predict the loss at this size, such as 7B or 7e9.")
    ] = None,
    tokens: Annotated[str | None, Option(metavar="COUNT", help="Predict it after this many tokens.")] = None,
    flops: Annotated[
        str | None,
        Option(
            metavar="COUNT",
            help="Predict it, and compare objectives, at this budget. Alone, at the compute-optimal size.",
        ),
    ] = None,
    unique_tokens: Annotated[
        str | None,
        Option(metavar="COUNT", help="Predict, and compare, on a corpus of this many tokens."),
    ] = None,
    encoding: Annotated[str | None, Option(help="The encoding of a file that is not Unicode.")] = None,
    as_json: AsJson = False,
) -> None:
    """Fit a scaling law to any table of runs, predict from it, and compare objectives."""
    from ambilm.scaling.fit import fit_table

    fitted = fit_table(
        points,
        parameters=parameters,
        tokens=tokens,
        flops=flops,
        unique_tokens=unique_tokens,
        encoding=encoding,
    )
    print(json.dumps(fitted.as_dict()) if as_json else fitted.as_text())
