"""What a study will cost, before any of it runs."""

import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

from ambilm.changes import MayChange, forbidden_changes
from ambilm.cluster.profile import Cluster
from ambilm.errors import UserError, without_secrets
from ambilm.models.parameters import (
    count_parameters,
    count_without_embeddings,
    is_layer_matrix,
    parameter_specs,
)
from ambilm.objectives import Objective, objective_from
from ambilm.settings import flatten
from ambilm.studies.cells import Cell
from ambilm.studies.design import Cost, Unearned, mixed_rules, unchecked_laws, unearned_verdicts
from ambilm.studies.graph import Study
from ambilm.studies.planning.exports import export_cautions
from ambilm.studies.planning.hours import speed_warnings, utilisation_of
from ambilm.studies.planning.resolve import Resolved, resolve
from ambilm.studies.planning.workload import Workloads, unequal_repeats
from ambilm.studies.study import read_difference
from ambilm.studies.tuning.cautions import tuning_warnings


@dataclass(frozen=True)
class PlannedRun:
    name: str
    size: str
    objective: str
    seed: int
    parameters: int
    steps: int
    first_step: int
    """For an ending, the step at which it forks. Its tokens, FLOPs and hours leave out what came before."""
    tokens: int
    """Slots, padding included: the unit of `train.tokens`."""
    flops: float
    gpu_hours: float | None
    disk: int
    """Bytes of checkpoints at the most, while a new one is written."""
    memory: int
    """Bytes on the fullest rank."""
    nodes: int
    ranks: int
    parallel: Mapping[str, Any]
    micro_batch: int
    evaluations: Sequence[str]
    """Those that apply."""
    parameters_without_embeddings: int
    passes: float | None
    """Over the corpus that it repeats most, with an ending's trunk. None without the data."""
    utilisation: float | None
    """The share of the peak that `gpu_hours` assumes."""


@dataclass(frozen=True)
class Plan:
    runs: Sequence[PlannedRun]
    peak_tflops: float | None
    utilisation: float | None
    """The profile's, or else that of all the runs together."""
    assumed_corpus: bool
    differences: Mapping[str, Mapping[str, Mapping[str, Any]]]
    """For `sizes` and `objectives`: each setting that differs along that axis, with its value by label."""
    trials: Sequence[PlannedRun] = ()
    """Those that `tune` is known to need."""
    further_trials: int = 0
    """The most that widening its grids could still add."""
    tuned: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """By search: each key that it tunes, with the chosen value or else the list to try."""
    carried: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """By size: the keys whose values a rule carries to it from `tune.size`."""
    controls: Sequence[PlannedRun] = ()
    unearned: Sequence[Unearned] = ()
    """The verdicts that the design cannot earn, whatever the results."""
    unchecked_laws: Mapping[str, str] = field(default_factory=dict)
    """The evaluations whose laws cannot be extrapolated, each with what it would take."""
    unexportable: Sequence[str] = ()
    """Which models could not be exported once they are trained, and why."""
    warnings: Sequence[str] = ()


def plan(study: Study, cluster: Cluster | None = None, *, nproc: int | None = None) -> Plan:
    """Needs neither SLURM nor the data, though FLOPs are closer with the data. Evaluations are not costed."""
    diff = read_difference(study, queue=False)
    study, workloads = diff.study, Workloads(study.config, needs_data=False)
    runs = list(resolve(study, study.cells, cluster, workloads, nproc).values())
    first = runs[0].cell
    by_size = {
        run.cell.size: run
        for run in runs
        if (run.cell.objective, run.cell.budget) == (first.objective, first.budget)
    }
    by_objective = {run.cell.objective: run for run in runs if run.cell.scale == first.scale}
    planned = [plan_run(study, run, workloads, cluster) for run in runs]

    def plan_runs(cells: Sequence[Cell]) -> list[PlannedRun]:
        resolved = resolve(study, cells, cluster, workloads, nproc)
        return [plan_run(study, run, workloads, cluster) for run in resolved.values()]

    trials = plan_runs(study.trials)
    costs = {run.name: Cost(run.flops, run.gpu_hours) for run in (*trials, *planned)}
    repeats = unequal_repeats(
        (run.cell.scale, each.objective, each.passes) for run, each in zip(runs, planned, strict=True)
    )
    return Plan(
        runs=planned,
        trials=trials,
        carried=_carried(study),
        controls=plan_runs(study.controls),
        unearned=unearned_verdicts(study, costs),
        unchecked_laws=unchecked_laws(study),
        unexportable=export_cautions(runs),
        further_trials=diff.tuning.most_to_come,
        tuned={
            name: study.choices[name].values if name in study.choices else search.identity()["search"]
            for name, search in study.searches.items()
        },
        warnings=[
            *repeats,
            *tuning_warnings(study),
            *mixed_rules(study),
            *speed_warnings(runs, workloads, cluster),
        ],
        peak_tflops=cluster.peak_tflops if cluster else None,
        utilisation=(cluster.utilisation or _overall_utilisation(planned)) if cluster else None,
        assumed_corpus=not all(run.workload.data for run in runs),
        differences={"sizes": _differences(by_size), "objectives": _differences(by_objective)},
    )


