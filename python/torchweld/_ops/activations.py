import torch
from torch import Tensor


def gated_activation(
    gate: Tensor,
    up: Tensor,
    *,
    activation: str = "silu",
    alpha: float = 1.0,
    limit: float | None = None,
    up_offset: float = 0.0,
    backend: str = "auto",
) -> Tensor:
    """``act(min(gate, limit)) * (clamp(up, -limit, limit) + up_offset)``, computed in float32.

    Autograd keeps only the two inputs. With the defaults, this is `swiglu`.

    Args:
        gate: Any shape. Slices of a wider projection are read in place.
        up: Shaped and typed as ``gate``.
        activation: ``"silu"``, which is ``x * sigmoid(alpha * x)``, ``"gelu"`` or ``"gelu_tanh"``.
        alpha: Only for ``"silu"``. gpt-oss uses 1.702.
        limit: Positive, or None for no clamp. A value exactly at it passes its gradient.
        up_offset: Added to ``up`` after its clamp.
        backend: ``"auto"``, or a backend that must run the call or raise.
    """
    return torch.ops.torchweld.gated_activation.default(
        gate, up, activation=activation, alpha=alpha, limit=limit, up_offset=up_offset, backend=backend
    )


def swiglu(gate: Tensor, up: Tensor, *, backend: str = "auto") -> Tensor:
    """``silu(gate) * up``, computed in float32. Autograd keeps only the two inputs.

    Args:
        gate: Any shape. Slices of a wider projection are read in place.
        up: Shaped and typed as ``gate``.
        backend: ``"auto"``, or a backend that must run the call or raise.
    """
    return torch.ops.torchweld.swiglu.default(gate, up, backend=backend)
