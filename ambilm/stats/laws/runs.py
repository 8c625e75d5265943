"""The runs that a law is fitted to, and whether they are spread widely enough to give one."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ambilm.stats.laws.repeats import FASTEST_PLAUSIBLE_DECAY, Corpora, Floats, Repeats
from ambilm.stats.laws.scales import DISTINCT, count_scales, label_scales

Labels = NDArray[np.intp]
Scale = Literal["size", "token count", "FLOP budget", "number of passes"]
"""A direction in which a law can be taken beyond its runs."""

FEWEST_SCALES = 3
"""The fewest sizes, or token counts, for a law. Two give a slope, and the third the bend that gives E."""
_LEAST_SPREAD = 1.25  # the factor by which tokens must vary, apart from what size explains


class Unfit(ValueError):
    """The runs cannot support a law, or the law cannot answer a question. The message says why."""


@dataclass(frozen=True, eq=False)
class ItemErrors:
    """How the luck of the test items moves each run's loss."""

    shares: Floats
    """[runs, groups of items]. The sum of a row's squares is that loss's variance over samples of items.
    A column holds the same items for every run, of this objective and of those that it is compared with."""
    freedom: float
    """The degrees of freedom of those variances."""


@dataclass(frozen=True, eq=False)
class Observations:
    """One objective's runs as a caller gives them, with one entry of each field for each run."""

    parameters: ArrayLike
    tokens: ArrayLike
    loss: ArrayLike
    flops: ArrayLike | None = None
    """Without them, a token costs 6N."""
    seeds: ArrayLike | None = None
    """Any labels. The runs of one seed read the same rows, and those of one size and seed may be cut from one
    learning-rate plateau, so they share their luck. Without seeds, all runs count as independent."""
    corpora: Sequence[Corpora] | None = None
    """Without them, every token counts as new."""
    items: ItemErrors | None = None
    """Without them, the intervals are for these test items alone."""


