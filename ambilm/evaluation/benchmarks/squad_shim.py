"""A stand-in for a module that transformers has removed, and that lm-eval's tasks still import.

ReCoRD, CoQA, XQuAD and others import `transformers.data.metrics.squad_metrics` as they are loaded, and call
three of its functions. A test fails once either library makes this file unnecessary.
"""

import importlib.util
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

from ambilm.evaluation.benchmarks import squad

PACKAGE = "transformers.data.metrics"


@contextmanager
def squad_metrics_importable() -> Iterator[None]:
    """Tasks that are loaded meanwhile keep their reference to it. `sys.modules` is left as it was."""
    if importlib.util.find_spec(PACKAGE):
        yield
        return
    sys.modules[PACKAGE], sys.modules[f"{PACKAGE}.squad_metrics"] = ModuleType(PACKAGE), squad
    vars(sys.modules[PACKAGE])["squad_metrics"] = squad
    try:
        yield
    finally:
        del sys.modules[PACKAGE], sys.modules[f"{PACKAGE}.squad_metrics"]
