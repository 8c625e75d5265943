"""From the runs of a study to the settings that they train with: budgets, fork points and layouts."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ambilm.cluster.profile import Cluster
from ambilm.errors import UserError, error_prefix
from ambilm.runs.checkpoints import checkpoint_path
from ambilm.runs.config import RunConfig
from ambilm.runs.folder import Run
from ambilm.runs.presets import load_config
from ambilm.studies.cells import Cell
from ambilm.studies.planning.memory import Hardware, Layout, choose_layout
from ambilm.studies.planning.spans import spans_of
from ambilm.studies.planning.workload import Workload, Workloads
from ambilm.studies.study import Study


@dataclass(frozen=True)
class Resolved:
    """A run of the study, with the config that its job is given."""

    cell: Cell
    config: RunConfig
    workload: Workload
    steps: int
    first_step: int
    """The steps before this one are its trunk's."""
    parent: str | None
    """The run whose checkpoint it forks from."""
    nodes: int
    ranks: int
    layout: Layout
    scored_steps: Mapping[str, int]
    """For each evaluation along its training, by label."""


def resolve(
    study: Study, cluster: Cluster | None, workloads: Workloads, nproc: int | None = None
) -> dict[str, Resolved]:
    """Each run by its name. Without a cluster, a run has `nproc` ranks or as few as its layout allows."""
    if nproc is not None and (cluster or nproc < 1):
        raise UserError("--nproc is a number of processes on this machine, 1 or more. A profile has its own.")
    spans = spans_of(study, workloads)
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

        span = spans[cell.name]
        earlier = [each for each in study.evaluations.values() if each.share < 1]
        scored = {
            each.label: cell.step_at(each.share, span.first_step, span.steps)
            for each in earlier
            if not study.refusal(cell, each.label)
        }
        kept = {*scored.values(), *(each.first_step for each in spans.values() if each.parent == cell.name)}
        changes: dict[str, Any] = {
            "parallel": layout.parallel.model_dump(),
            "checkpoint.milestones": sorted({*config.checkpoint.milestones, *kept}),
        }
        if hardware.memory_gib:  # otherwise training, which can see the device, makes the better guess
            changes["train.micro_batch"] = layout.micro_batch
        if study.matched_budget(cell):
            changes["train.steps"] = span.steps
        if span.decay:
            changes["optimizer.decay"] = span.decay
        if span.parent:
            changes["init_from"] = None
            changes["fork_from"] = str(checkpoint_path(Run(study.folder / span.parent), span.first_step))
        config = load_config(config.model_dump(mode="json"), overrides=changes)
        resolved[cell.name] = Resolved(
            cell,
            config,
            workload,
            span.steps,
            span.first_step,
            span.parent,
            nodes,
            hardware.ranks,
            layout,
            scored,
        )
    return resolved
