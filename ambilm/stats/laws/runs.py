"""The runs that a law is fitted to, and whether they are spread widely enough to give one."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ambilm.stats.laws.scales import count_scales, label_scales
from ambilm.stats.laws.solver import Floats

FEWEST_SCALES = 3
"""The fewest sizes, or token counts, for a law. Two give a slope, and the third the bend that gives E."""
_LEAST_SPREAD = 1.25  # the factor by which tokens must vary, apart from what size explains


class Unfit(ValueError):
    """The runs cannot support a law, or the law cannot answer a question. The message says why."""


@dataclass(frozen=True, eq=False)
class Runs:
    """The runs behind one law. Each array has one entry for each run."""

    parameters: Floats
    tokens: Floats
    loss: Floats
    flops: Floats
    trunks: NDArray[np.intp]
    """A number from 0 for each run. Runs that share part of their training have the same one."""

    @classmethod
    def of(
        cls,
        parameters: ArrayLike,
        tokens: ArrayLike,
        loss: ArrayLike,
        flops: ArrayLike | None,
        trunks: ArrayLike | None,
    ) -> Self:
        """Check the runs and sort them, so that the intervals do not depend on the order they came in."""
        n, d, losses = (np.asarray(each, np.float64) for each in (parameters, tokens, loss))
        given = [each for each in (n, d, losses, flops, trunks) if each is not None]
        if {np.shape(each) for each in given} != {(n.size,)}:
            raise ValueError("Every column needs one value for each run.")
        columns = np.array([n, d, losses, 6 * n * d if flops is None else flops], np.float64)
        for name, column in zip(("size", "token count", "loss", "FLOP count"), columns, strict=True):
            bad = column[~(np.isfinite(column) & (column > 0))]
            if bad.size:
                raise Unfit(f"every {name} must be a positive number, and one is {bad[0]:g}")
        order = np.lexsort(columns[::-1])
        labels = (order if trunks is None else np.asarray(trunks)[order]).tolist()
        numbers = {label: number for number, label in enumerate(dict.fromkeys(labels))}
        n, d, losses, spent = columns[:, order]
        return cls(n, d, losses, spent, np.array([numbers[label] for label in labels], np.intp))

    def __len__(self) -> int:
        return len(self.loss)

    def __getitem__(self, chosen: NDArray[np.bool_]) -> Self:
        columns = (self.parameters, self.tokens, self.loss, self.flops)
        return self.of(*(column[chosen] for column in (*columns, self.trunks)))

    @property
    def axes(self) -> Floats:
        """What the loss is fitted against: [terms, runs]. Sizes, and tokens unless they are all the same."""
        return np.array([self.parameters, self.tokens][: 1 if count_scales(self.tokens) == 1 else 2])

    @property
    def unknowns(self) -> int:
        """The number of values to fit: E, and each term's coefficient and exponent."""
        return 1 + 2 * len(self.axes)

    @property
    def cells(self) -> NDArray[np.intp]:
        """A number from 0 for each pair of size and token count. Seeds share one."""
        pairs = label_scales(self.parameters) * len(self) + label_scales(self.tokens)
        return np.unique(pairs, return_inverse=True)[1]

    def cover(self, parameters: float, tokens: float) -> bool:
        """Tell whether a size and a token count both lie within the runs' range, to 1%."""
        pairs = (parameters, self.parameters), (tokens, self.tokens)
        return all(0.99 * column.min() <= value <= 1.01 * column.max() for value, column in pairs)

    def check_spread(self) -> None:
        """Raise `Unfit` if these sizes and token counts could not fix a law, even without noise."""
        sizes = count_scales(self.parameters)
        if sizes < FEWEST_SCALES:
            raise Unfit(f"it needs {FEWEST_SCALES} sizes that differ by 10% or more, and has {sizes}")
        budgets = count_scales(self.tokens)
        if budgets == 1:
            return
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
