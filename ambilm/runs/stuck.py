"""Whether a run was stuck at the unigram loss, which bars a verdict in a report and in `ambilm compare`."""

from collections.abc import Iterable, Mapping
from statistics import fmean
from typing import Any

_STUCK_KEY = "steps_at_unigram_loss"
_STEPS_TO_NOTICE = 550  # no fewer than training can take to mark a run as stuck
_STILL_STUCK = 0.97  # of the loss at which it was last marked


def is_stuck(lines_backwards: Iterable[Mapping[str, Any]], step: int) -> bool:
    """Tell from a run's metrics, the last line first, whether it was stuck at the unigram loss at `step`.

    Training marks such lines, but counts afresh after a resume or a fork. So a run is also stuck if it was
    marked shortly before, and its loss has not fallen since.
    """
    marked: list[float] = []
    since: list[float] = []
    for line in lines_backwards:
        if line["step"] > step or line.get("loss") is None:
            continue
        if line["step"] < step - _STEPS_TO_NOTICE or (marked and not line.get(_STUCK_KEY)):
            break
        if line.get(_STUCK_KEY):
            marked.append(line["loss"])
            if not since:
                return True
        else:
            since.append(line["loss"])
    return bool(marked) and fmean(since) >= _STILL_STUCK * fmean(marked)
