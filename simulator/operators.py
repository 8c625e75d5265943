"""The values of torch's operators on the simulated device.

Each operator first runs torch's real CUDA host code, which checks the call and lays out the results. The
kernel that it launches does nothing, so the CPU then computes the same thing in the same memory.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from simulator.stand_ins import STAND_INS

CPU = torch.device("cpu")

_UNINITIALISED = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_WITHOUT_A_KERNEL = {
    "_local_scalar_dense",
    "_pin_memory",
    "_unsafe_view",
    "is_pinned",
    "record_stream",
    "resize_",
    "set_",
}
_unfinished_sends: list[tuple[dist.Work, Any]] = []  # with their tensors, which gloo reads later


def install() -> None:
    """Give values to all that this process does from now on. A dispatch mode belongs to one thread."""
    from torch._inductor.constant_folding import ConstantFolder

    start = threading.Thread.start

    def start_with_values(thread: threading.Thread) -> None:
        thread.run = _with_values()(thread.run)
        start(thread)

    threading.Thread.start = start_with_values
    # Inductor works out a graph's constants on the device, and turns off all dispatch modes to do so.
    ConstantFolder.run = _with_values()(ConstantFolder.run)
    Values().__enter__()


@contextmanager
def _with_values() -> Iterator[None]:
    """Turn the mode on in this thread. Entering it would also set flags of the whole process."""
    torch._C._push_on_torch_dispatch_stack(Values())
    try:
        yield
    finally:
        torch._C._pop_torch_dispatch_stack(None)


class Values(TorchDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Without this, torch would compile nothing while the mode is on."""
        return True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        inputs = _leaves((*args, *kwargs.values()))
        gpu = _gpu_among(inputs)
        if gpu is None or types or not isinstance(op, torch._ops.OpOverload):
            return op(*args, **kwargs)
        if op.namespace == "c10d":
            return _collective(op, args, kwargs)
        name = op.__name__.partition(".")[0]
        is_view = op.is_view or torch.Tag.inplace_view in op.tags
        if is_view or name in _WITHOUT_A_KERNEL or op.namespace == "inductor":
            return op(*args, **kwargs)
        if name in _UNINITIALISED:
            return _poisoned(op(*args, **kwargs))

        host_args = _mapped(on_host, args)
        host_kwargs = {key: _mapped(on_host, value) for key, value in kwargs.items() if key != "pin_memory"}
        if _reads_values_on_the_host(op, name, inputs):
            # The host code would read what a kernel had counted, so it cannot run. Its wait is counted.
            torch.cuda.synchronize(gpu)
            values = op(*host_args, **host_kwargs)
            return args[0] if name.endswith("_") else _mapped(lambda x: _on_gpu(x, gpu), values)
        with _drawing_for(op, kwargs, gpu):
            result = op(*args, **kwargs)
            values = STAND_INS.get(name, op)(*host_args, **host_kwargs)
        _fill(result, values, inputs)
        return result


def on_host(value: Any) -> Any:
    """Return a tensor on the device as a CPU tensor in the same memory, and anything else to match."""
    if isinstance(value, torch.device):
        return CPU
    if isinstance(value, torch.Generator):
        return None  # `_drawing_for` seeds the CPU's own
    if not (isinstance(value, Tensor) and value.is_cuda):
        return value
    memory = value.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), CPU, memory.nbytes())
    tensor = torch.empty(0, dtype=value.dtype, device=CPU)
    return tensor.set_(storage, value.storage_offset(), value.shape, value.stride())


def _leaves(value: Any) -> list[Any]:
    """Flatten nested lists and tuples. torch's own `tree_leaves` takes longer than most operators do."""
    if not isinstance(value, list | tuple):
        return [value]
    return [leaf for each in value for leaf in _leaves(each)]


def _mapped(function: Callable[[Any], Any], value: Any) -> Any:
    if not isinstance(value, list | tuple):
        return function(value)
    results = [_mapped(function, each) for each in value]
    return results if isinstance(value, list) else tuple(results)


def _on_gpu(value: Any, gpu: torch.device) -> Any:
    if not isinstance(value, Tensor):
        return value
    result = torch.empty_like(value, device=gpu)
    on_host(result).copy_(value)
    return result


def _gpu_among(inputs: list[Any]) -> torch.device | None:
    for value in inputs:
        device = value.device if isinstance(value, Tensor) else value
        if isinstance(device, torch.device) and device.type == "cuda":
            return device
    return None


def _poisoned(tensor: Tensor) -> Tensor:
    """Fill new memory with NaN, so that reading it before writing it shows."""
    if tensor.is_cuda:
        on_host(tensor).untyped_storage().fill_(255)
    return tensor


def _reads_values_on_the_host(op: Any, name: str, inputs: list[Any]) -> bool:
    if "index_put" in name and _is_masked_fill(*inputs[1:]):
        return False
    if name.startswith("index"):  # only a mask makes the result's size depend on values
        return any(isinstance(index, Tensor) and index.dtype == torch.bool for index in inputs[1:])
    return torch.Tag.data_dependent_output in op.tags or torch.Tag.dynamic_output_shape in op.tags


def _is_masked_fill(*arguments: Any) -> bool:
    """torch turns `x[mask] = number` into a fill, which counts nothing."""
    tensors = [each for each in arguments if isinstance(each, Tensor)]
    return len(tensors) == 2 and tensors[1].is_cpu and tensors[1].numel() == 1


@contextmanager
def _drawing_for(op: Any, kwargs: dict[str, Any], gpu: torch.device) -> Iterator[None]:
    """Make the CPU's random numbers a function of the GPU generator's state, as a kernel's are."""
    if torch.Tag.nondeterministic_seeded not in op.tags:
        yield
        return
    generator = kwargs.get("generator") or torch.cuda.default_generators[gpu.index or 0]
    before = torch.get_rng_state()
    torch.default_generator.manual_seed(hash((generator.initial_seed(), generator.get_offset())) % 2**32)
    try:
        yield
    finally:
        torch.set_rng_state(before)


def _fill(result: Any, values: Any, inputs: list[Any]) -> None:
    """Copy the CPU's values into new results. The CPU has changed in place whatever was an input."""
    given = {id(each) for each in inputs}
    for tensor, value in zip(_leaves(result), _leaves(values), strict=False):
        if isinstance(tensor, Tensor) and id(tensor) not in given and value is not None and tensor.numel():
            on_host(tensor).copy_(value.reshape(tensor.shape) if value.numel() == tensor.numel() else value)


def _collective(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """ProcessGroupNCCL checks the call, and then the group's gloo half moves the numbers."""
    result = op(*args, **kwargs)
    work = dist.Work.unbox(_leaves(op(*_mapped(on_host, args), **kwargs))[-1])
    if op.__name__.startswith("send"):  # waiting here could block two ranks that both send first
        _unfinished_sends.append((work, args))
    else:
        work.wait()
    return result
