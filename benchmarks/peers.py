"""How the kernels of other packages are called. All are optional: one that is not installed raises ImportError.

Each function takes and gives tensors as torchweld's op does.
"""

from collections.abc import Iterable
from functools import cache
from importlib import import_module, metadata
from typing import Any

import torch
from torch import Tensor

from benchmarks.harness import Function

PACKAGES = {
    "cuDNN": "nvidia-cudnn-cu13",
    "cuDNN frontend": "nvidia-cudnn-frontend",
    "fla": "fla-core",
    "FlashAttention-3": "flash_attn_3",
    "FlashAttention-4": "flash-attn-4",
    "FlashMLA": "flash_mla",
    "FlashQLA": "flash-qla",
    "Liger": "liger-kernel",
    "quack": "quack-kernels",
    "SonicMoE": "sonic-moe",
}
"""The package of each peer that is not part of torch. A contender's name may add a variant after a comma."""


def versions_of(contenders: Iterable[str]) -> dict[str, str]:
    peers = {name.partition(",")[0] for name in contenders} & PACKAGES.keys()
    found = ((peer, next(iter(metadata.distributions(name=PACKAGES[peer])), None)) for peer in sorted(peers))
    return {peer: package.version for peer, package in found if package}


def flash_attention_3(q: Tensor, k: Tensor, v: Tensor, deterministic: bool = False) -> Tensor:
    return import_module("flash_attn_interface").flash_attn_func(q, k, v, causal=True, deterministic=deterministic)


