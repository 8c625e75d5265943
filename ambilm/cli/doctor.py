"""`ambilm doctor`."""

import json
from dataclasses import asdict
from typing import Annotated

import typer

commands = typer.Typer()


@commands.command()
def doctor(
    paths: Annotated[
        list[str] | None, typer.Option("--path", help="A folder that must be writable.", show_default=".")
    ] = None,
    tracking_uri: Annotated[
        str | None, typer.Option(help="The MLflow server to call.", show_default="MLFLOW_TRACKING_URI")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Check versions, devices, a collective, folders and MLflow. Under srun, it checks every rank."""
    from ambilm.diagnostics.doctor import doctor
    from ambilm.distributed.launch import launched_ranks, launcher_variables

    checks = doctor(paths or ["."], tracking_uri)
    # Ranks that could not meet each report for themselves.
    if int(launcher_variables()["RANK"]) == min(checks[0].ranks):
        lines = []
        for check in checks:
            where = (
                "" if len(check.ranks) == launched_ranks() else f" (rank {', '.join(map(str, check.ranks))})"
            )
            lines.append(f"{'ok' if check.ok else 'FAILED':8}{check.name}{where}: {check.detail}")
        print(json.dumps(list(map(asdict, checks))) if as_json else "\n".join(lines))
    if not all(check.ok for check in checks):
        raise typer.Exit(1)
