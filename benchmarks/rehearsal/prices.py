"""What an H100 and its links are assumed to sustain. Units are seconds, bytes and FLOPs."""

PEAK_FLOPS = 989e12
"""The data sheet's dense bf16 rate, which MFU is a share of."""
MEMORY_GIB = 79
NODE_RANKS = 8

PRODUCT_FLOPS = 680e12
MEMORY_BANDWIDTH = 2.6e12
KERNEL_FLOOR = 2.5e-6
"""Added to every kernel."""
LAUNCH = 9e-6
"""Host time to queue a kernel."""
HOST_LEAD = 0.05
"""How far the host can run ahead of the device before the launch queue is full."""

COLLECTIVE_FLOOR = 20e-6
LINK_IN_NODE = 450e9
LINK_BETWEEN_NODES = 350e9

FLEX_FLOPS_NARROW = 280e12
"""For heads of width 64."""
FLEX_FLOPS_WIDE = 380e12
FLEX_LAUNCH = 120e-6
SDPA_FLOPS = 250e12
MASKED_SDPA_FLOPS = 100e12
SDPA_LAUNCH = 25e-6
CAUSAL_SAVING = 1.7
ATTENTION_BACKWARD = 2.9
"""The backward pass's time, over the forward one's."""


def collective(size: int, ranks: int, passes: int) -> float:
    """A ring over a buffer of `size` bytes. An all-reduce takes two passes, and the others one."""
    link = LINK_IN_NODE if ranks <= NODE_RANKS else LINK_BETWEEN_NODES
    return COLLECTIVE_FLOOR + passes * size * (ranks - 1) / ranks / link
