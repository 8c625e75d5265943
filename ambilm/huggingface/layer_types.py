"""Which layers have a sliding window: transformers' list of `layer_types`, and ambilm's two keys."""

from collections.abc import Sequence

from ambilm.huggingface.family import Unsupported
from ambilm.models.config import ModelConfig

FULL, SLIDING = "full_attention", "sliding_attention"


def layer_types(config: ModelConfig) -> list[str]:
    return [SLIDING if config.window_of(index) else FULL for index in range(config.layers)]


def read_layer_types(kinds: Sequence[str], window: int) -> dict[str, int]:
    """`window` and `global_every`. Global layers must be evenly spaced from the first, or absent."""
    if set(kinds) == {FULL}:
        return {}
    if set(kinds) == {SLIDING}:
        return {"window": window}
    every = [*kinds[1:], FULL].index(FULL) + 1
    if list(kinds) != [SLIDING if index % every else FULL for index in range(len(kinds))]:
        raise Unsupported("layer_types", kinds)
    return {"window": window, "global_every": every}