@dataclass(frozen=True, eq=False)
class Runs:
    """The runs behind one law, checked and in order. Each array has one entry for each run."""

    parameters: Floats
    tokens: Floats
    loss: Floats
    flops: Floats
    seeds: Labels | None
    """A number from 0 for each seed, if the seeds are known."""
    corpora: Sequence[Corpora]
    items: ItemErrors | None

    @classmethod
    def of(cls, given: Observations) -> Self:
        """Check the runs and sort them, so that the intervals do not depend on the order they came in."""
        n, d, losses = (np.asarray(each, np.float64) for each in (given.parameters, given.tokens, given.loss))
        corpora = [()] * n.size if given.corpora is None else given.corpora
        present = [each for each in (n, d, losses, given.flops, given.seeds) if each is not None]
        if {np.shape(each) for each in present} != {(n.size,)} or len(corpora) != n.size:
            raise ValueError("Every column needs one value for each run.")
        columns = np.array([n, d, losses, 6 * n * d if given.flops is None else given.flops], np.float64)
        for name, column in zip(("size", "token count", "loss", "FLOP count"), columns, strict=True):
            bad = column[~(np.isfinite(column) & (column > 0))]
            if bad.size:
                raise Unfit(f"every {name} must be a positive number, and one is {bad[0]:g}")

        order = np.lexsort(columns[::-1])
        n, d, losses, spent = columns[:, order]
        seeds = None if given.seeds is None else _numbered(np.asarray(given.seeds)[order])
        items = given.items and ItemErrors(given.items.shares[order], given.items.freedom)
        return cls(n, d, losses, spent, seeds, [corpora[run] for run in order], items)

    def __len__(self) -> int:
        return len(self.loss)

    def __getitem__(self, chosen: NDArray[np.bool_]) -> Self:
        """Return some of the runs, with only what a fit without intervals needs."""
        n, d, loss, flops = (each[chosen] for each in (self.parameters, self.tokens, self.loss, self.flops))
        corpora = [self.corpora[run] for run in np.flatnonzero(chosen).tolist()]
        return self.of(Observations(n, d, loss, flops, corpora=corpora))

    @cached_property
    def fixed_tokens(self) -> float | None:
        """The one token count, if all the runs have the same."""
        return float(np.median(self.tokens)) if count_scales(self.tokens) == 1 else None

    @property
    def axes(self) -> Floats:
        """What the loss is fitted against: [terms, runs]. Sizes, and tokens unless they are all the same."""
        return np.array([self.parameters] if self.fixed_tokens else [self.parameters, self.tokens])

    @cached_property
    def repeats(self) -> Repeats:
        return Repeats.of_runs(self.tokens, self.corpora)

    @cached_property
    def fits_decay(self) -> bool:
        """Whether R* is among the values to fit. At one token count, the cost of the repeats is part of E."""
        return not self.fixed_tokens and not self.repeats.are_slight

    @property
    def largest_corpora(self) -> Corpora:
        """The data of the run that could have read the most tokens without repeats."""
        most = self.tokens.max()
        worths = [Repeats.on(each, most).worth(FASTEST_PLAUSIBLE_DECAY) for each in self.corpora]
        return self.corpora[int(np.argmax(worths))]

    @property
    def unknowns(self) -> int:
        """The number of values to fit: E, each term's coefficient and exponent, and perhaps R*."""
        return 1 + 2 * len(self.axes) + self.fits_decay

    @cached_property
    def scales(self) -> dict[Scale, Floats]:
        """Each run's place along every direction in which the law has a form to check."""
        scales: dict[Scale, Floats] = {"size": self.parameters}
        if not self.fixed_tokens:
            scales |= {"token count": self.tokens, "FLOP budget": self.flops}
        if self.fits_decay:
            scales["number of passes"] = self.repeats.passes
        return scales

    @cached_property
    def data_amounts(self) -> Labels:
        """A number from 0 for each token count, and where R* is fitted, each number of passes at that."""
        labels = label_scales(self.tokens)
        return _crossed(labels, label_scales(self.repeats.passes)) if self.fits_decay else labels

    @property
    def fewest_data_amounts(self) -> int:
        """The number of `data_amounts` that a law in tokens needs. R* takes one more."""
        return FEWEST_SCALES + self.fits_decay

    @cached_property
    def cells(self) -> Labels:
        """A number from 0 for each pair of size and amount of data. Seeds share one."""
        return _crossed(label_scales(self.parameters), self.data_amounts)

    @cached_property
    def trunks(self) -> Labels:
        """A number from 0 for each size and seed, whose runs share part of their training."""
        if self.seeds is None:
            return np.arange(len(self))
        return _crossed(label_scales(self.parameters), self.seeds)

    def check_spread(self) -> None:
        """Raise `Unfit` if these sizes and token counts could not fix a law, even without noise."""
        sizes = count_scales(self.parameters)
        if sizes < FEWEST_SCALES:
            raise Unfit(f"it needs {FEWEST_SCALES} sizes that differ by 10% or more, and has {sizes}")
        if self.fixed_tokens:
            self._check_repeated_alike()
            return
        budgets = count_scales(self.tokens)
        if budgets < FEWEST_SCALES:
            raise Unfit(
                f"it needs {FEWEST_SCALES} token counts that differ by 10% or more, and has {budgets}. "
                "The runs of one token count alone can give a law in size"
            )
        log_n, log_d = np.log(self.axes)
        line = np.polynomial.Polynomial.fit(log_n, log_d, 1)
        if np.ptp(log_d - line(log_n)) < np.log(_LEAST_SPREAD):
            raise Unfit(
                "the token count follows from the size, as at one ratio of tokens to parameters or one FLOP "
                "budget, so their effects cannot be told apart. It needs some sizes at several token counts"
            )
        if self.fits_decay:
            self._check_decay_can_be_fitted()
        cells = self.cells.max() + 1
        if cells < self.unknowns:
            raise Unfit(f"it needs {self.unknowns} different pairs of size and token count, and has {cells}")

    def check_count(self) -> None:
        """Raise `Unfit` if too few runs are left over to measure the noise by."""
        if len(self) < self.unknowns + 2:
            raise Unfit(
                f"it needs {self.unknowns + 2} runs, for {self.unknowns} values and their intervals, and has "
                f"{len(self)}. Add a size or a seed"
            )
        if self.trunks.max() + 1 <= FEWEST_SCALES:
            raise Unfit(
                f"it needs {FEWEST_SCALES + 1} runs that share no training, to tell luck from the effect of "
                f"size, and has {self.trunks.max() + 1}. Add a size or a seed"
            )

    def _check_repeated_alike(self) -> None:
        worth = self.repeats.worth(FASTEST_PLAUSIBLE_DECAY)
        if not self.repeats.are_slight and worth.max() > DISTINCT * worth.min():
            passes = self.repeats.passes
            raise Unfit(
                f"its runs have one token count, but read their data from {passes.min():.3g} to "
                f"{passes.max():.3g} times. It needs the same corpus for all, or several token counts"
            )

    def _check_decay_can_be_fitted(self) -> None:
        passes = self.repeats.passes
        reason = f"its runs read their data up to {passes.max():.3g} times, so it must fit what that is worth"
        if count_scales(passes) == 1:
            raise Unfit(f"{reason}. That needs runs with fewer passes too")
        if self.data_amounts.max() + 1 < self.fewest_data_amounts:
            raise Unfit(
                f"{reason}. That needs a fourth token count, or one of the three on a corpus of another "
                "size. With at most two passes, three are enough"
            )


def _numbered(labels: NDArray[np.generic]) -> Labels:
    """Number the labels from 0, in the order in which they first appear."""
    numbers = {label: number for number, label in enumerate(dict.fromkeys(labels.tolist()))}
    return np.array([numbers[label] for label in labels.tolist()], np.intp)


def _crossed(first: Labels, second: Labels) -> Labels:
    """Number each combination of two labels from 0."""
    return np.unique(first * len(first) + second, return_inverse=True)[1]
