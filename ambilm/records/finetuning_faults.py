"""Which fine-tunings of an earlier release have a fault that has since been corrected."""

from typing import Any

from ambilm.records.result_facts import ResultFacts

_CLEARLY = 3.0
"""The standard errors within which a grid counts as flat, as in `finetuning.scoring`."""


def chose_on_reported_items(result: ResultFacts) -> bool:
    """Tell whether it reports dev, on which it also chose among several trials."""
    trials = sum(len(row["seeds"]) for row in _grid(result))
    return trials > 1 and result.details.get("reported") != "test"


def asked_before_reading(result: ResultFacts) -> bool:
    """Tell whether it has causal trials whose heads asked about a word or an answer at its first token."""
    is_causal = any(row["attention"] == "causal" for row in _grid(result))
    return is_causal and result.details.get("task") in ("tagging", "qa")


def stopped_short(result: ResultFacts) -> bool:
    """Tell whether, under some attention, its best of several rates was at an edge or its grid was flat."""
    for attention in {row["attention"] for row in _grid(result)}:
        by_rate: dict[float, dict[str, float]] = {}
        for row in _grid(result):  # which has the best first
            if row["attention"] == attention:
                by_rate.setdefault(row["lr"], row["metrics"])
        if len(by_rate) == 1:
            continue
        rates, values = list(by_rate), [metrics[result.headline] for metrics in by_rate.values()]
        if rates[0] in (min(rates), max(rates)) and values[0] != values[1]:
            return True
        on_dev = result.metrics.get(f"dev/{result.headline}", result.metrics[result.headline])
        floor = max(values[-1], on_dev.baseline.value) if on_dev.baseline else values[-1]
        if values[0] - floor <= _CLEARLY * by_rate[rates[0]][f"{result.headline}_stderr"]:
            return True
    return False


def kept_copies(result: ResultFacts) -> bool:
    """Tell whether it is a fine-tuning that did not look for its items in the training data.

    That is each one of 0.1.0, since a header cannot show whether there were any. The same results have the
    baselines that guesses beat, and for `choice` the cut options and the ties that went to the first one.
    """
    return result.evaluation == "finetune" and "left_out" not in result.details


def _grid(result: ResultFacts) -> list[dict[str, Any]]:
    return list(result.details.get("grid", ())) if result.evaluation == "finetune" else []
