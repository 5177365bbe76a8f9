"""Times a context-parallel step, forward and backward, in bfloat16.

Under ``torchrun`` it times the real ranks. Alone, it times the compute of imagined ranks on one GPU, and counts the
bytes that each would send.
"""

import argparse
import os
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import linear, softplus

import torchweld
from benchmarks.harness import clock_in_turn, clock_once, peak_mib
from torchweld.distributed import (
    context_parallel_attention,
    context_parallel_causal_conv1d,
    context_parallel_gated_delta_rule,
)
from torchweld.distributed._group import Group, Pending

Step = Callable[[], object]
Random = Callable[..., Tensor]


class WithoutTransfers(Group):
    """A rank that receives what it sends, at no cost."""

    sent_bytes = 0

    def shift(self, tensors: Sequence[Tensor], hops: Sequence[int]) -> Pending:
        self.sent_bytes += sum(x.nbytes for x, distance in zip(tensors, hops, strict=True) if distance % self.size)
        return Pending([], None, lambda: list(tensors))

    def all_to_all(self, stacked: Tensor) -> Pending:
        self.sent_bytes += stacked[1:].nbytes
        return Pending([], None, stacked.contiguous)

    def all_to_all_rows(self, rows: Tensor, sent_counts: Sequence[int], received_counts: Sequence[int]) -> Pending:
        self.sent_bytes += rows[sent_counts[self.rank] :].nbytes
        return Pending([], None, lambda: rows.new_zeros(sum(received_counts), *rows.shape[1:]))


def make_step(function: Callable[..., Tensor], inputs: Sequence[Tensor], upstream: Tensor) -> Step:
    leaves = [x.requires_grad_() for x in inputs]
    return lambda: torch.autograd.grad(function(*leaves), leaves, upstream)


def ring(random: Random, tokens: int, group: Group | None) -> Step:
    """Causal attention at 16 heads of 192/128. With no group, it is the plain op."""
    op = partial(context_parallel_attention, group=group, check=False) if group else torchweld.attention
    inputs = [random(1, tokens, 16, size) for size in (192, 192, 128)]
    return make_step(partial(op, causal=True), inputs, random(1, tokens, 16, 128))


def delta_rule(random: Random, tokens: int, group: Group | None) -> Step:
    """16 key heads and 32 value heads of 128."""
    op = partial(context_parallel_gated_delta_rule, group=group, check=False) if group else torchweld.gated_delta_rule
    inputs = [random(1, tokens, heads, 128) for heads in (16, 16, 32)]
    inputs += [-softplus(random(1, tokens, 32).float()), random(1, tokens, 32).sigmoid()]
    return make_step(lambda *given: op(*given, qk_l2norm=True)[0], inputs, random(1, tokens, 32, 128))


def layer_step(random: Random, tokens: int, layer: Callable[..., Tensor], *shapes: tuple[int, ...]) -> Step:
    parameters = [random(*shape) / shape[-1] ** 0.5 for shape in shapes]
    return make_step(layer, [random(1, tokens, 2048), *parameters], random(1, tokens, 2048))


def delta_net_layer(random: Random, tokens: int, group: Group | None, comm: str = "states") -> Step:
    """Qwen3-Next's Gated DeltaNet, with its projections, convolution and gated norm."""

    def layer(x: Tensor, *parameters: Tensor) -> Tensor:
        *projections, taps, norm_weight, out_weight = parameters
        qkv, gate, b, a = (linear(x, weight) for weight in projections)
        qkv, _ = context_parallel_causal_conv1d(qkv, taps, activation="silu", group=group, check=False)
        q, k, v = qkv.unflatten(2, (-1, 128)).split([16, 16, 32], 2)
        out, _ = context_parallel_gated_delta_rule(
            q, k, v, -softplus(a.float()), b.sigmoid(), qk_l2norm=True, group=group, comm=comm, check=False
        )
        return linear(torchweld.rms_norm(out, 128, norm_weight, gate=gate.view_as(out)).flatten(2), out_weight)

    projections = [(rows, 2048) for rows in (8192, 4096, 32, 32)]
    return layer_step(random, tokens, layer, *projections, (8192, 4), (128,), (2048, 4096))


