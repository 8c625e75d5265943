"""All that keeps a gap between two objectives from being a verdict, however large it is.

Each obstacle says why, and what it would take. Those of a study's design come from `studies/design.py`, which
`plan` asks too. The others show only in the results.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product

from ambilm.studies.design import FEWEST_SEEDS, Cause, Obstacle, priced_obstacle
from ambilm.studies.report.columns import Column
from ambilm.studies.report.means import SeedMean
from ambilm.studies.report.scores import RunLabel, Score, ScoreTable
from ambilm.studies.report.trend import why_unsettled
from ambilm.studies.report.wording import listed, listed_briefly, spell

_SUBMIT_AGAIN = "Submit the study again."
_LEARN = "Train again, for longer or under settings that learn sooner."


@dataclass(frozen=True)
class Entrant:
    """One objective in a ranking."""

    candidates: Sequence[SeedMean]
    """Its means, the best first. There is one for each size in a ranking at a budget, and else only one."""
    missing: Sequence[str]
    """A clause for each way in which it lacks a finite score in some seed."""

    @property
    def best(self) -> SeedMean:
        return self.candidates[0]

    @property
    def scores(self) -> list[Score]:
        return [score for mean in self.candidates for score in mean.scores]


@dataclass(frozen=True)
class Rules:
    """The rules of a verdict, as they apply under one column."""

    table: ScoreTable
    column: Column
    along: Sequence[SeedMean]
    """The column's means along training, if it has any."""

    def obstacles(self, ahead: Entrant, behind: Entrant) -> list[Obstacle]:
        """List what rules out the verdict that the objective which is `ahead` is the better."""
        found = self.of_design(ahead, behind)
        # A size that is stuck might have been the loser's best. The winner has won without it.
        for entrant, must_have_learnt in ((ahead, ahead.best.scores), (behind, behind.scores)):
            found += self._of_scores(entrant, must_have_learnt)
            if not any(each.cause in ("seeds", "incomplete") for each in found):
                found += self._of_luck(entrant)
        found += self._of_provenance([*ahead.scores, *behind.scores])
        found += self._of_winning(ahead.best)
        found += self._of_losing(behind.best)
        found += self._of_trend(ahead.best, behind.best)
        return list(dict.fromkeys(found))

    def of_design(self, first: Entrant, second: Entrant) -> list[Obstacle]:
        """List what rules out a verdict between two objectives, whatever their results."""
        found: list[Obstacle] = []
        for ours, theirs in product(first.candidates, second.candidates):
            found += self.table.design_obstacles(ours.run.side, theirs.run.side)
        return found

    def _of_scores(self, entrant: Entrant, must_have_learnt: Sequence[Score]) -> Iterator[Obstacle]:
        """Every run must have a score by today's scorer, and those that decide must not be stuck."""
        if entrant.missing:
            yield self._obstacle("incomplete", f"{'; '.join(entrant.missing)}.", _SUBMIT_AGAIN)
        barred = scorer_obstacle(entrant.scores)
        if barred:
            yield barred
        stuck = [score.run for score in must_have_learnt if score.stuck]
        if stuck:
            yield stuck_obstacle(stuck, self.table)

    def _of_provenance(self, scores: Sequence[Score]) -> Iterator[Obstacle]:
        """A result that does not say what it was made from cannot be known to compare with one that does."""
        unknown = [score.run.name for score in scores if not score.result.provenance.by_content]
        if 0 < len(unknown) < len(scores):
            reason = (
                f"The result of {unknown[0]} is from a release that did not record what it was made from."
            )
            yield self._obstacle("rules", reason, "Remove it, and submit the study again.")

    def _of_luck(self, entrant: Entrant) -> Iterator[Obstacle]:
        """The luck between seeds must have been measured, which takes runs that differ."""
        for mean in entrant.candidates:
            name = mean.run.objective
            if len(mean.scores) < FEWEST_SEEDS:
                reason = f"With one seed of {name}, the luck between seeds is not measured."
                yield self._obstacle("seeds", reason, "Add a seed.", [mean.run])
            elif _has_twin_seeds(mean):
                reason = f"Seeds of {name} gave the same model, so the luck between seeds is not measured."
                yield self._obstacle(
                    "seeds", reason, "Let the seed decide the weights, the rows or the masks."
                )

    def _of_winning(self, mean: SeedMean) -> Iterator[Obstacle]:
        """A winner must be clearly better than the baseline, and than its control."""
        if mean.at_baseline:
            yield self._obstacle("baseline", describe_unbeaten([mean]), _LEARN, mean.runs)
        elif mean.lacks_control:
            reason = f"The control of {mean.run.objective} has no score, so it may be as good."
            yield self._obstacle("control", reason, "`ambilm submit --only controls` scores it.")

    def _of_losing(self, mean: SeedMean) -> Iterator[Obstacle]:
        """A loser must have had its chance: to learn more than frequencies, and to find its best settings."""
        name, baseline = mean.run.objective, mean.measured.baseline
        if mean.unbeaten == "baseline" and baseline and baseline.name != "chance":
            reason = f"{name} shows no sign of using the context here, so it never had its chance."
            yield self._obstacle("baseline", reason, _LEARN, mean.runs)
        for key in mean.run.tuned_to_edge:
            reason = f"The best {key} of {name} is at the edge of those that were tried."
            remedy = "Give tune.search values beyond it, and the study another `out`."
            yield self._obstacle("tuning", reason, remedy)
        if any(_fine_tuned_at_edge(score) for score in mean.scores):
            reason = f"The best fine-tuning rate of {name} is at the edge of those that were tried."
            yield self._obstacle(
                "tuning", reason, "Give the evaluation a new label, and more values of `lr`."
            )

    def _of_trend(self, ahead: SeedMean, behind: SeedMean) -> Iterator[Obstacle]:
        change = why_unsettled(self.column, ahead, behind, self.along)
        if change:
            reason = f"The ranking is still changing: {change}."
            remedy = "Train both for twice as long, which costs as much as running them again."
            yield self._obstacle("unsettled", reason, remedy, [*ahead.runs, *behind.runs])

    def _obstacle(self, cause: Cause, reason: str, remedy: str, like: Sequence[RunLabel] = ()) -> Obstacle:
        return priced_obstacle(cause, reason, remedy, [run.name for run in like], self.table.costs)


