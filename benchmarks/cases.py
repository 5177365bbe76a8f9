"""The shapes that are timed, and how each peer is called."""

import argparse
from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import torchweld
from benchmarks import peers, row_cases
from benchmarks.attention import attention, attention_mask, attention_other_sizes, neighborhood_attention
from benchmarks.harness import Case, compiled, random
from benchmarks.inference import attention_fp8, delta_rule_token, first_head_group, mla_decode
from benchmarks.linear_loss import linear_cross_entropy, linear_jsd, linear_logprobs
from benchmarks.moe import moe
from benchmarks.sparse import index_topk, sparse_attention
from torchweld import reference


def _delta_inputs(
    batch: int, length: int, key_heads: int, heads: int, slowness: float, *channels: int
) -> tuple[Tensor, ...]:
    q, k = (F.normalize(random(batch, length, key_heads, 128), dim=-1) for _ in "qk")
    g = F.logsigmoid(random(batch, length, heads, *channels, dtype=torch.float32)) / slowness
    return q, k, random(batch, length, heads, 128), g, random(batch, length, heads).uniform_()


def gated_delta_rule() -> Iterator[Case]:
    for batch, length, key_heads, heads, slowness in [
        (1, 8192, 16, 32, 16),
        (1, 32768, 16, 32, 16),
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
                "fla": peers.fla_delta_rule,
                "FlashQLA": peers.flash_qla,
            },
            oracle=lambda *inputs: reference.chunked_gated_delta_rule(*inputs)[0],
            bytes=(head_bytes * (2 * key_heads + 2 * heads), head_bytes * (6 * key_heads + 5 * heads)),
            shrink=partial(first_head_group, key_heads),
        )


def kimi_delta_attention() -> Iterator[Case]:
    for length, heads in [(8192, 32), (32768, 32), (8192, 64)]:
        tensor_bytes = length * heads * 128 * 2  # The gate is float32, and counts as two.
        yield Case(
            name=f"1x{length}, {heads} heads",
            make_inputs=partial(_delta_inputs, 1, length, heads, heads, 16, 128),
            contenders={
                "torchweld": lambda *inputs: torchweld.gated_delta_rule(*inputs)[0],
                "fla": peers.fla_kda,
                "fla, bounded gates": partial(peers.fla_kda, safe_gate=True),
                "cuDNN frontend, bounded gates": peers.cudnn_kda,
            },
            oracle=lambda *inputs: reference.chunked_gated_delta_rule(*inputs)[0],
            bytes=(6 * tensor_bytes, 17 * tensor_bytes),
            shrink=partial(first_head_group, heads),
        )


def _eager_cross_entropy(logits: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(logits.float(), target)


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
                "Liger, in place": peers.liger("LigerCrossEntropyFunction", None),
                "quack": peers.quack_cross_entropy,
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
        attention_mask,
        attention_other_sizes,
        attention_fp8,
        neighborhood_attention,
        mla_decode,
        index_topk,
        sparse_attention,
        gated_delta_rule,
        kimi_delta_attention,
        delta_rule_token,
        cross_entropy,
        linear_cross_entropy,
        linear_logprobs,
        linear_jsd,
        moe,
        group_norm,
    )
} | row_cases.GROUPS


def parse_with_groups(parser: argparse.ArgumentParser) -> argparse.Namespace:
    """Adds the argument ``groups`` and parses the command line. It exits if there is no GPU."""
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=f"any of {', '.join(GROUPS)}; all by default")
    options = parser.parse_args()
    if unknown := set(options.groups) - set(GROUPS):
        parser.error(f"unknown group {', '.join(sorted(unknown))}")
    if not torch.cuda.is_available():
        parser.error("the benchmarks need a GPU")
    return options
