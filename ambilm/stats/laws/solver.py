"""Fits loss = E + sum of coefficient · exp(-exponent · x), to many resamples of the runs at once.

There is one term for log size, and perhaps one for log tokens. The cost is that of Hoffmann et al. (2022):
the sum of Huber losses of the errors in log loss. scipy's L-BFGS-B finds the same minimum, but takes a call
for each resample, and a report has tens of thousands of them.

A row of `values` is [E, each term's coefficient, each term's exponent], and then the decay of repeated
tokens' worth if that is fitted. The caller centres `x` and the log losses on zero, so that all are near 1.
"""

from dataclasses import dataclass
from itertools import product

import numpy as np

from ambilm.stats.laws.repeats import DECAY_BOUNDS, PUBLISHED_DECAY, Floats, Repeats

EXPONENT_BOUNDS = (0.005, 3.0)
_SMALLEST_COEFFICIENT = 1e-9
_STARTING_EXPONENTS = np.geomspace(0.04, 2, 7)
_STARTING_DECAYS = (0.003, PUBLISHED_DECAY, 0.4)
_TOLERANCE = 1e-9  # of the cost
_RESAMPLE_TOLERANCE = 1e-5  # A much looser one stops short of the minimum, and makes intervals too narrow.
_MOST_STEPS = 500
_MOST_CELLS = 1 << 16  # resamples × runs in one batch, which bounds the memory


