"""A command's flags, generated from the fields of a config class."""

import ast
import functools
import inspect
import textwrap
from collections.abc import Collection, Mapping
from itertools import pairwise
from types import NoneType, UnionType
from typing import TYPE_CHECKING, Annotated, Any, Literal, Union, get_args, get_origin

import typer
from typer import Argument, Option
from typer.core import TyperCommand

if TYPE_CHECKING:
    from ambilm.settings import Settings

READING, RUNNING = "Reading", "Running"

Model = Annotated[
    str, Argument(metavar="MODEL", help="A run, a checkpoint, or a Hugging Face name or folder.")
]
Nproc = Annotated[int, Option(help="Processes to start on this machine.", rich_help_panel=RUNNING)]
Json = Annotated[bool, Option("--json", help="Print JSON.", rich_help_panel=RUNNING)]

_PANELS = {
    **dict.fromkeys(("text_field", "text_fields", "label_field", "split", "encoding"), READING),
    **dict.fromkeys(("name", "precision", "batch_tokens"), RUNNING),
}


class ConfigCommand(TyperCommand):
    """A command with its function's own parameters, and the `config_flags` too.

    The function finds the values of those in `context.obj`, by key. They are made only when this command is
    used, so that `ambilm --help` imports neither pydantic nor the config.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._own_params = vars(self).pop("params")  # which would hide the property

    def config_flags(self) -> list[Any]:
        """What `flags_of` returns."""
        raise NotImplementedError

    @functools.cached_property
    def params(self) -> list[Any]:  # type: ignore[override]
        return [*self.config_flags(), *self._own_params]

    def invoke(self, ctx: Any) -> Any:
        values = {
            flag.name: ctx.params.pop(flag.name) for flag in self.params if flag not in self._own_params
        }
        ctx.obj = {key: value for key, value in values.items() if value is not None}
        return super().invoke(ctx)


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
        parameters.append(
            inspect.Parameter(
                name,
                inspect.Parameter.KEYWORD_ONLY,
                default=inspect.Parameter.empty if field.is_required() else default,
                annotation=Annotated[kind, option],
            )
        )

    def command() -> None: ...

    vars(command)["__signature__"] = inspect.Signature(parameters)  # typer makes flags only of a signature
    app = typer.Typer(add_completion=False)
    app.command()(command)
    return list(typer.main.get_command(app).params)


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
