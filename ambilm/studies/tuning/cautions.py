"""What a reader of a tuned study should be told, in its plan, at its start and in its report."""

from collections.abc import Iterator

from ambilm.studies.graph import Study


def tuning_warnings(study: Study) -> Iterator[str]:
    for label, choice in study.choices.items():
        for key in choice.at_edge:
            yield (
                f"{label} did best at {key}={choice.values[key]}, at the edge of what was tried. "
                "A better value may lie beyond it."
            )
    tune = study.config.tune
    if tune and not any(search.size == tune.size for search in study.searches.values()):
        yield (
            f"No rule carries a setting from tune.size, {tune.size}, so each size has trials of its own in "
            "its place. To carry a rate, give `tune.size` and every size the same `mup`, and do not "
            "search the batch."
        )
