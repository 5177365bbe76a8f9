"""A small byte-level language model: Gated DeltaNet layers with one attention layer in every four.

It is built from `Parts`, so that the same weights can run on torchweld or on plain PyTorch.
"""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor, nn

import torchweld

BYTES = 256
DELTA_HEAD = 128
KEY_DIM, VALUE_DIM = 192, 128


@dataclass(frozen=True)
class Parts:
    """torchweld's, or stand-ins with their signatures."""

    GatedDeltaNet: Callable[..., nn.Module] = torchweld.nn.GatedDeltaNet
    RMSNorm: Callable[..., nn.Module] = torchweld.nn.RMSNorm
    attention: Callable[..., Tensor] = torchweld.attention
    cross_entropy: Callable[..., Tensor] = torchweld.cross_entropy


class DeltaMixer(nn.Module):
    def __init__(self, width: int, parts: Parts) -> None:
        super().__init__()
        self.layer = parts.GatedDeltaNet(width, width // DELTA_HEAD, width // DELTA_HEAD, DELTA_HEAD, DELTA_HEAD)

    def forward(self, x: Tensor) -> Tensor:
        out, _ = self.layer(x)
        return out


class AttentionMixer(nn.Module):
    """It needs no position encoding: the layers below supply the order."""

    def __init__(self, width: int, parts: Parts) -> None:
        super().__init__()
        self.attention, self.heads = parts.attention, width // VALUE_DIM
        self.qkv = nn.Linear(width, self.heads * (2 * KEY_DIM + VALUE_DIM), bias=False)
        self.output = nn.Linear(width, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (self.heads, -1)).split([KEY_DIM, KEY_DIM, VALUE_DIM], -1)
        return self.output(self.attention(q, k, v, causal=True).flatten(2))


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
        self.embed = nn.Embedding(BYTES, width)
        mixers = (AttentionMixer if layer % 4 == 3 or layer == layers - 1 else DeltaMixer for layer in range(layers))
        self.blocks = nn.Sequential(*(Block(width, mixer(width, parts), parts) for mixer in mixers))
        self.head = nn.Sequential(parts.RMSNorm(width, eps=1e-6), nn.Linear(width, BYTES))

    def forward(self, text: Tensor) -> Tensor:
        """The mean loss of predicting each byte of `text [batch, tokens]` from those before it."""
        return self.cross_entropy(self.head(self.blocks(self.embed(text[:, :-1]))), text[:, 1:])
