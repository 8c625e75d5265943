"""How to tell from its header that an evaluation's result has one of the faults in `corrections.py`."""

from ambilm.records.result_facts import ResultFacts


def showed_the_answer(result: ResultFacts) -> bool:
    """Tell whether a masked model saw part of its answer, in a score for which it no longer would."""
    if result.kind != "pseudo" and "rest_of_answer" not in result.told:
        return False
    was_asked_for = result.settings.get("kind") == result.kind
    return not was_asked_for or _has_greedy_matches(result)


def _has_greedy_matches(result: ResultFacts) -> bool:
    """Tell whether a result may have judged last words, which come with their perplexity."""
    return result.evaluation == "zeroshot" and any("perplexity" in name for name in result.metrics)


def drew_masks_for_each_option(result: ResultFacts) -> bool:
    """Tell whether a diffusion model's options were ranked by a bound, each under masks of its own."""
    return result.kind == "bound" and result.evaluation != "perplexity"
