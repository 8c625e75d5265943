"""From the runs of a study to the settings that they train with: budgets, fork points and layouts."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ambilm.errors import UserError, error_prefix
from ambilm.runs.checkpoints import checkpoint_path
from ambilm.runs.config import RunConfig
from ambilm.runs.presets import load_config
from ambilm.studies.cluster import Cluster
from ambilm.studies.planning.memory import Hardware, Layout, choose_layout
from ambilm.studies.planning.workload import Workload, Workloads
from ambilm.studies.study import Cell, Study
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


def resolve(
    study: Study, cluster: Cluster | None, workloads: Workloads, nproc: int | None = None
) -> dict[str, Resolved]:
    """Each run by its name. Without a cluster, a run has `nproc` ranks or as few as its layout allows."""
    if nproc is not None and (cluster or nproc < 1):
        raise UserError("--nproc is a number of processes on this machine, 1 or more. A profile has its own.")
    steps = {cell.name: _steps(study, cell, workloads) for cell in study.cells}
    forks = {cell.name: _fork_step(cell, cell.trunk, steps) for cell in study.cells if cell.trunk}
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

        kept = {forks[ending.name] for ending in study.cells if ending.trunk is cell}
        changes: dict[str, Any] = {
            "parallel": layout.parallel.model_dump(),
            "checkpoint.milestones": sorted({*config.checkpoint.milestones, *kept}),
        }
        if hardware.memory_gib:  # otherwise training, which can see the device, makes the better guess
            changes["train.micro_batch"] = layout.micro_batch
        if study.matched_budget(cell):
            changes["train.steps"] = steps[cell.name]
        if cell.trunk:
            changes["init_from"] = None
            changes["fork_from"] = str(checkpoint_path(cell.trunk.run, forks[cell.name]))
        config = load_config(config.model_dump(mode="json"), overrides=changes)
        first_step = forks.get(cell.name, 0)
        resolved[cell.name] = Resolved(
            cell, config, workload, steps[cell.name], first_step, nodes, hardware.ranks, layout
        )
    return resolved


def _steps(study: Study, cell: Cell, workloads: Workloads) -> int:
    """The run's budget, matched in tokens or in FLOPs to the first run of its size."""

    def steps_of(config: RunConfig) -> int:
        if config.train.flops:
            return steps_for(config.train.flops, workloads.flops_per_step(config))
        return config.train.total_steps(workloads.of(config).seq_len)

    steps = steps_of(cell.config)
    if cell.trunk or study.config.match == "none":
        return steps
    first = next(each for each in study.cells if each.size == cell.size)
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


def _fork_step(ending: Cell, trunk: Cell, steps: Mapping[str, int]) -> int:
    """Where the ending's decay starts, which must lie on the trunk's plateau."""
    own, shared = ending.config.optimizer, trunk.config.optimizer
    if own.schedule != "wsd" or shared.schedule != "wsd":
        raise UserError(
            f"{ending.name} can only fork from a plateau. Add `optimizer.schedule: wsd` to `set`."
        )
    for change in ending.config.changes_in_a_fork(trunk.config.model_dump(mode="json")):
        raise UserError(f"{ending.name} carries on from {trunk.name}, so it cannot change its {change.key}.")
    step, trunk_steps = own.decay_start(steps[ending.name]), steps[trunk.name]
    plateau_end, peak = shared.decay_start(trunk_steps), shared.lr * (1 - 1e-9)
    if not 0 < step <= plateau_end or shared.learning_rate(step - 1, trunk_steps) < peak:
        raise UserError(
            f"{ending.name} starts to decay at step {step}, when {trunk.name} is not at its peak rate: that "
            f"is from the end of its warm-up to step {plateau_end}. Change the ending's "
            "budget or optimizer.decay."
        )
    return step
