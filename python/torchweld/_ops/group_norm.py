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
    backend: str = "auto",
) -> Tensor:
    """Group norm with a fused activation. It computes in float32 and keeps its input's dtype and memory format.

    Args:
        input: ``[N, C, ...]``.
        num_groups: Must divide ``C``.
        weight: ``[C]``, in the input's dtype or float32.
        bias: Likewise.
        eps: Added to each variance.
        activation: None, ``"silu"``, ``"gelu"`` or ``"relu"``.
        backend: ``"auto"``, or a backend that must run the call or raise.
    """
    return torch.ops.torchweld.group_norm.default(
        input, num_groups, weight, bias, eps, activation=activation, backend=backend
    )
