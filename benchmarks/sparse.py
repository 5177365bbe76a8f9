"""The cases of sparse attention and its indexer."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

import torchweld
from benchmarks import peers
from benchmarks.attention import attention_flops
from benchmarks.harness import Case, random, randoms
from torchweld import reference

TOPK, SCALE = 2048, 0.07


def _first_queries(tensor: Tensor) -> Tensor:
    """Keeps the first queries, which see no later key. Indices come in any order, so it sorts them."""
    part = tensor[:, : 2 * TOPK]
    return part if part.is_floating_point() else part.sort().values


def index_topk() -> Iterator[Case]:
    heads, head_dim = 64, 128
    for length in (8192, 32768):
        flops = length**2 * heads * head_dim
        yield Case(
            name=f"1x{length}, {heads} heads of {head_dim}, top {TOPK}",
            make_inputs=partial(randoms, (1, length, heads, head_dim), (1, length, head_dim), (1, length, heads)),
            contenders={
                "torchweld": partial(torchweld.index_topk, topk=TOPK),
                "cuDNN frontend": partial(peers.cudnn_index_topk, topk=TOPK),
            },
            oracle=lambda q, k, weights: _first_queries(reference.index_topk(q, k, weights, TOPK)),
            flops=(flops, flops),
            shrink=_first_queries,
            has_backward=False,
        )


def _earlier_keys(length: int) -> Tensor:
    at = torch.arange(length, device="cuda")
    indices = torch.rand(length, length, device="cuda").masked_fill_(at > at[:, None], -1).topk(TOPK).indices
    return indices.masked_fill_(indices > at[:, None], -1).int()[None]


def _absorbed(q: Tensor, kv: Tensor, indices: Tensor) -> Tensor:
    """All heads share their keys, so no part of the call is independent, and the oracle must gather to afford it."""

    def attend(q: Tensor, kv: Tensor, indices: Tensor) -> Tensor:
        keys = kv[0, indices, 0]
        return (q @ keys.mT * SCALE).masked_fill(indices[:, :, None] < 0, -torch.inf).softmax(3) @ keys[..., :512]

    strips = zip(q.split(256, 1), indices.split(256, 1), strict=True)
    return torch.cat([checkpoint(attend, queries, kv, rows, use_reentrant=False) for queries, rows in strips], 1)


def _absorbed_inputs(length: int, heads: int) -> tuple[Tensor, ...]:
    return random(1, length, heads, 576), random(1, length, 1, 576), _earlier_keys(length)


def _flops(length: int, heads: int, key_dim: int, value_dim: int) -> tuple[float, float]:
    return attention_flops(heads * TOPK * (length - TOPK / 2), key_dim, value_dim)


def sparse_attention() -> Iterator[Case]:
    for length, heads in [(8192, 64), (8192, 128), (32768, 64), (32768, 128)]:
        yield Case(
            name=f"1x{length}, heads {heads}/1, size 576/512, top {TOPK}",
            make_inputs=partial(_absorbed_inputs, length, heads),
            contenders={
                "torchweld": partial(torchweld.sparse_attention, scale=SCALE, head_dim_v=512),
                "cuDNN frontend": partial(peers.cudnn_sparse_attention, scale=SCALE),
            },
            oracle=_absorbed,
            flops=_flops(length, heads, 576, 512),
        )

    length, heads = 8192, 128
    indices = _earlier_keys(length)
    yield Case(
        name=f"1x{length}, heads {heads}/{heads}, size 192/128, top {TOPK}",
        make_inputs=partial(randoms, *((1, length, heads, size) for size in (192, 192, 128))),
        contenders={"torchweld": lambda q, k, v: torchweld.sparse_attention(q, k, indices, scale=SCALE, v=v)},
        oracle=lambda q, k, v: reference.sparse_attention(q, k, indices, scale=SCALE, v=v),
        flops=_flops(length, heads, 192, 128),
        shrink=lambda tensor: tensor[:, :, :1],
    )
