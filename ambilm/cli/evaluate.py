"""`ambilm eval NAME`: a command for each evaluation, built in or from a user's package."""

import inspect
import json
from collections.abc import Iterator, Mapping
from typing import Any

import typer
from typer.core import TyperCommand, TyperGroup

import ambilm
from ambilm.cli.flags import Json, Model, Nproc, as_command, flags_of, with_flags
from ambilm.errors import UserError


class _Evaluations(TyperGroup):
    """Its commands are looked up in the registry when they are asked for."""

    def list_commands(self, ctx: Any) -> list[str]:
        from ambilm.evaluation.base import EVALUATIONS

        return EVALUATIONS.names()

    def get_command(self, ctx: Any, cmd_name: str) -> Any:
        from ambilm.evaluation.base import EVALUATIONS

        try:
            return _command(cmd_name, EVALUATIONS.get(cmd_name))
        except ValueError as error:
            return _unusable(cmd_name, str(error))


commands = typer.Typer()
_HELP = "Measure a model in ways that compare across objectives."
commands.add_typer(typer.Typer(cls=_Evaluations, no_args_is_help=True), name="eval", help=_HELP)


def _command(name: str, evaluation: "type[ambilm.Evaluation]") -> Any:
    def run(context: typer.Context, model: Model, nproc: Nproc = 1, as_json: Json = False) -> None:
        from ambilm.distributed.launch import is_main_rank

        result = ambilm.evaluate(model, evaluation.parse(context.obj, "these options"), nproc=nproc)
        if is_main_rank():
            print(json.dumps(result) if as_json else "\n".join(_report(result)))

    flags = with_flags(lambda: flags_of(evaluation))
    return as_command(run, name=name, cls=flags, help=inspect.cleandoc(evaluation.__doc__ or ""))


def _unusable(name: str, problem: str) -> TyperCommand:
    """For an unknown name or a broken plugin. It fails only when run, so the others are still listed."""

    def refuse() -> None:
        raise UserError(problem)

    anything = {"ignore_unknown_options": True, "allow_extra_args": True, "help_option_names": []}
    return TyperCommand(name, callback=refuse, help=f"Unusable: {problem}", context_settings=anything)


def _report(result: Mapping[str, Any]) -> Iterator[str]:
    from ambilm.evaluation.score_table import metric_lines
    from ambilm.inference.methods import KINDS
    from ambilm.records.result import TOLD, Result

    facts = [f"{result[unit]:,} {unit}" for unit in ("tokens", "items") if isinstance(result.get(unit), int)]
    if result["kind"] in KINDS:
        facts.append(f"by {KINDS[result['kind']]}")
    stored = Result.from_dict(result)
    facts += [TOLD[each] for each in stored.told]
    if stored.cut_to:
        facts.append(f"{result['truncated']:,} cut to {stored.cut_to} tokens")
    if result.get("trained_on"):
        facts.append(f"{result['trained_on']:,} of its documents found in the training data")
    if "trained_on_searched" in result:
        facts.append(f"about {result['trained_on_searched']:.1%} of it looked for in all the training data")
    yield f"{result['name']}: {', '.join(facts)}".removesuffix(": ")
    yield from metric_lines(stored.metrics, stored.item_scores, stored.stderr_by)
    if stored.why_no_verdict:
        yield f"No verdict can rest on this result, which {stored.why_no_verdict}."
