"""A study's scaling curves, verdicts and laws in MLflow. Each evaluation's job redraws the curves as it ends.

MLflow joins the points of one run's metric along its step. So each curve becomes a run, each chart a metric,
and the step is the parameter count or the compute. The curves are those of the report's figures. The only
tags that are read back are the marks by which this module finds the MLflow runs that it made.
"""

import json
import math
import threading
import time
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from ambilm.io.locks import locked
from ambilm.io.progress import say
from ambilm.io.storage import checksum
from ambilm.runs import tracking
from ambilm.runs.folder import Run
from ambilm.runs.mlflow_store import connect, describe_failure, experiment_id, find_or_create_run
from ambilm.studies.config import budget_label
from ambilm.studies.report.columns import Column, final_columns
from ambilm.studies.report.curves import CONTROL_COLOUR, Curve, best_of, colour_of, curves_of
from ambilm.studies.report.listing import Listing
from ambilm.studies.report.means import SeedMean, seed_means
from ambilm.studies.report.scores import Axis, ScoreTable, group_by

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import RunInfo

STUDY_KEY_TAG = "ambilm.study_key"
NOTE_TAG = "mlflow.note.content"
_CURVES_OF_TAG = "ambilm.curves_of"  # on the curves and their experiment: the study's run
_CURVES_IN_TAG = "ambilm.curves_in"  # on the study's run: that experiment
_DRAWN_TAG = "ambilm.drawn"  # on a curve: the digest of what it shows
_LAWS_GROUP = "fit/"
_VERDICTS_GROUP = "verdict/"
_LONGEST_TAG = 5000
_SECONDS_FOR_LOCK = 120.0
# MLflow groups the charts by what precedes the slash, and has room for about 20 characters of a name.
_CHART_GROUPS: dict[Axis, str] = {"parameters": "parameters", "flops": "MFLOPs"}
_HOW_TO_READ = (
    "In the chart view, Step is what a chart's name begins with: parameters, or MFLOPs (10⁶ FLOPs) of "
    "training. A point is the mean over the seeds that have finished. The better curve is not "
    "therefore a winner: `ambilm report` puts the verdicts in the tags of the study's run.\n\nOnly the first "
    "ten curves are drawn, until you click the eye above the list of runs and Show all runs."
)


class _Point(NamedTuple):
    chart: str
    step: int
    value: float


@dataclass(frozen=True)
class _CurveRun:
    """The MLflow run of one objective, or of one objective at one budget. It has a line in several charts."""

    name: str
    legend_position: int
    tags: dict[str, str]
    points: list[_Point]

    def digest(self) -> str:
        return checksum(json.dumps(asdict(self)).encode()).hex()


def redraw_after_job(run: Run) -> None:
    """Bring the curves of this run's study up to date. It only warns of a failure, and never waits long."""
    folder = run.path.parent
    uri = tracking.uri_of(run)
    problems = ["no answer"]

    def work() -> None:
        try:
            listing = Listing.read(folder)
            if listing and any(listed.label.name == run.path.name for listed in listing.runs):
                redraw_curves(connect(uri), folder, listing)
            problems.clear()
        except Exception as error:  # whatever goes wrong there, the job has its result
            problems.append(describe_failure(uri, error))

    thread = threading.Thread(target=work, daemon=True)
    thread.start()
    thread.join(tracking.patience(uri))
    for problem in problems[-1:]:
        say(f"warning: MLflow's curves are behind ({problem}). `ambilm sync STUDY.yaml` draws them.")


def redraw_curves(client: "MlflowClient", folder: Path, listing: Listing) -> None:
    """Leave one MLflow run for each curve. A point cannot be deleted, so a changed curve gets a new run."""
    with ExitStack() as stack:
        # Jobs that end together take turns. Each reads the results in its turn, so the last sees them all.
        with suppress(OSError):  # no job writes to a folder that is only read
            refusal = "The study's curves are being drawn by {holder}."
            stack.enter_context(locked(folder / ".curves.lock", refusal, wait=_SECONDS_FOR_LOCK))
        name = listing.study
        parent = find_or_create_run(client, listing.experiment, folder, STUDY_KEY_TAG, name, study=name)
        parent_id = parent.info.run_id
        due = {curve.digest(): curve for curve in _curve_runs(listing.read_scores(folder))}
        used = parent.data.tags.get(_CURVES_IN_TAG)
        if not (due or used):
            return

        experiment = _curves_experiment(client, name, parent_id)
        # A renamed study has a new experiment, so the one that it used before is searched too.
        experiments = list({experiment, used or experiment})
        drawn = client.search_runs(experiments, f"tags.`{_CURVES_OF_TAG}` = '{parent_id}'")
        if used != experiment:
            client.set_tag(parent_id, _CURVES_IN_TAG, experiment)
        if due.keys() != {run.data.tags.get(_DRAWN_TAG) for run in drawn}:
            log_verdicts(client, parent_id, {})  # they were given on other scores
        for run in drawn:
            digest = run.data.tags.get(_DRAWN_TAG)
            if run.info.experiment_id == experiment and digest in due:
                del due[digest]
            else:
                client.delete_run(run.info.run_id)
        for curve in due.values():
            _draw(client, experiment, parent.info, curve)