def attention_layer(random: Random, tokens: int, group: Group | None) -> Step:
    """Qwen3-Next's attention, 16 heads of 256 on 2 key heads, with its projections and its gate."""

    def layer(x: Tensor, *weights: Tensor) -> Tensor:
        q, k, v, gate = (linear(x, weight).unflatten(2, (-1, 256)) for weight in weights[:-1])
        out = context_parallel_attention(q, k, v, causal=True, group=group, check=False)
        return linear((out * gate.sigmoid()).flatten(2), weights[-1])

    return layer_step(random, tokens, layer, *[(rows, 2048) for rows in (4096, 512, 512, 4096)], (2048, 4096))


@dataclass(frozen=True)
class Case:
    make: Callable[[Random, int, Group | None], Step]
    tokens: int
    rounds: int
    is_op: bool
    """An op is timed on every rank and as a whole. Of a layer, which would not fit, only the first rank is timed."""


CASES = {
    "ring": Case(ring, 2**17, 9, True),
    "delta-rule": Case(delta_rule, 2**17, 9, True),
    "delta-net-layer": Case(delta_net_layer, 2**20, 9, False),
    "delta-net-layer-by-heads": Case(partial(delta_net_layer, comm="all_to_all"), 2**20, 9, False),
    "attention-layer": Case(attention_layer, 2**20, 1, False),
}


def clock_on_host(step: Step) -> float:
    start = time.perf_counter()
    step()
    return 1000 * (time.perf_counter() - start)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.distributed", description=__doc__)
    parser.add_argument("case", nargs="?", choices=CASES, default="ring")
    parser.add_argument("--tokens", type=int, help="of the whole sequence: 2^17 for an op and 2^20 for a layer")
    parser.add_argument("--world", type=int, default=8, help="the number of imagined ranks")
    parser.add_argument("--rounds", type=int, help="of timing, after one that warms up")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    options = parser.parse_args(arguments)
    case, on_gpu = CASES[options.case], options.device == "cuda"
    tokens, rounds = options.tokens or case.tokens, options.rounds or case.rounds
    if on_gpu and not torch.cuda.is_available():
        parser.error("the benchmarks need a GPU; --device cpu only tries them")

    if "LOCAL_RANK" in os.environ:
        if on_gpu:
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        dist.init_process_group("nccl" if on_gpu else "gloo")
        groups = [Group.of(None)]
    else:
        ranks = range(options.world if case.is_op else 1)
        groups = [WithoutTransfers(None, rank, options.world) for rank in ranks]
    world, random = groups[0].size, partial(torch.randn, device=options.device, dtype=torch.bfloat16)
    steps = [case.make(random, tokens // world, group) for group in groups]
    if case.is_op:
        steps.append(case.make(random, tokens, None))
    # These steps take the host several milliseconds to launch, so it needs a longer start than one op does.
    clock = partial(clock_once, head_start=40_000_000) if on_gpu else clock_on_host
    peaks = list(map(peak_mib if on_gpu else clock, steps))  # This is also the warm-up. Only a GPU's are printed.
    times = [statistics.median(of_step) for of_step in clock_in_turn(steps, clock, rounds)]

    print(f"{torch.cuda.get_device_name() if on_gpu else 'CPU'}: {options.case}, {tokens} tokens on {world} ranks")
    if case.is_op:
        print(f"a step of the whole op over {world}: {times[-1] / world:.2f} ms")
    for group, taken, peak in zip(groups, times, peaks, strict=False):
        figures = [f"{taken:.2f} ms"]
        if case.is_op:
            figures.append(f"{taken * world / times[-1]:.3f} of its share")
        if isinstance(group, WithoutTransfers):
            figures.append(f"sends {group.sent_bytes // (1 + rounds)} bytes")
        if on_gpu:
            figures.append(f"peak {peak} MiB")
        print(f"rank {group.rank}: {', '.join(figures)}")
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
