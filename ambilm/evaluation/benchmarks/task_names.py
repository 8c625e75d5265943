"""Checking the names of lm-eval's tasks without importing it, and so without importing torch."""

import functools
import importlib.util
import re
from collections.abc import Iterable
from pathlib import Path

from ambilm.errors import UserError, suggest

_DECLARED = re.compile(
    r"""^\s*(?:-\s+)?(?:["']?(?:task|group|tag)["']?:\s*)?["']?([\w.+-]+)["']?\s*$""", re.M
)


def is_task_file(name: str) -> bool:
    return name.endswith((".yaml", ".yml"))


def lm_eval_is_installed() -> bool:
    return importlib.util.find_spec("lm_eval") is not None


def check_task_names(names: Iterable[str]) -> None:
    """Refuse a missing task file, and a name that none of lm-eval's files has."""
    for name in names:
        if is_task_file(name):
            if not Path(name).expanduser().is_file():
                raise UserError(f"There is no task file {name}.")
        elif lm_eval_is_installed() and name not in _known_names():
            near = suggest(name, _known_names())
            raise UserError(
                f"lm-eval has no task '{name}'. {near if len(near) < 200 else 'See `lm-eval ls tasks`.'}"
            )


@functools.cache
def _known_names() -> set[str]:
    spec = importlib.util.find_spec("lm_eval")
    assert spec and spec.origin
    files = (path for path in Path(spec.origin).with_name("tasks").rglob("*yaml") if path.is_file())
    return {name for file in files for name in _DECLARED.findall(file.read_text(encoding="utf-8"))}
