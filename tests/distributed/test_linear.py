import gc
import time

import pytest
import torch
import torch.distributed as dist

from tests.registry.attention import SPEC  # noqa: F401  (files the GPU tests under that op)
from tests.support.accuracy import rms
from tests.support.spec import Maker
from torchweld.distributed import sequence_parallel_linear

pytestmark = pytest.mark.xdist_group("ranks")
each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def on_whole_equals_sharded(group, device, dtype, fp8, limit, frozen=None):
    rank, world, make = dist.get_rank(group), dist.get_world_size(group), Maker(device, dtype)
    x, weight, bias = make.normal(24, 2, 64), make.normal(192, 64), make.normal(192)
    x[0], x[1] = 0, x[1] * 1000
    upstream = make.normal(24, 2, 192)
    whole = [tensor.double().requires_grad_() for tensor in (x, weight, bias)]
    truth = torch.nn.functional.linear(*whole)
    truth.backward(upstream.double())

    shards = [t.chunk(world)[rank].detach().requires_grad_(i != frozen) for i, t in enumerate((x, weight, bias))]
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor.nbytes) or tensor, lambda t: t):
        out = sequence_parallel_linear(*shards, group=group, fp8=fp8)
    assert sum(saved) <= shards[1].nbytes + (frozen != 1) * shards[0].nbytes
    out.backward(upstream.chunk(world, 2)[rank])
    truth = truth.detach().chunk(world, 2)[rank]
    assert out.dtype == dtype
    pairs = [(out[1], truth[1]), (out[2:], truth[2:])]
    pairs += [(s.grad, w.grad.chunk(world)[rank]) for s, w in zip(shards, whole, strict=True) if s.requires_grad]
    for actual, expected in pairs:
        assert rms(actual - expected) < limit * rms(expected)


@each_device
@pytest.mark.parametrize("world", [1, 3, 4])
@pytest.mark.parametrize(
    ("dtype", "fp8", "limit"),
    [(torch.float32, False, 1e-5), (torch.bfloat16, False, 0.004), (torch.bfloat16, True, 0.05)],
)
def test_results_and_gradients(ranks, device, world, dtype, fp8, limit):
    ranks.run(world, on_whole_equals_sharded, device, dtype, fp8, limit)


@pytest.mark.parametrize("frozen", [0, 1, 2])
def test_a_frozen_argument(ranks, frozen):
    ranks.run(2, on_whole_equals_sharded, "cpu", torch.float64, False, 1e-12, frozen)


def on_memory(group, device, fp8):
    """In gathered inputs: what is held between forward and backward, the peak, and the growth over 100 steps."""
    x, weight = (torch.randn(rows, 512, dtype=torch.bfloat16, device=device, requires_grad=True) for rows in (256, 16))
    gathered = x.nbytes * dist.get_world_size(group)

    def allocated():
        time.sleep(0.2)  # gloo's thread lets go of a transfer just after it ends
        if device == "cuda":
            return torch.cuda.memory_allocated()
        return sum(found.nbytes for found in gc.get_objects() if type(found) is torch.Tensor)

    def step():
        torch.autograd.grad(sequence_parallel_linear(x, weight, group=group, fp8=fp8).sum(), [x, weight])

    step()
    gc.collect()
    gc.disable()
    try:
        before = allocated()
        if device == "cuda":
            torch.cuda.reset_peak_memory_stats()
        for _ in range(100):
            step()
        peak = torch.cuda.max_memory_allocated() if device == "cuda" else before
        out = sequence_parallel_linear(x, weight, group=group, fp8=fp8)
        return (allocated() - before - out.nbytes) / gathered, (peak - before) / gathered
    finally:
        gc.enable()


@each_device
@pytest.mark.parametrize("fp8", [False, True])
def test_memory_is_flat_and_no_gathered_input_is_held(ranks, device, fp8):
    for held, peak in ranks.run(4, on_memory, device, fp8):
        assert held < 0.2
        assert peak < 4.5  # the gathered input, its gradient leaving and arriving, and the libraries' own scratch


def on_mismatch(group):
    with pytest.raises(ValueError, match="x must be alike on all ranks"):
        sequence_parallel_linear(torch.ones(2 + dist.get_rank(group), 4), torch.ones(3, 4), group=group)
    with pytest.raises((ValueError, RuntimeError), match="weight must have shape"):
        sequence_parallel_linear(torch.ones(2, 4), torch.ones(3, 4 + dist.get_rank(group)), group=group)


def test_a_mismatch_raises_on_every_rank(ranks):
    ranks.run(2, on_mismatch)


def test_autocast_with_float32_parameters():
    x, weight = torch.randn(4, 8, requires_grad=True), torch.randn(3, 8, requires_grad=True)
    with torch.autocast("cpu", torch.bfloat16):
        out, expected = sequence_parallel_linear(x, weight), torch.nn.functional.linear(x, weight)
    assert torch.equal(out, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), [x, weight]) for y in (out, expected)))
