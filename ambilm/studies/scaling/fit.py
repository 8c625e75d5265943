"""`ambilm.fit`: the scaling laws of a user's table, as plain data."""

import math
from dataclasses import asdict
from itertools import combinations
from typing import Any

from ambilm.errors import UserError
from ambilm.studies.analysis.fits import Unfit
from ambilm.studies.scaling.comparison import compare_laws
from ambilm.studies.scaling.law import ScalingLaw, fit_law
from ambilm.studies.scaling.points import Points, read_count, read_points
from ambilm.studies.scaling.resampling import Estimate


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
    named = {"parameters": parameters, "tokens": tokens, "flops": flops}
    target = {name: read_count(value, f"--{name}") for name, value in named.items() if value is not None}
    tables, laws, refused = read_points(points, encoding), {}, {}
    for name, columns in tables.items():
        try:
            laws[name] = fit_law(
                columns["parameters"], columns["tokens"], columns["loss"], columns.get("flops")
            )
        except Unfit as reason:
            refused[name] = str(reason)
    if not laws:
        raise UserError("\n".join(f"Cannot fit {name or 'a law'}: {why}." for name, why in refused.items()))
    fits = {name: _summary(name, law, target) for name, law in laws.items()}
    if len(tables) == 1:
        return next(iter(fits.values()))
    comparisons = [_comparison(a, b, laws, target.get("flops")) for a, b in combinations(laws, 2)]
    return {"objectives": fits, "refused": refused, "comparisons": comparisons}


def _summary(name: str, law: ScalingLaw, target: dict[str, float]) -> dict[str, Any]:
    try:
        prediction = law.predict(**target) if target else None
    except Unfit as reason:
        whose, flags = f" for {name}" if name else "", " and ".join(f"--{key}" for key in target)
        raise UserError(f"Cannot predict{whose} from {flags}: {reason}.") from None
    optimum = None if law.fixed_tokens else law.predict(flops=float(law.runs.flops.max()))
    return _plain({key: getattr(law, key) for key in ("E", "A", "B", "alpha", "beta")}) | {
        "runs": len(law.runs),
        "fixed_tokens": law.fixed_tokens,
        "optimum": optimum and _plain(vars(optimum)),
        "prediction": prediction and _plain(vars(prediction)),
        "held_out": law.held_out and asdict(law.held_out),
        "notes": list(law.notes),
    }


def _comparison(a: str, b: str, laws: dict[str, ScalingLaw], flops: float | None) -> dict[str, Any]:
    try:
        found = compare_laws(laws[a], laws[b], flops)
    except Unfit as reason:
        return {"a": a, "b": b, "refused": str(reason)}
    crossings = [
        asdict(each) | {"better_above": {"a": a, "b": b}[each.better_above]} for each in found.crossings
    ]
    return {"a": a, "b": b} | _plain(vars(found)) | {"crossings": crossings, "searched": list(found.searched)}


def _plain(fields: dict[str, Any]) -> dict[str, Any]:
    """Each estimate as its value, with the ends of all under `intervals`. JSON has None for infinity."""
    values, intervals = dict(fields), {}
    for key, each in fields.items():
        if isinstance(each, Estimate):
            numbers = [number if math.isfinite(number) else None for number in vars(each).values()]
            values[key], intervals[key] = numbers[0], numbers[1:]
    return values | {"intervals": intervals}
