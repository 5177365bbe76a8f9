"""The cases of the mixture of experts."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import torchweld
from benchmarks import peers
from benchmarks.harness import Case, Function, random
from benchmarks.row_cases import GATINGS
from torchweld import reference


def _inputs(
    tokens: int, features: int, intermediate: int, experts: int, choices: int, skew: float = 0.0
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


def _gpt_oss_inputs(*sizes: int) -> tuple[Tensor, ...]:
    """The weights are stored transposed, and have biases."""
    hidden, gate_up, down, index, weights = _inputs(*sizes)
    biases = (random(*weight.shape[:2]).mul_(0.02) for weight in (gate_up, down))
    return hidden, gate_up.mT.contiguous(), down.mT.contiguous(), index, weights, *biases


def _as_gpt_oss(function: Function, hidden: Tensor, gate_up: Tensor, down: Tensor, *others: Tensor) -> Tensor:
    index, weights, gate_up_bias, down_bias = others
    options = {"gate_up_bias": gate_up_bias, "down_bias": down_bias, **GATINGS["gpt-oss's clamped SwiGLU"]}
    return function(hidden, gate_up.mT, down.mT, index, weights, interleaved=True, **options)


def _cases_with_options() -> Iterator[Case]:
    """Each is to be compared with the SwiGLU case of its sizes. The second sizes are gpt-oss-20b's."""
    functions: list[Function] = [torchweld.moe, reference.moe]
    geglu = [partial(function, **GATINGS["GeGLU"]) for function in functions]
    gpt_oss = [partial(_as_gpt_oss, function) for function in functions]
    cases: list[tuple[tuple[int, ...], str, Callable[..., tuple[Tensor, ...]], Sequence[Function]]] = [
        ((16384, 2048, 768, 128, 8), "GeGLU", _inputs, geglu),
        ((16384, 2048, 768, 128, 8), "gpt-oss's options", _gpt_oss_inputs, gpt_oss),
        ((8192, 2880, 2880, 32, 4), "gpt-oss's options", _gpt_oss_inputs, gpt_oss),
    ]
    for sizes, note, make_inputs, (ours, oracle) in cases:
        tokens, features, intermediate, experts, choices = sizes
        name = f"{tokens}x{features}x{intermediate}, {choices} of {experts}, {note}"
        forward = 6 * math.prod(sizes) / experts
        yield Case(name, partial(make_inputs, *sizes), {"torchweld": ours}, oracle, (forward, 3 * forward))


def moe() -> Iterator[Case]:
    """Names are tokens x features x intermediate. Under skew, the busiest expert gets most of the tokens."""
    contenders: dict[str, Function] = {
        "torchweld": torchweld.moe,
        "torchweld, sm80": partial(torchweld.moe, backend="sm80"),
        "torch._grouped_mm": _grouped_mm,
        "SonicMoE": peers.sonic_moe,
    }
    for tokens, features, intermediate, experts, choices, skew in [
        (16384, 2048, 768, 128, 8, 0.0),
        (16384, 2048, 768, 128, 8, 1.5),
        (16384, 2048, 512, 512, 10, 0.0),
        (8192, 4096, 14336, 4, 2, 0.0),
        (8192, 2880, 2880, 32, 4, 0.0),
    ]:
        forward = 6 * tokens * choices * features * intermediate
        yield Case(
            name=f"{tokens}x{features}x{intermediate}, {choices} of {experts}" + (", skewed" if skew else ""),
            make_inputs=partial(_inputs, tokens, features, intermediate, experts, choices, skew),
            contenders=contenders,
            oracle=reference.moe,
            flops=(forward, 3 * forward),
            peer_in_turn="SonicMoE",
        )
    yield from _cases_with_options()
