"""Scaling laws as rows of text, for the page and for laws.csv."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence

from ambilm.io.units import short
from ambilm.stats.laws.law import Prediction
from ambilm.stats.laws.resampling import FittedValue
from ambilm.studies.analysis.laws import Laws
from ambilm.studies.report.tables import as_csv

_VALUES = ("E", "A", "alpha", "B", "beta")


def law_rows(found: Laws) -> Iterator[list[str]]:
    """Objective, runs, the five values, and the error on the largest size."""
    for objective, law in found.laws.items():
        values = [_spell(each) if (each := getattr(law, name)) else "" for name in _VALUES]
        yield [
            objective,
            str(len(law.runs)),
            *values,
            f"{law.held_out.error:.1%}" if law.held_out else "too few sizes",
        ]


def prediction_rows(found: Laws) -> Iterator[list[str]]:
    """Objective, what was asked, FLOPs, parameters, tokens, and the score in the column's own unit."""
    for objective, law in found.laws.items():
        asked = [
            (f"best at {flops:.3g} FLOPs", each) for flops, each in found.optima.get(objective, {}).items()
        ]
        if not (asked or law.fixed_tokens):
            asked = [("compute-optimal", law.predict(flops=float(law.runs.flops.max())))]
        if objective in found.predictions:
            asked.append(("as asked", found.predictions[objective]))
        for what, each in asked:
            yield [objective, what, *([each, "", "", ""] if isinstance(each, str) else _cells(found, each))]


def comparison_rows(found: Laws) -> Iterator[list[str]]:
    """A, B, the FLOPs of A, how many times as many B needs, and the crossings."""
    for (a, b), each in found.comparisons.items():
        crossings = [
            f"at {at.flops:.2g}"
            + (
                f" [{at.low:.2g}, {at.high:.2g}]"
                if at.low and at.high
                else ", or within the noise not at all"
            )
            + f", and then {a if at.better_above == 'a' else b} leads{_beyond(at.extrapolated)}"
            for at in each.crossings
        ]
        multiplier = _spell(each.multiplier) + _beyond(each.extrapolated)
        yield [
            a,
            b,
            f"{each.flops:.3g}",
            multiplier,
            "; ".join(crossings) or f"not up to {each.searched[1]:.2g}",
        ]


def notes_of(found: Laws) -> dict[str, str]:
    """Each note once, with the objectives that it is about."""
    return _by_text((name, note) for name, law in found.laws.items() for note in law.notes)


def refusals_of(found: Laws) -> dict[str, str]:
    return _by_text(found.refused.items())


def _by_text(pairs: Iterable[tuple[str, str]]) -> dict[str, str]:
    names: dict[str, list[str]] = {}
    for name, text in pairs:
        names.setdefault(text, []).append(name)
    return {text: ", ".join(each) for text, each in names.items()}


def laws_csv(every: Sequence[Laws]) -> str:
    ends = ("", "_low", "_high")
    rows: list[list[object]] = []
    for found in every:
        subject = [found.column.evaluation, found.column.fitted]
        for objective, law in found.laws.items():
            estimates = (getattr(law, name) for name in _VALUES)
            numbers = [
                each for one in estimates for each in (vars(one).values() if one else [None] * len(ends))
            ]
            rows.append(
                [*subject, objective, None, len(law.runs), *numbers, law.held_out and law.held_out.error]
            )
        rows += [[*subject, objective, reason] for objective, reason in found.refused.items()]
    values = [name + end for name in _VALUES for end in ends]
    header = ["evaluation", "y", "objective", "refusal", "runs", *values, "held_out_error"]
    return as_csv([header, *(row + [None] * (len(header) - len(row)) for row in rows)])


def _cells(found: Laws, each: Prediction) -> list[str]:
    value, *ends = map(found.column.from_fitted, vars(each.loss).values())
    score = _spell(FittedValue(value, *sorted(ends))) + _beyond(each.extrapolated)
    return [f"{each.flops:.3g}", _spell(each.parameters, short), _spell(each.tokens, short), score]


def _spell(estimate: FittedValue, number: Callable[[float], str] = "{:.3g}".format) -> str:
    value, low, high = ("∞" if math.isinf(each) else number(each) for each in vars(estimate).values())
    return value if low == high else f"{value} [{low}, {high}]"


def _beyond(extrapolated: bool) -> str:
    return " (extrapolated)" if extrapolated else ""
