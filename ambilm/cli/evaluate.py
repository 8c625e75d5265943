"""`ambilm eval perplexity`, `infill` and `zeroshot`."""

import json
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeVar

import typer
from typer import Argument, Option

from ambilm.errors import AmbilmError

if TYPE_CHECKING:
    from ambilm.evaluation.config import EvaluationConfig

commands = typer.Typer()
evaluations = typer.Typer(
    help="Measure a model in ways that compare across objectives.", no_args_is_help=True
)
commands.add_typer(evaluations, name="eval")

Config = TypeVar("Config", bound="EvaluationConfig")

_READING = "Reading"
_RUNNING = "Running"

Model = Annotated[
    str, Argument(metavar="MODEL", help="A run, a checkpoint, or a Hugging Face name or folder.")
]
Documents = Annotated[
    str | None,
    Option(
        metavar="PATH",
        help="A prepared corpus (its held-out split) or raw text.",
        show_default="the run's corpus",
    ),
]
RBidir = Annotated[
    str | None, Option(metavar="R[,R...]", help="The share of the given text that is read bidirectionally.")
]
Kind = Annotated[
    Literal["exact", "bound", "pseudo"] | None,
    Option(help="The kind of score.", show_default="the best it has"),
]
Samples = Annotated[int, Option(help="Draws of masks for a diffusion model's bound.")]
Window = Annotated[int | None, Option(help="The most tokens read together.", show_default="as in training")]
Limit = Annotated[int | None, Option(help="Use only the first so many documents or questions.")]
Seed = Annotated[int, Option(help="Decides every draw.")]
Name = Annotated[str | None, Option(help="What the result is stored under.", rich_help_panel=_RUNNING)]
TextField = Annotated[
    str | None, Option(help="The key or column that holds the text.", rich_help_panel=_READING)
]
Split = Annotated[
    Literal["file", "line", "paragraph"] | None,
    Option(help="What one document is in plain text.", show_default="file", rich_help_panel=_READING),
]
Encoding = Annotated[
    str | None, Option(help="The encoding of files that are not Unicode.", rich_help_panel=_READING)
]
Precision = Annotated[
    Literal["auto", "fp32", "bf16"],
    Option(help="bf16 is faster and less repeatable.", rich_help_panel=_RUNNING),
]
BatchTokens = Annotated[int, Option(help="The most slots in one forward pass.", rich_help_panel=_RUNNING)]
Nproc = Annotated[int, Option(help="Processes to start on this machine.", rich_help_panel=_RUNNING)]
Json = Annotated[bool, Option("--json", help="Print JSON.", rich_help_panel=_RUNNING)]


@evaluations.command()
def perplexity(
    context: typer.Context,
    model: Model,
    data: Documents = None,
    suffix: Annotated[
        float | None, Option(help="Score only this last share of each document, as in 0.2.")
    ] = None,
    r_bidir: RBidir = None,
    stream: Annotated[
        bool, Option("--stream", help="WikiText's protocol: one text, cut into windows.")
    ] = False,
    window: Window = None,
    stride: Annotated[
        int | None,
        Option(help="How far a window moves on.", show_default="half a window; in a stream, a whole one"),
    ] = None,
    kind: Kind = None,
    samples: Samples = 16,
    limit: Limit = None,
    seed: Seed = 0,
    text_field: TextField = None,
    split: Split = None,
    encoding: Encoding = None,
    name: Name = None,
    precision: Precision = "fp32",
    batch_tokens: BatchTokens = 4096,
    nproc: Nproc = 1,
    as_json: Json = False,
) -> None:
    """Perplexity and bits per byte, of whole documents or of their suffixes."""
    from ambilm.evaluation.config import PerplexityConfig

    config = _settings(PerplexityConfig, context)
    from ambilm.evaluation.perplexity import perplexity

    _report(lambda: perplexity(model, config, nproc=nproc), as_json)


@evaluations.command()
def infill(
    context: typer.Context,
    model: Model,
    data: Documents = None,
    scoring: Annotated[
        Literal["direct", "full"],
        Option(help="Ask for the token, or score the text with each candidate in it."),
    ] = "direct",
    candidates: Annotated[
        str | None,
        Option(metavar="MODEL", help="The masked model that proposes.", show_default="the model itself"),
    ] = None,
    top_k: Annotated[int, Option(help="How many candidates are scored.")] = 32,
    r_bidir: RBidir = None,
    gaps: Annotated[int, Option(help="Tokens to hide in each document, one at a time.")] = 1,
    window: Window = None,
    limit: Limit = None,
    seed: Seed = 0,
    text_field: TextField = None,
    split: Split = None,
    encoding: Encoding = None,
    name: Name = None,
    precision: Precision = "fp32",
    batch_tokens: BatchTokens = 4096,
    nproc: Nproc = 1,
    as_json: Json = False,
) -> None:
    """How often a hidden token is restored."""
    from ambilm.evaluation.config import InfillConfig

    config = _settings(InfillConfig, context)
    from ambilm.evaluation.infill import infill

    _report(lambda: infill(model, config, nproc=nproc), as_json)


@evaluations.command()
def zeroshot(
    context: typer.Context,
    model: Model,
    data: Annotated[
        str | None, Option(metavar="PATH", help="A local multiple-choice file, instead of tasks.")
    ] = None,
    tasks: Annotated[
        str | None,
        Option(
            metavar="NAME[,NAME...]", help="lm-eval's tasks, or YAML files.", show_default="the paper's six"
        ),
    ] = None,
    shots: Annotated[int, Option(help="Solved examples before each question.")] = 0,
    shots_from: Annotated[
        str | None,
        Option(metavar="PATH", help="The file of solved examples.", show_default="the rest of --data"),
    ] = None,
    r_bidir: RBidir = None,
    kind: Kind = None,
    samples: Samples = 16,
    limit: Limit = None,
    seed: Seed = 0,
    name: Name = None,
    precision: Precision = "fp32",
    batch_tokens: BatchTokens = 4096,
    nproc: Nproc = 1,
    as_json: Json = False,
) -> None:
    """Zero-shot and few-shot accuracy."""
    from ambilm.evaluation.config import ZeroshotConfig

    config = _settings(ZeroshotConfig, context)
    from ambilm.evaluation.zeroshot.zeroshot import zeroshot

    _report(lambda: zeroshot(model, config, nproc=nproc), as_json)


def _settings(kind: type[Config], context: typer.Context) -> Config:
    """Each flag is the field of its name."""
    given = context.params
    return kind.parse(
        {key: given[key] for key in kind.model_fields if given[key] is not None}, "these options"
    )


def _report(evaluate: Callable[[], dict[str, Any]], as_json: bool) -> None:
    """Every rank comes to the same result or refusal, and the first one prints it."""
    from ambilm.distributed.launch import is_main_rank
    from ambilm.inference.methods import KINDS

    is_main = is_main_rank()
    try:
        result = evaluate()
    except AmbilmError as error:
        error.told = not is_main
        raise
    if not is_main:
        return
    if as_json:
        print(json.dumps(result))
        return
    count = f"{result['tokens']:,} tokens" if "tokens" in result else f"{result['items']:,} items"
    print(f"{result['name']}: {count}" + (f", by {KINDS[result['kind']]}" if result["kind"] in KINDS else ""))
    metrics = result["metrics"]
    for name, value in metrics.items():
        if not name.endswith("_stderr"):
            spread = f" ± {metrics[f'{name}_stderr']:.4f}" if f"{name}_stderr" in metrics else ""
            print(f"  {name:{max(map(len, metrics))}}{value:12.4f}{spread}")
