import torch
from torch import Tensor


def embedding(input: Tensor, weight: Tensor, padding_idx: int | None = None) -> Tensor:
    """See `torchweld.embedding`."""
    rows = weight.to(torch.promote_types(weight.dtype, torch.float32))[input.long()]
    if padding_idx is not None:
        rows = rows.where((input != padding_idx % len(weight))[..., None], rows.detach())
    return rows.to(weight.dtype)
