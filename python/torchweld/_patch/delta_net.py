"""Gated DeltaNet layers."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torchweld._ops.causal_conv1d import causal_conv1d
from torchweld._ops.gated_delta_rule import gated_delta_rule, log_decay
from torchweld._patch.layers import beside, is_silu, wide_dtype
from torchweld._patch.rule import Rule, by_name, cache_in, in_transformers, parameter_names

Projections = tuple[list[Tensor], Tensor, Tensor, Tensor]
"""q, k and v, as one tensor or three; the gate; b; a."""


def _project_apart(layer: Any, x: Tensor) -> Projections:
    gate = layer.in_proj_z(x).unflatten(2, (layer.num_v_heads, layer.head_v_dim))
    return [layer.in_proj_qkv(x)], gate, layer.in_proj_b(x), layer.in_proj_a(x)


def _project_by_key_head(layer: Any, x: Tensor) -> Projections:
    key, values = layer.head_k_dim, layer.value_dim // layer.num_k_heads
    *qkv, gate = layer.in_proj_qkvz(x).unflatten(2, (layer.num_k_heads, -1)).split([key, key, values, values], 3)
    b, a = layer.in_proj_ba(x).unflatten(2, (layer.num_k_heads, 2, -1)).unbind(3)
    return [part.flatten(2) for part in qkv], gate.unflatten(3, (-1, layer.head_v_dim)), b.flatten(2), a.flatten(2)


def _convolve(layer: Any, parts: list[Tensor], cache: Any, bounds: Tensor | None) -> Sequence[Tensor]:
    """Gives q, k and v. Parts that come apart stay so, which spares joining them and their gradients."""
    tokens = parts[0].shape[1]
    if cache is not None:  # which puts its last tokens before the new ones
        joined = torch.cat(parts, 2).mT
        parts = [cache.update_conv_state(joined, layer.layer_idx, conv_kernel_size=layer.conv_kernel_size).mT]
    widths = [part.shape[2] for part in parts]
    weights = beside(parts[0], layer.conv1d.weight.squeeze(1)).split(widths)
    biases = [None] * len(parts) if layer.conv1d.bias is None else beside(parts[0], layer.conv1d.bias).split(widths)
    outs = [
        causal_conv1d(*operands, activation="silu", cu_seqlens=bounds)[0]
        for operands in zip(parts, weights, biases, strict=True)
    ]
    if len(outs) > 1:
        return outs
    out = outs[0] if outs[0].shape[1] == tokens else outs[0][:, -tokens:]
    return out.split([layer.key_dim, layer.key_dim, layer.value_dim], 2)


def _forward(self: Any, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    call = by_name(self, (hidden_states, *args), kwargs)
    layout, attention_mask = call.pop("torchweld_layout", None), call.get("attention_mask")
    x, cache = hidden_states, cache_in(call)
    bounds, real = (
        (call.get("cu_seq_lens_q"), attention_mask) if layout is None else (layout.cu_seqlens, layout.real_tokens)
    )
    real = None if real is None else real[:, -x.shape[1] :]
    if cache is not None and getattr(cache.layers[self.layer_idx], "record_past", False):
        return self._stock_forward(**call | {"attention_mask": real})  # assisted generation needs each token's state
    if real is not None:
        x = x * real[:, :, None].to(x.dtype)
    if bounds is not None:
        x, cache = x.reshape(1, -1, x.shape[2]), None
    state = None
    if cache is not None and cache.has_previous_state(self.layer_idx):
        state = cache.layers[self.layer_idx].recurrent_states[0].to(wide_dtype(x), copy=torch.is_grad_enabled())

    qkv, gate, b, a = self._variant(x)
    q, k, v = _convolve(self, qkv, cache, bounds)
    out, state = gated_delta_rule(
        q.unflatten(2, (self.num_k_heads, -1)),
        k.unflatten(2, (self.num_k_heads, -1)),
        v.unflatten(2, (self.num_v_heads, -1)),
        log_decay(a, self.A_log, self.dt_bias),
        b.sigmoid(),
        initial_state=state,
        output_final_state=cache is not None,
        qk_l2norm=True,
        cu_seqlens=bounds,
    )
    if cache is not None:
        cache.update_recurrent_state(state, self.layer_idx)
    return self.out_proj(self.norm(out.reshape(gate.shape), gate).reshape(*hidden_states.shape[:2], -1))


def _find_obstacle(layer: Any, ancestors: Sequence[nn.Module]) -> str | None:
    if not is_silu(layer.activation):
        return "its activation is not SiLU"
    return None if type(layer.conv1d) is nn.Conv1d and "forward" not in vars(layer.conv1d) else "its conv1d is wrapped"


RULES = [
    Rule(in_transformers(qwen3_5="Qwen3_5GatedDeltaNet"), _forward, _find_obstacle, parameter_names, _project_apart),
    Rule(
        in_transformers(qwen3_next="Qwen3NextGatedDeltaNet"),
        _forward,
        _find_obstacle,
        parameter_names,
        _project_by_key_head,
    ),
]
