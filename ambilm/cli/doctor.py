"""`ambilm doctor`."""

import json
from dataclasses import asdict
from pathlib import Path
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
    cluster: Annotated[
        Path | None,
        typer.Option(
            metavar="PROFILE", help="Submit a short job that checks the nodes and trains, and wait."
        ),
    ] = None,
    size: Annotated[
        str | None,
        typer.Option(help="The preset or YAML file that the job trains.", show_default="125m; tiny on CPUs"),
    ] = None,
    nodes: Annotated[
        int | None,
        typer.Option(help="The job's nodes.", show_default="the profile's for --size, or else at most 2"),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Check versions, devices, the network, folders and MLflow: here, under srun, or with --cluster."""
    from ambilm.cluster.profile import load_cluster
    from ambilm.diagnostics.doctor import doctor
    from ambilm.distributed.launch import launched_ranks, launcher_variables

    profile = load_cluster(cluster) if cluster else None
    checks = doctor(paths or ["."], tracking_uri, cluster=profile, size=size, nodes=nodes)
    # Ranks that could not meet each report for themselves.
    if profile or int(launcher_variables()["RANK"]) == min(min(check.ranks) for check in checks):
        everyone = len({rank for check in checks for rank in check.ranks}) if profile else launched_ranks()
        lines = []
        for check in checks:
            verdict = "FAILED" if not check.ok else "WARNING" if check.warning else "ok"
            where = f" (rank {', '.join(map(str, check.ranks))})" if 0 < len(check.ranks) < everyone else ""
            lines.append(f"{verdict:8}{check.name}{where}: {check.detail}")
        print(json.dumps(list(map(asdict, checks))) if as_json else "\n".join(lines))
    if not all(check.ok for check in checks):
        raise typer.Exit(1)
