"""Prints the speed of each op's step on the CPU over that of its formula in `torchweld.reference`."""

import argparse
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

import torchweld
from benchmarks.harness import relative_error, run_step
from torchweld import reference

Step = Callable[[], list[Tensor]]
DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}


@dataclass(frozen=True)
class Size:
    tokens: int
    width: int
    classes: int


SIZES = [Size(256, 1024, 8192), Size(1024, 2048, 32000), Size(4096, 4096, 32000)]


def calls(size: Size, dtype: torch.dtype) -> dict[str, Callable[[], tuple[tuple[Any, ...], dict[str, Any]]]]:
    """For each op, what makes its arguments."""
    tokens, width, classes = size.tokens, size.width, size.classes
    features = width // 4  # a CPU's matrix products would otherwise hide all else

    def leaf(*shape: int, scale: float = 1) -> Tensor:
        return (scale * torch.randn(shape)).to(dtype).requires_grad_()

    rows, vector, heads = partial(leaf, tokens, width), partial(leaf, width), partial(leaf, 1, tokens, 4, 128)
    hidden, head = partial(leaf, tokens, features), partial(leaf, classes, features, scale=features**-0.5)
    ids, angles = torch.randint(classes, (tokens,)), torch.randn(tokens, 64).to(dtype)
    rate = torch.randn(1, tokens, 4).sigmoid()
    shares, experts = torch.rand(tokens, 8).topk(2)
    return {
        "rms_norm": lambda: ((rows(), (width,), vector()), {}),
        "layer_norm": lambda: ((rows(), (width,), vector(), vector()), {}),
        "dyt": lambda: ((rows(), leaf(1), vector(), vector()), {}),
        "swiglu": lambda: ((rows(), rows()), {}),
        "rope": lambda: ((leaf(1, tokens, width // 128, 128), angles, angles), {}),
        "group_norm": lambda: ((leaf(2, width, tokens // 2), 32, vector(), vector()), {"activation": "silu"}),
        "embedding": lambda: ((ids, head()), {}),
        "attention_residual": lambda: ((leaf(4, tokens, width), leaf(width, scale=width**-0.5), vector()), {}),
        "causal_conv1d": lambda: ((leaf(1, tokens, width), leaf(width, 4)), {"activation": "silu"}),
        "gated_delta_rule": lambda: ((heads(), heads(), heads(), rate.log(), rate), {"qk_l2norm": True}),
        "attention": lambda: ((heads(), heads(), heads()), {"causal": True}),
        "neighborhood_attention": lambda: ((heads(), heads(), heads(), 63), {}),
        "moe": lambda: ((hidden(), leaf(8, width, features), leaf(8, features, width // 2), experts, shares), {}),
        "mla_decode": lambda: (
            (leaf(4, 1, 16, 576).detach(), leaf(tokens // 16, 64, 576).detach(), *_full_pages(4, tokens)),
            {"scale": 576**-0.5},
        ),
        "cross_entropy": lambda: ((leaf(tokens, classes), ids), {}),
        "linear_cross_entropy": lambda: ((hidden(), head(), ids), {}),
        "linear_logprobs": lambda: ((hidden(), head(), ids), {}),
        "linear_jsd": lambda: ((hidden(), head(), hidden().detach(), head().detach()), {}),
    }


def _full_pages(sequences: int, tokens: int) -> tuple[Tensor, Tensor]:
    table = torch.randperm(sequences * tokens // 64, dtype=torch.int32).view(sequences, -1)
    return table, torch.full((sequences,), tokens, dtype=torch.int32)


def steps(op: str, arguments: tuple[Any, ...], options: dict[str, Any]) -> tuple[Step, Step]:
    """Ours, and the formula's."""

    def forward(function: Callable[..., Any], *inputs: Any) -> Tensor:
        out = function(*inputs, **options)
        return out[0] if isinstance(out, tuple) else out

    ours = partial(forward, getattr(torchweld, op))
    # The delta rule's own formula goes token by token, which nobody would train with.
    formula = partial(forward, getattr(reference, f"chunked_{op}", getattr(reference, op)))
    upstream = torch.randn_like(ours(*arguments))
    return partial(run_step, ours, arguments, upstream), partial(run_step, formula, arguments, upstream)


def _seconds(step: Step) -> float:
    start = time.perf_counter()
    step()
    return time.perf_counter() - start


def speedup(ours: Step, formula: Step, budget_seconds: float = 1.5) -> float:
    """The median over pairs of runs, which a machine that changes its speed disturbs least."""
    for actual, expected in zip(ours(), formula(), strict=True):
        if relative_error(actual, expected.float()) > 0.05:
            raise AssertionError("a result differs from the formula's")
    ratios: list[float] = []
    end = time.perf_counter() + budget_seconds
    while len(ratios) < 3 or time.perf_counter() < end:
        ratios.append(_seconds(formula) / _seconds(ours))
    return statistics.median(ratios)


def main() -> None:
    ops = list(calls(SIZES[0], torch.float32))
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cpu", description=__doc__)
    parser.add_argument("ops", nargs="*", metavar="OP", help=f"any of {', '.join(ops)}; all by default")
    parser.add_argument("--threads", type=int, default=1)
    options = parser.parse_args()
    if unknown := set(options.ops) - set(ops):
        parser.error(f"unknown op {', '.join(sorted(unknown))}")
    if options.threads < 1:
        parser.error("--threads must be at least 1")
    torch.set_num_threads(options.threads)
    torch.manual_seed(0)
    for op in options.ops or ops:
        for name, dtype in DTYPES.items():
            ratios = (speedup(*steps(op, *calls(size, dtype)[op]())) for size in SIZES)
            print(f"{op}, {name}:", *(f"{ratio:.2f}" for ratio in ratios), flush=True)


if __name__ == "__main__":
    main()
