"""What a report takes from a run's log of metrics: its losses, and what it had spent by some step."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from ambilm.errors import UserError
from ambilm.example import Floats
from ambilm.objectives.combined.schedule import Schedule
from ambilm.runs.folder import Run

LINES_PER_POINT = 5
_MOST_POINTS = 500


class Spent(NamedTuple):
    """The tokens and FLOPs that a run had trained on by some step."""

    tokens: int
    flops: int


@dataclass(frozen=True)
class History:
    """One run's training, as the figures draw it."""

    losses: Floats
    """The tokens and the loss of some logged steps: [lines, 2]."""
    switches: Sequence[Spent]
    """The points at which a schedule's phase ends, or an ending takes over."""
    stuck: bool = False
    """Whether the run has finished, and was then stuck at the unigram loss."""


def read_losses(run: Run) -> Floats:
    """Read the tokens and the loss of no more lines than a curve can show: [lines, 2]."""
    lines = run.spread_metrics(LINES_PER_POINT * _MOST_POINTS)
    return np.array([(line["tokens"], line["loss"]) for line in lines if line.get("loss") is not None])


def spent_by(run: Run, step: int) -> Spent | None:
    """Read what a run had spent by `step`, or return None if it did not log that step."""
    line = run.line_at(step)
    return Spent(line["tokens"], line["flops"]) if line else None


def require_spent_by(run: Run, step: int) -> Spent:
    spent = spent_by(run, step)
    if spent is None:
        raise UserError(f"{run.metrics_file} has no line for step {step}. Restore it.")
    return spent


def lines_with_trunk(run: Run, trunk: Run | None, fork_step: int) -> Iterator[Mapping[str, Any]]:
    """Yield a run's metrics from the last line, and then those of its `trunk` up to the fork."""
    yield from run.metrics_backwards()
    if trunk:
        yield from (line for line in trunk.metrics_backwards() if line["step"] <= fork_step)


def phase_ends(run: Run, schedule: Schedule, steps: int) -> list[Spent]:
    """Interpolate what a run of `steps` had spent at the end of each phase but the last."""
    lines = run.spread_metrics(_MOST_POINTS)
    if not lines:
        return []
    logged = [(0, 0, 0), *((line["step"], line["tokens"], line["flops"]) for line in lines)]
    step, tokens, flops = np.array(logged, float).T
    ends = []
    for share in accumulate(phase.share for phase in schedule.phases[:-1]):
        end = share * steps
        ends.append(Spent(round(np.interp(end, step, tokens)), round(np.interp(end, step, flops))))
    return ends
