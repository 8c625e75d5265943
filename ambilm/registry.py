"""Classes by name. Objectives, optimizers, evaluations, heads and model families are all found this way.

A built-in class is one file in its package, under `@REGISTRY.register("name")`: nothing else lists it. Every
module of that package is imported when a name is first looked up, also on login nodes, so they must leave
torch and other slow imports to their functions.
"""

import importlib
import os
import pkgutil
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property
from importlib.metadata import EntryPoints, entry_points
from inspect import isabstract
from typing import Any, Generic, TypeVar

from ambilm.errors import suggest

Base = TypeVar("Base")
Registered = TypeVar("Registered", bound=type)

TRUST = "AMBILM_TRUST"
"""The variable that lists, with commas, the modules that a stored run may have imported."""
_may_import = ContextVar("may_import", default=True)


class Registry(Generic[Base]):
    """The subclasses of `base` that the modules under `package` register.

    With a `plugin_group`, users can add their own: as an entry point in that group, or named in full as
    `module:Class`. A name that cannot be used raises `ValueError`, which pydantic reports under its key.
    """

    def __init__(self, noun: str, base: Any, package: str, plugin_group: str | None = None) -> None:
        self._noun, self._base, self._package, self._plugin_group = noun, base, package, plugin_group
        self._registered: dict[str, type[Base]] = {}

    def register(self, *names: str) -> Callable[[Registered], Registered]:
        def add(cls: Registered) -> Registered:
            if taken := self._registered.keys() & names:
                raise TypeError(f"there is already a {self._noun} called '{min(taken)}'")
            self._registered |= dict.fromkeys(names, cls)
            return cls

        return add

    @cached_property
    def built_in(self) -> Mapping[str, type[Base]]:
        """In the order of their modules' names, whichever was imported first."""
        path = importlib.import_module(self._package).__path__
        for module in pkgutil.walk_packages(path, f"{self._package}."):
            importlib.import_module(module.name)
        return dict(sorted(self._registered.items(), key=lambda entry: entry[1].__module__))

    def names(self) -> list[str]:
        """The built-in ones, then those that installed packages register."""
        return [*self.built_in, *sorted(self._plugins().names - self.built_in.keys())]

    def get(self, name: str) -> type[Base]:
        if name in self.built_in:
            return self.built_in[name]
        if self._plugin_group and ":" in name:
            return self._load(name, _may_import.get())
        if name in (plugins := self._plugins()).names:
            return self._load(plugins[name].value, may_import=True)
        raise ValueError(f"unknown {self._noun} '{name}'. {suggest(name, self.names())}")

    def _plugins(self) -> EntryPoints:
        return entry_points(group=self._plugin_group) if self._plugin_group else EntryPoints()

    def _load(self, path: str, may_import: bool) -> type[Base]:
        module_name, _, class_name = (part.strip() for part in path.partition(":"))
        trusted = module_name in sys.modules or module_name in os.environ.get(TRUST, "").split(",")
        if not (may_import or trusted):
            raise ValueError(
                f"This run names '{path}', and importing that would run its code. If you trust it, "
                f"set {TRUST}={module_name} in the environment, or in Python import {module_name} first."
            )
        try:
            module = importlib.import_module(module_name)
        except Exception as error:  # whatever a user's module raises, a SyntaxError included
            raise ValueError(
                f"cannot import '{module_name}' ({error}). Install it, or add its folder to PYTHONPATH."
            ) from None
        found = getattr(module, "__dict__", {}).get(class_name)  # getattr could make a lazy module import
        if not (isinstance(found, type) and issubclass(found, self._base)):
            raise ValueError(f"{module_name} has no subclass of {self._base.__name__} called '{class_name}'.")
        if isabstract(found):
            missing = sorted(vars(found)["__abstractmethods__"])
            raise ValueError(f"{path} must implement {', '.join(missing)}().")
        return found


@contextmanager
def untrusted() -> Iterator[None]:
    """For reading what a stranger may have written: `module:Class` works only if imported or in `TRUST`."""
    previous = _may_import.set(False)
    try:
        yield
    finally:
        _may_import.reset(previous)
