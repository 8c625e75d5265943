"""`ambilm.fit`: the scaling laws of a user's table, as plain data or as text."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from ambilm.errors import UserError
from ambilm.scaling.points import Points, read_count, read_points
from ambilm.stats.laws import words
from ambilm.stats.laws.comparison import LawComparison
from ambilm.stats.laws.law import Prediction
from ambilm.stats.laws.law_set import LawSet, fit_laws
from ambilm.stats.laws.resampling import FittedValue
from ambilm.stats.laws.runs import Unfit


def fit(
    points: Points,
    *,
    parameters: float | str | None = None,
    tokens: float | str | None = None,
    flops: float | str | None = None,
    encoding: str | None = None,
) -> dict[str, Any]:
    """Fit L(N, D) = E + A / N^alpha + B / D^beta to a table with a row for each run.

    `points` is a file, a DataFrame, a dictionary of columns or a list of rows. It has `parameters`, `tokens`
    and `loss`, and perhaps `flops` and `objective`. Any two of the keywords `parameters`, `tokens` and
    `flops` ask for a prediction, and `flops` alone for the compute-optimal one.

    Returns what `ambilm fit --json` prints. With one objective, that has `E`, `A`, `B`, `alpha` and `beta`.
    With several, it has such a fit for each in `objectives`, and `comparisons` and `refused`.
    """
    return fit_table(points, parameters=parameters, tokens=tokens, flops=flops, encoding=encoding).as_dict()


@dataclass(frozen=True)
class TableFit:
    """The laws of a table's objectives, and what each predicts for the counts that the user named."""

    fitted: LawSet
    predictions: Mapping[str, Prediction]

    def as_dict(self) -> dict[str, Any]:
        summaries = {name: self._summary(name) for name in self.fitted.laws}
        if len(summaries) == 1 and not self.fitted.refused:
            return next(iter(summaries.values()))
        comparisons = [_plain_comparison(a, b, each) for (a, b), each in self.fitted.comparisons.items()]
        return {"objectives": summaries, "refused": dict(self.fitted.refused), "comparisons": comparisons}

    def as_text(self) -> str:
        several = len(self.fitted.laws) + len(self.fitted.refused) > 1
        paragraphs = []
        for name in self.fitted.laws:
            description = self._description(name)
            paragraphs.append(f"{name}: {description}" if several else description)
        for name, reason in self.fitted.refused.items():
            paragraphs.append(f"Cannot fit {name}: {reason}.")
        for (a, b), comparison in self.fitted.comparisons.items():
            paragraphs.append("\n".join(words.describe_comparison(a, b, comparison)))
        return "\n\n".join([*paragraphs, words.BRACKETS])

    def _summary(self, name: str) -> dict[str, Any]:
        law = self.fitted.laws[name]
        optimum = law.optimum_at_largest_budget()
        prediction = self.predictions.get(name)
        return _plain(law.values) | {
            "runs": len(law.runs),
            "fixed_tokens": law.fixed_tokens,
            "optimum": optimum and _plain(vars(optimum)),
            "prediction": prediction and _plain(vars(prediction)),
            "held_out": law.held_out and asdict(law.held_out),
            "notes": list(law.notes),
        }

    def _description(self, name: str) -> str:
        law = self.fitted.laws[name]
        lines = [f"{words.formula(law)}, from {len(law.runs)} runs"]
        for key, value in law.values.items():
            if value:
                lines.append(f"  {key:<6}{words.spell(value)}")
        if law.held_out:
            lines.append(words.describe_held_out(law.held_out))
        asked = {"Compute-optimal": law.optimum_at_largest_budget(), "Predicted": self.predictions.get(name)}
        for title, prediction in asked.items():
            if prediction:
                text = words.describe_prediction(title, prediction)
                lines.append(f"{text.heading}:")
                lines.append(f"  {text.parameters} parameters, {text.tokens} tokens, loss {text.score}")
        return "\n".join([*lines, *law.notes])


def fit_table(
    points: Points,
    *,
    parameters: float | str | None,
    tokens: float | str | None,
    flops: float | str | None,
    encoding: str | None,
) -> TableFit:
    """Read a table and fit its laws. The arguments are those of `fit`."""
    named = {"parameters": parameters, "tokens": tokens, "flops": flops}
    target = {name: read_count(value, f"--{name}") for name, value in named.items() if value is not None}
    fitted = fit_laws(read_points(points, encoding), target.get("flops"))
    if not fitted.laws:
        reasons = [f"Cannot fit {name or 'a law'}: {reason}." for name, reason in fitted.refused.items()]
        raise UserError("\n".join(reasons))

    predictions = {}
    if target:
        for name, law in fitted.laws.items():
            try:
                predictions[name] = law.predict(**target)
            except Unfit as reason:
                whose = f" for {name}" if name else ""
                flags = " and ".join(f"--{key}" for key in target)
                raise UserError(f"Cannot predict{whose} from {flags}: {reason}.") from None
    return TableFit(fitted, predictions)


def _plain_comparison(a: str, b: str, comparison: LawComparison | Unfit) -> dict[str, Any]:
    if isinstance(comparison, Unfit):
        return {"a": a, "b": b, "refused": str(comparison)}
    crossings = []
    for crossing in comparison.crossings:
        crossings.append(asdict(crossing) | {"better_above": a if crossing.better_above == "a" else b})
    lists = {"crossings": crossings, "searched": list(comparison.searched)}
    return {"a": a, "b": b} | _plain(vars(comparison)) | lists


def _plain(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Replace each fitted value by its number, and gather the intervals under `intervals`."""
    values = dict(fields)
    intervals = {}
    for key, field in fields.items():
        if isinstance(field, FittedValue):
            values[key] = _finite(field.value)
            intervals[key] = [_finite(field.low), _finite(field.high)]
    return values | {"intervals": intervals}


def _finite(number: float) -> float | None:
    """JSON has no infinity, so None stands for it."""
    return number if math.isfinite(number) else None
