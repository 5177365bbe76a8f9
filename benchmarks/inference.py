"""The cases that have no backward: FP8 attention, decoding, and one token of the delta rule."""

import importlib
from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import torchweld
from benchmarks import peers
from benchmarks.harness import Case, random
from torchweld import reference

ATTENTION_SHAPES = [
    (1, 4096, 128, 128, 192, 128),
    (1, 16384, 16, 16, 192, 128),
    (16, 1024, 16, 16, 192, 128),
    (2, 8192, 32, 8, 128, 128),
    (2, 4096, 32, 8, 128, 128),
    (2, 8192, 16, 2, 256, 256),
]
"""Batch, length, query heads, key heads, key size and value size."""

DECODE_SCALE = 576**-0.5


def first_head_group(key_heads: int, tensor: Tensor) -> Tensor:
    return tensor[:1, :, : tensor.shape[2] // key_heads]


def _in_both_dtypes(*shapes: tuple[int, ...]) -> tuple[Tensor, ...]:
    narrow = [random(*shape).to(torch.float8_e4m3fn) for shape in shapes]
    return *narrow, *(tensor.bfloat16() for tensor in narrow)


def attention_fp8() -> Iterator[Case]:
    for batch, length, heads, key_heads, key_dim, value_dim in ATTENTION_SHAPES:
        shapes = [(batch, length, *rest) for rest in [(heads, key_dim), (key_heads, key_dim), (key_heads, value_dim)]]
        flops = batch * heads * length**2 * (key_dim + value_dim) / 2  # FP8 products run at twice the measured rate
        yield Case(
            name=f"{batch}x{length}, heads {heads}/{key_heads}, size {key_dim}/{value_dim}",
            make_inputs=partial(_in_both_dtypes, *shapes),
            contenders={
                "torchweld": lambda *inputs: torchweld.attention(*inputs[:3], causal=True),
                "torchweld, bfloat16": lambda *inputs: torchweld.attention(*inputs[3:], causal=True),
                "FlashAttention-3": lambda *inputs: peers.flash_attention_3(*inputs[:3]),
            },
            oracle=lambda *inputs: reference.attention(*inputs[:3], causal=True),
            flops=(flops, flops),
            shrink=partial(first_head_group, key_heads),
            has_backward=False,
            error_limit=0.04,
        )


def _paged(batch: int, queries: int, length: int, heads: int, page_size: int) -> tuple[Tensor, ...]:
    pages = batch * length // page_size
    table = torch.randperm(pages, device="cuda").int().view(batch, -1)
    return random(batch, queries, heads, 576), random(pages, page_size, 576), table, table.new_full((batch,), length)


def mla_decode() -> Iterator[Case]:
    for batch, queries, length, heads, page_size in [
        *((128, 1, 4096, heads, page_size) for heads in (16, 128) for page_size in (64, 1, 16, 128)),
        (128, 2, 4096, 128, 64),
        (1, 1, 32768, 16, 64),
        (8, 1, 8192, 32, 64),
    ]:
        flops, traffic = (
            2 * batch * queries * length * heads * 1088,
            2 * batch * (length * 576 + queries * heads * 1088),
        )
        yield Case(
            name=f"{batch}x{length}, {queries}x{heads} heads, pages of {page_size}",
            make_inputs=partial(_paged, batch, queries, length, heads, page_size),
            contenders={
                "torchweld": partial(torchweld.mla_decode, scale=DECODE_SCALE),
                "torchweld, sm80": partial(torchweld.mla_decode, scale=DECODE_SCALE, backend="sm80"),
                **({"FlashMLA": peers.flash_mla} if page_size == 64 else {}),
            },
            oracle=partial(reference.mla_decode, scale=DECODE_SCALE),
            flops=(flops, flops),
            bytes=(traffic, traffic),
            has_backward=False,
        )


def _one_token(batch: int) -> tuple[Tensor, ...]:
    q, k = (F.normalize(random(batch, 1, 16, 128), dim=-1) for _ in "qk")
    g = F.logsigmoid(random(batch, 1, 32, dtype=torch.float32))
    state = random(batch, 32, 128, 128, dtype=torch.float32)
    return q, k, random(batch, 1, 32, 128), g, torch.rand_like(g, dtype=torch.bfloat16), state


def _next_state(
    module: str, function: str, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor
) -> Tensor:
    rule = getattr(importlib.import_module(module), function)
    return rule(q, k, v, g=g, beta=beta, initial_state=state, output_final_state=True)[1]


def delta_rule_token() -> Iterator[Case]:
    traffic = 2 * 128 * 32 * 128 * 128 * 4
    yield Case(
        name="128x1, heads 16/32",
        make_inputs=partial(_one_token, 128),
        contenders={
            "torchweld": partial(_next_state, "torchweld", "gated_delta_rule"),
            "fla": partial(_next_state, "fla.ops.gated_delta_rule", "fused_recurrent_gated_delta_rule"),
        },
        oracle=partial(_next_state, "torchweld.reference", "gated_delta_rule"),
        bytes=(traffic, traffic),
        has_backward=False,
    )
