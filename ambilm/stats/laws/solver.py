"""Fits loss = E + sum of coefficient · exp(-exponent · x), to many resamples of the runs at once.

There is one term for log size, and perhaps one for log tokens. The cost is that of Hoffmann et al. (2022):
the sum of Huber losses of the errors in log loss. scipy's L-BFGS-B finds the same minimum, but takes a call
for each resample, and a report has tens of thousands of them.

A row of `values` is [E, each term's coefficient, each term's exponent]. The caller centres `x` and the log
losses on zero, so that all of these are near 1.
"""

from itertools import product

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

EXPONENT_BOUNDS = (0.005, 3.0)
_SMALLEST_COEFFICIENT = 1e-9
_HUBER_DELTA = 1e-3
_STARTING_EXPONENTS = np.geomspace(0.04, 2, 7)
_TOLERANCE = 1e-9  # of the cost. A loose one stops short of the minimum, and makes intervals too narrow.
_MOST_STEPS = 500
_MOST_CELLS = 1 << 16  # resamples × runs in one batch, which bounds the memory


def best_fit(x: Floats, log_loss: Floats) -> Floats:
    """The lowest of the minima that are reached from every start. x: [terms, runs]. log_loss: [runs]."""
    weights = np.ones((1, len(log_loss)))
    starts = _starts(x, log_loss[None], weights)[0][0]
    shape = (len(starts), len(log_loss))
    values, costs = _descend(starts, x, np.broadcast_to(log_loss, shape), np.broadcast_to(weights, shape))
    return np.asarray(values[costs.argmin()])


