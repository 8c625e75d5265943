"""The utilisation behind a planned run's hours, and the warnings that go with it."""

from collections.abc import Iterator, Sequence

from ambilm.cluster.profile import Cluster
from ambilm.runs.config import RunConfig
from ambilm.studies.planning.memory import Hardware
from ambilm.studies.planning.resolve import Resolved
from ambilm.studies.planning.speed import Step
from ambilm.studies.planning.workload import Workloads


def utilisation_of(run: Resolved, workloads: Workloads, cluster: Cluster) -> float | None:
    """Return the profile's own utilisation, or else an estimate, which needs the profile's peak."""
    if cluster.utilisation is not None or cluster.peak_tflops is None:
        return cluster.utilisation
    step = Step(run.config, run.workload, workloads.flops_per_step(run.config), cluster.peak_tflops)
    return step.utilisation(run.layout, _hardware(run, cluster))


def speed_warnings(runs: Sequence[Resolved], workloads: Workloads, cluster: Cluster | None) -> Iterator[str]:
    """Warn once of each size whose GPUs would mostly wait, and of each setting that the estimate lacks."""
    if cluster is None or cluster.peak_tflops is None or not cluster.gpus_per_node:
        return
    warned: set[str] = set()
    for run in runs:
        if run.cell.size in warned:
            continue
        # The cell's config leaves the layout open, so that fewer GPUs can have their own.
        step = Step(run.cell.config, run.workload, workloads.flops_per_step(run.config), cluster.peak_tflops)
        hardware = _hardware(run, cluster)
        waiting = step.time(run.layout, hardware).waiting
        fewer = step.ranks_used_well(hardware) if waiting > 0.5 else run.ranks
        if fewer < run.ranks:
            warned.add(run.cell.size)
            yield (
                f"At {run.cell.size}, {run.ranks} GPUs would mostly wait: for an estimated {waiting:.0%} of "
                f"each step, on their hosts and on one another. About {fewer} would be used well. Give that "
                "size fewer GPUs, or a larger train.global_batch."
            )
    slower = sorted({setting for run in runs for setting in _slower_settings(run.config)})
    if slower and cluster.utilisation is None:
        yield (
            f"Runs with {' or '.join(slower)} take longer than these hours, whose estimate leaves that out. "
            "Set the profile's utilisation to the mfu of a short run."
        )


def _hardware(run: Resolved, cluster: Cluster) -> Hardware:
    return Hardware(run.ranks, cluster.node_ranks, bool(cluster.gpus_per_node), cluster.memory_gib)


def _slower_settings(config: RunConfig) -> Iterator[str]:
    if config.train.precision == "fp32":
        yield "train.precision=fp32"
    if config.train.fast_paths is False:
        yield "train.fast_paths=false"
    if config.parallel.offload:
        yield "parallel.offload=true"
    if config.model.positions == "relative":
        yield "model.positions=relative"
