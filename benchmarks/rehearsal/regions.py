"""Stands in for Inductor's code generation: a region is charged for the kernels that an H100 would get.

Dynamo traces it, and it is split into a forward and a backward graph, as in a real run. Inductor's GPU
scheduler, told of an H100, fuses each graph into kernels. Each kernel is charged for every buffer that it
reads or writes, those between kernels included.
"""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from functorch.compile import make_boxed_func, min_cut_rematerialization_partition
from torch import Tensor, fx
from torch._dynamo.backends.common import aot_autograd
from torch._inductor import config, scheduler
from torch._inductor.debug import DebugContext
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.fx_passes.post_grad import post_grad_passes, view_to_reshape
from torch._inductor.graph import GraphLowering
from torch._inductor.runtime.hints import DeviceProperties
from torch._inductor.virtualized import V
from torch.fx.passes.fake_tensor_prop import FakeTensorProp
from torch.utils._python_dispatch import _disable_current_modes

from ambilm.models.fast import regions
from rehearsal import prices
from rehearsal.recorder import Recorder
from rehearsal.timeline import timeline

# By a region's module. Any other is attention's.
_KINDS = {
    "softmax": "loss",
    "elementwise": "layers",
    "embedding": "layers",
}
_GPU = torch.device("cuda", 0)
_H100 = DeviceProperties("cuda", 0, 132, 90, 9, 65536, 2048, 1024, 32)


def install(recorder: Recorder) -> None:
    torch.compiler.config.recompile_limit = 64
    regions.compile_region = partial(priced, recorder)
    regions.compare_call = lambda *_: None  # there are no values to compare


def priced(recorder: Recorder, function: Callable[..., Any]) -> Callable[..., Any]:
    backend = aot_autograd(
        fw_compiler=partial(_charging, recorder, _KINDS.get(function.__module__.split(".")[-1], "attention")),
        partition_fn=partial(min_cut_rematerialization_partition, compiler="inductor"),
        decompositions=select_decomp_table(),
    )
    compiled = torch.compile(function, dynamic=False, fullgraph=True, backend=backend)

    def call(*args: Any) -> Any:
        with _disable_current_modes():  # dynamo does not trace under the recorder
            return compiled(*args)

    return call


def _charging(recorder: Recorder, kind: str, graph: fx.GraphModule, _inputs: Any) -> Any:
    examples = [node.meta["val"] for node in graph.graph.find_nodes(op="placeholder")]
    with _disable_current_modes():
        kernels = _traffic(graph, examples)
    # The traffic is that at the first length, and grows with the length as the inputs do.
    first = sum(_hint(each.numel()) for each in examples if isinstance(each, Tensor))

    def run(*inputs: Any) -> Any:
        with _disable_current_modes():
            outputs = graph(*inputs)
        recorder.allocated(outputs, "compiled region")
        moved = sum(kernels) * sum(each.numel() for each in inputs if isinstance(each, Tensor)) / first
        seconds = len(kernels) * prices.KERNEL_FLOOR + moved / prices.MEMORY_BANDWIDTH
        timeline.run(kind, seconds, len(kernels))
        return outputs

    return make_boxed_func(run)


def _hint(size: Any) -> int:
    return int(size.node.hint if isinstance(size, torch.SymInt) else size)


def _traffic(graph: fx.GraphModule, examples: list[Any]) -> list[int]:
    """The bytes that each of a graph's fused kernels reads and writes. `examples` are its fake inputs."""
    module = fx.GraphModule(graph, copy.deepcopy(graph.graph))
    for node in module.graph.nodes:
        node.args, node.kwargs = fx.node.map_aggregate(
            (node.args, node.kwargs), lambda x: _GPU if isinstance(x, torch.device) else x
        )
    mode = next(each.fake_mode for each in examples if isinstance(each, Tensor))
    with (
        torch.no_grad(),
        config.patch(regions.INDUCTOR_OPTIONS),
        patch.object(scheduler, "has_triton", lambda: True),
        patch.object(DeviceProperties, "create", lambda _: _H100),
        V.set_fake_mode(mode),
        DebugContext(),
    ):
        with mode:
            inputs = [
                torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=_GPU)
                if isinstance(x, Tensor)
                else x
                for x in examples
            ]
        view_to_reshape(module)
        FakeTensorProp(module, mode).propagate_dont_convert_inputs(*inputs)
        post_grad_passes(module, is_inference=False)
        lowering = GraphLowering(module, inputs, shape_env=mode.shape_env)
        with V.set_graph_handler(lowering):
            lowering.run(*inputs)
            moved = [
                node.get_read_write_buffers_sizes() for node in scheduler.Scheduler(lowering.operations).nodes
            ]
    return [each for each in moved if each]
