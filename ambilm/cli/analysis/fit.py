"""`ambilm fit`."""

import json
from collections.abc import Callable
from typing import Annotated, Any

import typer
from typer import Argument, Option

import ambilm
from ambilm.cli.flags import AsJson
from ambilm.io.units import short

commands = typer.Typer()


@commands.command()
def fit(
    points: Annotated[
        str,
        Argument(
            metavar="POINTS.csv",
            help="A row for each run: parameters, tokens and loss, and perhaps flops and objective.",
        ),
    ],
    parameters: Annotated[
        str | None, Option(metavar="COUNT", help="Predict the loss at this size, such as 7B or 7e9.")
    ] = None,
    tokens: Annotated[str | None, Option(metavar="COUNT", help="Predict it after this many tokens.")] = None,
    flops: Annotated[
        str | None,
        Option(
            metavar="COUNT",
            help="Predict it, and compare objectives, at this budget. Alone, at the compute-optimal size.",
        ),
    ] = None,
    encoding: Annotated[str | None, Option(help="The encoding of a file that is not Unicode.")] = None,
    as_json: AsJson = False,
) -> None:
    """Fit a scaling law to any table of runs, predict from it, and compare objectives."""
    result = ambilm.fit(points, parameters=parameters, tokens=tokens, flops=flops, encoding=encoding)
    if as_json:
        print(json.dumps(result))
        return
    parts = [_describe_law(name, law) for name, law in result.get("objectives", {"": result}).items()]
    parts += [f"Cannot fit {name}: {reason}." for name, reason in result.get("refused", {}).items()]
    parts += map(_describe_comparison, result.get("comparisons", ()))
    print("\n\n".join([*parts, "In brackets: 95% intervals."]))


def _describe_law(name: str, law: dict[str, Any]) -> str:
    formula = "L(N) = E + A / N^alpha" if law["fixed_tokens"] else "L(N, D) = E + A / N^alpha + B / D^beta"
    title = f"{name}: {formula}" if name else formula
    lines = [f"{title}, from {law['runs']} runs"]
    lines += [f"  {key:<6}{_estimate(law, key)}" for key in law["intervals"]]
    if held := law["held_out"]:
        lines.append(
            f"With the largest size ({short(held['parameters'])}) held out, the fit misses its runs by "
            f"{held['error']:.2%} on average: {held['predicted']:#.4g} against {held['observed']:#.4g}."
        )
    for title, point in (("Compute-optimal", law["optimum"]), ("Predicted", law["prediction"])):
        if point:
            lines += [
                f"{title} at {point['flops']:.3g} FLOPs{_beyond(point)}:",
                f"  {_estimate(point, 'parameters', short)} parameters, {_estimate(point, 'tokens', short)} "
                f"tokens, loss {_estimate(point, 'loss')}",
            ]
    return "\n".join(lines + law["notes"])


def _describe_comparison(pair: dict[str, Any]) -> str:
    a, b = pair["a"], pair["b"]
    if "refused" in pair:
        return f"Cannot compare {a} and {b}: {pair['refused']}."
    low, high = pair["intervals"]["multiplier"]
    needs = f"needs {_estimate(pair, 'multiplier', '{:.3g}'.format)} times as many to get there"
    if pair["multiplier"] is None:
        needs = "levels off above that"
        if low is not None:
            needs += f", or at best needs {low:.3g} times as many"
    lines = [
        f"{a} reaches a loss of {pair['loss']:.4g} with {pair['flops']:.3g} FLOPs, and {b} {needs}"
        f"{_beyond(pair)}."
    ]
    if low is not None and low <= 1 and (high is None or high >= 1):
        lines.append("These runs cannot tell which needs fewer.")
    for each in pair["crossings"]:
        if each["low"] and each["high"]:
            certainty = f" [{each['low']:.2g} to {each['high']:.2g}]{_beyond(each)}."
        else:
            certainty = f"{_beyond(each)}, but within the noise they may not cross at all."
        lines.append(
            f"The fitted curves cross at {each['flops']:.2g} FLOPs{certainty} "
            f"Above that, the curve of {each['better_above']} is lower."
        )
    if not pair["crossings"]:
        lines.append(
            "The fitted curves do not cross between {:.2g} and {:.2g} FLOPs.".format(*pair["searched"])
        )
    return "\n".join(lines)


def _four_digits(number: float) -> str:
    return f"{number:,.0f}" if 1e3 <= number < 1e7 else f"{number:#.4g}"


def _estimate(fields: dict[str, Any], key: str, spell: Callable[[float], str] = _four_digits) -> str:
    numbers = fields[key], *fields["intervals"][key]
    value, low, high = ("infinity" if each is None else spell(each) for each in numbers)
    return value if len(set(numbers)) == 1 else f"{value} [{low} to {high}]"


def _beyond(fields: dict[str, Any]) -> str:
    return " (an extrapolation)" if fields["extrapolated"] else ""
