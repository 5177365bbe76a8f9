"""Gated DeltaNet and Kimi Delta Attention (KDA) layers.

A hand-written forward serves training, since it copies less and keeps packed documents apart. With a cache the layer's
own code runs, and calls torchweld for its convolution and its delta rule.
"""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from torchweld._ops.causal_conv1d import causal_conv1d
from torchweld._ops.gated_delta_rule import gated_delta_rule
from torchweld._patch.batch.caches import CACHE_NAMES, cache_in
from torchweld._patch.batch.layout import DOCUMENTS, Documents, documents_in
from torchweld._patch.code import names_used_by, rebind
from torchweld._patch.guards import Assumptions, are_plain, beside, can_run, hooks_may_load_parameters, is_watched
from torchweld._patch.layers.delta_functions import KDA, calls_fla, in_plain_torch, replace_delta_function
from torchweld._patch.probe import agrees, noise, projection_sizes, rows, twin_of
from torchweld._patch.subclass import Args, Finding, Forward, Kwargs, Rule, by_name, stock_class

Projections = tuple[list[Tensor], Tensor, Tensor, Tensor]
"""q, k and v, as one tensor or three; the gate; b; what the decay is computed from."""


def _project_by_key_head(layer: Any, x: Tensor) -> Projections:
    key, values = layer.head_k_dim, layer.value_dim // layer.num_k_heads
    *qkv, gate = layer.in_proj_qkvz(x).unflatten(2, (layer.num_k_heads, -1)).split([key, key, values, values], 3)
    b, a = layer.in_proj_ba(x).unflatten(2, (layer.num_k_heads, 2, -1)).unbind(3)
    return [part.flatten(2) for part in qkv], gate, b.flatten(2), a.flatten(2)


def _project_qkv_together(layer: Any, x: Tensor) -> Projections:
    return [layer.in_proj_qkv(x)], layer.in_proj_z(x), layer.in_proj_b(x), layer.in_proj_a(x)


def _project_apart(layer: Any, x: Tensor) -> Projections:
    return [layer.q_proj(x), layer.k_proj(x), layer.v_proj(x)], layer.g_proj(x), layer.b_proj(x), layer.a_proj(x)


def _project_for_kda(layer: Any, x: Tensor) -> Projections:
    gate = layer.g_proj(x) if hasattr(layer, "g_proj") else layer.g_b_proj(layer.g_a_proj(x))
    return [layer.q_proj(x), layer.k_proj(x), layer.v_proj(x)], gate, layer.b_proj(x), x


# By the name of a child that no later form has: those of KDA, Qwen3-Next, Qwen3.5 and OLMo-Hybrid.
_PROJECTIONS = {
    "forget_gate": _project_for_kda,
    "in_proj_qkvz": _project_by_key_head,
    "in_proj_qkv": _project_qkv_together,
    "g_proj": _project_apart,
}


@contextlib.contextmanager
def _on_device(conv1d: Any) -> Iterator[None]:
    """accelerate loads offloaded weights when their module is called, and this one never is."""
    hook = conv1d._hf_hook
    hook.pre_forward(conv1d)
    try:
        yield
    finally:
        hook.post_forward(conv1d, ())


def _convolve(layer: Any, parts: list[Tensor], documents: Documents | None) -> list[Tensor]:
    """Gives q, k and v. Parts that come apart stay so, which spares joining them and their gradients."""
    with _on_device(layer.conv1d) if "_hf_hook" in layer.conv1d.__dict__ else contextlib.nullcontext():
        weight, bias = beside(parts[0], layer.conv1d.weight.squeeze(1)), beside(parts[0], layer.conv1d.bias)
    widths = [part.shape[2] for part in parts]
    biases = [None] * len(parts) if bias is None else bias.split(widths)
    outs = [
        causal_conv1d(*operands, activation="silu")[0]
        if documents is None
        else documents.convolve(*operands, activation="silu")
        for operands in zip(parts, weight.split(widths), biases, strict=True)
    ]
    return outs if len(outs) > 1 else outs[0].split([layer.key_dim, layer.key_dim, layer.value_dim], 2)


