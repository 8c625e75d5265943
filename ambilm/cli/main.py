"""The `ambilm` command. Each subcommand imports its work when it runs, so that `--help` is quick."""

import gc
import io
import sys
from typing import Annotated

import typer

from ambilm import __version__
from ambilm.cli import data, demo, doctor, evaluate, finetune, models, studies, train
from ambilm.cli.analysis import compare, fit
from ambilm.errors import exit_on_error

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for module in (demo, data, train, evaluate, finetune, compare, models, studies, fit, doctor):
    app.add_typer(module.commands)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"ambilm {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Pre-train language models under causal and bidirectional objectives, and compare them fairly."""


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a legacy locale, or a file name that is not Unicode
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with exit_on_error():
            app(prog_name="ambilm")
    finally:
        # Garbage collection at exit takes a fifth of a short command's time, so skip it. With torch loaded
        # it must run, to tear the process groups down in order.
        if "torch" not in sys.modules:
            gc.freeze()
