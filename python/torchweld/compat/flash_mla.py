"""Stands in for ``flash_mla``'s dense decoding, at any page size."""

from typing import Any

import torch
from torch import Tensor

from torchweld._ops.mla_decode import mla_decode
from torchweld.compat._common import refuse

__all__ = ["FlashMLASchedMeta", "flash_mla_with_kvcache", "get_mla_metadata"]


class FlashMLASchedMeta:
    """Empty, since each call plans its own work on the device."""


def get_mla_metadata(*args: Any, **kwargs: Any) -> tuple[FlashMLASchedMeta, None]:
    return FlashMLASchedMeta(), None


def flash_mla_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor,
    cache_seqlens: Tensor,
    head_dim_v: int,
    tile_scheduler_metadata: object,
    num_splits: object = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    is_fp8_kvcache: bool = False,
    indices: Tensor | None = None,
    attn_sink: Tensor | None = None,
    extra_k_cache: Tensor | None = None,
    extra_indices_in_kvcache: Tensor | None = None,
    topk_length: Tensor | None = None,
    extra_topk_length: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """``k_cache`` is ``[pages, page_size, 1, D]``. A query that sees no key has an ``lse`` of ``+inf``."""
    refuse(
        is_fp8_kvcache=is_fp8_kvcache,
        indices=indices,
        attn_sink=attn_sink,
        extra_k_cache=extra_k_cache,
        extra_indices_in_kvcache=extra_indices_in_kvcache,
        topk_length=topk_length,
        extra_topk_length=extra_topk_length,
    )
    if k_cache.dim() != 4:
        raise ValueError(f"k_cache must be [pages, page_size, 1, D], but has shape {tuple(k_cache.shape)}")
    if k_cache.shape[2] != 1:
        raise NotImplementedError(f"torchweld supports one head in k_cache, not {k_cache.shape[2]}")
    out, lse = mla_decode(
        q,
        k_cache[:, :, 0],
        block_table,
        cache_seqlens,
        scale=q.shape[-1] ** -0.5 if softmax_scale is None else softmax_scale,
        head_dim_v=head_dim_v,
        causal=causal,
        return_lse=True,
    )
    return out, lse.masked_fill(lse.isneginf(), torch.inf)
