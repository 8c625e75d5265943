"""The arithmetic of a law: its loss, its FLOPs, and the best use of a FLOP budget."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from ambilm.stats.laws.repeats import Corpora, Floats, Repeats
from ambilm.stats.laws.runs import Runs
from ambilm.stats.laws.scales import label_scales

_FAR = 100.0  # in log size: further from the runs than any model
_MOST_LOG_TOKENS = 60.0
_HALVINGS = 22  # of that range, which finds the best token count to 0.001%


@dataclass(frozen=True, eq=False)
class TokenCost:
    """FLOPs a token as a function of size: straight lines between knots, on logarithmic axes.

    The knots are the runs' sizes. Beyond them the cost is proportional to size.
    """

    log_sizes: Floats
    log_costs: Floats

    @classmethod
    def of(cls, runs: Runs) -> Self:
        labels = label_scales(runs.parameters)
        sizes, costs = (
            np.bincount(labels, np.log(column)) / np.bincount(labels)
            for column in (runs.parameters, runs.flops / runs.tokens)
        )
        if np.ptp(costs - sizes) < 1e-6:  # as with 6N, where one knot says it all
            sizes, costs = sizes[:1], costs[:1]
        # Each size must cost more than the last, for `size_at` to have one answer.
        costs = np.maximum.accumulate(costs) + 1e-9 * np.arange(len(costs))
        return cls(*(np.r_[each[0] - _FAR, each, each[-1] + _FAR] for each in (sizes, costs)))

    def __call__(self, parameters: Floats | float) -> Floats:
        return np.asarray(np.exp(np.interp(np.log(parameters), self.log_sizes, self.log_costs)))

    def size_at(self, cost: Floats | float) -> Floats:
        return np.asarray(np.exp(np.interp(np.log(cost), self.log_costs, self.log_sizes)))

    def pieces(self) -> tuple[Floats, Floats, Floats, Floats]:
        """Return each line's first and last log size, and k and g in log cost = k + g log size.

        Each is [lines, 1, 1].
        """
        sizes, costs = self.log_sizes[:, None, None], self.log_costs[:, None, None]
        g = np.diff(costs, axis=0) / np.diff(sizes, axis=0)
        return sizes[:-1], sizes[1:], costs[:-1] - g * sizes[:-1], g


@dataclass(frozen=True, eq=False)
class LawDraws:
    """L = E + A / N^alpha + B / D^beta. Each array holds the fit's own value, and then each resample's."""

    E: Floats
    A: Floats
    B: Floats
    alpha: Floats
    beta: Floats
    decay: Floats
    """The inverse of R*."""
    cost: TokenCost
    fixed_tokens: float | None
    """The runs' one token count, if they have one. Then B is 0, and more FLOPs buy only a larger model."""
    corpora: Corpora = ()
    """The data that the tokens are taken from. D is what they are worth in new tokens."""

    @property
    def point(self) -> Self:
        """The fit's own values, without the resamples."""
        names = ("E", "A", "B", "alpha", "beta", "decay")
        return replace(self, **{name: getattr(self, name)[:1] for name in names})

    def worth(self, tokens: Floats | float) -> Floats | float:
        """Return the number of new tokens that `tokens` are worth."""
        if not self.corpora:
            return tokens
        return np.asarray(tokens * Repeats.on(self.corpora, tokens).worth(self.decay))

    def loss(self, parameters: Floats | float, tokens: Floats | float) -> Floats:
        return self.E + self.A * parameters**-self.alpha + self.B * self.worth(tokens) ** -self.beta

    def optimum(self, budgets: Floats) -> tuple[Floats, Floats, Floats]:
        """Return the size and tokens that give the lowest loss for each budget, and that loss.

        The budgets are in FLOPs, and each result is [budgets, draws].
        """
        flops = np.broadcast_to(budgets[:, None], (len(budgets), len(self.E)))
        if self.fixed_tokens:
            tokens = np.full(flops.shape, self.fixed_tokens)
        elif self.corpora:
            tokens = _best_tokens(lambda each: self.loss(self.cost.size_at(flops / each), each), flops.shape)
        else:
            tokens = self._optimal_new_tokens(flops)
        sizes = self.cost.size_at(flops / tokens)
        return sizes, tokens, self.loss(sizes, tokens)

    def flops_to_reach(self, loss: Floats) -> Floats:
        """Return the least FLOPs that reach each `loss` [losses, draws]. Infinite where nothing does."""
        excess = loss - self.E

        def flops_with(tokens: Floats | float) -> Floats:
            left = excess - self.B * self.worth(tokens) ** -self.beta
            flops = self.cost((self.A / left) ** (1 / self.alpha)) * tokens
            return np.where(left > 0, flops, np.inf)

        with np.errstate(all="ignore"):
            if self.fixed_tokens:
                return flops_with(self.fixed_tokens)
            if self.corpora:
                return flops_with(_best_tokens(flops_with, excess.shape))
            # At an optimum, the size term's share of the excess loss depends on the exponents alone.
            first, last, _, g = self.cost.pieces()
            share = g * self.beta / (self.alpha + g * self.beta)
            sizes = np.exp(np.clip(np.log(self.A / (share * excess)) / self.alpha, first, last))
            left = np.maximum(excess - self.A * sizes**-self.alpha, 0)
            flops = np.min(self.cost(sizes) * (self.B / left) ** (1 / self.beta), 0)
        return np.where(excess > 0, flops, np.inf)

    def _optimal_new_tokens(self, flops: Floats) -> Floats:
        # Where the cost is a power of size, the derivative of the loss is zero at one size.
        # With a cost of 6N, that is Hoffmann et al.'s G (C/6)^(beta / (alpha + beta)).
        first, last, k, g = self.cost.pieces()
        balance = np.log(self.alpha * self.A / (g * self.beta * self.B)) + self.beta * (np.log(flops) - k)
        log_sizes = np.clip(balance / (self.alpha + g * self.beta), first, last)  # [lines, budgets, draws]
        tokens = flops / np.exp(k + g * log_sizes)
        best = self.loss(np.exp(log_sizes), tokens).argmin(0)
        return np.asarray(np.take_along_axis(tokens, best[None], 0)[0])


def _best_tokens(cost: Callable[[Floats], Floats], shape: tuple[int, ...]) -> Floats:
    """Find the token counts at which an array of costs is least, by halving on the sign of their slopes.

    Each cost must fall and then rise. It may be infinite where the tokens are too few.
    """
    middle, step = np.full(shape, _MOST_LOG_TOKENS / 2), _MOST_LOG_TOKENS / 4
    for _ in range(_HALVINGS):
        tokens = np.exp(middle)
        rises = cost(tokens * 1.0001) > cost(tokens / 1.0001)
        middle += np.where(rises, -step, step)
        step /= 2
    return np.asarray(np.exp(middle), np.float64)
