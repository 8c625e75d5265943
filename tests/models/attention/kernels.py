"""What a GPU's kernels are documented to compute, in plain torch."""

import itertools

import numpy as np
import torch
from torch.nn.functional import scaled_dot_product_attention

from ambilm.models.attention import flex


def flex_attention(query, key, value, block_mask, enable_gqa, **_):
    slots = torch.arange(query.shape[2])
    listed = np.kron(block_mask.to_dense()[0, 0], np.ones((flex.BLOCK, flex.BLOCK))) > 0
    visible = block_mask.mask_mod(0, 0, slots[:, None], slots) & torch.from_numpy(listed)
    return scaled_dot_product_attention(query, key, value, visible, enable_gqa=enable_gqa)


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
