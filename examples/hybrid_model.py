"""A small byte-level language model: Gated DeltaNet layers with one attention layer in every four.

It takes its four ops as an `Ops`, so that the same weights can run on torchweld or on plain PyTorch.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

BYTES = 256
DELTA_HEAD = 128
KEY_DIM, VALUE_DIM = 192, 128
CONV_WIDTH = 4


@dataclass(frozen=True)
class Ops:
    """Each has the signature of the torchweld function of its name."""

    attention: Callable[..., Tensor]
    gated_delta_rule: Callable[..., tuple[Tensor, Tensor | None]]
    group_norm: Callable[..., Tensor]
    cross_entropy: Callable[..., Tensor]


class DeltaMixer(nn.Module):
    def __init__(self, width: int, ops: Ops) -> None:
        super().__init__()
        self.ops, self.heads = ops, width // DELTA_HEAD
        self.taps = nn.Parameter(torch.rand(3, CONV_WIDTH, width) / CONV_WIDTH * 2)
        self.qkv = nn.ModuleList(nn.Linear(width, width, bias=False) for _ in range(3))
        self.gates = nn.Linear(width, 2 * self.heads)
        self.log_rates = nn.Parameter(torch.linspace(math.log(0.05), 0, self.heads))
        self.norm_weight = nn.Parameter(torch.ones(width))
        self.output_gate = nn.Linear(width, width, bias=False)
        self.output = nn.Linear(width, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = (
            F.silu(short_convolution(project(x), taps)).unflatten(-1, (self.heads, DELTA_HEAD))
            for project, taps in zip(self.qkv, self.taps, strict=True)
        )
        decay, strength = self.gates(x).float().chunk(2, -1)
        g = -self.log_rates.exp() * F.softplus(decay)
        mixed, _ = self.ops.gated_delta_rule(q, k, v, g, strength.sigmoid(), qk_l2norm=True)
        # Tokens are the batch, so each head of each token is normalised alone and nothing looks ahead.
        normed = self.ops.group_norm(mixed.reshape(-1, x.shape[-1]), self.heads, self.norm_weight)
        return self.output(normed.view(x.shape) * F.silu(self.output_gate(x)))


def short_convolution(x: Tensor, taps: Tensor) -> Tensor:
    """Causal and depthwise, on [batch, tokens, channels]."""
    padded, taps = F.pad(x, (0, 0, len(taps) - 1, 0)), taps.to(x.dtype)
    out = taps[-1] * x
    for start, tap in enumerate(taps[:-1]):
        out = out.addcmul(tap, padded[:, start : start + x.shape[1]])
    return out


class AttentionMixer(nn.Module):
    """It needs no position encoding: the layers below supply the order."""

    def __init__(self, width: int, ops: Ops) -> None:
        super().__init__()
        self.ops, self.heads = ops, width // VALUE_DIM
        self.qkv = nn.Linear(width, self.heads * (2 * KEY_DIM + VALUE_DIM), bias=False)
        self.output = nn.Linear(width, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (self.heads, -1)).split([KEY_DIM, KEY_DIM, VALUE_DIM], -1)
        return self.output(self.ops.attention(q, k, v, causal=True).flatten(2))


class Block(nn.Module):
    def __init__(self, width: int, mixer: nn.Module) -> None:
        super().__init__()
        self.mix = nn.Sequential(nn.RMSNorm(width, eps=1e-6), mixer)
        self.think = nn.Sequential(
            nn.RMSNorm(width, eps=1e-6),
            nn.Linear(width, 2 * width, bias=False),
            nn.GELU(),
            nn.Linear(2 * width, width, bias=False),
        )

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.mix(x)
        return x + self.think(x)


class HybridModel(nn.Module):
    def __init__(self, width: int, layers: int, ops: Ops) -> None:
        super().__init__()
        self.ops = ops
        self.embed = nn.Embedding(BYTES, width)
        mixers = (AttentionMixer if layer % 4 == 3 or layer == layers - 1 else DeltaMixer for layer in range(layers))
        self.blocks = nn.Sequential(*(Block(width, mixer(width, ops)) for mixer in mixers))
        self.head = nn.Sequential(nn.RMSNorm(width, eps=1e-6), nn.Linear(width, BYTES))

    def forward(self, text: Tensor) -> Tensor:
        """The mean loss of predicting each byte of `text [batch, tokens]` from those before it."""
        return self.ops.cross_entropy(self.head(self.blocks(self.embed(text[:, :-1]))), text[:, 1:])
