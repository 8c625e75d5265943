"""How much luck the runs' errors show, at each level that shares it, and new errors of that size.

A run's error in log loss is the sum of its seed's luck, which all sizes share, its trunk's, which the budgets
of one size and seed share, and its own. Their variances come from an analysis of variance, by Henderson's
third method. Few runs tell a variance only roughly, so each resample draws that too. For a straight line and
independent runs, this gives Student's intervals.
"""

from dataclasses import dataclass

import numpy as np

from ambilm.stats.laws.repeats import Floats
from ambilm.stats.laws.resampling import RESAMPLES
from ambilm.stats.laws.runs import Labels, Runs

MOSTLY_NEW = 0.3
"""The `shortest` direction that counts as a degree of freedom between groups of runs. The fit's slopes vary a
little within a trunk, which leaves slivers of the directions that the fit has in truth used up."""
_LARGEST_ERROR = 5.0  # in log loss. Student's tails can overflow.


@dataclass(frozen=True, eq=False)
class Luck:
    """Errors in log loss that the runs might have had instead. Each array is [resamples, runs]."""

    of_seeds: Floats
    of_runs: Floats
    """Each trunk's luck, and each run's own."""

    @property
    def total(self) -> Floats:
        return self.of_seeds + self.of_runs


def draw_luck(runs: Runs, residuals: Floats, explained: Floats, rng: np.random.Generator) -> Luck | None:
    """Draw errors as large as the `residuals` show, apart from what the columns of `explained` account for.

    Returns None if those columns leave nothing to measure the luck between trunks by.
    """
    everyone = np.zeros(len(runs), np.intp)
    # A seed that only one size has is one trunk, and no level of its own.
    shares_seeds = runs.seeds is not None and runs.seeds.max() < runs.trunks.max()
    seeds = runs.seeds if runs.seeds is not None and shares_seeds else everyone
    shares_trunks = runs.trunks.max() + 1 < len(runs)

    nothing = np.empty((len(runs), 0))
    spanned = new_directions(explained, nothing)
    between_seeds = new_directions(indicators(seeds), spanned, MOSTLY_NEW) if seeds.any() else nothing
    spanned = np.hstack([spanned, between_seeds])
    between_trunks = (
        new_directions(indicators(runs.trunks), spanned, MOSTLY_NEW) if shares_trunks else nothing
    )
    spanned = np.hstack([spanned, between_trunks])
    freedom = len(runs) - spanned.shape[1]
    if not (between_trunks.size if shares_trunks else freedom):
        return None

    def variance(left: Floats, degrees: int) -> Floats:
        return np.asarray(left @ left / rng.chisquare(degrees, (RESAMPLES, 1)))

    def shared_by(groups: Labels, directions: Floats, of_finer_levels: Floats) -> Floats:
        total = variance(residuals @ directions, directions.shape[1])
        return np.asarray(np.maximum(total - of_finer_levels, 0) / _weight(groups, directions))

    if freedom:
        own = variance(residuals - spanned @ (residuals @ spanned), freedom)
    else:  # the trunks' scatter has to stand for the runs' own too
        own = variance(residuals @ between_trunks, between_trunks.shape[1])
    trunk = shared_by(runs.trunks, between_trunks, own) if shares_trunks else np.zeros_like(own)
    if between_seeds.size:
        seed = shared_by(seeds, between_seeds, own + trunk * _weight(runs.trunks, between_seeds))
    elif shares_seeds:  # what a lone seed adds to all sizes cannot be seen, so it is taken for a run's luck
        seed = own + trunk
    else:
        seed = np.zeros_like(own)

    def errors(variances: Floats, groups: Labels) -> Floats:
        drawn = np.sqrt(variances) * rng.standard_normal((RESAMPLES, groups.max() + 1))
        return np.asarray(np.clip(drawn[:, groups], -_LARGEST_ERROR, _LARGEST_ERROR))

    return Luck(errors(seed, seeds), errors(trunk, runs.trunks) + errors(own, np.arange(len(runs))))


def indicators(labels: Labels) -> Floats:
    """Return a column for each label, with 1 at its runs: [runs, labels]."""
    return np.asarray(labels[:, None] == np.arange(labels.max() + 1), np.float64)


def new_directions(columns: Floats, spanned: Floats, shortest: float = 1e-7) -> Floats:
    """Return an orthonormal basis of what `columns` add to the orthonormal `spanned`: [runs, directions].

    With the columns at a length of 1, a direction counts if they reach further than `shortest` along it.
    """
    columns = columns / np.maximum(np.linalg.norm(columns, axis=0), 1e-300)
    directions, lengths, _ = np.linalg.svd(columns - spanned @ (spanned.T @ columns), full_matrices=False)
    return np.asarray(directions[:, lengths > shortest])


def _weight(groups: Labels, directions: Floats) -> float:
    """Return how much of a variance that groups share shows along one of the `directions`, on average."""
    return float(np.mean([np.square(np.bincount(groups, each)).sum() for each in directions.T]))
