"""A command's flags, generated from the fields of a config class."""

import ast
import functools
import inspect
import textwrap
from collections.abc import Callable, Collection, Mapping
from inspect import Parameter
from itertools import pairwise
from types import NoneType, UnionType
from typing import TYPE_CHECKING, Annotated, Any, Literal, Union, get_args, get_origin

import typer
from typer import Argument, Option
from typer.core import TyperCommand

if TYPE_CHECKING:
    from ambilm.settings import Settings

READING, RUNNING = "Reading", "Running"
"""The panels of a command's help."""
ReadingOption = functools.partial(Option, rich_help_panel=READING)
RunningOption = functools.partial(Option, rich_help_panel=RUNNING)

Model = Annotated[
    str, Argument(metavar="MODEL", help="A run, a checkpoint, or a Hugging Face name or folder.")
]
Nproc = Annotated[int, RunningOption(help="Processes to start on this machine.")]
Json = Annotated[bool, RunningOption("--json", help="Print JSON.")]
Encoding = Annotated[
    str | None, ReadingOption(help="The encoding of every text file, such as cp1252.", show_default="Unicode")
]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]
"""For a command whose help has no panels."""
Precision = Literal["auto", "fp32", "bf16"]

_PANELS = {
    **dict.fromkeys(("text_field", "text_fields", "label_field", "tags", "split", "encoding"), READING),
    **dict.fromkeys(("name", "precision", "fast_paths", "batch_tokens"), RUNNING),
}


def with_flags(config_flags: Callable[[], list[Any]]) -> type[TyperCommand]:
    """A command class that adds `config_flags()`, from `flags_of`, to its function's own parameters.

    The function finds their values in `context.obj`, by key. They are made only when the command is used, so
    that `ambilm --help` imports neither pydantic nor the config.
    """

    class Command(TyperCommand):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs)
            self._own_params = vars(self).pop("params")  # which would hide the property

        @functools.cached_property
        def params(self) -> list[Any]:  # type: ignore[override]
            return [*config_flags(), *self._own_params]

        def invoke(self, ctx: Any) -> Any:
            keys = [flag.name for flag in self.params if flag not in self._own_params]
            ctx.obj = {key: value for key in keys if (value := ctx.params.pop(key)) is not None}
            return super().invoke(ctx)

    return Command


def flags_of(
    section: "type[Settings]",
    *,
    only: Collection[str] | None = None,
    unset: Collection[str] = (),
    panels: Mapping[str, str] | None = None,
) -> list[Any]:
    """A flag for each field, or for `only` some. The parsed values are still to be validated by `section`.

    A flag has its field's default, unless the command must be able to tell that it was left `unset`.
    """
    parameters = []
    for name, field in section.model_fields.items():
        if only is not None and name not in only:
            continue
        kind = _bare_type(field.annotation)
        default = None if field.is_required() else field.get_default(call_default_factory=True)
        shown = ",".join(map(str, default)) if isinstance(default, tuple | list) else default
        metavar = "PATH" if name in getattr(section, "input_files", ()) else None
        if get_origin(kind) in (tuple, list):
            metavar = "VALUE[,VALUE...]"
        if kind not in (bool, int, float, str) and get_origin(kind) is not Literal:
            kind, default = str, None  # pydantic converts the text
        if name in unset:
            default = None
        flag = f"--{name.replace('_', '-')}"
        option = Option(
            f"{flag}/--no-{flag[2:]}" if kind is bool and default is not False else flag,
            help=field.description or field_docstring(section, name),
            metavar=metavar,
            show_default=str(shown) if default is None and shown else True,
            rich_help_panel=(panels or {}).get(name, _PANELS.get(name)),
        )
        parameter = Parameter(name, Parameter.KEYWORD_ONLY, annotation=Annotated[kind, option])
        parameters.append(parameter if field.is_required() else parameter.replace(default=default))

    def command() -> None: ...

    vars(command)["__signature__"] = inspect.Signature(parameters)  # typer makes flags only of a signature
    return list(as_command(command).params)


def as_command(function: Callable[..., None], **options: Any) -> Any:
    """The command that typer makes of a function, with the `options` of `Typer.command`."""
    app = typer.Typer(add_completion=False)
    app.command(**options)(function)
    return typer.main.get_command(app)


def field_docstring(section: "type[Settings]", name: str) -> str:
    """The docstring under a field, on one line. If pydantic read these, every command would start slower."""
    owner = next(each for each in section.__mro__ if name in inspect.get_annotations(each))
    for statement, following in pairwise(_class_body(owner)):
        match statement, following:
            case ast.AnnAssign(target=ast.Name(id=found)), ast.Expr(ast.Constant(str(text))) if found == name:
                return " ".join(text.split())
    return ""


@functools.cache
def _class_body(cls: type) -> list[ast.AST]:
    try:
        [definition] = ast.parse(textwrap.dedent(inspect.getsource(cls))).body
    except OSError:  # a package that is installed without its source still works, with no help
        return []
    return list(ast.iter_child_nodes(definition))


def _bare_type(annotation: Any) -> Any:
    """`int` for `PositiveInt | None`, and so on."""
    origin, members = get_origin(annotation), [each for each in get_args(annotation) if each is not NoneType]
    if origin is Annotated or (origin in (Union, UnionType) and len(members) == 1):
        return _bare_type(members[0])
    return annotation
