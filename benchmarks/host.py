"""Prints the host's time for one small call of each op, forward and backward, and the kernels that it launches."""

import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

import torchweld as tw
from benchmarks.harness import Function, random

Step = Callable[[], object]
TOKENS, WIDTH, HEADS, VOCABULARY = 128, 256, 2, 1024


def step_of(function: Function, *inputs: Tensor) -> Step:
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    upstream = torch.ones_like(function(*leaves))
    return lambda: torch.autograd.grad(function(*leaves), leaves, upstream)


def small_steps() -> dict[str, Step]:
    x, vector, table = random(TOKENS, WIDTH), random(WIDTH), random(VOCABULARY, WIDTH)
    heads, angles = random(1, TOKENS, HEADS, 128), random(TOKENS, 64)
    rate = random(1, TOKENS, HEADS, dtype=torch.float32).sigmoid()
    ids = torch.randint(VOCABULARY, (TOKENS,), device=x.device)
    shares, experts = random(TOKENS, 4).topk(2)
    return {
        "PyTorch's layer_norm": step_of(lambda x, *rest: torch.layer_norm(x, (WIDTH,), *rest), x, vector, vector),
        "layer_norm": step_of(lambda x, *rest: tw.layer_norm(x, (WIDTH,), *rest), x, vector, vector),
        "rms_norm": step_of(lambda x, weight: tw.rms_norm(x, (WIDTH,), weight), x, vector),
        "dyt": step_of(tw.dyt, x, random(1), vector, vector),
        "swiglu": step_of(tw.swiglu, x, x),
        "rope": step_of(lambda x: tw.rope(x, angles, angles), heads),
        "group_norm": step_of(lambda x, *rest: tw.group_norm(x, 32, *rest), random(2, WIDTH, 8, 8), vector, vector),
        "embedding": step_of(partial(tw.embedding, ids), table),
        "attention_residual": step_of(tw.attention_residual, random(4, TOKENS, WIDTH), vector, vector),
        "causal_conv1d": step_of(lambda *inputs: tw.causal_conv1d(*inputs)[0], x[None], random(WIDTH, 4)),
        "gated_delta_rule": step_of(
            lambda *inputs: tw.gated_delta_rule(*inputs, qk_l2norm=True)[0], heads, heads, heads, rate.log(), rate
        ),
        "attention": step_of(partial(tw.attention, causal=True), heads, heads, heads),
        "neighborhood_attention": step_of(partial(tw.neighborhood_attention, kernel_size=7), heads, heads, heads),
        "moe": step_of(
            lambda x, up, down, shares: tw.moe(x, up, down, experts, shares),
            *(x, random(4, 2 * 128, WIDTH), random(4, WIDTH, 128), shares),
        ),
        "cross_entropy": step_of(partial(tw.cross_entropy, target=ids), random(TOKENS, VOCABULARY)),
        "linear_cross_entropy": step_of(partial(tw.linear_cross_entropy, target=ids), x, table),
        "linear_logprobs": step_of(partial(tw.linear_logprobs, target=ids), x, table),
        "linear_jsd": step_of(partial(tw.linear_jsd, teacher_hidden=x, teacher_weight=table), x, table),
    }


def host_microseconds(step: Step) -> float:
    times = []
    for _ in range(200):
        torch.cuda.synchronize()
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e6


def count_kernels(step: Step) -> int:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        step()
        torch.cuda.synchronize()
    return sum(event.device_type.name == "CUDA" for event in profile.events())


def main() -> None:
    if not torch.cuda.is_available():
        raise SystemExit("the benchmarks need a GPU")
    steps = small_steps()
    # Launches stay slower once the profiler has run.
    times = {name: host_microseconds(step) for name, step in steps.items()}
    for name, step in steps.items():
        print(f"{name}: {times[name]:.0f} µs, {count_kernels(step)} kernels", flush=True)


if __name__ == "__main__":
    main()
