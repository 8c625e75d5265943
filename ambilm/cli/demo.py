"""`ambilm demo`."""

import shlex
import shutil
import sys
from pathlib import Path
from typing import Annotated

import typer

from ambilm.cli.study_text import describe_answers, describe_table

commands = typer.Typer()


_Folder = Annotated[Path, typer.Option(metavar="DIR", help="A new folder, or an earlier demo's.")]


@commands.command()
def demo(out: _Folder = Path("demo")) -> None:
    """Train and compare six small models, one for each variant. It needs no network and a few minutes."""
    from ambilm.errors import without_secrets
    from ambilm.studies.demo import CREDIT, demo

    result = demo(out)
    uri = without_secrets(result.tracking_uri)
    # The environment's programs are not on the PATH under `make demo`.
    mlflow = ["mlflow"] if shutil.which("mlflow") else [sys.executable, "-m", "mlflow"]
    server = "MLFLOW_DISABLE_TELEMETRY=true " + shlex.join([*mlflow, "server", "--backend-store-uri", uri])
    opening = f"{server}\n{'':9}then open http://127.0.0.1:5000/#/experiments/1/runs"
    lines = [
        f"\n{describe_table(result.report.table)}",
        "The baseline is what the tokens' frequencies alone achieve.",
        "These scores are on held-out text. The training losses of two objectives are not comparable.",
        "Models this small show that the tools work, and say little about large ones.",
        f"Text: {CREDIT}.\n",
        f"Study:   {result.study_file}",
        f"Figure:  {result.report.page.with_name('overview.png')}",
        f"Report:  {result.report.page}",
        f"MLflow:  {uri if uri.startswith('http') else opening}",
        f"\n{describe_answers(result.report).rstrip()}",
    ]
    print("\n".join(lines))
