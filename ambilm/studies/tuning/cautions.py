"""What a reader of a tuned study should be told, in its plan, at its start and in its report."""

from collections.abc import Iterator

from ambilm.studies.graph import Study


def tuning_warnings(study: Study) -> Iterator[str]:
    for objective, choice in study.choices.items():
        for key in choice.at_edge:
            yield (
                f"{objective} did best at {key}={choice.values[key]}, at the edge of what was tried. "
                "A better value may lie beyond it."
            )
    for objective, search in (each for each in study.searches.items() if "optimizer.lr" in each[1].grid):
        trial = search.base.model
        for size, model in {c.size: c.config.model for c in study.cells if c.objective == objective}.items():
            if model.mup != trial.mup:
                yield (
                    f"{size} takes its rate from trials with another model.mup, under which a rate means "
                    "something else. Give `tune.size` the label of a size that has the same."
                )
                return
            if model.width >= 2 * trial.width and not model.mup:
                yield (
                    f"{size} takes the rate that was best at a width of {trial.width}, in place of its own. "
                    "That is likely too high for it. Give every size the preset `mup`."
                )
                return
