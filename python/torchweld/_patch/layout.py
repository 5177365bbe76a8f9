"""Where a batch's sequences lie: what the switched layers take in place of transformers' masks."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True)
class Layout:
    windows: tuple[int | None, ...]
    """For each layer, how many keys a query sees, its own included."""
    cu_seqlens: Tensor | None = None
    """The bounds of packed documents, along the batch's rows laid end to end."""
    real_tokens: Tensor | None = None
    """``[B, cached + new tokens]``, false for padding. In each row the true ones are adjacent."""
    left_padding: Tensor | None = None

    def leftpad_k(self, keys: int) -> Tensor | None:
        """A sliding layer's cache keeps only the last keys."""
        if self.left_padding is None or self.real_tokens is None:
            return None
        return (self.left_padding - (self.real_tokens.shape[1] - keys)).clamp(0, keys)


def padded_layout(windows: tuple[int | None, ...], mask: Tensor) -> Layout | None:
    """None if padding lies between the tokens of a row. Padding on the right needs nothing: causality hides it."""
    real = mask.bool()
    left_padding = (real.cumsum(1) == 0).sum(1)
    has_gaps = (real[:, 1:] & ~real[:, :-1]).sum(1).add(real[:, 0]).gt(1).any()
    if torch.compiler.is_compiling():
        torch._assert_async(~has_gaps, "under torch.compile, attention_mask must have no padding between tokens")
        return Layout(windows, None, real, left_padding)
    gaps, on_the_left, unpadded = torch.stack([has_gaps, left_padding.any(), real.all()]).tolist()
    if gaps:
        return None
    return Layout(windows) if unpadded else Layout(windows, None, real, left_padding if on_the_left else None)


def document_bounds(position_ids: Tensor, batch: int) -> Tensor | None:
    """A document starts wherever a position is not the last plus one. None if each row is one document.

    The number of documents is read on the host, which breaks a compiled graph.
    """
    starts = F.pad(position_ids.expand(batch, -1).diff(dim=1) != 1, (1, 0), value=True)
    bounds = F.pad(starts.flatten(), (0, 1), value=True).nonzero()[:, 0]
    return None if len(bounds) == batch + 1 else bounds
