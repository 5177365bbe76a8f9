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
    backend: str = "auto",
) -> Any:
    """Attention of a few new queries over a paged cache of latents, which all heads share. It has no gradient.

    Args:
        q: ``[B, Sq, H, D]``, with the keys' up-projection already absorbed.
        kv_cache: ``[pages, page_size, D]``. A row is a key, and its first ``head_dim_v`` numbers are the value.
        block_table: ``[B, max_pages]``, each sequence's pages in order. Entries past its length are not read.
        cache_seqlens: ``[B]``, counting the queries' own tokens.
        scale: Of the scores. Models use that of their unabsorbed heads, not ``D ** -0.5``.
        head_dim_v: The size of a value.
        causal: The last query sees the whole sequence, and each earlier one a token less. Otherwise all see all.
        return_lse: Also return each softmax's log-sum-exp, ``[B, H, Sq]`` in float32.
        backend: ``"auto"``, or a backend that must run the call or raise.

    Returns:
        ``out [B, Sq, H, head_dim_v]``, or ``(out, lse)``. A query that sees no key gives 0 and ``-inf``.
    """
    out, lse = torch.ops.torchweld.mla_decode.default(
        q,
        kv_cache,
        block_table,
        cache_seqlens,
        scale=scale,
        head_dim_v=head_dim_v,
        causal=causal,
        return_lse=return_lse,
        backend=backend,
    )
    return (out, lse) if return_lse else out
