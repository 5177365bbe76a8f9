"""The model's parts as the fastest that PyTorch offers without a compiler or another library."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import torchweld
from examples.hybrid_model import Parts
from torchweld import reference


class GatedDeltaNet(torchweld.nn.GatedDeltaNet):
    """It takes only the parameters from torchweld's layer, and keeps no state."""

    def forward(self, hidden_states: Tensor, **unused: Any) -> tuple[Tensor, None]:
        qkv = self.in_proj_qkv(hidden_states)
        qkv, _ = reference.causal_conv1d(qkv, self.conv1d.weight.squeeze(1).to(qkv.dtype), activation="silu")
        heads = [self.num_key_heads, self.num_key_heads, self.num_value_heads]
        q, k, v = qkv.unflatten(2, (sum(heads), -1)).split(heads, 2)
        g = -self.A_log.exp() * F.softplus(self.in_proj_a(hidden_states).float() + self.dt_bias)
        beta = self.in_proj_b(hidden_states).sigmoid()
        mixed, _ = reference.chunked_gated_delta_rule(q, k, v, g, beta, qk_l2norm=True)
        normed = F.rms_norm(mixed, [self.value_head_dim], self.norm.weight.to(mixed.dtype), self.norm.eps)
        return self.out_proj(normed.flatten(2) * F.silu(self.in_proj_z(hidden_states))), None


class MultiLatentAttention(torchweld.nn.MultiLatentAttention):
    """Likewise, without the queries' bottleneck."""

    def forward(self, hidden_states: Tensor, cos: Tensor, sin: Tensor, **unused: Any) -> Tensor:
        def split_heads(projected: Tensor) -> tuple[Tensor, ...]:
            return projected.unflatten(2, (self.num_heads, -1)).tensor_split([self.qk_nope_head_dim], 3)

        q_nope, q_rope = split_heads(self.q_proj(hidden_states))
        latent, k_rope = self.kv_a_proj_with_mqa(hidden_states).tensor_split([self.kv_lora_rank], 2)
        norm = self.kv_a_layernorm
        k_nope, v = split_heads(self.kv_b_proj(F.rms_norm(latent, norm.weight.shape, norm.weight.to(latent), norm.eps)))
        q_rope, k_rope = (reference.rope(x, cos, sin, interleaved=True) for x in (q_rope, k_rope.unsqueeze(2)))
        q, k = torch.cat([q_nope, q_rope], 3), torch.cat([k_nope, k_rope.expand_as(q_rope)], 3)
        out = F.scaled_dot_product_attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), is_causal=True)
        return self.o_proj(out.transpose(1, 2).flatten(2))


def cross_entropy(logits: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, 1).float(), target.flatten())


PLAIN_PARTS = Parts(GatedDeltaNet, MultiLatentAttention, torch.nn.Embedding, torch.nn.RMSNorm, cross_entropy)
