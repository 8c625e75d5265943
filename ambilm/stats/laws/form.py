"""Whether the runs follow the law's form, and how far they could depart from it without that showing.

Along each scale, the check asks how far the largest runs lie from what the others predict, and compares that
with the same figure for runs that differ from the law by luck alone. Passing it does not prove the form: a
miss that hides in the luck of the runs is several times as large beyond them. So the check also draws the
misses that it cannot rule out, and every extrapolated interval allows for them.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ambilm.stats.laws.luck import MOSTLY_NEW, draw_luck, indicators, new_directions
from ambilm.stats.laws.repeats import Floats
from ambilm.stats.laws.resampling import RESAMPLES
from ambilm.stats.laws.runs import FEWEST_SCALES, Runs, Scale
from ambilm.stats.laws.scales import DISTINCT, count_scales

_LEVEL = 0.01  # of each check, of which a law has up to five
_TOLERATED_MISS = 1e-3  # as a share of the loss. No law is exact, and the intervals allow for what remains.
_TOP_OF_THE_RANGE = 1 / 8  # on a logarithmic axis: the runs there count as the largest
_GROWTH = 1.5
"""A bend that goes on beyond the runs moves a prediction further than a step of the same size at the largest
runs does. For a cubic term beside a fitted parabola, at four to six even sizes, the factor is 1.5 to 1.7."""


@dataclass(frozen=True, eq=False)
class FormCheck:
    """What the runs say of the law's form."""

    rejection: str | None
    """How the runs contradict the form, if they do."""
    unchecked: Mapping[Scale, str]
    """What the runs lack, for each scale along which nothing checks the form."""
    doubt: Floats
    """Departures from the form that the runs cannot rule out, in log loss: [resamples, runs]."""

    def why_no_interval(self, beyond: Collection[Scale]) -> str | None:
        """Say why there is no interval for something that lies `beyond` the runs along these scales."""
        if self.rejection:
            return "the runs do not follow the law's form"
        lacks = [lack for scale, lack in self.unchecked.items() if scale in beyond]
        if lacks:
            return f"nothing checks the law's form beyond the runs, which needs {' and '.join(lacks)}"
        return None


def check_form(
    runs: Runs, residuals: Floats, slopes: Floats, shared: Floats, rng: np.random.Generator
) -> FormCheck:
    """Check a fit that leaves these `residuals` in log loss.

    `slopes` [runs, values] are the ways in which the fit can bend. `shared` [resamples, runs] are the errors
    that do not show between seeds, such as those of the test items.
    """
    fitted = new_directions(slopes, np.empty((len(runs), 0)))
    rejections: list[str] = []
    unchecked: dict[Scale, str] = {}
    doubt = np.zeros((RESAMPLES, len(runs)))
    checked: list[list[bool]] = []
    for scale, places in runs.scales.items():
        largest = _largest(places)
        lack = _lack(runs, scale, largest)
        if lack:
            unchecked[scale] = lack
            continue
        if largest.tolist() in checked:  # as the most tokens and the most passes are, on one corpus
            continue
        step = largest[:, None].astype(float)
        direction = new_directions(step, fitted)
        luck = draw_luck(runs, residuals, np.hstack([fitted, direction]), rng)
        if luck is None or not direction.size:
            unchecked[scale] = f"one more {scale}{', or another seed' if direction.size else ''}"
            continue
        checked.append(largest.tolist())

        # This is the least-squares miss of a fit without the largest runs, to first order.
        contrast = direction[:, 0] / (direction[:, 0] @ largest)
        miss, by_luck = float(residuals @ contrast), (luck.total + shared) @ contrast
        if _is_beyond_luck(abs(miss), np.abs(by_luck)):
            rejections.append(
                f"at the largest {scale}, the loss is {abs(miss):.2%} {'above' if miss > 0 else 'below'} "
                "what the other runs predict, which is more than luck explains"
            )
        signs = rng.choice([-1.0, 1.0], RESAMPLES)
        doubt += _GROWTH * np.outer(signs * (miss + by_luck), largest)

    rejection = rejections[0] if rejections else _lack_of_fit(runs, residuals, fitted, shared, rng)
    return FormCheck(rejection, unchecked, np.clip(doubt, -1, 1))


def _largest(places: Floats) -> NDArray[np.bool_]:
    """Mark the largest runs. A size that is only a little below the largest would be no check on it."""
    factor = max((places.max() / places.min()) ** _TOP_OF_THE_RANGE, DISTINCT)
    return np.asarray(places > places.max() / factor)


def _lack(runs: Runs, scale: Scale, largest: NDArray[np.bool_]) -> str | None:
    """Say what the runs lack for those below the `largest` to give a law by themselves."""
    if count_scales(runs.scales[scale][~largest]) < FEWEST_SCALES:
        is_crowded = count_scales(runs.scales[scale]) > FEWEST_SCALES
        return f"a {scale} that is well above the others" if is_crowded else f"a fourth {scale}"
    if scale != "size" and len(set(runs.data_amounts[~largest])) < runs.fewest_data_amounts:
        return f"one more {scale}"
    return None


def _lack_of_fit(
    runs: Runs, residuals: Floats, fitted: Floats, shared: Floats, rng: np.random.Generator
) -> str | None:
    """Say if the means over seeds lie further from the law, anywhere, than the seeds' own scatter allows."""
    directions = new_directions(indicators(runs.cells), fitted, MOSTLY_NEW)
    luck = draw_luck(runs, residuals, np.hstack([fitted, directions]), rng)
    if luck is None or not directions.size:
        return None
    miss = float(np.linalg.norm(residuals @ directions) / np.sqrt(len(runs)))
    by_luck = np.linalg.norm((luck.total + shared) @ directions, axis=1) / np.sqrt(len(runs))
    if _is_beyond_luck(miss, by_luck):
        return f"their means over seeds lie {miss:.2%} from it on average, which is more than luck explains"
    return None


def _is_beyond_luck(miss: float, by_luck: Floats) -> bool:
    return miss > _TOLERATED_MISS and bool(np.mean(by_luck >= miss) < _LEVEL)
