"""Times `backend="auto"` against plain PyTorch on a fixed set of calls, and fails if any is under 0.95 times as fast.

The sizes are those of real models. The calls vary what the other benchmarks hold still: dtypes, head sizes, padding and
packing.
"""

import itertools
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import torchweld
from benchmarks.attention import sdpa
from benchmarks.harness import Function, clock, relative_error, run_step
from torchweld import reference

LEAST_SPEED = 0.95


@dataclass(frozen=True)
class Call:
    name: str
    shapes: list[tuple[int, ...]]
    ours: Function
    plain: Function

    def inputs(self, dtype: torch.dtype) -> tuple[Tensor, ...]:
        return tuple((torch.randn(shape, dtype=dtype) / 4).requires_grad_() for shape in self.shapes)


def _packed(bounds: Tensor, *operands: Tensor) -> Tensor:
    out = torchweld.attention(
        *(x.flatten(0, 1) for x in operands), causal=True, cu_seqlens_q=bounds, cu_seqlens_k=bounds
    )
    return out.unflatten(0, operands[0].shape[:2])


def _attention_calls(length: int) -> Iterator[Call]:
    def shapes(heads: int, key_heads: int, key_dim: int, value_dim: int) -> list[tuple[int, ...]]:
        return [(4, length, heads, key_dim), (4, length, key_heads, key_dim), (4, length, key_heads, value_dim)]

    causal = partial(torchweld.attention, causal=True)
    for sizes in [
        *((12, 12, 64, 64), (16, 16, 36, 36), (16, 16, 72, 72), (32, 32, 100, 100)),
        *((32, 8, 128, 128), (16, 16, 192, 128), (8, 4, 256, 256), (8, 2, 512, 512)),
    ]:
        yield Call("attention, heads {}/{} of {}/{}".format(*sizes), shapes(*sizes), causal, partial(sdpa, causal=True))

    at, padding = torch.arange(length), (torch.tensor([0, 2, 3, 4]) * length // 5).int()
    lower, document = at <= at[:, None], torch.bucketize(at, padding[1:], right=True)
    bounds = F.pad((padding + length * torch.arange(4)[:, None]).flatten(), (0, 1), value=4 * length).int()
    blocks = lower | (at // (length // 8) == at[:, None] // (length // 8))
    # A padded query sees no key. We give it zeros and cuDNN does not, which shows in these calls' difference.
    batches: dict[str, tuple[Function, Tensor]] = {
        "padded": (partial(causal, leftpad_k=padding), lower & (at >= padding[:, None, None, None])),
        "packed": (partial(_packed, bounds), lower & (document == document[:, None])),
        "window": (partial(causal, window=(length // 4, 0)), lower & (at >= at[:, None] - length // 4)),
        "mask": (partial(torchweld.attention, mask=blocks[None, None]), blocks),
    }
    for (name, (ours, mask)), sizes in itertools.product(batches.items(), [(12, 12, 64, 64), (32, 8, 128, 128)]):
        yield Call(f"attention, {name}, heads of {sizes[2]}", shapes(*sizes), ours, partial(sdpa, mask=mask))


def _experts_in_turn(index: Tensor, hidden: Tensor, gate_up: Tensor, down: Tensor, weights: Tensor) -> Tensor:
    out = torch.zeros_like(hidden)
    for expert, (first, second) in enumerate(zip(gate_up, down, strict=True)):
        tokens, choices = torch.where(index == expert)
        gate, up = F.linear(hidden[tokens], first).chunk(2, -1)
        out = out.index_add(0, tokens, F.linear(F.silu(gate) * up, second) * weights[tokens, choices, None])
    return out


def _moe(index: Tensor, hidden: Tensor, gate_up: Tensor, down: Tensor, weights: Tensor) -> Tensor:
    return torchweld.moe(hidden, gate_up, down, index, weights)


def _other_calls(length: int) -> Iterator[Call]:
    tokens, width, classes = 4 * length, length, 16 * length + 1
    index, target = torch.rand(tokens, 16).topk(4).indices, torch.randint(classes, (tokens,))
    for inner in (width * 3 // 8, width * 3 // 8 + 4):
        shapes = [(tokens, width), (16, 2 * inner, width), (16, width, inner), (tokens, 4)]
        yield Call(f"moe, width {inner}", shapes, partial(_moe, index), partial(_experts_in_turn, index))
    for name, size in itertools.product(("rms_norm", "layer_norm"), (2 * width, 2 * width + 1)):
        ours, plain = getattr(torchweld, name), getattr(F, name)
        norms = [lambda x, weight, norm=norm: norm(x, weight.shape, weight, eps=1e-6) for norm in (ours, plain)]
        yield Call(f"{name}, width {size}", [(tokens, size), (size,)], *norms)
    for size in (4 * width, 3420):
        yield Call(f"swiglu, width {size}", [(tokens, size)] * 2, torchweld.swiglu, lambda gate, up: F.silu(gate) * up)
    geglu = partial(torchweld.gated_activation, activation="gelu_tanh")
    yield Call("GeGLU", [(tokens, 4 * width)] * 2, geglu, lambda gate, up: F.gelu(gate, approximate="tanh") * up)
    norms = [lambda x, *affine, norm=norm: norm(x, 32, *affine) for norm in (torchweld.group_norm, F.group_norm)]
    yield Call("group_norm", [(16, 320, 2 * length), (320,), (320,)], *norms)
    tables = dict(zip(("cos", "sin"), torch.rand(2, length, 64), strict=True))
    yield Call("rope", [(4, length, 32, 128)], partial(torchweld.rope, **tables), partial(reference.rope, **tables))
    yield Call("embedding", [(classes, width)], partial(torchweld.embedding, target), partial(F.embedding, target))
    yield Call(
        "cross_entropy",
        [(tokens, classes)],
        lambda logits: torchweld.cross_entropy(logits, target),
        lambda logits: F.cross_entropy(logits.float(), target),
    )
    yield Call(
        "linear_cross_entropy",
        [(tokens, width), (classes, width)],
        lambda hidden, weight: torchweld.linear_cross_entropy(hidden, weight, target),
        lambda hidden, weight: F.cross_entropy(F.linear(hidden, weight).float(), target),
    )


def calls(length: int = 2048) -> list[Call]:
    """Their tensors are on the default device. `length` scales the sequences, the widths and the vocabulary."""
    return [*_attention_calls(length), *_other_calls(length)]


def largest_difference(call: Call, inputs: tuple[Tensor, ...], upstream: Tensor) -> float:
    results = (run_step(function, inputs, upstream) for function in (call.ours, call.plain))
    return max(relative_error(ours, plain.float()) for ours, plain in zip(*results, strict=True))


def main() -> None:
    if not torch.cuda.is_available():
        raise SystemExit("the benchmarks need a GPU")
    with torch.device("cuda"):
        every_call = calls()
    print(torch.cuda.get_device_name(), "| dtype | torchweld, ms | PyTorch, ms | speed | difference")
    speeds = []
    for call, dtype in itertools.product(every_call, (torch.bfloat16, torch.float32)):
        with torch.device("cuda"):
            inputs = call.inputs(dtype)
        upstream = torch.randn_like(call.plain(*inputs))
        ours, plain = (clock(partial(run_step, function, inputs, upstream))[0] for function in (call.ours, call.plain))
        speeds.append(plain / ours)
        figures = ours, plain, plain / ours, largest_difference(call, inputs, upstream)
        print(call.name, dtype, *(f"{figure:.3f}" for figure in figures), sep=" | ", flush=True)
    sys.exit(min(speeds) < LEAST_SPEED)


if __name__ == "__main__":
    main()
