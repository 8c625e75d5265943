"""What a GPU's kernels are documented to compute, in plain torch."""

import itertools

import torch
from torch.nn.functional import scaled_dot_product_attention

from ambilm.models.attention import flex
from ambilm.models.attention.sdpa import sdpa
from ambilm.models.fast.regions import Region


def block_mask(example, device, window=None):
    return flex.block_mask(*flex.mask_tensors(example, device, window))


def flex_attention(query, key, value, block_mask, **_):
    slots = torch.arange(query.shape[2], device=query.device)
    blocks = slots // flex.BLOCK
    listed = block_mask.to_dense()[0, 0][blocks[:, None], blocks] > 0
    visible = block_mask.mask_mod(0, 0, slots[:, None], slots) & listed
    return sdpa(query, key, value, visible, 0.0)


def in_place_of_flex_attention(setattr, kernel=flex_attention):
    """Have the uncompiled `kernel` attend. `setattr` is monkeypatch's, or the builtin within a rank."""
    region = Region(flex._KERNEL.function, varying=3)
    region._compiled = region.function
    setattr(flex, "_KERNEL", region)
    setattr(flex, "flex_attention", kernel)


def flash(query, key, value, query_edges, key_edges, most_queries, most_keys, dropout, causal):
    assert query_edges.dtype == key_edges.dtype == torch.int32
    assert (query_edges[-1], key_edges[-1]) == (len(query), len(key))
    results = []
    for queries, keys in zip(*map(itertools.pairwise, (query_edges, key_edges)), strict=True):
        q, k, v = query[slice(*queries)], key[slice(*keys)], value[slice(*keys)]
        assert 0 < len(q) <= most_queries and 0 < len(k) <= most_keys
        mask = torch.ones(len(q), len(k), dtype=torch.bool).tril(len(k) - len(q)) if causal else None
        heads_first = (x.transpose(0, 1) for x in (q, k, v))
        results.append(scaled_dot_product_attention(*heads_first, mask, dropout, enable_gqa=True))
    return torch.cat(results, 1).transpose(0, 1)
