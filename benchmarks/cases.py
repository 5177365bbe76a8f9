"""The shapes that are timed, and how each peer is called."""

import importlib
from collections.abc import Iterator
from functools import partial
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import torchweld
from benchmarks import row_cases
from benchmarks.harness import Case, Function, allow_fla_backward, compiled, random
from benchmarks.inference import (
    ATTENTION_SHAPES,
    attention_fp8,
    delta_rule_token,
    first_head_group,
    flash_attention_3,
    mla_decode,
)
from benchmarks.linear_loss import linear_cross_entropy, linear_jsd, linear_logprobs
from benchmarks.moe import moe
from torchweld import reference


def _sdpa(backend: SDPBackend, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    value_dim = v.shape[-1]
    if backend == SDPBackend.FLASH_ATTENTION and value_dim != q.shape[-1]:
        v = F.pad(v, (0, q.shape[-1] - value_dim))
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    with sdpa_kernel(backend):
        out = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=q.shape[1] != k.shape[1])
    return (out if out.shape[-1] == value_dim else out[..., :value_dim]).transpose(1, 2)


def _randoms(*shapes: tuple[int, ...]) -> tuple[Tensor, ...]:
    return tuple(random(*shape) for shape in shapes)


def attention() -> Iterator[Case]:
    for batch, length, heads, key_heads, key_dim, value_dim in ATTENTION_SHAPES:
        pairs = batch * heads * length**2 / 2
        shapes = [(batch, length, *rest) for rest in [(heads, key_dim), (key_heads, key_dim), (key_heads, value_dim)]]
        yield Case(
            name=f"{batch}x{length}, heads {heads}/{key_heads}, size {key_dim}/{value_dim}",
            make_inputs=partial(_randoms, *shapes),
            contenders={
                "torchweld": partial(torchweld.attention, causal=True),
                "torchweld, deterministic": partial(torchweld.attention, causal=True, deterministic=True),
                "torchweld, sm80": partial(torchweld.attention, causal=True, backend="sm80"),
                "cuDNN": partial(_sdpa, SDPBackend.CUDNN_ATTENTION),
                "FlashAttention-2": partial(_sdpa, SDPBackend.FLASH_ATTENTION),
                "FlashAttention-3": flash_attention_3,
                "FlashAttention-3, deterministic": partial(flash_attention_3, deterministic=True),
            },
            oracle=partial(reference.attention, causal=True),
            flops=(2 * pairs * (key_dim + value_dim), 2 * pairs * (4 * key_dim + 3 * value_dim)),
            shrink=partial(first_head_group, key_heads),
        )


