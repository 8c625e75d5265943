"""The `ambilm` command."""

import importlib
import pkgutil
import sys

import typer

import ambilm.cli
from ambilm.errors import AmbilmError, Interrupted

app = typer.Typer(
    help="Pre-train language models under causal and bidirectional objectives, and compare them fairly.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for module in pkgutil.iter_modules(ambilm.cli.__path__):
    if module.name != "main":
        commands = getattr(importlib.import_module(f"ambilm.cli.{module.name}"), "commands", None)
        if commands:
            app.add_typer(commands)


def main() -> None:
    try:
        app(prog_name="ambilm")
    except AmbilmError as error:
        if not error.told:
            print(error if isinstance(error, Interrupted) else f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_code)
