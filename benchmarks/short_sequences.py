"""Compares packed batches of many one-token or empty sequences with the same tokens in long ones.

It fails if a step takes over 1.5 times the time or the memory.
"""

import sys
from functools import partial
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor

import torchweld
from benchmarks.harness import Step, clock, peak_mib, random_step

TOKENS, MOST_COST = 32768, 1.5


def batches(tokens: int) -> dict[str, list[int]]:
    """The lengths of the sequences. A collator makes one-token ones by padding `position_ids` with 0."""
    eighth = tokens // 8
    return {"long": [eighth] * 8, "one token": [eighth] * 7 + [1] * eighth, "empty": [eighth] * 8 + [0] * eighth}


def steps(lengths: list[int]) -> dict[str, Step]:
    """Their tensors are on the default device."""
    bounds = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)

    def delta_rule(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Tensor:
        gates = F.logsigmoid(g.float()), beta.sigmoid()
        return torchweld.gated_delta_rule(q, k, v, *gates, qk_l2norm=True, cu_seqlens=bounds)[0]

    def convolve(x: Tensor, weight: Tensor) -> Tensor:
        return torchweld.causal_conv1d(x, weight, activation="silu", cu_seqlens=bounds)[0]

    attend = partial(torchweld.attention, causal=True, cu_seqlens_q=bounds, cu_seqlens_k=bounds)
    tokens = sum(lengths)
    keys, values = (1, tokens, 16, 128), (1, tokens, 32, 128)
    return {
        "attention": random_step(attend, *((tokens, heads, 128) for heads in (32, 8, 8))),
        "gated_delta_rule": random_step(delta_rule, keys, keys, values, values[:3], values[:3]),
        "causal_conv1d": random_step(convolve, (1, tokens, 8192), (8192, 4)),
    }


def main() -> None:
    if not torch.cuda.is_available():
        raise SystemExit("the benchmarks need a GPU")
    print(torch.cuda.get_device_name(), "| sequences | ms | peak MiB | time over long | memory over long")
    figures, costs = {}, []
    for batch, lengths in batches(TOKENS).items():
        with torch.device("cuda"):
            of_ops = steps(lengths)
        for op, step in of_ops.items():
            figures[op, batch] = time, memory = clock(step)[0], peak_mib(step)
            costs += [time / figures[op, "long"][0], memory / figures[op, "long"][1]]
            print(op, batch, f"{time:.3f}", memory, *(f"{cost:.2f}" for cost in costs[-2:]), sep=" | ", flush=True)
    sys.exit(max(costs) > MOST_COST)


if __name__ == "__main__":
    main()
