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
from ambilm.stats.laws.repeats import describe_unique_tokens
from ambilm.stats.laws.resampling import FittedValue
from ambilm.stats.laws.runs import Unfit

_NO_VERDICT = "a table has no item scores, so the interval holds for these test items alone"


def fit(
    points: Points,
    *,
    parameters: float | str | None = None,
    tokens: float | str | None = None,
    flops: float | str | None = None,
    unique_tokens: float | str | None = None,
    encoding: str | None = None,
) -> dict[str, Any]:
    """Fit L(N, D) = E + A / N^alpha + B / D^beta to a table with a row for each run.

    `points` is a file, a DataFrame, a dictionary of columns or a list of rows. It has `parameters`, `tokens`
    and `loss`, and perhaps `flops`, `objective`, `seed` and `unique_tokens`. Any two of the keywords
    `parameters`, `tokens` and `flops` ask for a prediction, and `flops` alone for the compute-optimal one.
    `unique_tokens` is the size of the corpus to predict and compare on, in place of data like the runs'.

    Returns what `ambilm fit --json` prints. With one objective, that has `E`, `A`, `B`, `alpha` and `beta`.
    With several, it has such a fit for each in `objectives`, and `comparisons` and `refused`.
    """
    fitted = fit_table(
        points,
        parameters=parameters,
        tokens=tokens,
        flops=flops,
        unique_tokens=unique_tokens,
        encoding=encoding,
    )
    return fitted.as_dict()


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
            paragraphs.append("\n".join(words.describe_comparison(a, b, comparison, _NO_VERDICT)))
        return "\n\n".join([*paragraphs, words.BRACKETS])

    def _summary(self, name: str) -> dict[str, Any]:
        law = self.fitted.laws[name]
        optimum = law.optimum_at_largest_budget()
        prediction = self.predictions.get(name)
        return _plain(law.values) | {
            "runs": len(law.runs),
            "fixed_tokens": law.fixed_tokens,
            "optimum": optimum and _plain_prediction(optimum),
            "prediction": prediction and _plain_prediction(prediction),
            "held_out": law.held_out and asdict(law.held_out),
            "form": {"rejected": law.form.rejection, "unchecked": list(law.form.unchecked)},
            "notes": list(law.notes),
        }

    def _description(self, name: str) -> str:
        law = self.fitted.laws[name]
        lines = [f"{words.formula(law)}, from {len(law.runs)} runs"]
        for key, value in law.values.items():
            if value:
                lines.append(f"  {key:<5} {words.spell(value)}")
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
    unique_tokens: float | str | None,
    encoding: str | None,
) -> TableFit:
    """Read a table and fit its laws. The arguments are those of `fit`."""
    named = {"parameters": parameters, "tokens": tokens, "flops": flops}
    target = {name: read_count(value, f"--{name}") for name, value in named.items() if value is not None}
    corpus = None if unique_tokens is None else read_count(unique_tokens, "--unique-tokens")
    if corpus and not target:
        raise UserError(
            "--unique-tokens is the corpus of a prediction. Add --parameters, --tokens or --flops."
        )
    fitted = fit_laws(read_points(points, encoding), target.get("flops"), corpus)
    if not fitted.laws:
        reasons = [f"Cannot fit {name or 'a law'}: {reason}." for name, reason in fitted.refused.items()]
        raise UserError("\n".join(reasons))

    predictions = {}
    if target:
        for name, law in fitted.laws.items():
            try:
                predictions[name] = law.on_corpus(corpus).predict(**target)
            except Unfit as reason:
                whose = f" for {name}" if name else ""
                flags = " and ".join(f"--{key}" for key in target)
                raise UserError(f"Cannot predict{whose} from {flags}: {reason}.") from None
    return TableFit(fitted, predictions)


def _plain_prediction(prediction: Prediction) -> dict[str, Any]:
    fields = _plain(vars(prediction))
    fields["unique_tokens"] = describe_unique_tokens(fields.pop("corpora"))
    return fields


def _plain_comparison(a: str, b: str, comparison: LawComparison | Unfit) -> dict[str, Any]:
    if isinstance(comparison, Unfit):
        return {"a": a, "b": b, "refused": str(comparison)}
    names = {"a": a, "b": b, None: None}
    fields: dict[str, Any] = {"a": a, "b": b} | _plain(vars(comparison))
    fields["leader"] = names[comparison.leader]
    fields["unique_tokens"] = [describe_unique_tokens(corpora) for corpora in fields.pop("corpora")]
    fields["searched"] = list(comparison.searched)
    fields["crossings"] = []
    for crossing in comparison.crossings:
        fields["crossings"].append(asdict(crossing) | {"better_above": names[crossing.better_above]})
    return fields


def _plain(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Replace each fitted value by its number, and gather the intervals under `intervals`."""
    values = dict(fields)
    intervals = {}
    for key, field in fields.items():
        if isinstance(field, FittedValue):
            values[key] = _finite(field.value)
            intervals[key] = [_finite(field.low), _finite(field.high)]
    return values | {"intervals": intervals}


def _finite(number: float | None) -> float | None:
    """JSON has no infinity, so None stands for it, and for the ends of an interval that is withheld."""
    return number if number is not None and math.isfinite(number) else None
