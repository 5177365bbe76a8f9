"""Norms, embeddings, gated feed-forward layers and experts."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torchweld._ops.embedding import embedding
from torchweld._ops.group_norm import group_norm
from torchweld._ops.moe import moe
from torchweld._ops.rows import layer_norm, rms_norm, swiglu
from torchweld._patch.rule import Rule, in_transformers


def beside(x: Tensor, parameter: Any) -> Any:
    """The ops take a float32 parameter beside any input, but not one 16-bit dtype beside the other, as autocast can."""
    return parameter if parameter is None or parameter.dtype == x.dtype else parameter.to(wide_dtype(x))


def wide_dtype(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)


def is_silu(activation: object) -> bool:
    return activation == "silu" or type(activation).__name__ in ("SiLU", "SiLUActivation")


def _layer_norm(self: Any, input: Tensor) -> Tensor:
    return layer_norm(input, self.normalized_shape, beside(input, self.weight), beside(input, self.bias), self.eps)


def _torch_rms_norm(self: Any, x: Tensor) -> Tensor:
    return rms_norm(x, self.normalized_shape, beside(x, self.weight), self.eps)


def _group_norm(self: Any, input: Tensor, activation: str | None = None) -> Tensor:
    weight, bias = beside(input, self.weight), beside(input, self.bias)
    return group_norm(input, self.num_groups, weight, bias, self.eps, activation=activation)


def _embedding(self: Any, input: Tensor) -> Tensor:
    return embedding(input, self.weight, self.padding_idx)


def _unless_dense(module: Any, ancestors: Sequence[nn.Module]) -> str | None:
    used = [name for name in ("max_norm", "scale_grad_by_freq", "sparse") if getattr(module, name)]
    return f"it uses {used[0]}" if used else None


def _rms_norm(self: Any, hidden_states: Tensor) -> Tensor:
    out = rms_norm(hidden_states, self.weight.shape, beside(hidden_states, self.weight), self.variance_epsilon)
    # The stock result is as wide as the weight, which only matters where autocast does not narrow it again.
    return (
        out if torch.is_autocast_enabled(out.device.type) else out.to(torch.promote_types(out.dtype, self.weight.dtype))
    )


def _offset_rms_norm(self: Any, x: Tensor) -> Tensor:
    return rms_norm(x, self.weight.shape, beside(x, self.weight), self.eps, weight_offset=1.0)


def _gated_rms_norm(self: Any, hidden_states: Tensor, gate: Tensor) -> Tensor:
    weight, gate = beside(hidden_states, self.weight), gate.to(hidden_states.dtype)
    return rms_norm(
        hidden_states, weight.shape, weight, self.variance_epsilon, gate=gate, gate_activation=self.activation
    )


def _unless_known_gate(module: Any, ancestors: Sequence[nn.Module]) -> str | None:
    return None if module.activation in ("silu", "sigmoid") else "its gate is neither SiLU nor a sigmoid"


def _mlp(self: Any, x: Tensor) -> Tensor:
    return self.down_proj(swiglu(self.gate_proj(x), self.up_proj(x)))


def _experts(self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    index = top_k_index.clamp(max=len(self.down_proj))  # transformers takes any larger one for "no expert"
    return moe(hidden_states, self.gate_up_proj, self.down_proj, index, beside(hidden_states, top_k_weights))


def _unless_silu(module: Any, ancestors: Sequence[nn.Module]) -> str | None:
    return None if is_silu(module.act_fn) else "its activation is not SiLU"


GROUP_NORM_RULE = Rule(("torch.nn.GroupNorm",), _group_norm)

TORCH_RULES = [
    Rule(("torch.nn.LayerNorm",), _layer_norm),
    Rule(("torch.nn.RMSNorm",), _torch_rms_norm),
    GROUP_NORM_RULE,
    Rule(("torch.nn.Embedding",), _embedding, _unless_dense),
]

TRANSFORMERS_RULES = [
    Rule(in_transformers(llama="LlamaRMSNorm"), _rms_norm),
    Rule(in_transformers(gemma2="Gemma2RMSNorm"), _offset_rms_norm),
    Rule(in_transformers(qwen3_next="Qwen3NextRMSNormGated"), _gated_rms_norm, _unless_known_gate),
    Rule(in_transformers(llama="LlamaMLP", qwen2_5_vl="Qwen2_5_VLMLP"), _mlp, _unless_silu),
    Rule(in_transformers(qwen3_moe="Qwen3MoeExperts"), _experts, _unless_silu),
]
