"""Times each op at a usual number of tokens and at ten times as many.

It fails if a step's time over its arithmetic, or its memory over its tokens, grows by more than a quarter.
"""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import torchweld
from benchmarks.harness import Function, Step, clock, peak_mib, random_step

TOKENS, FACTOR, MOST_EXCESS = 8192, 10, 1.25


@dataclass(frozen=True)
class Call:
    name: str
    function: Function
    shapes: Sequence[tuple[int, ...]]
    power: int = 1
    """Of the number of tokens, in the arithmetic."""
    constants: int = 0

    def step(self) -> Step:
        return random_step(self.function, *self.shapes, constants=self.constants)


def _attention_calls(tokens: int) -> Iterator[Call]:
    causal, dense = partial(torchweld.attention, causal=True), [(1, tokens, heads, 128) for heads in (32, 8, 8)]
    yield Call("attention", causal, dense, power=2)
    yield Call("attention, deterministic", partial(causal, deterministic=True), dense, power=2)
    yield Call("attention, size 512", causal, [(1, tokens, heads, 512) for heads in (16, 2, 2)], power=2)
    yield Call("attention, window", partial(causal, window=(512, 0)), dense)

    packed, bounds = [shape[1:] for shape in dense], torch.arange(0, tokens + 1, 1024, dtype=torch.int32)
    yield Call("attention, packed", partial(causal, cu_seqlens_q=bounds, cu_seqlens_k=bounds), packed)
    segments = torch.arange(len(bounds) - 1)
    parent = torch.where(segments % 8 > 0, segments // 8 * 8, -1)
    shared = partial(torchweld.shared_prefix_attention, cu_seqlens=bounds, parent=parent)
    yield Call("shared_prefix_attention", shared, packed)

    indexer = [(1, tokens, 64, 128), (1, tokens, 128), (1, tokens, 64)]
    yield Call("index_topk", partial(torchweld.index_topk, topk=512), indexer, power=2, constants=3)
    at = torch.arange(tokens, dtype=torch.int32)
    indices = ((at[:, None] + at[:: tokens // 2048]) % tokens)[None]
    gather = partial(torchweld.sparse_attention, indices=indices, scale=0.07, head_dim_v=512)
    latent = [(1, tokens, 64, 576), (1, tokens, 1, 576)]
    yield Call("sparse_attention", gather, latent)
    yield Call("sparse_attention, deterministic", partial(gather, deterministic=True), latent)

    table, lengths = torch.arange(tokens, dtype=torch.int32).view(64, -1), torch.full((64,), tokens, dtype=torch.int32)
    decode = partial(torchweld.mla_decode, block_table=table, cache_seqlens=lengths, scale=0.07)
    yield Call("mla_decode", decode, [(64, 1, 128, 576), (tokens, 64, 576)], constants=2)


def _delta_rule(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Tensor:
    return torchweld.gated_delta_rule(q, k, v, F.logsigmoid(g.float()) / 16, beta.sigmoid(), qk_l2norm=True)[0]


def _other_calls(tokens: int) -> Iterator[Call]:
    keys, values = (1, tokens, 16, 128), (1, tokens, 32, 128)
    yield Call("gated_delta_rule", _delta_rule, [keys, keys, values, values[:3], values[:3]])
    yield Call("Kimi Delta Attention", _delta_rule, [values] * 4 + [values[:3]])
    yield Call("causal_conv1d", lambda *inputs: torchweld.causal_conv1d(*inputs)[0], [(1, tokens, 8192), (8192, 4)])

    index = torch.rand(tokens, 128).topk(8).indices
    experts = [(tokens, 2048), (128, 1536, 2048), (128, 2048, 768), (tokens, 8)]
    yield Call("moe", lambda x, gate_up, down, weight: torchweld.moe(x, gate_up, down, index, weight), experts)

    rows, head, target = (tokens, 4096), (128256, 4096), torch.randint(128256, (tokens,))
    yield Call("embedding", partial(torchweld.embedding, target), [head])
    yield Call("cross_entropy", partial(torchweld.cross_entropy, target=target), [(tokens, head[0])])
    for loss in (torchweld.linear_cross_entropy, torchweld.linear_logprobs):
        yield Call(loss.__name__, partial(loss, target=target), [rows, head])
    yield Call("linear_jsd", torchweld.linear_jsd, [rows, head] * 2, constants=2)

    yield Call("rms_norm", lambda x, weight: torchweld.rms_norm(x, weight.shape, weight), [rows, rows[1:]])
    yield Call("swiglu", torchweld.swiglu, [(tokens, 14336)] * 2)
    yield Call("rope", partial(torchweld.rope, cos=torch.rand(tokens, 64), sin=torch.rand(tokens, 64)), [values])
    yield Call("attention_residual", torchweld.attention_residual, [(8, *rows), rows[1:], rows[1:]])
    yield Call(
        "group_norm", lambda x, *affine: torchweld.group_norm(x, 32, *affine), [(16, 320, tokens), (320,), (320,)]
    )


def calls(tokens: int) -> Iterator[Call]:
    """Their tensors are on the default device. `tokens` is a multiple of 2048."""
    yield from _attention_calls(tokens)
    yield from _other_calls(tokens)


def _measure(call: Call) -> tuple[float, int]:
    with torch.device("cuda"):
        step = call.step()
    return clock(step)[0], peak_mib(step)


def main() -> None:
    if not torch.cuda.is_available():
        raise SystemExit("the benchmarks need a GPU")
    with torch.device("cuda"):
        pairs = list(zip(calls(TOKENS), calls(FACTOR * TOKENS), strict=True))
    print(torch.cuda.get_device_name(), "| ms | peak MiB | then ms | then MiB | time over work | memory over tokens")
    excesses = []
    for small, large in pairs:
        (time, memory), (large_time, large_memory) = _measure(small), _measure(large)
        excesses += [large_time / time / FACTOR**small.power, large_memory / memory / FACTOR]
        figures = time, memory, large_time, large_memory, *excesses[-2:]
        print(small.name, *(round(figure, 2) for figure in figures), sep=" | ", flush=True)
    sys.exit(max(excesses) > MOST_EXCESS)


if __name__ == "__main__":
    main()