def flash_attention_4(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    results = import_module("flash_attn.cute").flash_attn_func(q, k, v, causal=True)
    return results[0] if isinstance(results, tuple) else results


@cache
def _flash_mla_plan(*_shapes: torch.Size) -> Any:
    """A model makes it once for all its layers, so it is not timed."""
    return import_module("flash_mla").get_mla_metadata()[0]


def flash_mla(q: Tensor, pages: Tensor, table: Tensor, lengths: Tensor) -> Tensor:
    peer, plan = import_module("flash_mla"), _flash_mla_plan(q.shape, table.shape)
    return peer.flash_mla_with_kvcache(q, pages[:, :, None], table, lengths, 512, plan, causal=True)[0]


def allow_fla_backward() -> None:
    """fla refuses it under the Triton of torch 2.11, where it can be wrong on Hopper. Its time still counts."""
    vars(import_module("fla.ops.common.chunk_o"))["TRITON_ABOVE_3_7_1"] = True


def fla_delta_rule(*inputs: Tensor) -> Tensor:
    """It is faster if it keeps its states than if it computes them again."""
    allow_fla_backward()
    return import_module("fla.ops.gated_delta_rule").chunk_gated_delta_rule(*inputs, disable_recompute=True)[0]


def fla_kda(*inputs: Tensor, safe_gate: bool = False) -> Tensor:
    return import_module("fla.ops.kda").chunk_kda(*inputs, safe_gate=safe_gate, disable_recompute=True)[0]


def flash_qla(*inputs: Tensor) -> Tensor:
    return import_module("flash_qla").chunk_gated_delta_rule(*inputs)[0]


@cache
def _arange(start: int, end: int, step: int = 1) -> Tensor:
    return torch.arange(start, end, step, dtype=torch.int32, device="cuda")


def cudnn_kda(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Tensor:
    op, (batch, length) = import_module("cudnn.linear_attention").kimi_delta_attention, q.shape[:2]
    tokens = [x.flatten(0, 1) for x in (q, k, v, g, beta.float())]
    return op(*tokens, _arange(0, batch * length + 1, length), plan_name="kda_hopper_cuda")[0].view_as(v)


def _cudnn_sparse() -> Any:
    return import_module("cudnn.deepseek_sparse_attention").DSA


def cudnn_index_topk(q: Tensor, k: Tensor, weights: Tensor, topk: int) -> Tensor:
    """It takes a batch of one."""
    scores = _cudnn_sparse().indexer_forward_wrapper(q, k[:, :, None], weights, ratio=1)["scores"]
    candidates = _arange(1, q.shape[1] + 1)
    return _cudnn_sparse().indexer_top_k_wrapper(scores[0], candidates, topk, return_val=False)["indices"][None]


class _CudnnSparseAttention(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, q: Tensor, kv: Tensor, indices: Tensor, scale: float) -> Tensor:
        lengths = _arange(1, len(q) + 1).clamp(max=indices.shape[1])
        no_sink = q.new_full(q.shape[1:2], -torch.inf, dtype=torch.float32)
        context.options = {"topk_length": lengths, "softmax_scale": scale}
        results = _cudnn_sparse().sparse_attention_forward_wrapper(q, kv, indices, attn_sink=no_sink, **context.options)
        context.save_for_backward(q, kv, results["out"], results["lse"], no_sink, indices)
        return results["out"]

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        q, kv, out, *rest = context.saved_tensors
        results = _cudnn_sparse().sparse_attention_backward_wrapper(q, kv, out, upstream, *rest, **context.options)
        return results["dq"], results["dkv"], None, None


def cudnn_sparse_attention(q: Tensor, kv: Tensor, indices: Tensor, scale: float) -> Tensor:
    """It takes a batch of one, whose lists are causal and have their empty slots last."""
    return _CudnnSparseAttention.apply(q.squeeze(0), kv.squeeze((0, 2)), indices[0], scale).unsqueeze(0)


def liger(function: str, *options: Any) -> Function:
    """One of Liger's autograd Functions, with the arguments that follow its tensors."""

    def call(*inputs: Tensor) -> Tensor:
        results = getattr(import_module("liger_kernel.ops"), function).apply(*inputs, *options)
        return results[0] if isinstance(results, tuple) else results

    return call


def liger_linear_cross_entropy(hidden: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    """With `chunk_mem_const=8`, its last argument, it is faster and takes about as much memory as torchweld."""
    defaults = None, None, -100, 0.0, 0.0, "mean", None, False, None, False, False, False, None, None
    return liger("LigerFusedLinearCrossEntropyFunction", *defaults, 8)(hidden, weight, target)


def liger_embedding(ids: Tensor, weight: Tensor) -> Tensor:
    return import_module("liger_kernel.ops.experimental.embedding").LigerEmbeddingFunction.apply(weight, ids)


def quack_rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    return import_module("quack").rmsnorm(x, weight)


def quack_cross_entropy(logits: Tensor, target: Tensor) -> Tensor:
    return import_module("quack").cross_entropy(logits, target)


def quack_linear_cross_entropy(hidden: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    """It fails if a chunk has as many tokens as there are features."""
    op = import_module("quack.linear_cross_entropy").chunked_linear_cross_entropy
    return op(hidden, weight, target, chunk_size=8192 if hidden.shape[1] == 4096 else 4096)


def sonic_moe(hidden: Tensor, gate_up: Tensor, down: Tensor, index: Tensor, weights: Tensor) -> Tensor:
    """Its fastest public function includes the router, so this calls the three steps that follow the router there."""
    sonic, swiglu = import_module("sonicmoe.functional"), import_module("sonicmoe.enums").ActivationType.SWIGLU
    loads, offsets = index.new_empty(len(down)), index.new_empty(len(down) + 1)
    permutations = [index.new_empty(index.numel()) for _ in range(3)]
    sonic.TC_topk_router_metadata_triton(index, len(down), loads, offsets, *permutations)
    routing = index.shape[1], *permutations, None, False, swiglu
    inner = sonic._UpProjection.apply(
        hidden, gate_up.permute(1, 2, 0), None, offsets, index.numel(), *routing, False, True
    )
    return sonic._DownProjection.apply(
        *inner, down.permute(1, 2, 0), None, weights.float(), offsets, len(index), *routing
    )
