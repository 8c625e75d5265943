"""What an H100's kernels are assumed to sustain. Units are seconds, bytes and FLOPs.

The prices of the host and the links, which `ambilm plan` shares, are in `ambilm.studies.planning.costs`.
"""

from ambilm.studies.planning.costs import PRODUCT_SHARE

PEAK_FLOPS = 989e12
"""The data sheet's dense bf16 rate, which MFU is a share of."""
MEMORY_GIB = 79
NODE_RANKS = 8

PRODUCT_FLOPS = PRODUCT_SHARE * PEAK_FLOPS
MEMORY_BANDWIDTH = 2.6e12
KERNEL_FLOOR = 2.5e-6
"""Added to every kernel."""
LAUNCH = 9e-6
"""The least host time to queue a kernel. It counts only where there are far more than were measured."""
HOST_LEAD = 0.05
"""How far the host can run ahead of the device before the launch queue is full."""

FLEX_FLOPS_NARROW = 280e12
"""For heads of width 64."""
FLEX_FLOPS_WIDE = 380e12
SDPA_FLOPS = 250e12
MASKED_SDPA_FLOPS = 100e12
CAUSAL_SAVING = 1.7
ATTENTION_BACKWARD = 2.9
"""The backward pass's time, over the forward one's."""