def plan_run(study: Study, run: Resolved, workloads: Workloads, cluster: Cluster | None) -> PlannedRun:
    utilisation = utilisation_of(run, workloads, cluster) if cluster else None
    peak_tflops = cluster.peak_tflops if cluster else None
    speed = peak_tflops * 1e12 * utilisation if peak_tflops and utilisation else None
    config, cell, own_steps = run.config, run.cell, run.steps - run.first_step
    parameters, flops = count_parameters(run.workload.spec), own_steps * workloads.flops_per_step(config)
    milestones = {*config.checkpoint.milestones}
    if config.optimizer.schedule == "wsd":
        milestones.add(config.optimizer.decay_start(run.steps))
    rolling = min(config.checkpoint.keep + 1, -(-own_steps // config.checkpoint.every))
    checkpoints = rolling + sum(run.first_step < step < run.steps for step in milestones)
    specs = parameter_specs(run.workload.spec).items()
    stored = sum(
        math.prod(each.shape) * (1 + len(config.optimizer.state_of(name, each))) for name, each in specs
    )
    updates = sum(
        config.optimizer.matrix_flops(*each.shape) for name, each in specs if is_layer_matrix(name, each)
    )
    return PlannedRun(
        name=cell.name,
        size=cell.size,
        objective=cell.objective,
        seed=cell.seed,
        parameters=parameters,
        steps=run.steps,
        first_step=run.first_step,
        tokens=own_steps * config.train.global_batch * run.workload.seq_len,
        flops=flops,
        gpu_hours=(flops + own_steps * updates) / speed / 3600 if speed else None,
        disk=checkpoints * 4 * stored,  # all fp32
        memory=run.layout.memory,
        nodes=run.nodes,
        ranks=run.ranks,
        parallel=config.parallel.model_dump(exclude={"timeout"}),
        micro_batch=run.layout.micro_batch,
        evaluations=[label for label in study.evaluations_of(cell) if not study.refusal(cell, label)],
        parameters_without_embeddings=count_without_embeddings(run.workload.spec),
        passes=workloads.passes(config, run.steps),
        utilisation=utilisation,
    )


def _carried(study: Study) -> dict[str, list[str]]:
    carried: dict[str, list[str]] = {}
    for cell in study.cells:
        for key, label in cell.tuning.sources.items():
            is_carried = study.searches[label].size != cell.size and key not in cell.tuning.inherited
            if is_carried and key not in carried.setdefault(cell.size, []):
                carried[cell.size].append(key)
    return carried


def _overall_utilisation(runs: Sequence[PlannedRun]) -> float | None:
    """Return the one utilisation at which the runs' FLOPs would take as long in all, if they have any."""
    flops_at_peak = sum(run.flops / run.utilisation for run in runs if run.utilisation)
    return sum(run.flops for run in runs) / flops_at_peak if flops_at_peak else None


def _differences(runs: Mapping[str, Resolved]) -> dict[str, dict[str, Any]]:
    """Each setting that can move a result and differs between `runs`, with its value by label."""
    dumps = {label: run.config.model_dump(mode="json") for label, run in runs.items()}
    # Every pair, since each optimizer has keys that the others lack.
    changes = (
        forbidden_changes(dump, run.config, MayChange.ALWAYS)
        for dump in dumps.values()
        for run in runs.values()
    )
    # Each key is one setting, but for the objective and the corpora, which are shown whole.
    keys = {re.sub(r"^(objective|data\.sources).*", r"\1", each.key) for each in chain(*changes)}
    keys -= {"fork_from", "train.seed"}
    settings = {
        label: flatten(dumps[label]) | {"objective": as_written(run.config.objective)}
        for label, run in runs.items()
    }
    ordered = dict.fromkeys(key for values in settings.values() for key in values if key in keys)
    return {key: {label: _shown(values.get(key)) for label, values in settings.items()} for key in ordered}


def _shown(value: Any) -> Any:
    """Without the secrets of any URL in it."""
    if isinstance(value, dict):
        return {key: _shown(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(_shown, value))
    return without_secrets(value) if isinstance(value, str) else value


def as_written(objective: Objective) -> Any:
    """Its name, with any settings that the name does not imply."""
    return _shortened(objective.model_dump(mode="json", by_alias=True))


def _shortened(values: Any) -> Any:
    """Drop the default values from the dump of an objective, and from those of its parts."""
    if isinstance(values, list):
        return list(map(_shortened, values))
    if not isinstance(values, dict):
        return values
    implied = {}
    if name := values.get("name"):
        with suppress(UserError):  # a schedule or a mixture is nothing without its parts
            implied = objective_from(name).model_dump(mode="json", by_alias=True, exclude={"name"})
    kept = {key: _shortened(value) for key, value in values.items() if value != implied.get(key)}
    return name if kept.keys() == {"name"} else kept
