"""Small functions that `torch.compile` turns into one or two kernels each, for any number of rows.

A compiled graph's result is never used until that graph has matched the plain function on the very inputs
that made torch compile it. The start-up probes make every graph that a job is expected to need. Should torch
compile another later, for inputs that it tells apart, that one is checked in the same way.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Generic, ParamSpec, TypeVar

import torch
from torch import Tensor, nn

from ambilm.errors import AmbilmError
from ambilm.io.progress import say
from ambilm.models.fast.comparison import Comparison, assert_close, compare_call
from ambilm.models.fast.paths import first_line

P = ParamSpec("P")
R = TypeVar("R")

PROBE_ROWS = {"cpu": 256, "cuda": 8192}
"""Inductor tunes a kernel for the first length that it sees, so a probe's must be like training's."""
INDUCTOR_OPTIONS: dict[str, Any] = {"deterministic": True}
"""Picking a reduction's kernel by timing would make the ranks, and a resumed run, round differently."""

_ALIGNMENT = 16  # bytes: a kernel loads this many at once, and a GPU traps an address that is no multiple
_may_fall_back = True  # for the whole process, since a GPU's backward pass runs in a thread of its own


@contextmanager
def without_fallback() -> Iterator[None]:
    """In this context a region that fails raises an error. Elsewhere it warns, and runs plainly."""
    global _may_fall_back
    before, _may_fall_back = _may_fall_back, False
    try:
        yield
    finally:
        _may_fall_back = before


def compile_region(function: Callable[P, R]) -> Callable[P, R]:
    # Each precision, width and gradient mode is a compilation, and torch's own limit is eight.
    torch.compiler.config.recompile_limit = max(torch.compiler.config.recompile_limit, 64)
    return torch.compile(function, dynamic=False, fullgraph=True, options=dict(INDUCTOR_OPTIONS))


def graphs_compiled() -> int:
    """Return how many graphs this process has compiled. torch has no public name for this count."""
    return int(torch._dynamo.utils.counters["stats"]["unique_graphs"])


def unsafe_view(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """Reshape without a copy, into a tensor that is not recorded as a view. Neither may change in place."""
    result: Tensor = torch.ops.aten._unsafe_view.default(tensor, shape)
    return result


class Region(Generic[P, R]):
    """A region is `function`, compiled.

    Its first `varying` arguments are [rows, ...] or None, and only `rows` may vary. It calls no collective
    and draws no random numbers, so the plain function can stand in for it, with other rounding.
    """

    def __init__(self, function: Callable[P, R], varying: int, comparison: Comparison = assert_close) -> None:
        self.function, self._varying, self._comparison = function, varying, comparison
        self.failure: str | None = None
        """Why it no longer runs compiled. torch keeps a faulty graph, so this is never reset."""

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        assert not kwargs, "a region takes its arguments by position"
        return self.call(args, self.function)

    def choose(self, compiled: bool) -> Callable[P, R]:
        return self if compiled else self.function

    def call(self, args: Sequence[Any], plain: Callable[..., R]) -> R:
        """Run the compiled function. `plain` takes the same arguments, and is its reference and fallback."""
        if len(args[0]) < 2:  # torch would compile again for each of these two lengths
            return plain(*args)
        if self.failure is None:
            inputs, graphs_before = self._inputs(args), graphs_compiled()
            try:
                result: R = self._compiled(*inputs)
            except (
                torch._dynamo.exc.TorchDynamoException,
                torch._dynamo.exc.FailOnRecompileLimitHit,
            ) as error:
                self._give_up(error)
            else:
                if graphs_compiled() == graphs_before or self._matches(inputs, plain):
                    return result
        if not _may_fall_back:
            raise AmbilmError(
                f"{self.failure}\nThat was the compiled {self.function.__name__}. "
                "If it fails again, set train.fast_paths=false."
            )
        return plain(*args)

    @functools.cached_property
    def _compiled(self) -> Callable[..., R]:
        return compile_region(self.function)

    def _inputs(self, args: Sequence[Any]) -> list[Any]:
        """Return the arguments in a form whose history cannot make torch choose another graph."""
        inputs, differentiating = list(args), torch.is_grad_enabled()
        for index, value in enumerate(args):
            if not isinstance(value, Tensor):
                continue
            if not differentiating and value.requires_grad:
                value = value.detach()  # validation and a recomputed layer's first pass then share a graph
            if value.data_ptr() % _ALIGNMENT:  # as behind a parameter of an odd size in DeepSpeed's buffer
                value = value.clone()
            elif value._base is not None or type(value) is nn.Parameter:
                # torch would tie the graph to the shape of a view's base, and to a parameter's being one.
                value = unsafe_view(value, value.shape)
            if index < self._varying:
                torch._dynamo.maybe_mark_dynamic(value, 0)
            inputs[index] = value
        return inputs

    def _matches(self, inputs: Sequence[Any], plain: Callable[..., R]) -> bool:
        graphs_before = graphs_compiled()
        try:
            compare_call(lambda *args: self._compiled(*self._inputs(args)), plain, inputs, self._comparison)
            if graphs_compiled() != graphs_before:
                raise RuntimeError("torch compiled another graph for its check")
        except Exception as error:  # the backward pass is compiled only now, and a compiler can fail any way
            self._give_up(error)
        return self.failure is None

    def _give_up(self, error: Exception) -> None:
        self.failure = first_line(error)
        if _may_fall_back:
            say(f"warning: {self.function.__name__} runs uncompiled from here on: {self.failure}")
