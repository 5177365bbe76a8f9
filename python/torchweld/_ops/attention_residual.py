from collections.abc import Sequence

import torch
from torch import Tensor


def attention_residual(
    values: Tensor | Sequence[Tensor], query: Tensor, norm_weight: Tensor, eps: float = 1e-6, *, backend: str = "auto"
) -> Tensor:
    """Each token's weighted sum of earlier layers' outputs, computed in float32 from one read of each.

    The weights are the softmax over ``l`` of ``query . rms_norm(values[l], norm_weight, eps)``.

    Args:
        values: ``[L, ..., D]``, or a list of ``L`` tensors ``[..., D]``, which is never stacked.
        query: ``[D]``, in the values' dtype or float32.
        norm_weight: ``[D]``, likewise.
        eps: Added to each mean square.
        backend: ``"auto"``, or a backend that must run the call or raise.
    """
    op = torch.ops.torchweld.attention_residual
    return (op.default if isinstance(values, Tensor) else op.list)(values, query, norm_weight, eps, backend=backend)