@dataclass(frozen=True, eq=False)
class Solver:
    """The law's form at some runs, to be fitted to any losses of theirs."""

    x: Floats
    """[terms, runs]."""
    repeats: Repeats | None = None
    """The runs' repeats, if their decay is to be fitted. The last term's x then gains the log of `worth`."""
    delta: float = 1e-3
    """The error up to which Huber's loss is a square."""

    @property
    def coefficients(self) -> slice:
        """Where a row of values has the coefficients."""
        return slice(1, 1 + len(self.x))

    @property
    def exponents(self) -> slice:
        """Where a row of values has the exponents."""
        return slice(1 + len(self.x), 1 + 2 * len(self.x))

    def best_fit(self, log_loss: Floats) -> Floats:
        """Return the lowest of the minima that are reached from every start. log_loss: [runs]."""
        weights = np.ones((1, len(log_loss)))
        starts = self._starts(log_loss[None], weights)[0][0]
        shape = (len(starts), len(log_loss))
        data = np.broadcast_to(log_loss, shape), np.broadcast_to(weights, shape)
        values, costs = self._descend(starts, *data, _TOLERANCE)
        return np.asarray(values[costs.argmin()])

    def refit(self, log_loss: Floats, weights: Floats, starts: Floats | None = None) -> Floats:
        """Fit each row of `log_loss` and `weights`: [resamples, runs].

        Unless `starts` are given, each row finds its own, so that none leans towards `best_fit`.
        """
        fits, size = [], max(_MOST_CELLS // self.x.shape[1], 1)
        for first in range(0, len(weights), size):
            rows = slice(first, first + size)
            if starts is None:
                grid, errors = self._starts(log_loss[rows], weights[rows])
                start = grid[np.arange(len(grid)), errors.argmin(1)]
            else:
                start = starts[rows]
            fits.append(self._descend(start, log_loss[rows], weights[rows], _RESAMPLE_TOLERANCE)[0])
        return np.concatenate(fits)

    def log_loss(self, values: Floats) -> Floats:
        """Return the log loss at each run, for each row of `values`: [rows, runs]."""
        return np.asarray(np.log(values[:, :1] + self._terms(values, self._effective_x(values)).sum(1)))

    def linearised(self, values: Floats) -> tuple[Floats, Floats]:
        """Return the log loss [rows, runs], and its derivatives by the values [rows, values, runs]."""
        x = self._effective_x(values)
        terms = self._terms(values, x)
        loss = values[:, :1] + terms.sum(1)
        slopes = [np.ones_like(loss)[:, None], terms / values[:, self.coefficients, None], -terms * x]
        if self.repeats:
            beta, decay = values[:, -2:-1], values[:, -1:]
            by_decay = -beta * terms[:, -1] * self.repeats.worth_slope(decay) / self.repeats.worth(decay)
            slopes.append(by_decay[:, None])
        return np.log(loss), np.concatenate(slopes, 1) / loss[:, None]

    def bounds(self) -> tuple[Floats, Floats]:
        """Return the lowest and the highest that each value may be."""
        terms = len(self.x)
        pairs = [(0.0, np.inf), *[(_SMALLEST_COEFFICIENT, np.inf)] * terms, *[EXPONENT_BOUNDS] * terms]
        if self.repeats:
            pairs.append(DECAY_BOUNDS)
        lowest, highest = np.array(pairs).T
        return lowest, highest

    def _effective_x(self, values: Floats) -> Floats:
        """Return x with repeated tokens at their worth: [rows or 1, terms, runs]."""
        if self.repeats is None:
            return self.x[None]
        x = np.tile(self.x, (len(values), 1, 1))
        x[:, -1] += np.log(self.repeats.worth(values[:, -1:]))
        return x

    def _terms(self, values: Floats, x: Floats) -> Floats:
        """Return what each term adds to the loss: [rows, terms, runs]."""
        return np.asarray(values[:, self.coefficients, None] * np.exp(-values[:, self.exponents, None] * x))

    def _starts(self, log_loss: Floats, weights: Floats) -> tuple[Floats, Floats]:
        """Take a grid of exponents and decays, with least squares on relative errors for the other values.

        Returns the values [resamples, grid, values], and errors [resamples, grid] that rank them.
        """
        terms = len(self.x)
        decays = [_STARTING_DECAYS] if self.repeats else []
        grid = np.array(list(product(*[_STARTING_EXPONENTS] * terms, *decays)))
        powers = np.exp(-grid[:, :terms, None] * self._effective_x(grid))
        basis = np.insert(powers, 0, 1, axis=1)  # [grid, 1 + terms, runs]
        gram = np.tensordot(weights * np.exp(-2 * log_loss), basis[:, :, None] * basis[:, None], (1, 3))
        target = np.tensordot(weights * np.exp(-log_loss), basis, (1, 2))[..., None]
        linear = np.linalg.solve(gram * (1 + 1e-10 * np.eye(1 + terms)), target)
        linear = np.maximum(linear, 1e-4)
        errors = np.sum(linear * (gram @ linear - 2 * target), (2, 3))
        return np.concatenate([linear[..., 0], np.tile(grid, (len(weights), 1, 1))], 2), errors

    def _cost(self, values: Floats, log_loss: Floats, weights: Floats) -> Floats:
        error = np.abs(self.log_loss(values) - log_loss)
        inner = np.minimum(error, self.delta)
        return np.asarray(np.sum(weights * inner * (error - inner / 2), 1))

    def _descend(
        self, values: Floats, log_loss: Floats, weights: Floats, tolerance: float
    ) -> tuple[Floats, Floats]:
        """Run Levenberg-Marquardt on each row until its step promises no gain. Returns values and costs."""
        values, costs = values.copy(), self._cost(values, log_loss, weights)
        damping, rows = np.ones(len(values)), np.arange(len(values))
        for _ in range(_MOST_STEPS):
            data = log_loss[rows], weights[rows]
            step, promised = self._step(values[rows], damping[rows], *data)
            moved = self._move(values[rows], step)
            cost = self._cost(moved, *data)
            better = cost < costs[rows]
            values[rows[better]], costs[rows[better]] = moved[better], cost[better]
            damping[rows] = np.maximum(damping[rows] * np.where(better, 1 / 3, 5), 1e-8)
            rows = rows[promised > tolerance * costs[rows] + 1e-20]
            if not rows.size:
                break
        return values, costs

    def _step(
        self, values: Floats, damping: Floats, log_loss: Floats, weights: Floats
    ) -> tuple[Floats, Floats]:
        """Return a damped Gauss-Newton step, and the fall in the cost that the gradient promises for it."""
        fitted, jacobian = self.linearised(values)
        error = fitted - log_loss
        gradient = (jacobian @ (weights * np.clip(error, -self.delta, self.delta))[..., None])[..., 0]
        # Huber's loss is curved only within delta. Damping adds the curvature of reweighted least squares.
        reweighted = self.delta / np.maximum(np.abs(error), self.delta)
        curvature = weights * ((reweighted == 1) + damping[:, None] * reweighted)
        hessian = (jacobian * curvature[:, None]) @ jacobian.mT
        identity = np.eye(values.shape[1])
        hessian += identity * (1e-12 * hessian + 1e-8 * damping[:, None, None])

        # A value stays at its bound if the step would take it beyond, and the others are solved for again.
        lowest, highest = self.bounds()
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

    def _move(self, values: Floats, step: Floats) -> Floats:
        """Take the step, or as much of it as the bounds allow.

        The runs fix the curve's height and slopes at their centre far better than the exponents, so the cost
        has a narrow, bent valley. To follow it, the step is straight in height and slopes, not in E and the
        coefficients.
        """
        lowest, highest = self.bounds()
        with np.errstate(divide="ignore", invalid="ignore"):
            room = np.where(step == 0, np.inf, np.where(step < 0, lowest - values, highest - values) / step)
        step = step * np.minimum(room.min(1, keepdims=True) * (1 + 1e-9), 1)
        moved = np.clip(values + step, lowest, highest)
        coefficients, exponents = self.coefficients, self.exponents
        bend = step[:, coefficients] * step[:, exponents] / moved[:, exponents] * (moved[:, :1] > 0)
        bend = np.minimum(bend, moved[:, coefficients] - _SMALLEST_COEFFICIENT)
        moved[:, coefficients] -= bend
        moved[:, 0] += bend.sum(1)
        return np.asarray(np.clip(moved, lowest, highest))