def refit(x: Floats, log_loss: Floats, weights: Floats) -> Floats:
    """A fit for each row of `log_loss` and `weights`: [resamples, runs]. None starts from `best_fit`'s."""
    fits, size = [], max(_MOST_CELLS // x.shape[1], 1)
    for first in range(0, len(weights), size):
        batch = log_loss[first : first + size], weights[first : first + size]
        starts, errors = _starts(x, *batch)
        fits.append(_descend(starts[np.arange(len(starts)), errors.argmin(1)], x, *batch)[0])
    return np.concatenate(fits)


def predicted(values: Floats, x: Floats) -> Floats:
    """The loss at each run, for each row of `values`: [rows, runs]."""
    return np.asarray(values[:, :1] + _terms(values, x).sum(1))


def _terms(values: Floats, x: Floats) -> Floats:
    """[rows, terms, runs]."""
    coefficients, exponents = np.split(values[:, 1:, None], 2, axis=1)
    return np.asarray(coefficients * np.exp(-exponents * x))


def _bounds(terms: int) -> tuple[Floats, Floats]:
    lowest = [0.0, *[_SMALLEST_COEFFICIENT] * terms, *[EXPONENT_BOUNDS[0]] * terms]
    return np.array(lowest), np.array([*[np.inf] * (1 + terms), *[EXPONENT_BOUNDS[1]] * terms])


def _starts(x: Floats, log_loss: Floats, weights: Floats) -> tuple[Floats, Floats]:
    """A grid of exponents, with least squares on relative errors for E and the coefficients.

    Returns the values [resamples, grid, values], and errors [resamples, grid] that rank them.
    """
    exponents = np.array(list(product(_STARTING_EXPONENTS, repeat=len(x))))  # [grid, terms]
    basis = np.insert(np.exp(-exponents[..., None] * x), 0, 1, axis=1)  # [grid, 1 + terms, runs]
    gram = np.tensordot(weights * np.exp(-2 * log_loss), basis[:, :, None] * basis[:, None], (1, 3))
    target = np.tensordot(weights * np.exp(-log_loss), basis, (1, 2))[..., None]
    linear = np.linalg.solve(gram * (1 + 1e-10 * np.eye(1 + len(x))), target)
    linear = np.maximum(linear, 1e-4)
    errors = np.sum(linear * (gram @ linear - 2 * target), (2, 3))
    return np.concatenate([linear[..., 0], np.tile(exponents, (len(weights), 1, 1))], 2), errors


def _cost(values: Floats, x: Floats, log_loss: Floats, weights: Floats) -> Floats:
    error = np.abs(np.log(predicted(values, x)) - log_loss)
    inner = np.minimum(error, _HUBER_DELTA)
    return np.asarray(np.sum(weights * inner * (error - inner / 2), 1))


def _descend(values: Floats, x: Floats, log_loss: Floats, weights: Floats) -> tuple[Floats, Floats]:
    """Levenberg-Marquardt on each row, until its step promises no gain. Returns the values and costs."""
    values, costs = values.copy(), _cost(values, x, log_loss, weights)
    damping, rows = np.ones(len(values)), np.arange(len(values))
    for _ in range(_MOST_STEPS):
        data = x, log_loss[rows], weights[rows]
        step, promised = _step(values[rows], damping[rows], *data)
        moved = _move(values[rows], step)
        cost = _cost(moved, *data)
        better = cost < costs[rows]
        values[rows[better]], costs[rows[better]] = moved[better], cost[better]
        damping[rows] = np.maximum(damping[rows] * np.where(better, 1 / 3, 5), 1e-8)
        rows = rows[promised > _TOLERANCE * costs[rows] + 1e-20]
        if not rows.size:
            break
    return values, costs


def _step(
    values: Floats, damping: Floats, x: Floats, log_loss: Floats, weights: Floats
) -> tuple[Floats, Floats]:
    """A damped Gauss-Newton step, and the fall in the cost that the gradient promises for it."""
    terms = _terms(values, x)
    loss = values[:, :1] + terms.sum(1)
    slopes = [np.ones_like(loss)[:, None], terms / values[:, 1 : 1 + len(x), None], -terms * x]
    jacobian = np.concatenate(slopes, 1) / loss[:, None]  # of log loss: [rows, values, runs]
    error = np.log(loss) - log_loss
    gradient = (jacobian @ (weights * np.clip(error, -_HUBER_DELTA, _HUBER_DELTA))[..., None])[..., 0]
    # Huber's loss is curved only within delta. Damping adds the curvature of reweighted least squares.
    reweighted = _HUBER_DELTA / np.maximum(np.abs(error), _HUBER_DELTA)
    curvature = weights * ((reweighted == 1) + damping[:, None] * reweighted)
    hessian = (jacobian * curvature[:, None]) @ jacobian.mT
    identity = np.eye(values.shape[1])
    hessian += identity * (1e-12 * hessian + 1e-8 * damping[:, None, None])

    # A value at its bound stays there if the step would take it beyond, and the others are solved for again.
    lowest, highest = _bounds(len(x))
    outwards = (values >= highest).astype(float) - (values <= lowest)
    held, step = outwards * gradient < 0, np.zeros_like(values)
    rows = np.arange(len(values))
    while rows.size:
        free = ~held[rows]
        system = np.where(free[:, None] & free[..., None], hessian[rows], identity)
        step[rows] = -np.linalg.solve(system, (free * gradient[rows])[..., None])[..., 0]
        leaving = (outwards * step > 0) & ~held
        held, rows = held | leaving, np.flatnonzero(leaving.any(1))
    return step, -np.sum(gradient * step, 1)


def _move(values: Floats, step: Floats) -> Floats:
    """Take the step, or as much of it as the bounds allow.

    The runs fix the curve's height and slopes at their centre far better than the exponents, so the cost has
    a narrow, bent valley. To follow it, the step is straight in height and slopes, not in E and coefficients.
    """
    terms = values.shape[1] // 2
    lowest, highest = _bounds(terms)
    with np.errstate(divide="ignore", invalid="ignore"):
        room = np.where(step == 0, np.inf, np.where(step < 0, lowest - values, highest - values) / step)
    step = step * np.minimum(room.min(1, keepdims=True) * (1 + 1e-9), 1)
    moved = np.clip(values + step, lowest, highest)
    coefficients, exponents = slice(1, 1 + terms), slice(1 + terms, None)
    bend = step[:, coefficients] * step[:, exponents] / moved[:, exponents] * (moved[:, :1] > 0)
    bend = np.minimum(bend, moved[:, coefficients] - _SMALLEST_COEFFICIENT)
    moved[:, coefficients] -= bend
    moved[:, 0] += bend.sum(1)
    return np.asarray(np.clip(moved, lowest, highest))
