"""Triton's interpreter, with what it lacks for Inductor's kernels: bf16, libdevice and quick reductions.

It also checks every address that a kernel loads from or stores to.
"""

import itertools
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import cache, partial
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import triton.language as tl
from torch._inductor.runtime.triton_helpers import libdevice
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, ReduceOps, TensorHandle
from triton.runtime.jit import JITFunction

_IN_NUMPY = ("exp", "exp2", "log", "log2", "sin", "cos", "tanh", "sqrt", "isnan", "isinf")
_LIBDEVICE: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in _IN_NUMPY},
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "pow": np.power,
    "erf": lambda x: torch.from_numpy(np.array(x)).erf().numpy(),
    "fma": lambda a, b, c: a * b + c,
}


def run_kernel(kernel: JITFunction, arguments: dict[str, Any], grid: Sequence[int]) -> None:
    """Run each program of the grid in turn, on the tensors' own memory."""
    storages = [each.untyped_storage() for each in arguments.values() if isinstance(each, torch.Tensor)]
    bounds = [(storage.data_ptr(), storage.data_ptr() + storage.nbytes()) for storage in storages]
    with ExitStack() as stack, np.errstate(all="ignore"):
        for function in (kernel.fn, tl.standard.cdiv.fn):  # each has its own names for the language
            stack.callback(interpreter._patch_lang(function).restore)
        for owner, name, replacement in _replacements(bounds):
            stack.enter_context(patch.object(owner, name, replacement))
        values = {}
        for parameter in kernel.params:
            value = arguments[parameter.name]
            values[parameter.name] = value if parameter.is_constexpr else interpreter._implicit_cvt(value)
        interpreter.interpreter_builder.set_grid_dim(*grid)
        for index in itertools.product(*map(range, grid)):
            interpreter.interpreter_builder.set_grid_idx(*index)
            kernel(**values)


def _replacements(bounds: list[tuple[int, int]]) -> list[tuple[Any, str, Any]]:
    load, store = InterpreterBuilder.create_masked_load, InterpreterBuilder.create_masked_store
    return [
        (JITFunction, "__call__", lambda jit, *args, **kwargs: _rewritten(jit.fn)(*args, **kwargs)),
        (tl.tensor, "__index__", lambda tensor: int(tensor.handle.data.item())),
        (InterpreterBuilder, "cast_impl", _cast),
        (InterpreterBuilder, "create_fp_to_fp", _cast),
        (InterpreterBuilder, "create_dot", _dot),
        (InterpreterBuilder, "create_masked_load", _within(bounds, load, mask_at=0)),
        (InterpreterBuilder, "create_masked_store", _within(bounds, store, mask_at=1)),
        (ReduceOps, "generic_reduce", _reduce_by_halves),
        *((libdevice, name, partial(_apply, function)) for name, function in _LIBDEVICE.items()),
    ]


@cache
def _rewritten(function: Callable[..., Any]) -> Callable[..., Any]:
    return interpreter.InterpretedFunction(function).rewrite()


def _numbers(handle: TensorHandle) -> np.ndarray:
    """The interpreter holds bf16 as its 16 bits, which are the upper half of the same number in fp32."""
    if handle.dtype.scalar == tl.bfloat16:
        return (handle.data.astype(np.uint32) << 16).view(np.float32)
    return handle.data


def _cast(_builder: Any, handle: TensorHandle, dtype: Any, *_rounding: Any) -> TensorHandle:
    if dtype.scalar != tl.bfloat16:
        return TensorHandle(_numbers(handle).astype(interpreter._get_np_dtype(dtype)), dtype.scalar)
    bits = _numbers(handle).astype(np.float32).view(np.uint32)
    to_nearest_even = 0x7FFF + (bits >> 16 & 1)
    return TensorHandle(((bits + to_nearest_even) >> 16).astype(np.uint16), tl.bfloat16)


def _dot(_builder: Any, a: TensorHandle, b: TensorHandle, total: TensorHandle, *_: Any) -> TensorHandle:
    return TensorHandle(_numbers(a) @ _numbers(b) + total.data, total.dtype.scalar)


def _reduce_by_halves(reduction: ReduceOps, inputs: Sequence[Any]) -> list[Any]:
    """Combine whole halves at once, where the interpreter would combine one element at a time."""
    inputs, axis = reduction.unravel(inputs, reduction.axis)
    arrays, dtypes = [each.handle.data for each in inputs], [each.dtype for each in inputs]
    while arrays[0].shape[axis] > 1:
        firsts, seconds = zip(*(np.split(array, 2, axis) for array in arrays), strict=True)
        combined = reduction.combine_fn(*map(reduction.to_tensor, firsts + seconds, dtypes * 2))
        arrays = [each.handle.data for each in (combined if isinstance(combined, tuple) else [combined])]
    if not reduction.keep_dims:
        arrays = [array.squeeze(axis)[()] for array in arrays]
    return list(map(reduction.to_tensor, arrays, dtypes))


def _apply(function: Callable[..., Any], *args: Any) -> Any:
    """Call a numpy function on Triton's tensors or scalars."""
    tensors = [interpreter.interpreter_semantic.to_tensor(each) for each in args]
    result = function(*(each.handle.data for each in tensors))
    largest = max(tensors, key=lambda each: len(each.shape))
    dtype = tl.int1 if result.dtype == bool else largest.dtype
    return ReduceOps.to_tensor(None, result if largest.shape else result[0], dtype)


def _within(bounds: list[tuple[int, int]], access: Callable[..., Any], mask_at: int) -> Callable[..., Any]:
    """Wrap a load or a store, whose argument number `mask_at` after the pointers is its mask."""

    def checked(builder: Any, pointers: TensorHandle, *rest: Any) -> Any:
        used = pointers.data[np.broadcast_to(rest[mask_at].data, pointers.data.shape)]
        if used.size:
            least, greatest = used.min(), used.max()
            if not any(start <= least and greatest < stop for start, stop in bounds):
                raise IndexError("a kernel reaches outside the tensors that it was given")
        return access(builder, pointers, *rest)

    return checked
