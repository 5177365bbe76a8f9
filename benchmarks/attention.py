"""The cases of attention that have a backward."""

from collections.abc import Iterator
from functools import partial
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import torchweld
from benchmarks import peers
from benchmarks.harness import Case, Function, compiled, randoms
from benchmarks.inference import ATTENTION_SHAPES, first_head_group
from torchweld import reference


def sdpa(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, causal: bool = False) -> Tensor:
    """Takes and gives ``[B, S, H, D]``."""
    if mask is not None or q.dtype == torch.float32 or q.shape[3] > 256:  # The kernel for these has no GQA.
        k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], 2) for x in (k, v))
    operands = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    out = F.scaled_dot_product_attention(*operands, mask, is_causal=causal, enable_gqa=q.shape[2] != k.shape[2])
    return out.transpose(1, 2)


def _pinned_sdpa(backend: SDPBackend, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    value_dim = v.shape[-1]
    if backend == SDPBackend.FLASH_ATTENTION and value_dim != q.shape[-1]:
        v = F.pad(v, (0, q.shape[-1] - value_dim))
    with sdpa_kernel(backend):
        out = sdpa(q, k, v, causal=True)
    return out if out.shape[-1] == value_dim else out[..., :value_dim]


def attention_flops(pairs: float, key_dim: int, value_dim: int) -> tuple[float, float]:
    """Gives the FLOPs of a forward and of a step, for that many pairs of a query and a key over all heads."""
    return 2 * pairs * (key_dim + value_dim), 2 * pairs * (4 * key_dim + 3 * value_dim)


def _flex(is_visible: Function, length: int) -> Function:
    def attend(*inputs: Tensor) -> Tensor:
        q, k, v = (x.transpose(1, 2) for x in inputs)
        out = flex_attention(q, k, v, block_mask=mask, enable_gqa=q.shape[1] != k.shape[1])
        return cast(Tensor, out).transpose(1, 2)

    mask = create_block_mask(lambda _batch, _head, query, key: is_visible(query, key), None, None, length, length)
    return compiled(attend)


def attention() -> Iterator[Case]:
    for batch, length, heads, key_heads, key_dim, value_dim in ATTENTION_SHAPES:
        pairs = batch * heads * length**2 / 2
        shapes = [(batch, length, *rest) for rest in [(heads, key_dim), (key_heads, key_dim), (key_heads, value_dim)]]
        yield Case(
            name=f"{batch}x{length}, heads {heads}/{key_heads}, size {key_dim}/{value_dim}",
            make_inputs=partial(randoms, *shapes),
            contenders={
                "torchweld": partial(torchweld.attention, causal=True),
                "torchweld, deterministic": partial(torchweld.attention, causal=True, deterministic=True),
                "torchweld, sm80": partial(torchweld.attention, causal=True, backend="sm80"),
                "cuDNN": partial(_pinned_sdpa, SDPBackend.CUDNN_ATTENTION),
                "FlashAttention-2": partial(_pinned_sdpa, SDPBackend.FLASH_ATTENTION),
                "FlashAttention-3": peers.flash_attention_3,
                "FlashAttention-3, deterministic": partial(peers.flash_attention_3, deterministic=True),
                "FlashAttention-4": peers.flash_attention_4,
            },
            oracle=partial(reference.attention, causal=True),
            flops=attention_flops(pairs, key_dim, value_dim),
            shrink=partial(first_head_group, key_heads),
        )


def _is_in_window_or_image(query: Tensor, key: Tensor) -> Tensor:
    """Every third block of 256 tokens is an image, whose tokens all see each other."""
    return (key <= query) & (query - key < 1024) | (query // 256 == key // 256) & (query // 256 % 3 == 1)


def attention_mask() -> Iterator[Case]:
    batch, length, heads, key_heads, head_dim = 2, 8192, 32, 8, 128
    at = torch.arange(length, device="cuda")
    rules: dict[str, Function] = {
        "causal": lambda query, key: key <= query,
        "a window with images": _is_in_window_or_image,
    }
    for name, is_visible in rules.items():
        mask = is_visible(at[:, None], at)[None, None]
        pairs = batch * heads * int(is_visible(torch.arange(length)[:, None], torch.arange(length)).sum())
        yield Case(
            name=f"{batch}x{length}, heads {heads}/{key_heads}, size {head_dim}, {name}",
            make_inputs=partial(randoms, *((batch, length, n, head_dim) for n in (heads, key_heads, key_heads))),
            contenders={
                "torchweld": partial(torchweld.attention, mask=mask),
                "torchweld, sm80": partial(torchweld.attention, mask=mask, backend="sm80"),
                "FlexAttention": _flex(is_visible, length),
                "SDPA": partial(sdpa, mask=mask),
            },
            oracle=partial(reference.attention, mask=mask),
            flops=attention_flops(pairs, head_dim, head_dim),
            shrink=partial(first_head_group, key_heads),
        )


def attention_other_sizes() -> Iterator[Case]:
    for batch, length, heads, key_heads, head_dim, dtype, causal in [
        (1, 8192, 16, 2, 512, torch.bfloat16, True),
        (1, 16384, 1, 1, 512, torch.bfloat16, False),
        (4, 2048, 32, 32, 100, torch.bfloat16, True),
        (8, 1024, 12, 12, 64, torch.float32, True),
    ]:
        pairs = batch * heads * length**2 / (1 + causal)
        shapes = [(batch, length, n, head_dim) for n in (heads, key_heads, key_heads)]
        notes = ", float32" * (dtype == torch.float32) + ", not causal" * (not causal)
        yield Case(
            name=f"{batch}x{length}, heads {heads}/{key_heads}, size {head_dim}{notes}",
            make_inputs=partial(randoms, *shapes, dtype=dtype),
            contenders={"torchweld": partial(torchweld.attention, causal=causal), "SDPA": partial(sdpa, causal=causal)},
            oracle=partial(reference.attention, causal=causal),
            flops=attention_flops(pairs, head_dim, head_dim),
            shrink=partial(first_head_group, key_heads),
        )


def _is_neighbor(size: int, dilation: int, query: Tensor, key: Tensor) -> Tensor:
    return ((query - key).abs() <= size // 2 * dilation) & ((query - key) % dilation == 0)


def neighborhood_attention() -> Iterator[Case]:
    for batch, length, head_dim, size, dilation in [(2, 4096, 64, 63, 1), (1, 32768, 128, 255, 2)]:
        pairs = batch * 16 * length * size
        options: dict[str, Any] = {"kernel_size": size, "dilation": dilation, "edges": "truncate"}
        yield Case(
            name=f"{batch}x{length}, 16 heads of {head_dim}, size {size}, dilation {dilation}",
            make_inputs=partial(randoms, *[(batch, length, 16, head_dim)] * 3),
            contenders={
                "torchweld": partial(torchweld.neighborhood_attention, **options),
                "FlexAttention": _flex(partial(_is_neighbor, size, dilation), length),
            },
            oracle=partial(reference.neighborhood_attention, **options),
            flops=attention_flops(pairs, head_dim, head_dim),
            bytes=(4 * batch * length * 16 * head_dim * 2, 11 * batch * length * 16 * head_dim * 2),
            shrink=partial(first_head_group, 16),
        )
