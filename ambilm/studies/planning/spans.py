"""The steps that each run of a study trains: its budget, and where it forks."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ambilm.errors import UserError
from ambilm.runs.config import RunConfig
from ambilm.studies.cells import Cell
from ambilm.studies.planning.workload import Workloads
from ambilm.training.budget import steps_for


class Span(NamedTuple):
    steps: int
    first_step: int = 0
    parent: str | None = None
    """The run that has the checkpoint of `first_step`."""
    decay: float | None = None
    """For an ending with matched FLOPs, the share of its steps that keeps its fork where the decay starts."""


def spans_of(cells: Sequence[Cell], workloads: Workloads) -> dict[str, Span]:
    """Work out each run's span, by name. A trunk must come before the runs that fork from it."""
    spans: dict[str, Span] = {}
    for cell in cells:
        if cell.begun:
            config = cell.begun.config
            parent = config.parent.run if config.parent else None
            decay = config.optimizer.decay if cell.is_ending else None
            spans[cell.name] = Span(cell.begun.total_steps, cell.begun.fork_step, parent, decay)
        elif cell.trunk and cell.is_ending:
            spans[cell.name] = _ending(cell, cell.trunk, spans, workloads)
        elif cell.trunk:
            spans[cell.name] = _larger_budget(cell, cell.trunk, spans, workloads)
        else:
            spans[cell.name] = Span(_steps(cell, workloads))
    return spans


def _steps(cell: Cell, workloads: Workloads) -> int:
    """Turn a run's budget into steps, matched in tokens or in FLOPs to the first run of its size."""

    def steps_of(config: RunConfig) -> int:
        if config.train.flops:
            return steps_for(config.train.flops, workloads.flops_per_step(config))
        return config.train.total_steps(workloads.of(config).seq_len)

    steps = steps_of(cell.config)
    if cell.is_ending or cell.match == "none" or cell.reference is None:
        return steps
    first = cell.reference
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
    if not cell.matched_to:
        return steps
    return steps_for(
        first_steps * workloads.flops_per_step(first.config), workloads.flops_per_step(cell.config)
    )


def _larger_budget(cell: Cell, trunk: Cell, spans: Mapping[str, Span], workloads: Workloads) -> Span:
    """It forks where the smaller budget's decay starts."""
    smaller, steps = spans[trunk.name], _steps(cell, workloads)
    fork = trunk.config.optimizer.decay_start(smaller.steps)
    if not smaller.first_step < fork <= min(cell.config.optimizer.decay_start(steps), steps - 1):
        raise UserError(f"{trunk.name} has {smaller.steps} steps, too few to go on from. Change `budgets`.")
    return Span(steps, fork, trunk.name)


def _ending(cell: Cell, trunk: Cell, spans: Mapping[str, Span], workloads: Workloads) -> Span:
    """It forks where its own decay starts, which must lie on the trunk's plateau."""
    own, shared = cell.config.optimizer, trunk.config.optimizer
    if own.schedule != "wsd" or shared.schedule != "wsd":
        raise UserError(f"{cell.name} can only fork from a plateau. Add `optimizer.schedule: wsd` to `set`.")
    for change in cell.config.changes_in_a_fork(trunk.config.model_dump(mode="json")):
        raise UserError(f"{cell.name} carries on from {trunk.name}, so it cannot change its {change.key}.")
    if cell.matched:
        span = _matched_ending(cell, trunk, spans[trunk.name].steps, workloads)
    else:
        steps = _steps(cell, workloads)
        span = Span(steps, own.decay_start(steps))
    step, parent = span.first_step, trunk
    while parent.trunk and step <= spans[parent.name].first_step:  # a smaller budget trained that step
        parent = parent.trunk
    host, plateau_end = spans[parent.name], shared.decay_start(spans[trunk.name].steps)
    if 0 < step <= host.first_step:
        raise UserError(
            f"{cell.name} forks at step {step}, which {host.parent} trained. Put that budget back."
        )
    if not 0 < step <= plateau_end or shared.learning_rate(step - 1, host.steps) < shared.lr * (1 - 1e-9):
        raise UserError(
            f"{cell.name} starts to decay at step {step}, when {trunk.name} is not at its peak rate: that is "
            f"from the end of its warm-up to step {plateau_end}. Change its budget or optimizer.decay."
        )
    return span._replace(parent=parent.name)


def _matched_ending(ending: Cell, trunk: Cell, trunk_steps: int, workloads: Workloads) -> Span:
    """It forks where it would with the trunk's objective, and spends the FLOPs that are left."""
    if (share := ending.share_of_trunk) is None:
        raise UserError(f"With matched FLOPs, give {ending.name} its budget as a `share` of its trunk's.")
    as_trunk = max(round(share * trunk_steps), 1)
    fork = ending.config.optimizer.decay_start(as_trunk)
    left = (as_trunk - fork) * workloads.flops_per_step(trunk.config)
    own_steps = steps_for(left, workloads.flops_per_step(ending.config))
    return Span(fork + own_steps, fork, decay=own_steps / (fork + own_steps))
