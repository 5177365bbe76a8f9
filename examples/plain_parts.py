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


def attention(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, is_causal=causal).transpose(1, 2)


def cross_entropy(logits: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, 1).float(), target.flatten())


PLAIN_PARTS = Parts(GatedDeltaNet, torch.nn.RMSNorm, attention, cross_entropy)
