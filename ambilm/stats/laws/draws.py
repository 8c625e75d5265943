"""The arithmetic of a law: its loss, its FLOPs, and the best use of a FLOP budget."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from ambilm.stats.laws.runs import Runs
from ambilm.stats.laws.scales import label_scales
from ambilm.stats.laws.solver import Floats

_FAR = 100.0  # in log size: further from the runs than any model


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

    def size_at(self, cost: float) -> float:
        return float(np.exp(np.interp(np.log(cost), self.log_costs, self.log_sizes)))

    def pieces(self) -> tuple[Floats, Floats, Floats, Floats]:
        """Return each line's first and last log size, and k and g in log cost = k + g log size."""
        sizes, costs = self.log_sizes[:, None], self.log_costs[:, None]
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
    cost: TokenCost
    fixed_tokens: float | None
    """The runs' one token count, if they have one. Then B is 0, and more FLOPs buy only a larger model."""

    def loss(self, parameters: Floats | float, tokens: Floats | float) -> Floats:
        return self.E + self.A * parameters**-self.alpha + self.B * tokens**-self.beta

    def optimum(self, flops: float) -> tuple[Floats, Floats, Floats]:
        """The size and tokens that give the lowest loss for `flops`, and that loss."""
        if self.fixed_tokens:
            size = np.full_like(self.E, self.cost.size_at(flops / self.fixed_tokens))
            return size, np.full_like(size, self.fixed_tokens), self.loss(size, self.fixed_tokens)
        # Where the cost is a power of size, the derivative of the loss is zero at one size.
        # With a cost of 6N, that is Hoffmann et al.'s G (C/6)^(beta / (alpha + beta)).
        first, last, k, g = self.cost.pieces()
        balance = np.log(self.alpha * self.A / (g * self.beta * self.B)) + self.beta * (np.log(flops) - k)
        sizes = np.exp(np.clip(balance / (self.alpha + g * self.beta), first, last))  # [lines, draws]
        tokens = flops / self.cost(sizes)
        losses = self.loss(sizes, tokens)
        best = losses.argmin(0), np.arange(len(self.E))
        return sizes[best], tokens[best], losses[best]

    def flops_to_reach(self, loss: Floats) -> Floats:
        """The least FLOPs with which each draw reaches its `loss`. Infinite if that is not above E."""
        with np.errstate(all="ignore"):
            excess = loss - self.E
            if self.fixed_tokens:
                flops = self.cost((self.A / excess) ** (1 / self.alpha)) * self.fixed_tokens
            else:
                # At an optimum, the size term's share of the excess loss depends on the exponents alone.
                first, last, _, g = self.cost.pieces()
                share = g * self.beta / (self.alpha + g * self.beta)
                sizes = np.exp(np.clip(np.log(self.A / (share * excess)) / self.alpha, first, last))
                left = np.maximum(excess - self.A * sizes**-self.alpha, 0)
                flops = np.min(self.cost(sizes) * (self.B / left) ** (1 / self.beta), 0)
        return np.where(excess > 0, flops, np.inf)
