from typing import Any

import torch
from torch import Tensor


def mla_decode(
    q: Tensor,
    kv_cache: Tensor,
    block_table: Tensor,
    cache_seqlens: Tensor,
    *,
    scale: float,
    head_dim_v: int = 512,
    causal: bool = True,
    return_lse: bool = False,
) -> Any:
    """See `torchweld.mla_decode`. One sequence at a time."""
    batch, queries, heads, _ = q.shape
    out = q.new_empty(batch, queries, heads, head_dim_v)
    lse = q.new_empty(batch, heads, queries, dtype=torch.promote_types(q.dtype, torch.float32))
    for sequence, length in enumerate(cache_seqlens.tolist()):
        tokens = torch.arange(length, device=q.device)
        keys = kv_cache[block_table[sequence, tokens // kv_cache.shape[1]], tokens % kv_cache.shape[1]]
        scores = (q[sequence] @ keys.T).to(lse.dtype) * scale
        if causal:
            positions = torch.arange(length - queries, length, device=q.device)
            scores = scores.masked_fill(tokens > positions[:, None, None], -torch.inf)
        lse[sequence] = scores.logsumexp(-1).T
        weights = scores.softmax(-1).masked_fill(scores.isneginf(), 0)
        out[sequence] = weights.to(q.dtype) @ keys[:, :head_dim_v]
    return (out, lse) if return_lse else out
