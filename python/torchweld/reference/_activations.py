import torch.nn.functional as F
from torch import Tensor


def _clamp(x: Tensor, low: float | None, high: float) -> Tensor:
    """A value exactly at a bound passes its gradient. Whether `torch.clamp` passes it depends on the torch version."""
    clamped = x.detach().clamp(low, high)
    return x.where(x == clamped, clamped)


def gated_activation(
    gate: Tensor,
    up: Tensor,
    *,
    activation: str = "silu",
    alpha: float = 1.0,
    limit: float | None = None,
    up_offset: float = 0.0,
) -> Tensor:
    """See `torchweld.gated_activation`."""
    if limit is not None:
        gate, up = _clamp(gate, None, limit), _clamp(up, -limit, limit)
    if activation == "silu":
        activated = F.silu(gate) if alpha == 1 else gate * (alpha * gate).sigmoid()
    else:
        activated = F.gelu(gate, approximate="tanh" if activation == "gelu_tanh" else "none")
    return activated * (up + up_offset if up_offset else up)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """See `torchweld.swiglu`."""
    return F.silu(gate) * up