def _flex_neighborhood(length: int, size: int, dilation: int) -> Function:
    def is_visible(_batch: Tensor, _head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return ((query - key).abs() <= size // 2 * dilation) & ((query - key) % dilation == 0)

    def attend(*inputs: Tensor) -> Tensor:
        q, k, v = (x.transpose(1, 2) for x in inputs)
        return cast(Tensor, flex_attention(q, k, v, block_mask=mask)).transpose(1, 2)

    mask = create_block_mask(is_visible, None, None, length, length)
    return compiled(attend)


def neighborhood_attention() -> Iterator[Case]:
    for batch, length, head_dim, size, dilation in [(2, 4096, 64, 63, 1), (1, 32768, 128, 255, 2)]:
        pairs = batch * 16 * length * size
        options: dict[str, Any] = {"kernel_size": size, "dilation": dilation, "edges": "truncate"}
        yield Case(
            name=f"{batch}x{length}, 16 heads of {head_dim}, size {size}, dilation {dilation}",
            make_inputs=partial(_randoms, *[(batch, length, 16, head_dim)] * 3),
            contenders={
                "torchweld": partial(torchweld.neighborhood_attention, **options),
                "FlexAttention": _flex_neighborhood(length, size, dilation),
            },
            oracle=partial(reference.neighborhood_attention, **options),
            flops=(4 * pairs * head_dim, 14 * pairs * head_dim),
            bytes=(4 * batch * length * 16 * head_dim * 2, 11 * batch * length * 16 * head_dim * 2),
            shrink=partial(first_head_group, 16),
        )


def _delta_inputs(batch: int, length: int, key_heads: int, heads: int, slowness: float) -> tuple[Tensor, ...]:
    q, k = (F.normalize(random(batch, length, key_heads, 128), dim=-1) for _ in "qk")
    g = F.logsigmoid(random(batch, length, heads, dtype=torch.float32)) / slowness
    return q, k, random(batch, length, heads, 128), g, torch.rand_like(g, dtype=torch.bfloat16)


def _fla(*inputs: Tensor) -> Tensor:
    allow_fla_backward()
    return importlib.import_module("fla.ops.gated_delta_rule").chunk_gated_delta_rule(*inputs)[0]


def gated_delta_rule() -> Iterator[Case]:
    for batch, length, key_heads, heads, slowness in [
        (1, 8192, 16, 32, 16),
        (8, 4096, 16, 32, 16),
        (1, 32768, 2, 8, 2**16),
    ]:
        head_bytes = batch * length * 128 * 2
        yield Case(
            name=f"{batch}x{length}, heads {key_heads}/{heads}",
            make_inputs=partial(_delta_inputs, batch, length, key_heads, heads, slowness),
            contenders={
                "torchweld": lambda *inputs: torchweld.gated_delta_rule(*inputs)[0],
                "torchweld, sm80": lambda *inputs: torchweld.gated_delta_rule(*inputs, backend="sm80")[0],
                "fla": _fla,
            },
            oracle=lambda *inputs: reference.chunked_gated_delta_rule(*inputs)[0],
            bytes=(head_bytes * (2 * key_heads + 2 * heads), head_bytes * (6 * key_heads + 5 * heads)),
            shrink=partial(first_head_group, key_heads),
        )


def _eager_cross_entropy(logits: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(logits.float(), target)


def _liger_cross_entropy(logits: Tensor, target: Tensor) -> Tensor:
    return importlib.import_module("liger_kernel.ops").LigerCrossEntropyFunction.apply(logits, target, None)[0]


def _loss_inputs(tokens: int, classes: int) -> tuple[Tensor, ...]:
    return random(tokens, classes), torch.randint(classes, (tokens,), device="cuda")


def cross_entropy() -> Iterator[Case]:
    for tokens, classes in [(8192, 129280), (16384, 50257), (4096, 248320)]:
        yield Case(
            name=f"{tokens}x{classes}",
            make_inputs=partial(_loss_inputs, tokens, classes),
            contenders={
                "torchweld": torchweld.cross_entropy,
                "eager": _eager_cross_entropy,
                "torch.compile": compiled(_eager_cross_entropy),
                "Liger (in place)": _liger_cross_entropy,
            },
            oracle=_eager_cross_entropy,
            bytes=(tokens * classes * 2, tokens * classes * 6),
        )


def _eager_group_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.silu(F.group_norm(x, 32, weight, bias))


def _image_inputs(shape: tuple[int, ...], layout: torch.memory_format) -> tuple[Tensor, ...]:
    return random(*shape).contiguous(memory_format=layout), random(shape[1]), random(shape[1])


def group_norm() -> Iterator[Case]:
    for shape in [(16, 320, 128, 128), (16, 1280, 32, 32), (2, 128, 1024, 1024)]:
        for label, layout in [("NCHW", torch.contiguous_format), ("NHWC", torch.channels_last)]:
            tensor_bytes = 2 * torch.Size(shape).numel()
            yield Case(
                name=f"{'x'.join(map(str, shape))}, {label}",
                make_inputs=partial(_image_inputs, shape, layout),
                contenders={
                    "torchweld": lambda x, weight, bias: torchweld.group_norm(x, 32, weight, bias, activation="silu"),
                    "eager": _eager_group_norm,
                    "torch.compile": compiled(_eager_group_norm),
                },
                oracle=_eager_group_norm,
                bytes=(2 * tensor_bytes, 5 * tensor_bytes),
            )


GROUPS = {
    group.__name__: group
    for group in (
        attention,
        attention_fp8,
        neighborhood_attention,
        mla_decode,
        gated_delta_rule,
        delta_rule_token,
        cross_entropy,
        linear_cross_entropy,
        linear_logprobs,
        linear_jsd,
        moe,
        group_norm,
    )
} | row_cases.GROUPS