def _delta_rule(qkv: list[Tensor], g: Tensor, beta: Tensor, documents: Documents | None, **options: Any) -> Tensor:
    q, k, v = qkv
    if documents is None:
        return gated_delta_rule(q, k, v, beside(q, g), beta, qk_l2norm=True, **options)[0]
    g, beta = (x.flatten(0, 1)[None] for x in (beside(q, g), beta))
    return documents.delta_rule(q, k, v, g, beta, qk_l2norm=True, **options)


@dataclass(frozen=True)
class DeltaNet(Rule):
    assumptions: Assumptions
    projections: str
    norm: str
    output: str
    largest_beta: float

    flattens_norm: ClassVar[bool] = True

    @staticmethod
    def replace_global(name: str, value: Any) -> Any:
        return replace_delta_function(name, value)

    def head_sizes(self, layer: Any) -> tuple[int, ...]:
        """K and V, and then the number of gates in a head, if there are several."""
        return layer.head_k_dim, layer.head_v_dim

    def has_kernels(self, layer: Any, x: Tensor) -> bool:
        has_rule = can_run("gated_delta_rule", x, *self.head_sizes(layer))
        return has_rule and can_run("causal_conv1d", x, layer.conv_kernel_size)

    def mix(self, layer: Any, qkv: list[Tensor], a: Tensor, beta: Tensor, documents: Documents | None) -> Tensor:
        parameters = {"a_log": beside(qkv[0], layer.A_log), "gate_bias": beside(qkv[0], layer.dt_bias)}
        return _delta_rule(qkv, a, beta, documents, **parameters)

    def compute(self, layer: Any, x: Tensor, mask: Tensor | None, documents: Documents | None = None) -> Tensor:
        if mask is not None:
            x = x * mask[:, :, None].to(x)
        parts, gate, b, a = _PROJECTIONS[self.projections](layer, x)
        if documents is not None:
            parts = [part.flatten(0, 1)[None] for part in parts]
        key, value = self.head_sizes(layer)[:2]
        convolved = zip(_convolve(layer, parts, documents), (key, key, value), strict=True)
        beta = b.sigmoid() if self.largest_beta == 1 else b.sigmoid() * self.largest_beta
        out = self.mix(layer, [part.unflatten(2, (-1, size)) for part, size in convolved], a, beta, documents)
        norm, gate = getattr(layer, self.norm), gate.unflatten(-1, (-1, value))
        # The norm reads a strided gate in place, but a hook must see the axes that the layer's own code gives it.
        gate = gate.flatten(0, -2) if self.flattens_norm and is_watched(norm) else gate
        normed = norm(out.reshape(gate.shape), gate)
        return getattr(layer, self.output)(normed.reshape(*x.shape[:2], -1))

    def __call__(self, module: Any, forward: Forward, args: Args, kwargs: Kwargs) -> Any:
        call = by_name(module, args, kwargs)
        x, mask = call["hidden_states"], call.get("attention_mask")
        is_served = cache_in(call) is None and are_plain(x, mask) and self.assumptions.hold(module, call)
        if (documents := documents_in(call, x)) is not None:
            if not is_served:
                raise RuntimeError(
                    "a Gated DeltaNet or KDA layer cannot keep packed documents apart if it has a cache, or if it or "
                    "its conv1d has been changed or hooked since patch"
                )
            return self.compute(module, x, documents.padding_mask(mask), documents)
        if is_served and call.get("seq_idx") is None and self.has_kernels(module, x):
            return self.compute(module, x, mask)
        return forward(module, *args, **kwargs)


@dataclass(frozen=True)
class KimiDelta(DeltaNet):
    """A layer whose child ``forget_gate`` gives a gate for each key channel."""

    fused_gate: Assumptions | None
    """While these hold, the op activates the gate, and ``forget_gate`` itself is not called."""
    gate_lower_bound: float | None
    has_fla: bool

    flattens_norm: ClassVar[bool] = False

    def head_sizes(self, layer: Any) -> tuple[int, ...]:
        return (layer.head_dim,) * 3

    def mix(self, layer: Any, qkv: list[Tensor], a: Tensor, beta: Tensor, documents: Documents | None) -> Tensor:
        gate = layer.forget_gate
        # Where torchweld has no kernel, only packed documents come here, and fla's kernels are faster than "aten".
        is_slow = documents is not None and not can_run("gated_delta_rule", qkv[0], *self.head_sizes(layer))
        if documents is not None and documents.are_sequences and is_slow and self.has_fla:
            from fla.ops.kda import chunk_kda  # type: ignore[import-not-found, import-untyped, unused-ignore]

            g, beta = (x.flatten(0, 1)[None] for x in (gate(a), beta))
            bounds = documents.cu_seqlens.to(g.device)
            return chunk_kda(*qkv, g=g, beta=beta, use_qk_l2norm_in_kernel=True, cu_seqlens=bounds)[0]
        if self.fused_gate is None or hooks_may_load_parameters(gate) or not self.fused_gate.hold(layer):
            return _delta_rule(qkv, gate(a), beta, documents)
        return _delta_rule_with_raw_gate(gate, self.gate_lower_bound, qkv, a, beta, documents)


