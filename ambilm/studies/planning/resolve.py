"""From the runs of a study to the settings that they train with: budgets, fork points and layouts."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from ambilm.errors import UserError, error_prefix
from ambilm.runs.checkpoints import checkpoint_path
from ambilm.runs.config import RunConfig
from ambilm.runs.presets import load_config
from ambilm.studies.cells import Cell
from ambilm.studies.cluster import Cluster
from ambilm.studies.planning.memory import Hardware, Layout, choose_layout
from ambilm.studies.planning.workload import Workload, Workloads
from ambilm.studies.study import Study
from ambilm.training.budget import steps_for


@dataclass(frozen=True)
class Resolved:
    """A run of the study, with the config that its job is given."""

    cell: Cell
    config: RunConfig
    workload: Workload
    steps: int
    first_step: int
    """The steps before this one are its trunk's."""
    nodes: int
    ranks: int
    layout: Layout
    scored_steps: Mapping[str, int]
    """For each evaluation along its training, by label."""


class _Span(NamedTuple):
    steps: int
    first_step: int = 0
    decay: float | None = None
    """For an ending with matched FLOPs, the share of its steps that keeps its fork where the decay starts."""


def resolve(
    study: Study, cluster: Cluster | None, workloads: Workloads, nproc: int | None = None
) -> dict[str, Resolved]:
    """Each run by its name. Without a cluster, a run has `nproc` ranks or as few as its layout allows."""
    if nproc is not None and (cluster or nproc < 1):
        raise UserError("--nproc is a number of processes on this machine, 1 or more. A profile has its own.")
    spans: dict[str, _Span] = {}
    for cell in study.cells:
        trunk = spans[cell.trunk.name] if cell.trunk else None
        spans[cell.name] = (
            _fork(study, cell, trunk, workloads) if trunk else _Span(_steps(study, cell, workloads))
        )
    resolved = {}
    for cell in study.cells:
        config, workload = cell.config, workloads.of(cell.config)
        nodes = cluster.nodes_for(cell.size) if cluster else 1
        if cluster:
            per_node = cluster.node_ranks
            hardware = Hardware(nodes * per_node, per_node, bool(cluster.gpus_per_node), cluster.memory_gib)
        else:
            hardware = Hardware(ranks := nproc or config.parallel.model_ranks, ranks, False, None)
        with error_prefix(f"In the run {cell.name}"):
            layout = choose_layout(config, workload, hardware)

        steps, first_step, decay = spans[cell.name]
        earlier = (
            each
            for each in study.evaluations.values()
            if each.share < 1 and not study.refusal(cell, each.label)
        )
        scored = {each.label: cell.step_at(each.share, first_step, steps) for each in earlier}
        kept = {
            *scored.values(),
            *(spans[each.name].first_step for each in study.cells if each.trunk is cell),
        }
        changes: dict[str, Any] = {
            "parallel": layout.parallel.model_dump(),
            "checkpoint.milestones": sorted({*config.checkpoint.milestones, *kept}),
        }
        if hardware.memory_gib:  # otherwise training, which can see the device, makes the better guess
            changes["train.micro_batch"] = layout.micro_batch
        if study.matched_budget(cell):
            changes["train.steps"] = steps
        if decay:
            changes["optimizer.decay"] = decay
        if cell.trunk:
            changes["init_from"] = None
            changes["fork_from"] = str(checkpoint_path(cell.trunk.run, first_step))
        config = load_config(config.model_dump(mode="json"), overrides=changes)
        resolved[cell.name] = Resolved(
            cell, config, workload, steps, first_step, nodes, hardware.ranks, layout, scored
        )
    return resolved


def _steps(study: Study, cell: Cell, workloads: Workloads) -> int:
    """The run's budget, matched in tokens or in FLOPs to the first run of its size."""

    def steps_of(config: RunConfig) -> int:
        if config.train.flops:
            return steps_for(config.train.flops, workloads.flops_per_step(config))
        return config.train.total_steps(workloads.of(config).seq_len)

    steps = steps_of(cell.config)
    if cell.is_ending or study.config.match == "none":
        return steps
    first = study.first_of(cell)
    first_steps, fix = steps_of(first.config), "Give both one budget under `set`, or say `match: none`."
    if cell.config.train.flops or first.config.train.flops:
        if cell.config.train.flops != first.config.train.flops:
            raise UserError(f"{cell.name} has another train.flops than {first.name}. {fix}")
        return steps
    per_step, first_per_step = (
        each.config.train.global_batch * workloads.of(each.config).seq_len for each in (cell, first)
    )
    if abs(steps * per_step - first_steps * first_per_step) >= max(per_step, first_per_step):
        raise UserError(
            f"{cell.name} has a budget of {steps * per_step:,} tokens, but {first.name} has "
            f"{first_steps * first_per_step:,}. {fix}"
        )
    if not study.matched_to(cell):
        return steps
    return steps_for(
        first_steps * workloads.flops_per_step(first.config), workloads.flops_per_step(cell.config)
    )


def _fork(study: Study, cell: Cell, trunk_span: _Span, workloads: Workloads) -> _Span:
    """An ending forks where its own decay starts, and a larger budget where the smaller one's does."""
    trunk = cell.trunk
    assert trunk
    own, shared = cell.config.optimizer, trunk.config.optimizer
    plateau_end = shared.decay_start(trunk_span.steps)
    if not cell.is_ending:
        steps = _steps(study, cell, workloads)
        if not trunk_span.first_step < plateau_end <= min(own.decay_start(steps), steps - 1):
            raise UserError(
                f"{trunk.name} has {trunk_span.steps} steps, too few to go on from. Change `budgets`."
            )
        return _Span(steps, plateau_end)
    if own.schedule != "wsd" or shared.schedule != "wsd":
        raise UserError(f"{cell.name} can only fork from a plateau. Add `optimizer.schedule: wsd` to `set`.")
    for change in cell.config.changes_in_a_fork(trunk.config.model_dump(mode="json")):
        raise UserError(f"{cell.name} carries on from {trunk.name}, so it cannot change its {change.key}.")
    if study.matched_budget(cell):
        span = _matched_ending(cell, trunk, trunk_span.steps, workloads)
    else:
        span = _Span(steps := _steps(study, cell, workloads), own.decay_start(steps))
    step, peak = span.first_step, shared.lr * (1 - 1e-9)
    if (
        not trunk_span.first_step < step <= plateau_end
        or shared.learning_rate(step - 1, trunk_span.steps) < peak
    ):
        start = (
            f"step {trunk_span.first_step}, where it forks,"
            if trunk_span.first_step
            else "the end of its warm-up"
        )
        raise UserError(
            f"{cell.name} starts to decay at step {step}, when {trunk.name} is not at its peak rate: that is "
            f"from {start} to step {plateau_end}. Change the ending's budget or optimizer.decay."
        )
    return span


def _matched_ending(ending: Cell, trunk: Cell, trunk_steps: int, workloads: Workloads) -> _Span:
    """It forks where it would with the trunk's objective, and spends the FLOPs that are left."""
    if (share := ending.share_of_trunk) is None:
        raise UserError(f"With matched FLOPs, give {ending.name} its budget as a `share` of its trunk's.")
    as_trunk = max(round(share * trunk_steps), 1)
    fork = ending.config.optimizer.decay_start(as_trunk)
    left = (as_trunk - fork) * workloads.flops_per_step(trunk.config)
    own_steps = steps_for(left, workloads.flops_per_step(ending.config))
    return _Span(fork + own_steps, fork, own_steps / (fork + own_steps))
