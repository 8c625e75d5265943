"""All that a layer does between its matrix products, as regions: biases, residuals, norms and activations.

Run plainly, each of those is a kernel of its own that reads and writes all the hidden states.
"""

import functools
from collections.abc import Callable

from torch import Tensor
from torch.nn import functional

from ambilm.models.config import GATED
from ambilm.models.fast.regions import Region, unsafe_view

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
    return _activate(_in_blocks(inner), bias, name)


def split_heads(mixed: Tensor, bias: Tensor | None, groups: int, width: int) -> tuple[Tensor, ...]:
    """Megatron's [slots, 1, groups × (queries, key, value)] -> three of [slots, heads, head `width`].

    Each comes out contiguous, which attention's kernels need, so the bias costs no pass of its own.
    """
    return _split_heads(_in_blocks(mixed), bias, groups, width)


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
    return unsafe_view(states, (-1, SLOT_BLOCK, states.shape[2]))


def _add_bias(blocks: Tensor, bias: Tensor | None) -> Tensor:
    """Broadcast in two steps, for the sake of the bias's gradient, which is a sum over all slots.

    Inductor then sums each block in the kernel that writes the gradient of `blocks`, and saves a pass.
    """
    return blocks if bias is None else (blocks + bias.float().expand(len(blocks), 1, -1)).to(blocks.dtype)


def _activate_blocks(inner: Tensor, bias: Tensor | None, name: str) -> Tensor:
    inner = _add_bias(inner, bias).flatten(0, 1)[:, None]
    if name in GATED:
        gate, value = inner.chunk(2, -1)
        return FUNCTIONS[name](gate) * value
    return FUNCTIONS[name](inner)


def _split_blocks(mixed: Tensor, bias: Tensor | None, groups: int, width: int) -> tuple[Tensor, ...]:
    heads = _add_bias(mixed, bias).flatten(0, 1).unflatten(1, (groups, -1, width))
    return tuple(part.flatten(1, 2).contiguous() for part in heads.split([heads.shape[2] - 2, 1, 1], 2))


add = Region(_add, varying=3)
add_then_normalise = Region(_add_then_normalise, varying=3)
_activate = Region(_activate_blocks, varying=1)
_split_heads = Region(_split_blocks, varying=1)
