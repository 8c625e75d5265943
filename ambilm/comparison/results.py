"""Which metrics of two stored results compare, and why the others do not."""

from ambilm.comparison.statistics import item_mismatch
from ambilm.evaluation.item_scores import KEY, unpack
from ambilm.evaluation.results import Result
from ambilm.inference.methods import KINDS

_DECIDE_THE_ITEMS = {
    "perplexity": "text, --limit and --suffix, and except for bits per byte the same tokenizer",
    "infill": "text, tokenizer, --limit, --gaps, --span and --seed",
    "zeroshot": "questions and --limit",
    "similarity": "pairs and --limit",
    "retrieval": "queries, judgments and --limit",
    "finetune": "dev file and --test",
}


def refusal(a: Result, b: Result, metric: str) -> str | None:
    """Why a `metric` that at least one of the two results has cannot be compared, or None if it can."""
    if a.get("evaluation") != b.get("evaluation"):
        return f"they are results of different evaluations, {a.get('evaluation')} and {b.get('evaluation')}"
    if old := [side for side, result in (("A", a), ("B", b)) if KEY not in result]:
        return (
            f"{' and '.join(old)} {'were' if old[1:] else 'was'} stored without item scores. Evaluate again"
        )
    ours, theirs = unpack(a, metric), unpack(b, metric)
    if a["kind"] != b["kind"] and not all(each.accuracy for each in (ours, theirs) if each):
        kinds = " and ".join(str(KINDS.get(result["kind"], result["kind"])) for result in (a, b))
        return f"they are likelihoods of different kinds, {kinds}, and only accuracies compare across kinds"
    if lacking := [side for side, result in (("A", b), ("B", a)) if metric not in result["metrics"]]:
        return f"only {lacking[0]} has it"
    if not (ours and theirs):
        return "it is not made of a score for each item, so its difference has no interval"
    if {a["higher_is_better"][metric], b["higher_is_better"][metric]} not in ({True}, {False}):
        return "the results do not say, or disagree on, whether higher is better"
    if not (mismatch := item_mismatch(ours, theirs)):
        return None
    return f"{mismatch}. Both need the same {_DECIDE_THE_ITEMS.get(a['evaluation'], 'data and settings')}"
