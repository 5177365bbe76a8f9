import torch
import torch.nn.functional as F
from torch import Tensor


def moe(
    hidden: Tensor, gate_up_weight: Tensor, down_weight: Tensor, expert_index: Tensor, expert_weight: Tensor
) -> Tensor:
    """See `torchweld.moe`."""
    index = expert_index.flatten()
    slots_of_experts = index.argsort(stable=True).split(index.bincount(minlength=len(down_weight)).tolist())
    out = torch.zeros_like(hidden)
    for gate_up, down, slots in zip(gate_up_weight, down_weight, slots_of_experts, strict=False):
        tokens = slots // expert_index.shape[1]
        gate, up = F.linear(hidden.index_select(0, tokens), gate_up).tensor_split(2, -1)
        rows = F.linear(F.silu(gate) * up, down) * expert_weight.flatten().index_select(0, slots)[:, None]
        out.index_add_(0, tokens, rows.to(out.dtype))
    return out