def scorer_obstacle(scores: Sequence[Score]) -> Obstacle | None:
    """Describe the first of these scores on which no verdict may rest, if there is one."""
    for score in scores:
        if score.result.why_no_verdict:
            reason = f"The result of {score.run.name} {score.result.why_no_verdict}."
            remedy = "Evaluate with the default kind of score."
            if score.result.outdated:
                remedy = _SUBMIT_AGAIN
            elif "test_items" in score.result.told:
                remedy = "Evaluate on other documents."
            return priced_obstacle("scorer", reason, remedy, [], {})
    return None


def stuck_obstacle(runs: Sequence[RunLabel], table: ScoreTable) -> Obstacle:
    names = [run.name for run in runs]
    reason = f"{listed_briefly(names)} ended stuck at the unigram loss, without learning to use the context."
    return priced_obstacle("stuck", reason, _LEARN, names, table.costs)


def describe_unbeaten(means: Sequence[SeedMean]) -> str:
    """Say what these means, which are all held to the same, are not clearly better than."""
    names = listed([mean.run.objective for mean in means])
    first = means[0]
    if first.unbeaten == "control":
        assert first.control
        floor = f"the control ({first.control.run.objective}), {spell(first.control.value)}"
    else:
        assert first.measured.baseline
        floor = f"the {first.measured.baseline.name} baseline, {spell(first.measured.baseline.value)}"
    return f"{names} {'are' if len(means) > 1 else 'is'} not clearly better than {floor}."


def _has_twin_seeds(mean: SeedMean) -> bool:
    """Tell whether two seeds have the same weights. Where those are unknown, all must score the same."""
    weights = [score.result.provenance.weights for score in mean.scores]
    if None in weights:
        return len({score.value for score in mean.scores}) == 1
    return len(set(weights)) < len(weights)


def _fine_tuned_at_edge(score: Score) -> bool:
    """A metric such as `causal/accuracy` rests on the trials of one attention, and any other on them all."""
    if score.result.kind != "finetuned":
        return False
    at_edge = score.result.details.get("at_edge") or {}
    attention = score.metric.partition("/")[0]
    return attention in at_edge if attention in ("causal", "bidirectional") else bool(at_edge)
