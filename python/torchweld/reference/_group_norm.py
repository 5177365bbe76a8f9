import math

import torch
from torch import Tensor


def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    activation: str | None = None,
) -> Tensor:
    """See `torchweld.group_norm`."""
    wide = torch.promote_types(input.dtype, torch.float32)
    groups = input.to(wide).reshape(len(input), num_groups, math.prod(input.shape[1:]) // num_groups)
    centered = groups - groups.mean(-1, keepdim=True)
    out = (centered * (centered.square().mean(-1, keepdim=True) + eps).rsqrt()).reshape(input.shape)
    per_channel = (input.shape[1],) + (1,) * (input.dim() - 2)
    if weight is not None:
        out = out * weight.reshape(per_channel)
    if bias is not None:
        out = out + bias.reshape(per_channel)
    if activation is not None:
        out = getattr(torch.nn.functional, activation)(out)
    return out.to(input.dtype)
