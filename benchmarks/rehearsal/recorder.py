"""Sees every operation on the meta device: charges the timeline for it, and follows the memory in use."""

import math
import sys
import weakref
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ambilm.studies.planning import costs
from rehearsal import prices
from rehearsal.timeline import timeline

# An operation's kind is that of the innermost caller whose "file:function" holds one of these.
_KINDS = {
    "models/heads/": "loss",
    "models/attention/": "attention",
    "models/batch.py": "batch",
    "gradients/accumulation.py": "accumulation",
    "engine.py:allreduce_gradients": "update",
    "engine.py:_take_model_step": "update",
}
_NO_KERNEL = {
    *("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"),
    *("_unsafe_view", "detach", "lift_fresh", "record_stream", "set_", "split_with_sizes", "unbind"),
}
_PRODUCTS = {"mm", "addmm", "addmm_", "bmm", "baddbmm", "baddbmm_"}
_ONLY_WRITE = {"zero_", "fill_", "zeros", "zeros_like", "new_zeros", "_foreach_zero_"}
_TENSORS_PER_LAUNCH = 36  # the fewest that one of torch's multi-tensor kernels takes


def size(tensor: Tensor) -> int:
    """In bytes. A broadcast dimension is read once."""
    lengths = (length for length, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)
    return math.prod(lengths) * tensor.element_size()


class Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.live = self.peak = 0
        self.peak_at = ""
        self._storages: dict[int, int] = {}
        self._collectives: dict[dist.Work, float] = {}  # when each that has not been waited for ends

    def waited(self, work: dist.Work, *_: Any) -> bool:
        """Takes the place of `Work.wait`, which torch also calls after a collective that is not async."""
        if work in self._collectives:
            timeline.wait(self._collectives.pop(work))
        return True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, op.__name__.partition(".")[0]
        inputs = _on_device((args, kwargs))
        if inputs and name in ("_local_scalar_dense", "item", "is_nonzero"):
            timeline.synchronise()
            return False if inputs[0].dtype == torch.bool else 1
        if inputs and name == "_to_copy" and kwargs.get("device") == torch.device("cpu"):
            if not kwargs.get("non_blocking"):
                timeline.synchronise()
            return torch.ones(inputs[0].shape, dtype=kwargs.get("dtype") or inputs[0].dtype)
        result = op(*args, **kwargs)
        if op.namespace == "c10d":
            if inputs:
                self._collective(name, args, inputs, result)
            return result
        outputs = _on_device(result)
        self.allocated(outputs, name)
        if timeline.pricing and (inputs or outputs) and not op.is_view and name not in _NO_KERNEL:
            _charge(op, name, args, kwargs, outputs)
        return result

    def allocated(self, results: Any, name: str) -> None:
        """Count the memory of the tensors among `results` until they are freed."""
        for tensor in _on_device(results):
            self._track(tensor.untyped_storage(), name)

    def _collective(self, name: str, args: Any, tensors: list[Tensor], result: Any) -> None:
        group = dist.ProcessGroup.unbox(_boxed(args))
        ranks = group.size()
        if ranks > 1:
            whole = max(sum(map(size, _on_device(argument))) for argument in args)
            members = dist.get_process_group_ranks(group)
            one_pass = costs.collective(whole, ranks, in_node=max(members) < prices.NODE_RANKS)
            end = timeline.collective(2 * one_pass if "allreduce" in name else one_pass)
            self._collectives[dist.Work.unbox(_boxed(result))] = end

    def _track(self, storage: torch.UntypedStorage, name: str) -> None:
        if id(storage) not in self._storages:
            self._storages[id(storage)] = storage.nbytes()
            self.live += storage.nbytes()
            weakref.finalize(storage, self._free, id(storage))
            if self.live > self.peak:
                self.peak, self.peak_at = self.live, f"{_kind()}: {name}"

    def _free(self, key: int) -> None:
        self.live -= self._storages.pop(key)


def _charge(op: Any, name: str, args: Any, kwargs: dict[str, Any], outputs: list[Tensor]) -> None:
    """A kernel reads each of its inputs and writes each of its outputs once, but for the cases below."""
    given = dict(zip((each.name for each in op._schema.arguments), args, strict=False)) | kwargs
    read = _on_device([given.get(each.name) for each in op._schema.arguments if not each.is_out])
    changed = _on_device([given.get(each.name) for each in op._schema.arguments if each.is_write])
    written = sum(map(size, {id(each): each for each in (*changed, *outputs)}.values()))
    moved, launches = sum(map(size, read)) + written, 1
    if name in _PRODUCTS:
        left, right = read[-2:]
        timeline.kernel("products", moved, flops=2 * left.numel() * right.shape[-1])
        return
    if name in _ONLY_WRITE:
        moved = written
    elif name in ("copy_", "_foreach_copy_"):
        moved -= written
    elif name in ("index_select", "embedding", "gather", "index"):  # only the rows that are picked
        moved = 2 * written + size(read[-1])
    elif name in ("scatter_add_", "index_put_"):
        moved = 3 * size(read[-1])
    elif name == "_fused_adamw_":  # reads a weight, its gradient and two moments, and writes three of them
        moved = 28 * sum(weights.numel() for weights in args[0])
    elif name == "native_layer_norm_backward":
        launches = 3
    if name.startswith(("_foreach_", "_fused_")):
        # Given several dtypes, torch falls back to a kernel a tensor.
        mixed = len({each.dtype for each in read if each.dim()}) > 1 and name != "_foreach_copy_"
        launches = math.ceil(len(args[0]) / (1 if mixed else _TENSORS_PER_LAUNCH))
    timeline.kernel(_kind(), moved, launches)


def _kind() -> str:
    frame: FrameType | None = sys._getframe()
    while frame:
        place = f"{frame.f_code.co_filename}:{frame.f_code.co_name}"
        if kind := next((kind for part, kind in _KINDS.items() if part in place), None):
            return kind
        frame = frame.f_back
    node = torch._C._current_autograd_node()
    return "accumulation" if node and "AccumulateGrad" in node.name() else "layers"


def _on_device(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor) and leaf.is_meta]


def _boxed(tree: Any) -> Any:
    """A collective's process group among its arguments, or its `Work` among its results."""
    return next(leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.ScriptObject))
