"""Which sizes or token counts are so close that they count as one, as the seeds of one size do."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

DISTINCT = 1.1
"""Two values are different scales if they are at least this factor apart."""


def count_scales(values: ArrayLike) -> int:
    """Count the distinct values, where those within 10% of one another count as one."""
    return len(set(label_scales(values)))


def label_scales(values: ArrayLike) -> NDArray[np.intp]:
    """Number each value by the scale that it belongs to, from 0 for the smallest."""
    numbers = np.asarray(values, np.float64)
    starts = [0.0]
    for number in np.sort(numbers):
        if number >= DISTINCT * starts[-1]:
            starts.append(number)
    return np.searchsorted(starts[1:], numbers, side="right") - 1


def same_scale(values: ArrayLike, other: float) -> NDArray[np.bool_]:
    """Tell, for each of `values`, whether it is within 10% of `other`."""
    return np.asarray(np.abs(np.log(np.asarray(values) / other)) < np.log(DISTINCT))