def log_verdicts(client: "MlflowClient", parent: str, answers: Mapping[str, str]) -> None:
    """Make a report's sentences the tags `verdict/COLUMN` of the study's run, and remove any others."""
    tags = client.get_run(parent).data.tags
    due = {tracking.valid_key(_VERDICTS_GROUP + name): text[:_LONGEST_TAG] for name, text in answers.items()}
    for name in tags:
        if name.startswith(_VERDICTS_GROUP) and name not in due:
            client.delete_tag(parent, name)
    for name, text in due.items():
        if tags.get(name) != text:
            client.set_tag(parent, name, text)


def log_laws(client: "MlflowClient", parent: str, laws: Mapping[str, float]) -> None:
    """Put a report's laws on the study's run, as metrics such as `fit/perplexity/nxtuni/alpha`.

    MLflow cannot delete a metric, so one that an earlier report logged and this one lacks becomes NaN.
    """
    from mlflow.entities import Metric

    logged = client.get_run(parent).data.metrics
    due = {tracking.valid_key(_LAWS_GROUP + name): value for name, value in laws.items()}
    changed = {name: value for name, value in due.items() if logged.get(name) != value}
    for name, value in logged.items():
        if name.startswith(_LAWS_GROUP) and name not in due and not math.isnan(value):
            changed[name] = math.nan
    now = int(1000 * time.time())
    if changed:
        client.log_batch(
            parent, [Metric(name, value, now, 0) for name, value in changed.items()], synchronous=True
        )


def _curve_runs(table: ScoreTable) -> list[_CurveRun]:
    points: dict[tuple[str, float | None], list[_Point]] = {}
    for column in final_columns(table):
        means = [mean for mean in seed_means(column) if not mean.mixes_recipes]
        for axis in _CHART_GROUPS:
            for curve in curves_of(column, means, axis):
                points.setdefault((curve.objective, curve.budget), []).extend(_points(column, curve, axis))
                for name, point in _control_points(column, curve, axis):
                    of_control = points.setdefault((name, None), [])
                    if not any((each.chart, each.step) == (point.chart, point.step) for each in of_control):
                        of_control.append(point)

    objectives = list(dict.fromkeys([*table.objectives, *(name for name, _ in points)]))
    budgets = list(dict.fromkeys([None, *(run.budget for run in table.runs)]))
    runs = []
    for (objective, budget), own in points.items():
        name = objective
        colour = colour_of(objective, objectives) if objective in table.objectives else CONTROL_COLOUR
        tags = {"objective": objective, "mlflow.runColor": colour}
        if budget:
            name = f"{objective} at {budget_label(budget)}"
            tags["budget"] = budget_label(budget)
        position = budgets.index(budget) * len(objectives) + objectives.index(objective)
        runs.append(_CurveRun(name, position, tags, own))
    return runs


def _points(column: Column, curve: Curve, axis: Axis) -> list[_Point]:
    """A line has one value at a step, so of two sizes at the same step the better is drawn."""
    points = []
    for step, means in group_by(curve.points, lambda mean: _step_of(mean, axis)).items():
        best = best_of(column, means)
        if best:
            points.append(_Point(_chart_of(column, axis), step, best.value))
    return points


def _control_points(column: Column, curve: Curve, axis: Axis) -> list[tuple[str, _Point]]:
    """Place each control, with its name, at the step of the runs beside it."""
    points = []
    for mean in curve.points:
        if mean.control:
            point = _Point(_chart_of(column, axis), _step_of(mean, axis), mean.control.value)
            points.append((mean.control.run.objective, point))
    return points


def _chart_of(column: Column, axis: Axis) -> str:
    return f"{_CHART_GROUPS[axis]}/{column.short_title}"


def _step_of(mean: SeedMean, axis: Axis) -> int:
    return tracking.megaflops(mean.at(axis)) if axis == "flops" else round(mean.at(axis))


def _curves_experiment(client: "MlflowClient", study: str, parent: str) -> str:
    """Each study's curves have an experiment to themselves, since another's scores would not compare."""
    name = f"{study} curves"
    taken = client.get_experiment_by_name(name)
    if taken and (taken.tags.get(_CURVES_OF_TAG) != parent or taken.lifecycle_stage == "deleted"):
        name += f" {parent[:8]}"
    return experiment_id(client, name, {_CURVES_OF_TAG: parent, NOTE_TAG: _HOW_TO_READ})


def _draw(client: "MlflowClient", experiment: str, parent: "RunInfo", curve: _CurveRun) -> None:
    from mlflow.entities import Metric

    start = parent.start_time - curve.legend_position  # MLflow lists the newest run first
    tags = curve.tags | {_CURVES_OF_TAG: parent.run_id}
    run_id = client.create_run(experiment, start, tags, curve.name).info.run_id
    metrics = [Metric(tracking.valid_key(chart), value, start, step) for chart, step, value in curve.points]
    client.log_batch(run_id, metrics, synchronous=True)
    client.set_terminated(run_id, end_time=start)
    client.set_tag(run_id, _DRAWN_TAG, curve.digest())  # last, so that a run which was cut short is replaced
