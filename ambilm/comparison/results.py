"""Which metrics of two stored results compare, and when a difference between them is no verdict."""

from ambilm.inference.methods import KINDS
from ambilm.records.result import Result, StoredMetric
from ambilm.stats.paired import against_baseline
from ambilm.stats.samples import Seeds, item_mismatch

_DECIDE_THE_ITEMS = {
    "perplexity": "text, --limit and --suffix, and except for bits per byte the same tokenizer",
    "infill": "text, tokenizer, --limit, --gaps, --span and --seed",
    "zeroshot": "questions and --limit",
    "similarity": "pairs and --limit",
    "retrieval": "queries, judgments and --limit",
    "finetune": "dev file and --test",
}


def refusal(a: Result, b: Result, metric: str) -> str | None:
    """Say why a `metric` that at least one of the two results has cannot be compared, if it cannot."""
    reason = _header_refusal(a, b, metric)
    if reason:
        return reason
    ours, theirs = a.item_scores(metric), b.item_scores(metric)
    assert ours and theirs, "the headers say that both have item scores"
    mismatch = item_mismatch(ours, theirs)
    if mismatch is None:
        return None
    return f"{mismatch}. Both need the same {_DECIDE_THE_ITEMS.get(a.evaluation, 'data and settings')}"


def describe_information(result: Result) -> str:
    """Say what a model was given beside the questions, as the end of "The model was ..."."""
    return " and ".join(result.information) or "given only the questions, whole"


def beats_baseline(seeds: Seeds, metric: StoredMetric) -> bool:
    """Tell whether these scores are clearly better than the baseline of `metric`, or it has none."""
    if metric.baseline is None:
        return True
    difference = against_baseline(
        seeds,
        metric.baseline.value,
        higher_is_better=bool(metric.higher_is_better),
        varies=metric.baseline.name == "majority",
    )
    return difference.verdict == "a"


def _header_refusal(a: Result, b: Result, metric: str) -> str | None:
    """Give those reasons of `refusal` that need no item scores to be read."""
    if a.evaluation != b.evaluation:
        return f"they are results of different evaluations, {a.evaluation} and {b.evaluation}"
    without_items = [side for side, result in (("A", a), ("B", b)) if result.items is None]
    if without_items:
        verb = "were" if len(without_items) > 1 else "was"
        return f"{' and '.join(without_items)} {verb} stored without item scores. Evaluate again"
    present = [result.metrics[metric] for result in (a, b) if metric in result.metrics]
    if a.kind != b.kind and any(each.has_items and not each.is_accuracy for each in present):
        words = {str(kind): text for kind, text in KINDS.items()}
        kinds = " and ".join(words.get(result.kind, result.kind) for result in (a, b))
        return f"they are likelihoods of different kinds, {kinds}, and only accuracies compare across kinds"
    if len(present) == 1:
        return f"only {'A' if metric in a.metrics else 'B'} has it"
    if not all(each.has_items for each in present):
        return "it is not made of a score for each item, so its difference has no interval"
    if {each.higher_is_better for each in present} not in ({True}, {False}):
        return "the results do not say, or disagree on, whether higher is better"
    return None
