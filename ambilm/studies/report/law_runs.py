"""Which of an objective's runs a scaling law may rest on, and what it is told of them."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ambilm.stats.laws.repeats import Floats
from ambilm.stats.laws.runs import ItemErrors, Observations, Unfit
from ambilm.stats.laws.scales import count_scales
from ambilm.stats.samples import line_up
from ambilm.studies.report.columns import Column
from ambilm.studies.report.means import SeedMean, read_items, why_unpaired
from ambilm.studies.report.scores import Score, group_by

_MOST_GROUPS = 256  # of independent items. More would cost memory, and barely sharpen a variance.
_MANY = 1000.0  # degrees of freedom, for a standard error that was stored without its items


@dataclass(frozen=True)
class Selection:
    """The scores that one law takes, and how many it leaves out for each reason."""

    scores: Sequence[Score]
    left_out: Counter[str]

    @property
    def omissions(self) -> str:
        """The runs left out, as in `3 runs whose settings were tuned at another size`. It may be empty."""
        return ", and ".join(
            f"{count} run{'' if count == 1 else 's'} {reason}" for reason, count in self.left_out.items()
        )


def select_runs(scores: Sequence[Score], means: Sequence[SeedMean]) -> Selection:
    """Choose among the `scores` of one objective. `means` are those of their column.

    The seeds of a scale go or stay together, since those that happened to do well are no fair sample of it.
    """
    at_baseline = {score.run.name for mean in means if mean.at_baseline for score in mean.scores}
    has_new_runs = not all(score.run.earlier_rules for score in scores)
    kept: list[Score] = []
    left_out: Counter[str] = Counter()
    for seeds in group_by(scores, lambda score: (score.run.scale, score.run.objective)).values():
        reason = _why_left_out(seeds, at_baseline, has_new_runs)
        if reason:
            left_out[reason] += len(seeds)
        else:
            kept += seeds
    return Selection(kept, left_out)


def _why_left_out(seeds: Sequence[Score], at_baseline: set[str], has_new_runs: bool) -> str | None:
    if any(score.stuck for score in seeds):
        return "where a seed was stuck at the unigram loss"
    if any(score.run.inherits_tuning for score in seeds):
        return "whose settings were tuned at another size"
    if has_new_runs and any(score.run.superseded for score in seeds):
        return "where a seed has the settings of release 0.1.0"
    if any(score.result.outdated for score in seeds):
        return "where a seed's score is outdated"
    if not all(math.isfinite(score.value) for score in seeds):
        return "where a seed's score is not finite"
    if any(score.run.name in at_baseline for score in seeds):
        return "not clear of the baseline or the control"
    return None


def observe(column: Column, scores: Sequence[Score]) -> Observations:
    """Describe the runs behind these scores. Raises `Unfit` if they cannot be set on one curve."""
    tokens = [score.amounts.tokens for score in scores]
    corpora = [score.amounts.corpora for score in scores]
    if None in corpora and count_scales(tokens) > 1:
        raise Unfit(
            "the corpus that its runs read cannot be opened, so how often they repeated it is unknown. "
            "Point the study's `data` at that corpus"
        )
    return Observations(
        parameters=[score.amounts.parameters for score in scores],
        tokens=tokens,
        loss=[column.to_loss(score.value) for score in scores],
        flops=[score.amounts.flops for score in scores],
        seeds=[score.run.seed for score in scores],
        corpora=[each or () for each in corpora] if all(corpora) else None,
        items=_item_errors(column, scores),
    )


def _item_errors(column: Column, scores: Sequence[Score]) -> ItemErrors:
    """Work out how other test items would move each loss. One run's item scores are in memory at a time."""
    if not all(score.measured.has_items for score in scores):
        # The runs had the same items, so their standard errors move them all together.
        errors = [[(score.measured.stderr or 0) * _loss_slope(column, score)] for score in scores]
        return ItemErrors(np.array(errors), _MANY)
    unpaired = why_unpaired(scores)
    if unpaired:
        raise Unfit(f"its scores do not compare with one another: {unpaired}")

    rows: list[Floats] = []
    freedom = _MOST_GROUPS - 1.0
    for score in scores:
        [sample] = line_up([[read_items(score)]])
        groups = np.arange(len(sample.shares)) % _MOST_GROUPS
        rows.append(np.bincount(groups, sample.shares).astype(np.float64) * _loss_slope(column, score))
        freedom = min(freedom, sample.freedom)
    if not freedom:
        raise Unfit("its test items are all of one document, so their luck cannot be measured. It needs more")
    return ItemErrors(np.array(rows), freedom)


def _loss_slope(column: Column, score: Score) -> float:
    """Return the derivative of `Column.to_loss` at a score."""
    if column.is_perplexity:
        return 1 / score.value
    return -1.0 if column.higher_is_better else 1.0
