"""All that a layer does between its matrix products, as regions: biases, residuals, norms and activations.

Run plainly, each of those is a kernel of its own that reads and writes all the hidden states.
"""

import functools
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from ambilm.models.config import GATED
from ambilm.models.fast.job import Job
from ambilm.models.fast.regions import PROBE_ROWS, Region, noise

SLOT_BLOCK = 64

FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
    "swiglu": functional.silu,  # the gate's
    "geglu": functional.gelu,
}


def normalise(hidden: Tensor, gain: Tensor, shift: Tensor | None, eps: float) -> Tensor:
    """LayerNorm, or without a `shift`, RMSNorm."""
    if shift is None:
        return functional.rms_norm(hidden, gain.shape, gain, eps)
    return functional.layer_norm(hidden, gain.shape, gain, shift, eps)


def activate(inner: Tensor, bias: Tensor | None, name: str) -> Tensor:
    """[slots, 1, inner width] -> the same. For a gated one the input is twice as wide: gates, then values."""
    return _activate(_in_blocks(inner), bias, name).view(len(inner), 1, -1)


def split_heads(mixed: Tensor, bias: Tensor | None, groups: int, width: int) -> tuple[Tensor, ...]:
    """Megatron's [slots, 1, groups × (queries, key, value)] -> three of [slots, 1, heads, head `width`].

    Each comes out contiguous, which attention's kernels need, so the bias costs no pass of its own.
    """
    parts = _split_heads(_in_blocks(mixed), bias, groups, width)
    return tuple(part.view(len(mixed), 1, -1, width) for part in parts)


def _add(branch: Tensor, residual: Tensor, keep: Tensor | None, bias: Tensor | None, rate: float) -> Tensor:
    """residual + dropout(branch + bias), all [slots, 1, width]. `keep` is the mask of dropout at `rate`."""
    if bias is not None:
        branch = branch + bias
    if keep is not None:
        branch = branch.where(keep, branch.new_zeros(())) * (1 / (1 - rate))
    return residual + branch


def _add_then_normalise(
    branch: Tensor,
    residual: Tensor,
    keep: Tensor | None,
    bias: Tensor | None,
    rate: float,
    post_norm: bool,
    gain: Tensor,
    shift: Tensor | None,
    eps: float,
) -> tuple[Tensor | None, Tensor]:
    """The sum, which a post-norm layer has no use for, and its norm."""
    total = _add(branch, residual, keep, bias, rate)
    return None if post_norm else total, normalise(total, gain, shift, eps)


def _in_blocks(states: Tensor) -> Tensor:
    """[slots, 1, width] -> [blocks, `SLOT_BLOCK`, width]. `Batch` pads the slots to whole blocks."""
    return states.view(-1, SLOT_BLOCK, states.shape[2])


def _add_bias(blocks: Tensor, bias: Tensor | None) -> Tensor:
    """Broadcast in two steps, for the sake of the bias's gradient, which is a sum over all slots.

    Inductor then sums each block in the kernel that writes the gradient of `blocks`, and saves a pass.
    """
    return blocks if bias is None else (blocks + bias.float().expand(len(blocks), 1, -1)).to(blocks.dtype)


def _activate_blocks(inner: Tensor, bias: Tensor | None, name: str) -> Tensor:
    inner = _add_bias(inner, bias)
    if name in GATED:
        gate, value = inner.chunk(2, -1)
        return FUNCTIONS[name](gate) * value
    return FUNCTIONS[name](inner)


def _split_blocks(mixed: Tensor, bias: Tensor | None, groups: int, width: int) -> tuple[Tensor, ...]:
    heads = _add_bias(mixed, bias).unflatten(2, (groups, -1, width))
    return tuple(part.flatten(2, 3).contiguous() for part in heads.split([heads.shape[3] - 2, 1, 1], 3))


add = Region(_add, varying=3)
add_then_normalise = Region(_add_then_normalise, varying=3)
_activate = Region(_activate_blocks, varying=1)
_split_heads = Region(_split_blocks, varying=1)


def compare_with_plain(job: Job) -> None:
    """Try each region that the job's layers call, at this rank's widths."""
    config, rows, seeds = job.spec.config, PROBE_ROWS[job.device.type], iter(range(2, 100))

    def states(width: int) -> Tensor:
        return noise((rows, 1, width), job.device, job.dtype, next(seeds))

    def vector(width: int, present: bool = True) -> Tensor | None:
        return nn.Parameter(noise((width,), job.device, job.dtype, next(seeds))) if present else None

    width, groups = config.width, config.kv_groups // job.tensor_size
    mixed = (config.heads // job.tensor_size + 2 * groups) * config.head_width
    _split_heads.compare(
        _in_blocks(states(mixed)), vector(mixed, "qkv" in config.biased), groups, config.head_width
    )
    inner = config.inner_width // job.tensor_size * (2 if config.gated else 1)
    _activate.compare(_in_blocks(states(inner)), vector(inner, "mlp" in config.biased), config.activation)

    post_norm = config.norm_placement == "post"
    gain, shift = vector(width), vector(width, config.norm == "layer")
    if shift is not None and not config.norm_bias:
        shift = torch.zeros_like(shift)
    norm = post_norm, gain, shift, config.norm_eps
    for rate in {config.dropout, 0.0}:  # validation has no dropout
        keep = torch.gt(states(width), -1) if rate else None
        for after_mlp in (False, True):
            bias = vector(width, ("mlp" if after_mlp else "output") in config.biased)
            inputs = states(width), states(width), keep, bias, rate
            if after_mlp and not post_norm:
                add.compare(*inputs)
            else:
                add_then_normalise.compare(*inputs, *norm)
