"""`ambilm plan`, `prefetch`, `submit`, `status`, `cancel`, `report` and `sync`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

import ambilm
from ambilm.cli.flags import AsJson
from ambilm.cli.study_text import describe_answers, describe_plan, describe_status, describe_table
from ambilm.errors import AmbilmError
from ambilm.io.progress import say

if TYPE_CHECKING:
    from ambilm.cluster.profile import Cluster
    from ambilm.studies.graph import Study

commands = typer.Typer()

StudyFile = Annotated[Path, Argument(metavar="STUDY.yaml", help="A study file.")]
Profile = Annotated[
    Path | None, Option("--cluster", metavar="PROFILE.yaml", help="A SLURM cluster's profile.")
]
SameProfile = Annotated[
    Path | None,
    Option("--cluster", metavar="PROFILE.yaml", help="Only checked: the study's folder knows its jobs."),
]
Processes = Annotated[
    int | None,
    Option(
        help="Without --cluster: processes for each training and fine-tuning.",
        show_default="the fewest that its layout allows",
    ),
]


@commands.command()
def plan(file: StudyFile, profile: Profile = None, nproc: Processes = None, as_json: AsJson = False) -> None:
    """Work out each run's FLOPs, hours, disk, memory and layout, and which verdicts cannot be earned."""
    result = ambilm.plan(*_load(file, profile), nproc=nproc)
    print(json.dumps(asdict(result)) if as_json else describe_plan(result))


@commands.command()
def submit(
    file: StudyFile,
    profile: Profile = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Print the scripts, and start nothing.")] = False,
    nproc: Processes = None,
    jobs: Annotated[int, Option(help="Without --cluster: jobs that run at once.")] = 1,
    only: Annotated[
        list[str] | None,
        Option(
            metavar="PATTERN",
            help="A run, size, objective or task (`train`, an evaluation, or any other kind of job), and "
            "what it needs; or `tune` or `controls`. Repeat it for more.",
        ),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Start what a study lacks: on SLURM with --cluster, or else on this machine."""
    study, cluster = _load(file, profile)
    started = ambilm.submit(study, cluster, dry_run=dry_run, nproc=nproc, jobs=jobs, only=only or ())
    if as_json:
        print(json.dumps(list(map(asdict, started))))
    elif started and dry_run:
        print(("\n" if cluster else "").join(each.script for each in started), end="")
    elif started and cluster:
        print("\n".join(f"{each.slurm_id or 'later'}  {each.run}  {each.task}" for each in started))
    if not dry_run and (not cluster or (study.config.tune and not started)):
        _check_finished(study, {(each.run, each.task) for each in started}, only or ["*"])
    if not started:
        say("Nothing to start: every job is done or under way.")


def _check_finished(study: "Study", started: set[tuple[str, str]], only: list[str]) -> None:
    """Of those that were asked for, a tuned study's may never have started."""
    asked = started | {
        job for job in study.select(only) if study.config.tune and not study.jobs[job].trial_of
    }
    states = ambilm.status(study) if asked else []
    left = [each for each in states if (each.run, each.task) in asked and not each.active]
    unfinished = [each for each in left if each.state not in ("done", "not applicable")]
    if started or unfinished:
        say(describe_status(study, states))
    if unfinished:
        raise AmbilmError("Some jobs did not finish. Submitting again starts only those.")


@commands.command()
def prefetch(file: StudyFile, profile: SameProfile = None, as_json: AsJson = False) -> None:
    """Download the models, data sets and tasks that a study needs, for nodes without internet."""
    names = ambilm.prefetch(_load(file, profile)[0])
    text = (
        f"In the Hugging Face cache: {', '.join(names)}" if names else "The study needs nothing from the hub."
    )
    print(json.dumps(names) if as_json else text)


@commands.command()
def status(file: StudyFile, profile: SameProfile = None, as_json: AsJson = False) -> None:
    """Show each run's state, progress, time left and first real error."""
    study, _ = _load(file, profile)
    states = ambilm.status(study)
    print(json.dumps(list(map(asdict, states))) if as_json else describe_status(study, states))


@commands.command()
def cancel(file: StudyFile, profile: SameProfile = None, as_json: AsJson = False) -> None:
    """Stop a study's jobs. Submitting again carries on from their checkpoints."""
    names = ambilm.cancel(_load(file, profile)[0])
    print(json.dumps(names) if as_json else f"Cancelled {len(names)} job(s).")


@commands.command()
def report(
    file: StudyFile,
    profile: SameProfile = None,
    without: Annotated[
        list[Path] | None, Option(metavar="FILE", help="Leave out the items that `ambilm overlap` found.")
    ] = None,
    out: Annotated[
        Path | None,
        Option(metavar="DIR", help="Where to write it.", show_default="OUT/report"),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Say which objective wins, fit scaling laws, and write tables, figures and one HTML page."""
    result = ambilm.report(_load(file, profile)[0], without=without or (), out=out)
    if as_json:
        summary = {"page": result.page, "files": result.files, "table": asdict(result.table)}
        summary |= {"answers": result.answers, "verdicts": result.verdicts, "laws": result.laws}
        print(json.dumps(summary, default=str))
    else:
        print(f"{describe_table(result.table)}\n\n{describe_answers(result)}{result.page}")


@commands.command()
def sync(
    target: Annotated[Path, Argument(metavar="STUDY.yaml|RUN", help="A study file or a run folder.")],
    tracking_uri: Annotated[
        str | None, Option(help="Where to send it.", show_default="where it logs")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Send MLflow whatever it lacks of a study or a run."""
    run_id = ambilm.sync(_load(target, None)[0] if target.expanduser().is_file() else target, tracking_uri)
    print(json.dumps({"run_id": run_id}) if as_json else f"The MLflow run {run_id} is up to date.")


def _load(file: Path, profile: Path | None) -> "tuple[Study, Cluster | None]":
    return ambilm.load_study(file), ambilm.load_cluster(profile) if profile else None
