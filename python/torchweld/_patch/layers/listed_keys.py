"""Layers that ask transformers for a mask of the keys that their indexer has listed, such as Qwen4's.

Their own `forward` runs. The mask is deferred, and the attention function gives its indices to `sparse_attention`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from torchweld._ops.sparse_attention import sparse_attention
from torchweld._patch.code import MASKING, globals_of, home, parameters_of
from torchweld._patch.deferred import Deferred
from torchweld._patch.guards import are_plain, can_run, is_watched
from torchweld._patch.layers.attention import (
    HAS_INDEXER,
    Attention,
    Table,
    attend,
    has_unserved_option,
    is_deterministic,
    is_table,
    plan_call,
)
from torchweld._patch.layers.deferred_scores import has_known_selection
from torchweld._patch.layers.implementations import attention_kind
from torchweld._patch.layers.sparse_layer import KINDS
from torchweld._patch.probe import probing
from torchweld._patch.subclass import Finding, stock_class

_MASK_FUNCTION = "build_attention_mask_from_topk"
_PARAMETERS = ("config", "topk_indices", "query_states", "kv_length")


class _ListedKeys(Deferred):
    def __init__(self, indices: Tensor, make: Callable[[], Tensor]) -> None:
        self.indices, self.make = indices, make

    def tensor(self, use: str) -> Tensor:
        return self.make()


def _is_known(function: Any) -> bool:
    if home(function) != MASKING or parameters_of(function) != _PARAMETERS:
        return False
    with probing():
        indices = torch.tensor([[[2, -1], [-1, -1], [1, 0]]], dtype=torch.int32)
        mask = function(SimpleNamespace(_attn_implementation="sdpa"), indices, torch.zeros(1, 1, 3, 1), 3)
        return torch.equal(mask, (indices[:, None, :, :, None] == torch.arange(3)).any(3))


def _deferring(stock: Any) -> Any:
    def build_mask(config: Any, topk_indices: Tensor, query_states: Tensor, kv_length: int) -> Any:
        def make() -> Tensor:
            return stock(config, topk_indices, query_states, kv_length)

        # In generation the mask has only a few rows.
        is_whole = topk_indices.dim() == 3 and topk_indices.shape[1] == kv_length
        is_served = is_whole and attention_kind(config._attn_implementation) in KINDS
        return _ListedKeys(topk_indices, make) if is_served else make()

    return build_mask


def _attend(kind: str | None, stock: Any, eager: Any, module: Any, *operands: Any, **options: Any) -> Any:
    if len(operands) != 4 or not isinstance(mask := operands[3], _ListedKeys):
        return attend(kind, stock, eager, module, *operands, **options)
    q, k, v = (x.transpose(1, 2) for x in operands[:3])
    indexer, (batch, length, heads, size) = getattr(module, "indexer", None), q.shape
    if (
        # A hook may list a key twice, which a mask forgives and `sparse_attention` does not.
        (indexer is None or not is_watched(indexer))
        and not any(options.get(name) for name in ("dropout", "softcap"))
        and options.get("s_aux") is None
        and isinstance(scale := options.get("scaling"), float)
        and scale > 0
        and are_plain(q, k, v)
        and (q.dtype == k.dtype == v.dtype or torch.is_autocast_enabled(q.device.type))
        and can_run("sparse_attention", v, heads, size, scale=1.0, v=torch.Size([1, 1, 1, v.shape[3]]))
        and not has_unserved_option(stock, options)
        and plan_call(module, kind, None, (batch, length, length), options) is not None
    ):
        deterministic = is_deterministic(options.get("deterministic"))
        return sparse_attention(q, k, mask.indices, scale=scale, v=v, deterministic=deterministic), None
    return attend(kind, stock, eager, module, *operands[:3], mask.make(), **options)


@dataclass(frozen=True)
class ListedAttention(Attention):
    @staticmethod
    def replace_global(name: str, value: Any) -> Any:
        if name == _MASK_FUNCTION:
            return _deferring(value)
        return Table(value, _attend) if is_table(value) else Attention.replace_global(name, value)


def find_listed_attention(module: Any, found: Finding) -> Finding | None:
    """`found` is what `find_attention` made of the layer."""
    functions = [value for _, name, value in globals_of(stock_class(module)) if name == _MASK_FUNCTION]
    if found.reason != HAS_INDEXER or not isinstance(found.rule, Attention) or not any(map(_is_known, functions)):
        return None
    indexer = getattr(module, "indexer", None)
    is_served = indexer is None or has_known_selection(indexer)
    return Finding(ListedAttention(found.rule.serves_eager), None if is_served else "its indexer is left")
