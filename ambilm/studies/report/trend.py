"""Whether a ranking has settled, judged by the scores along training."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ambilm.stats.paired import contrasts
from ambilm.studies.report.columns import Column
from ambilm.studies.report.means import ItemsOnDisk, SeedMean, why_means_unpaired
from ambilm.studies.report.scores import group_by

_HALFWAY = 0.5
_KEPT_PER_DOUBLING = 0.8
"""The least share of a settled lead that is left each time that the tokens double."""


@dataclass(frozen=True)
class Lead:
    """How far the objective that ends best is ahead of a rival at one point of training."""

    leader: SeedMean
    rival: SeedMean
    lead: float
    """In the metric's unit. It is negative where the rival is ahead."""
    low: float
    high: float
    """The ends of the paired 95% interval, which is not corrected for the number of leads."""


def earlier_points(leader: SeedMean, rival: SeedMean, along: Sequence[SeedMean]) -> list[float]:
    """List the shares of training, before its end, at which the runs of both final means were scored."""
    theirs = _by_share(rival, along)
    return sorted(share for share in _by_share(leader, along) if share in theirs and share < 1)


def why_unsettled(column: Column, leader: SeedMean, rival: SeedMean, along: Sequence[SeedMean]) -> str | None:
    """Say how the lead of one final mean over another is still changing, if `along` shows that it is.

    A lead has settled if it held at every point from halfway on, and has since lost at most a fifth for each
    doubling of the tokens. Without a point at halfway, the one before it serves.
    """
    ours, theirs = _by_share(leader, along), _by_share(rival, along)
    shares = earlier_points(leader, rival, along)
    final = column.to_loss(rival.value) - column.to_loss(leader.value)
    if not shares or final <= 0:
        return None
    start = max((share for share in shares if share <= _HALFWAY), default=shares[0])
    leads = {}
    for share in shares[shares.index(start) :]:
        leads[share] = column.to_loss(theirs[share].value) - column.to_loss(ours[share].value)

    names = leader.run.objective, rival.run.objective
    behind = [share for share, lead in leads.items() if lead <= 0]
    if behind:
        return f"{names[0]} was not yet ahead of {names[1]} at {behind[-1]:.0%} of training"
    kept = final / leads[start]
    if kept < _KEPT_PER_DOUBLING ** max(-math.log2(start), 1):
        return f"{names[0]} has lost {1 - kept:.0%} of its lead over {names[1]} since {start:.0%} of training"
    return None


def leads_along(column: Column, means: Sequence[SeedMean]) -> list[Lead]:
    """Measure at each scale and point of training the lead of the objective that ends best there."""
    sign = 1 if column.higher_is_better else -1
    leads = []
    for of_scale in group_by((mean for mean in means if mean.run.competes), lambda m: m.run.scale).values():
        finals = [mean for mean in of_scale if mean.share == 1]
        if not finals:
            continue
        best = max(finals, key=lambda mean: sign * mean.value)
        rivals = [mean for mean in of_scale if mean.run.objective != best.run.objective]
        for share, leader in sorted(_by_share(best, of_scale).items()):
            for rival in rivals:
                if rival.share == share and not why_means_unpaired([leader, rival]):
                    leads.append(_lead(leader, rival, sign))
    return leads


def _lead(leader: SeedMean, rival: SeedMean, sign: int) -> Lead:
    sides = {"leader": [ItemsOnDisk(leader.scores)], "rival": [ItemsOnDisk(rival.scores)]}
    [found] = contrasts(sides, higher_is_better=sign > 0).values()
    low, high = sorted((sign * found.low, sign * found.high))
    return Lead(leader, rival, sign * found.difference, low, high)


def _by_share(final: SeedMean, along: Sequence[SeedMean]) -> Mapping[float, SeedMean]:
    """Find the means along training of the runs behind a `final` one."""
    place = final.run.scale, final.run.objective
    return {mean.share: mean for mean in along if (mean.run.scale, mean.run.objective) == place}
