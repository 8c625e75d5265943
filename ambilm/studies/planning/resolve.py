"""From the runs of a study to the settings that they train with: budgets, fork points and layouts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ambilm.cluster.profile import Cluster
from ambilm.errors import UserError, error_prefix
from ambilm.runs.checkpoints import checkpoint_path
from ambilm.runs.config import BUDGETS, RunConfig
from ambilm.runs.folder import Run
from ambilm.studies.cells import Cell
from ambilm.studies.planning.memory import Hardware, Layout, choose_layout
from ambilm.studies.planning.spans import Span, spans_of
from ambilm.studies.planning.workload import Workload, Workloads
from ambilm.studies.runs import StudyRuns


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
    """The step of each evaluation along its training, by label."""


def resolve(
    study: StudyRuns,
    cells: Sequence[Cell],
    cluster: Cluster | None,
    workloads: Workloads,
    nproc: int | None = None,
) -> dict[str, Resolved]:
    """Resolve runs of a study. Without a cluster, a run has `nproc` ranks or as few as its layout allows."""
    if nproc is not None and (cluster or nproc < 1):
        raise UserError("--nproc is a number of processes on this machine, 1 or more. A profile has its own.")
    spans = spans_of(cells, workloads)
    fork_steps: dict[str | None, set[int]] = {}
    for span in spans.values():
        fork_steps.setdefault(span.parent, set()).add(span.first_step)

    resolved = {}
    for cell in cells:
        span, workload = spans[cell.name], workloads.of(cell.config)
        nodes = cluster.nodes_for(cell.size) if cluster else 1
        hardware = _hardware(cell.config, cluster, nodes, nproc)
        scored_steps = {}
        for label, entry in study.evaluations_of(cell).items():
            if entry.share < 1 and not cell.refusal(entry):
                scored_steps[label] = cell.step_at(entry.share, span.first_step, span.steps)
        with error_prefix(f"In the run {cell.name}"):
            layout = choose_layout(cell.config, workload, hardware)
            kept_steps = {*scored_steps.values(), *fork_steps.get(cell.name, ())}
            config = _final_config(cell, span, layout, hardware, kept_steps)
        resolved[cell.name] = Resolved(
            cell=cell,
            config=config,
            workload=workload,
            steps=span.steps,
            first_step=span.first_step,
            parent=span.parent,
            nodes=nodes,
            ranks=hardware.ranks,
            layout=layout,
            scored_steps=scored_steps,
        )
    return resolved


def _hardware(config: RunConfig, cluster: Cluster | None, nodes: int, nproc: int | None) -> Hardware:
    if cluster is None:
        ranks = nproc or config.parallel.model_ranks
        return Hardware(ranks, ranks, False, None)
    per_node = cluster.node_ranks
    return Hardware(nodes * per_node, per_node, bool(cluster.gpus_per_node), cluster.memory_gib)


def _final_config(cell: Cell, span: Span, layout: Layout, hardware: Hardware, kept: set[int]) -> RunConfig:
    """Put the layout, the steps, the fork and the checkpoints that must be kept into a run's config."""
    values = cell.config.model_dump(mode="json")
    values["parallel"] = layout.parallel.model_dump()
    values["checkpoint"]["milestones"] = sorted({*cell.config.checkpoint.milestones, *kept})
    if hardware.memory_gib:  # otherwise training, which can see the device, makes the better guess
        values["train"]["micro_batch"] = layout.micro_batch
    if cell.matched:
        values["train"] |= dict.fromkeys(BUDGETS) | {"steps": span.steps}
    if span.decay:
        values["optimizer"]["decay"] = span.decay
    if span.parent:
        parent = Run(cell.run.path.with_name(span.parent))
        values |= {"init_from": None, "fork_from": str(checkpoint_path(parent, span.first_step))}
    return RunConfig.parse(values)
