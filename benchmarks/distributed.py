"""Times causal ring attention, forward and backward, at 16 heads of 192/128.

Under ``torchrun`` it times the real ring. Alone, it times the compute of each rank of an imagined ring on one GPU.
"""

import argparse
import os
from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

import torchweld
from benchmarks.harness import clock, random
from torchweld.distributed._group import Group, Pending


class WithoutTransfers(Group):
    """A rank that receives what it sends, at no cost."""

    def shift(self, tensors: Sequence[Tensor], hops: int) -> Pending:
        return Pending([], None, lambda: list(tensors))


def times(function: Callable[..., Tensor], tokens: int) -> tuple[float, float]:
    """Of a forward and of a step, in milliseconds."""
    inputs = [random(1, tokens, 16, size).requires_grad_() for size in (192, 192, 128)]
    upstream = random(1, tokens, 16, 128)
    forward = partial(function, *inputs, causal=True)
    # With no budget, every rank repeats equally often.
    return clock(forward, 0)[0], clock(lambda: torch.autograd.grad(forward(), inputs, upstream), 0)[0]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.distributed", description=__doc__)
    parser.add_argument("--tokens", type=int, default=131072, help="of the whole sequence")
    parser.add_argument("--world", type=int, default=8, help="of the imagined ring")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("the benchmarks need a GPU")

    if "LOCAL_RANK" in os.environ:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        dist.init_process_group("nccl")
        groups = [Group.of(None)]
    else:
        groups = [WithoutTransfers(None, rank, options.world) for rank in range(options.world)]
    world = groups[0].size
    forward, step = (whole / world for whole in times(torchweld.attention, options.tokens))
    print(f"{torch.cuda.get_device_name()}, the whole over {world}: forward {forward:.2f} ms, step {step:.2f} ms")
    for group in groups:
        ring = partial(torchweld.distributed.context_parallel_attention, group=group, check=False)
        mine = times(ring, options.tokens // world)
        print(f"rank {group.rank}: forward {mine[0]:.2f} ms, step {mine[1]:.2f} ms, {mine[1] / step:.3f} of its share")
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