def _delta_rule_with_raw_gate(
    gate: Any, lower_bound: float | None, qkv: list[Tensor], x: Tensor, beta: Tensor, documents: Documents | None
) -> Tensor:
    raw = gate.f_proj(x) if hasattr(gate, "f_proj") else gate.f_b_proj(gate.f_a_proj(x))
    q = qkv[0]
    return _delta_rule(
        *(qkv, raw.unflatten(2, q.shape[2:]), beta, documents),
        a_log=beside(q, gate.A_log.flatten()),
        gate_bias=beside(q, gate.dt_bias.view(q.shape[2:])),
        gate_lower_bound=lower_bound,
    )


def _find_gate(module: Any, twin: Any, x: Tensor) -> tuple[Assumptions | None, float | None]:
    """What must hold for the op to activate the gate, if it can, and the gate's lower bound."""
    gate, shape = twin.forget_gate, (*x.shape[:2], module.num_heads, module.head_dim)
    qkv, beta = [noise(*shape), noise(*shape), noise(*shape[:3], 2)], noise(*shape[:3]).sigmoid()
    for bound in (None, *(value for value in vars(gate).values() if type(value) in (int, float) and value < 0)):
        ours = functools.partial(_delta_rule_with_raw_gate, gate, bound, qkv, beta=beta, documents=None)
        if agrees(lambda x: _delta_rule(qkv, gate.forward(x), beta, None), ours, x, twin=gate):
            return Assumptions.of(module, bypassed=["forget_gate"]), bound
    return None, None


def find_delta_net(module: nn.Module) -> Finding | None:
    is_kda = "forget_gate" in module._modules and f"chunk_{KDA}" in names_used_by(stock_class(module))
    if not (is_kda or type(module).__name__.endswith("DeltaNet")) or type(module).__module__.startswith("torchweld."):
        return None
    children = dict(module.named_children())
    projections, norm, output = (
        next((name for name in names if name in children), None)
        for names in (_PROJECTIONS, ("norm", "o_norm"), ("out_proj", "o_proj"))
    )
    if not (projections and norm and output):
        return Finding(reason="its projections are not those of Qwen3-Next, Qwen3.5, OLMo-Hybrid or Kimi Linear")
    if not isinstance(children.get("conv1d"), nn.Conv1d):
        return Finding(reason="its conv1d is wrapped")

    # The keywords that it passes to its kernels are not arguments of the layer.
    served = ("attention_mask", "cu_seq_lens_q", DOCUMENTS, *CACHE_NAMES)
    twin, assumptions = twin_of(module), Assumptions.of(module, bypassed=["conv1d"], served=served)
    stock = rebind(stock_class(module).forward, in_plain_torch)
    width = projection_sizes(children["q_proj" if is_kda else projections])[0]  # type: ignore[index]
    # The softplus of transformers' KDA layers has a gradient of NaN past 88.
    x, mask = rows([1, 0.1, 1, 3 if is_kda else 10, 1, 1], width), torch.ones(2, 6)
    mask[1, 0] = 0
    kind, rest = (
        (KimiDelta, (*_find_gate(module, twin, x), calls_fla(stock_class(module)))) if is_kda else (DeltaNet, ())
    )
    for largest_beta in (1.0, 2.0):
        rule = kind(assumptions, projections, norm, output, largest_beta, *rest)
        ours = functools.partial(rule.compute, twin, mask=mask)
        if agrees(functools.partial(stock, twin, attention_mask=mask), ours, x, twin=twin):
            return Finding(rule)
    return Finding(reason="it does not compute SiLU of a convolution, the gated delta rule and a gated norm")
