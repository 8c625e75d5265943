"""`ambilm train`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import ambilm

commands = typer.Typer()


@commands.command()
def train(
    out: Annotated[Path, Option(metavar="RUN", help="The run folder. If it holds a run, that resumes.")],
    layers: Annotated[
        list[str] | None,
        Argument(metavar="[PRESET|FILE.yaml]...", help="Merged left to right, as in `125m hybpre`."),
    ] = None,
    data: Annotated[
        list[str] | None, Option(help="A prepared corpus: a folder or a URL. Repeat it to mix equally.")
    ] = None,
    nproc: Annotated[int, Option(help="Processes to start on this machine.")] = 1,
    assignments: Annotated[
        list[str] | None, Option("--set", metavar="KEY=VALUE", help="Override a config key.")
    ] = None,
) -> None:
    """Pre-train a model, or resume one."""
    from ambilm.errors import error_prefix
    from ambilm.registry import untrusted
    from ambilm.runs.folder import Run
    from ambilm.runs.presets import load_config, parse_overrides

    run, overrides = Run.at(out), parse_overrides(assignments or [])
    if layers or not run.exists():
        config = load_config(*(layers or ()), data=data, overrides=overrides)
    else:
        with untrusted(), error_prefix(f"In {run.config_file}"):
            config = load_config(run.record().values, data=data, overrides=overrides)
    ambilm.train(config, out, nproc=nproc)
