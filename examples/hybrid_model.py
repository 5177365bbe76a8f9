"""A small byte-level language model: Gated DeltaNet layers with one latent attention layer in every four.

It is built from `Parts`, so that the same weights can run on torchweld or on plain PyTorch.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

import torchweld

BYTES = 256
HEAD, ROTATED = 128, 64


@dataclass(frozen=True)
class Parts:
    """torchweld's, or stand-ins with their signatures."""

    GatedDeltaNet: Callable[..., nn.Module] = torchweld.nn.GatedDeltaNet
    MultiLatentAttention: Callable[..., nn.Module] = torchweld.nn.MultiLatentAttention
    Embedding: Callable[..., nn.Module] = torchweld.nn.Embedding
    RMSNorm: Callable[..., nn.Module] = torchweld.nn.RMSNorm
    cross_entropy: Callable[..., Tensor] = torchweld.cross_entropy


class DeltaMixer(nn.Module):
    def __init__(self, width: int, parts: Parts) -> None:
        super().__init__()
        self.layer = parts.GatedDeltaNet(width, width // HEAD, width // HEAD, HEAD, HEAD)

    def forward(self, x: Tensor) -> Tensor:
        out, _ = self.layer(x)
        return out


class AttentionMixer(nn.Module):
    def __init__(self, width: int, parts: Parts) -> None:
        super().__init__()
        self.layer = parts.MultiLatentAttention(width, width // HEAD, kv_lora_rank=width // 2, qk_rope_head_dim=ROTATED)

    def forward(self, x: Tensor) -> Tensor:
        frequencies = 10000 ** (torch.arange(0, ROTATED, 2, device=x.device) / -ROTATED)
        phases = torch.arange(x.shape[1], device=x.device)[:, None] * frequencies
        return self.layer(x, phases.cos(), phases.sin())


class Block(nn.Module):
    def __init__(self, width: int, mixer: nn.Module, parts: Parts) -> None:
        super().__init__()
        self.mix = nn.Sequential(parts.RMSNorm(width, eps=1e-6), mixer)
        self.think = nn.Sequential(
            parts.RMSNorm(width, eps=1e-6),
            nn.Linear(width, 2 * width, bias=False),
            nn.GELU(),
            nn.Linear(2 * width, width, bias=False),
        )

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.mix(x)
        return x + self.think(x)


class HybridModel(nn.Module):
    def __init__(self, width: int, layers: int, parts: Parts) -> None:
        super().__init__()
        self.cross_entropy = parts.cross_entropy
        self.embed = parts.Embedding(BYTES, width)
        mixers = (AttentionMixer if layer % 4 == 3 or layer == layers - 1 else DeltaMixer for layer in range(layers))
        self.blocks = nn.Sequential(*(Block(width, mixer(width, parts), parts) for mixer in mixers))
        self.head = nn.Sequential(parts.RMSNorm(width, eps=1e-6), nn.Linear(width, BYTES))

    def forward(self, text: Tensor) -> Tensor:
        """The mean loss of predicting each byte of `text [batch, tokens]` from those before it."""
        return self.cross_entropy(self.head(self.blocks(self.embed(text[:, :-1]))), text[:, 1:])
