"""The cases of the mixture of experts."""

from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import torchweld
from benchmarks.harness import Case, Function, random
from torchweld import reference


def _inputs(
    tokens: int, features: int, intermediate: int, experts: int, choices: int, skew: float
) -> tuple[Tensor, ...]:
    logits = torch.randn(tokens, experts, device="cuda") + skew * torch.randn(experts, device="cuda")
    weights, index = logits.softmax(-1).topk(choices)
    gate_up, down = random(experts, 2 * intermediate, features), random(experts, features, intermediate)
    return random(tokens, features), gate_up.mul_(0.02), down.mul_(0.02), index.int(), weights.bfloat16()


def _grouped_mm(hidden: Tensor, gate_up: Tensor, down: Tensor, index: Tensor, weights: Tensor) -> Tensor:
    sorted_index, slots = index.flatten().sort()
    experts = torch.arange(len(gate_up), dtype=index.dtype, device=index.device)
    ends = torch.searchsorted(sorted_index, experts, right=True, out_int32=True)
    gate, up = torch._grouped_mm(hidden[slots // index.shape[1]], gate_up.mT, ends).chunk(2, -1)
    rows = torch._grouped_mm(F.silu(gate) * up, down.mT, ends)
    return (rows[slots.argsort()].unflatten(0, index.shape) * weights[..., None]).sum(1)


def moe() -> Iterator[Case]:
    """Names are tokens x features x intermediate. Under skew, the busiest expert gets most of the tokens."""
    contenders: dict[str, Function] = {
        "torchweld": torchweld.moe,
        "torchweld, sm80": partial(torchweld.moe, backend="sm80"),
        "torch._grouped_mm": _grouped_mm,
    }
    for tokens, features, intermediate, experts, choices, skew in [
        (16384, 2048, 768, 128, 8, 0.0),
        (16384, 2048, 768, 128, 8, 1.5),
        (16384, 2048, 512, 512, 10, 0.0),
        (8192, 4096, 14336, 4, 2, 0.0),
    ]:
        forward = 6 * tokens * choices * features * intermediate
        yield Case(
            name=f"{tokens}x{features}x{intermediate}, {choices} of {experts}" + (", skewed" if skew else ""),
            make_inputs=partial(_inputs, tokens, features, intermediate, experts, choices, skew),
            contenders=contenders,
            oracle=reference.moe,
            flops=(forward, 3 * forward),
        )
