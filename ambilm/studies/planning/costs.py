"""What a training step is assumed to cost an H100, its links and its host, in seconds, bytes and FLOPs.

`plan` and `benchmarks/rehearse.py` both go by these. docs/results/rehearsal.md says where they come from.
"""

import math

from ambilm.models.config import LOGITS_PER_CHUNK

HOST_STEP = 0.061
"""The training thread's time for a step, as `benchmarks/host.py 125m hybpre --ranks 8` measures it."""
# That step is one micro-batch. By its profile, 12 layers take 70% of it and 8 chunks of the loss 10%.
_LAYER_SHARE, _CHUNK_SHARE, _UPDATE_SHARE = 0.7 / 12, 0.1 / 8, 0.2

PRODUCT_SHARE = 680 / 989
"""The share of a card's peak that large matrix products sustain."""

PUBLISHED_SHARES = (0.75, 0.96)
"""The least and the most of an estimated ceiling that published runs of the same shape have reached."""

_COLLECTIVE_FLOOR = 20e-6
_LINK_IN_NODE, _LINK_BETWEEN_NODES = 450e9, 350e9


def host_micro_batch(layers: float, logits: float, recompute: bool) -> float:
    """Return the host's time to queue a micro-batch's passes, which no layer's width or rows change."""
    layer_passes = 1.5 if recompute else 1  # the forward pass is taken as half of a layer's time
    chunks = math.ceil(logits / LOGITS_PER_CHUNK["cuda"])
    return HOST_STEP * (_LAYER_SHARE * layers * layer_passes + _CHUNK_SHARE * chunks)


def host_update() -> float:
    """Return the host's time for the update, and for all else that happens once a step."""
    return HOST_STEP * _UPDATE_SHARE


def collective(size: float, ranks: int, in_node: bool) -> float:
    """Return the time of one pass of a ring over `size` bytes. An all-reduce takes two passes."""
    if ranks == 1:
        return 0
    link = _LINK_IN_NODE if in_node else _LINK_BETWEEN_NODES
    return _COLLECTIVE_FLOOR + size * (ranks - 1) / ranks / link
