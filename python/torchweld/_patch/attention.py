"""Attention layers, with their rotary embeddings. Projections are called as modules, so adapters keep working."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torchweld._ops.attention import attention, mla_attention
from torchweld._ops.rope import rope
from torchweld._patch import decoder
from torchweld._patch.layers import beside
from torchweld._patch.layout import Layout
from torchweld._patch.rule import Rule, cache_in, in_transformers, rule_of


def _rotate(x: Tensor, tables: Sequence[Tensor], interleaved: bool = False) -> Tensor:
    """Tables are ``[B or 1, S, angles]``."""
    cos, sin = (beside(x, table[0] if len(table) == 1 else table) for table in tables)
    return rope(x, cos, sin, interleaved=interleaved)


def _single_angles(tables: Sequence[Tensor]) -> list[Tensor]:
    """transformers' tables hold each angle twice."""
    return [table[..., : table.shape[-1] // 2].contiguous() for table in tables]


def _through_cache(layer: Any, call: dict[str, Any], first: Tensor, second: Tensor) -> Sequence[Tensor]:
    if (cache := cache_in(call)) is None:
        return first, second
    cached = cache.update(first.transpose(1, 2), second.transpose(1, 2), layer.layer_idx)
    return [tensor.transpose(1, 2) for tensor in cached]


def _attend(
    op: Callable[..., Tensor], operands: Sequence[Tensor], layer: Any, layout: Layout, dropout: float, **options: Any
) -> Tensor:
    """``[B, S, heads * features]``."""
    window, bounds = layout.windows[layer.layer_idx], layout.cu_seqlens
    out = op(
        *(x if bounds is None else x.flatten(0, 1) for x in operands),
        causal=True,
        window=None if window is None else (window - 1, 0),
        scale=layer.scaling,
        dropout_p=dropout if layer.training else 0.0,
        cu_seqlens_q=bounds,
        cu_seqlens_k=bounds,
        leftpad_k=layout.leftpad_k(operands[-1].shape[1]),
        **options,
    )
    return out.view(*operands[0].shape[:2], -1)


def _heads(projected: Tensor, size: int) -> Tensor:
    return projected.unflatten(-1, (-1, size))


def _rotary(layer: Any, x: Tensor, q: Tensor, k: Tensor, call: dict[str, Any], **options: Any) -> Tensor:
    tables = _single_angles(call["position_embeddings"])
    k, v = _through_cache(layer, call, _rotate(k, tables), _heads(layer.v_proj(x), layer.head_dim))
    operands = _rotate(q, tables), k, v
    return _attend(attention, operands, layer, call["torchweld_layout"], layer.attention_dropout, **options)


def _plain(layer: Any, x: Tensor, call: dict[str, Any], **options: Any) -> Tensor:
    q, k = _heads(layer.q_proj(x), layer.head_dim), _heads(layer.k_proj(x), layer.head_dim)
    return layer.o_proj(_rotary(layer, x, q, k, call, **options))


def _capped(layer: Any, x: Tensor, call: dict[str, Any]) -> Tensor:
    return _plain(layer, x, call, softcap=layer.attn_logit_softcapping)


def _normed(layer: Any, x: Tensor, call: dict[str, Any]) -> Tensor:
    q, k = _heads(layer.q_proj(x), layer.head_dim), _heads(layer.k_proj(x), layer.head_dim)
    return layer.o_proj(_rotary(layer, x, layer.q_norm(q), layer.k_norm(k), call))


def _gated(layer: Any, x: Tensor, call: dict[str, Any]) -> Tensor:
    q, gate = _heads(layer.q_proj(x), 2 * layer.head_dim).chunk(2, -1)
    out = _rotary(layer, x, layer.q_norm(q), layer.k_norm(_heads(layer.k_proj(x), layer.head_dim)), call)
    return layer.o_proj(out * gate.sigmoid().flatten(2))


def _gpt2(layer: Any, x: Tensor, call: dict[str, Any]) -> Tensor:
    q, k, v = _heads(layer.c_attn(x), layer.head_dim).chunk(3, 2)
    operands = q, *_through_cache(layer, call, k, v)
    out = _attend(attention, operands, layer, call["torchweld_layout"], layer.attn_dropout.p)
    return layer.resid_dropout(layer.c_proj(out))


def _latent(layer: Any, x: Tensor, call: dict[str, Any], rotate: Callable[[Tensor], Tensor]) -> Tensor:
    nope, rotated = layer.qk_nope_head_dim, layer.qk_rope_head_dim
    q = layer.q_proj(x) if layer.q_lora_rank is None else layer.q_b_proj(layer.q_a_layernorm(layer.q_a_proj(x)))
    q_nope, q_rope = _heads(q, nope + rotated).split([nope, rotated], 3)
    latent, k_rope = layer.kv_a_proj_with_mqa(x).split([layer.kv_lora_rank, rotated], 2)
    latent, k_rope = _through_cache(layer, call, layer.kv_a_layernorm(latent)[:, :, None], rotate(k_rope[:, :, None]))
    k_nope, v = _heads(layer.kv_b_proj(latent.squeeze(2)), nope + layer.v_head_dim).split([nope, layer.v_head_dim], 3)
    operands = q_nope, rotate(q_rope), k_nope, k_rope, v
    return layer.o_proj(_attend(mla_attention, operands, layer, call["torchweld_layout"], layer.attention_dropout))


def _deepseek_v3(layer: Any, x: Tensor, call: dict[str, Any]) -> Tensor:
    tables, interleaved = _single_angles(call["position_embeddings"]), layer.config.rope_interleave

    def rotate(heads: Tensor) -> Tensor:
        turned = _rotate(heads, tables, interleaved)
        # The stock code, which may serve a later call, caches the even features before the odd ones.
        return _heads(turned, 2).mT.flatten(3) if interleaved and cache_in(call) is not None else turned

    return _latent(layer, x, call, rotate)


def _deepseek_v2(layer: Any, x: Tensor, call: dict[str, Any]) -> Tensor:
    tables = [table.contiguous() for table in torch.view_as_real(call["position_embeddings"]).unbind(-1)]
    return _latent(layer, x, call, lambda heads: _rotate(heads, tables, interleaved=True))


def _layer_forward(self: Any, hidden_states: Tensor, *args: Any, **call: Any) -> Any:
    if "torchweld_layout" not in call:
        return self._stock_forward(hidden_states, *args, **call)
    return self._variant(hidden_states, call), None


def _unless_decoder_is_switched(layer: nn.Module, ancestors: Sequence[nn.Module]) -> str | None:
    is_switched = any(rule_of(ancestor) in decoder.RULES for ancestor in ancestors)
    return None if is_switched else "the stack of layers around it is not switched"


def _vision(self: Any, hidden_states: Tensor, cu_seqlens: Tensor, position_embeddings: Any, **unused: Any) -> Tensor:
    """All windows in one call. The bounds among the other keywords are the text's."""
    q, k, v = _heads(self.qkv(hidden_states), self.head_dim).chunk(3, 1)
    tables = _single_angles([table[None] for table in position_embeddings])
    q, k = (_rotate(x[None], tables).squeeze(0) for x in (q, k))
    bounds, dropout = cu_seqlens.to(q.device), self.attention_dropout if self.training else 0.0
    out = attention(q, k, v, scale=self.scaling, dropout_p=dropout, cu_seqlens_q=bounds, cu_seqlens_k=bounds)
    return self.proj(out.flatten(1))


def _rule(mix: Callable[..., Tensor], **exemplars: str) -> Rule:
    return Rule(in_transformers(**exemplars), _layer_forward, _unless_decoder_is_switched, variant=mix)


DECODER_RULES = [
    _rule(_plain, llama="LlamaAttention", mistral="MistralAttention", qwen2="Qwen2Attention"),
    _rule(_plain, qwen2_5_vl="Qwen2_5_VLAttention"),
    _rule(_capped, gemma2="Gemma2Attention"),
    _rule(_normed, qwen3="Qwen3Attention"),
    _rule(_gated, qwen3_next="Qwen3NextAttention"),
    _rule(_gpt2, gpt2="GPT2Attention"),
    _rule(_deepseek_v3, deepseek_v3="DeepseekV3Attention"),
    _rule(_deepseek_v2, deepseek_v2="DeepseekV2Attention"),
]

RULES = [*DECODER_RULES, Rule(in_transformers(qwen2_5_vl="Qwen2_5_VLVisionAttention"), _vision)]
