"""The cases of the ops that only stream rows: the norms, DyT, SwiGLU, rope and the short convolution."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import torchweld
from benchmarks import peers
from benchmarks.harness import Case, Function, compiled, random, randoms
from torchweld import reference

MATRICES = [(32768, 4096), (16384, 7168)]
HEADS = (1048576, 128)
GATINGS: dict[str, dict[str, Any]] = {
    "GeGLU": {"activation": "gelu_tanh"},
    "gpt-oss's clamped SwiGLU": {"alpha": 1.702, "limit": 7.0, "up_offset": 1.0},
}


def _case(
    shapes: Sequence[tuple[int, ...]],
    ours: Function,
    eager: Function,
    others: Mapping[str, Function] | None = None,
    passes: tuple[int, int] = (2, 5),
    note: str = "",
) -> Case:
    """`passes` are the fewest that a forward and a step can make over tensors of the first shape."""
    tensor_bytes = 2 * math.prod(shapes[0])
    return Case(
        name="x".join(map(str, shapes[0])) + (f", {note}" if note else ""),
        make_inputs=partial(randoms, *shapes),
        contenders={"torchweld": ours, "eager": eager, "torch.compile": compiled(eager)} | dict(others or {}),
        oracle=eager,
        bytes=(passes[0] * tensor_bytes, passes[1] * tensor_bytes),
    )


def rms_norm() -> Iterator[Case]:
    def ours(x: Tensor, weight: Tensor, gate: Tensor | None = None) -> Tensor:
        return torchweld.rms_norm(x, weight.shape, weight, 1e-6, gate=gate)

    def eager(x: Tensor, weight: Tensor, gate: Tensor | None = None) -> Tensor:
        out = F.rms_norm(x, weight.shape, weight, 1e-6)
        return out if gate is None else out * F.silu(gate)

    for shape in [*MATRICES, HEADS]:
        others: dict[str, Function] = {
            "Liger": peers.liger("LigerRMSNormFunction", 1e-6, 0.0, "llama", False),
            "quack": peers.quack_rms_norm,
        }
        yield _case([shape, shape[1:]], ours, eager, others)
    yield _case([HEADS, HEADS[1:], HEADS], ours, eager, passes=(3, 8), note="gated")


def layer_norm() -> Iterator[Case]:
    for shape in MATRICES:
        yield _case(
            [shape, shape[1:], shape[1:]],
            lambda x, weight, bias: torchweld.layer_norm(x, weight.shape, weight, bias),
            lambda x, weight, bias: F.layer_norm(x, weight.shape, weight, bias),
            {"Liger": peers.liger("LigerLayerNormFunction", 1e-5)},
        )


def dyt() -> Iterator[Case]:
    for shape in MATRICES:
        yield _case(
            [shape, (1,), shape[1:], shape[1:]],
            torchweld.dyt,
            reference.dyt,
            {"Liger": peers.liger("LigerDyTFunction")},
        )


def swiglu() -> Iterator[Case]:
    yield _case([(16384, 14336)] * 2, torchweld.swiglu, reference.swiglu, passes=(3, 8))


def gated_activation() -> Iterator[Case]:
    def with_plain_clamps(gate: Tensor, up: Tensor, limit: float | None = None, **options: Any) -> Tensor:
        """Models call `torch.clamp`, which is quicker than the reference's clamp."""
        if limit is not None:
            gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
        return reference.gated_activation(gate, up, **options)

    for name, options in GATINGS.items():
        ours, eager = partial(torchweld.gated_activation, **options), partial(with_plain_clamps, **options)
        yield _case([(16384, 14336)] * 2, ours, eager, passes=(3, 8), note=name)


def rope() -> Iterator[Case]:
    phases = random(8192, 64, dtype=torch.float32)
    for interleaved in (False, True):
        options: dict[str, Any] = {"cos": phases.cos(), "sin": phases.sin(), "interleaved": interleaved}
        ours, eager = partial(torchweld.rope, **options), partial(reference.rope, **options)
        yield _case([(4, 8192, 32, 128)], ours, eager, passes=(2, 4), note="interleaved" * interleaved)


def causal_conv1d() -> Iterator[Case]:
    def eager(x: Tensor, weight: Tensor) -> Tensor:
        return F.silu(F.conv1d(x.mT, weight[:, None], padding=3, groups=len(weight))[..., : x.shape[1]]).mT

    for shape in [(1, 8192, 8192), (8, 4096, 8192), (1, 32768, 1536)]:
        yield _case(
            [shape, (shape[2], 4)],
            lambda x, weight: torchweld.causal_conv1d(x, weight, activation="silu")[0],
            eager,
            {"torch.compile, shifted sums": compiled(_shifted_sums)},
        )


def _shifted_sums(x: Tensor, weight: Tensor) -> Tensor:
    return reference.causal_conv1d(x, weight, activation="silu")[0]


def _embedding_inputs(tokens: int, rows: int, width: int, frequent_share: float) -> tuple[Tensor, ...]:
    ids = torch.randint(rows, (tokens,), device="cuda")
    return ids.masked_fill_(torch.rand(tokens, device="cuda") < frequent_share, rows - 1), random(rows, width)


def embedding() -> Iterator[Case]:
    tokens, rows, width = 16384, 129280, 7168
    for frequent_share, note in [(0.0, ""), (0.5, ", half of them one id")]:
        yield Case(
            name=f"{tokens} of {rows}x{width}{note}",
            make_inputs=partial(_embedding_inputs, tokens, rows, width, frequent_share),
            contenders={
                "torchweld": torchweld.embedding,
                "eager": F.embedding,
                "Liger": peers.liger_embedding,
            },
            oracle=F.embedding,
            bytes=(2 * 2 * tokens * width, 2 * (3 * tokens + rows) * width),
        )


def attention_residual() -> Iterator[Case]:
    layers, tokens, width = 8, 8192, 4096
    layer_bytes = 2 * tokens * width
    yield Case(
        name=f"{layers}x{tokens}x{width}",
        make_inputs=lambda: (random(layers, tokens, width), random(width) / width**0.5, random(width)),
        contenders={
            "torchweld": torchweld.attention_residual,
            "eager": reference.attention_residual,
            "torch.compile": compiled(reference.attention_residual),
            "Liger": peers.liger("LigerAttnResFunction", 1e-6),
        },
        oracle=reference.attention_residual,
        bytes=((layers + 1) * layer_bytes, (3 * layers + 2) * layer_bytes),
    )


GROUPS = {
    group.__name__: group
    for group in (
        rms_norm,
        layer_norm,
        dyt,
        swiglu,
        gated_activation,
        rope,
        causal_conv1d,
        embedding,
        attention_residual,
    )
}
