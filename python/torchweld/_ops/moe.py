import torch
from torch import Tensor


def moe(
    hidden: Tensor,
    gate_up_weight: Tensor,
    down_weight: Tensor,
    expert_index: Tensor,
    expert_weight: Tensor,
    *,
    backend: str = "auto",
) -> Tensor:
    """A mixture of experts: each token's weighted sum of ``down(silu(gate(x)) * up(x))`` over the experts it chose.

    Args:
        hidden: ``[T, D]``, like the result.
        gate_up_weight: ``[E, 2 * I, D]``, with the gate's rows first.
        down_weight: ``[E, D, I]``.
        expert_index: ``[T, k]``, from 0 to ``E``. A choice of ``E`` adds nothing, whatever its weight.
        expert_weight: ``[T, k]``, in the dtype of ``hidden`` or float32.
        backend: ``"auto"``, or a backend that must run the call or raise.
    """
    return torch.ops.torchweld.moe.default(
        hidden, gate_up_weight, down_weight, expert_index, expert_weight, backend=backend
    )
