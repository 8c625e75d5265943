"""What a reader of a tuned study should be told, in its plan, at its start and in its report."""

from collections.abc import Iterator

from ambilm.studies.study import Study


def tuning_warnings(study: Study) -> Iterator[str]:
    for objective, choice in study.choices.items():
        for key in choice.at_edge:
            yield (
                f"{objective} did best at {key}={choice.values[key]}, at the edge of what was tried. "
                "A better value may lie beyond it."
            )
    trial = next((each.base.model for each in study.searches.values() if "optimizer.lr" in each.grid), None)
    for model, size in ((cell.config.model, cell.size) for cell in study.cells if trial):
        if trial and model.width >= 2 * trial.width and not (model.mup and model.mup == trial.mup):
            yield (
                f"{size} takes the rate that was best at a width of {trial.width}, in place of its own. "
                "That is likely too high for it. Give every size the preset `mup`."
            )
            return
