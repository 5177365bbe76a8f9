"""Experts whose weights are stacked, as in transformers' experts interface and in Llama 4."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchweld._ops.moe import moe
from torchweld._patch.code import find_replaced_code, parameters_of
from torchweld._patch.guards import Assumptions, are_plain, beside, can_run, home_of, is_product_replaced
from torchweld._patch.layers.gating import SCALES, Gating, identify
from torchweld._patch.probe import agrees, noise, rows, shape_of, twin_of
from torchweld._patch.recompute import AsInForward
from torchweld._patch.subclass import Args, Finding, Forward, Kwargs, Rule, by_name, stock_class

# The sizes of a twin's experts.
_FEATURES, _INNER = 8, 12

_BMM = torch._C._VariableFunctions.bmm
_replaced_stacked_products = AsInForward()


class ExpertsForm(NamedTuple):
    """How a module's weights and its activation map to the arguments of `moe`."""

    gating: Gating
    interleaved: bool
    is_transposed: bool
    has_bias: bool

    def first_name(self) -> str:
        return "up_proj" if self.gating.activation == "relu2" else "gate_up_proj"

    def weights(self, module: Any) -> list[Tensor]:
        stored = [getattr(module, self.first_name()), module.down_proj]
        return [weight.mT for weight in stored] if self.is_transposed else stored

    def biases(self, module: Any) -> dict[str, Tensor]:
        if not self.has_bias:
            return {}
        return {"gate_up_bias": getattr(module, f"{self.first_name()}_bias"), "down_bias": module.down_proj_bias}

    def can_run(self, module: Any, hidden: Tensor) -> bool:
        first, down, biases = getattr(module, self.first_name()), module.down_proj, self.biases(module)
        if not (are_plain(first, down, *biases.values()) and first.dim() == down.dim() == 3):
            return False
        first, down = self.weights(module)
        options = self.gating.options() | {name: bias.shape for name, bias in biases.items()}
        return (
            can_run("moe", hidden, *down.shape, first.shape[1], interleaved=self.interleaved, **options)
            and (hidden.dtype == down.dtype or torch.is_autocast_enabled(hidden.device.type))
            and hidden.device == down.device
        )

    def run(self, module: Any, hidden: Tensor, index: Tensor, routing_weights: Tensor) -> Tensor:
        first, down = self.weights(module)
        index = index.clamp(max=len(down))  # under expert parallelism, any larger one also means "no expert"
        options = self.gating.options() | {name: beside(hidden, bias) for name, bias in self.biases(module).items()}
        out = moe(hidden, first, down, index, beside(hidden, routing_weights), interleaved=self.interleaved, **options)
        return out.to(hidden.dtype)


def find_activation(function: Callable[[Tensor], Tensor], has_gate: bool) -> tuple[Gating, bool] | None:
    """Tells what `function` does to the first projection's result, and whether it interleaves the gate and the up."""
    if not has_gate:
        return (Gating("relu2"), False) if agrees(function, lambda x: x.relu().square(), rows(SCALES, _INNER)) else None

    def of_halves(axis: int, gate: Tensor, up: Tensor) -> Tensor:
        return function(torch.stack([gate[0], up[0]], axis).flatten(-2))[None]

    for interleaved, axis in ((False, -2), (True, -1)):
        theirs = functools.partial(of_halves, axis)
        if gating := identify(theirs, _INNER):
            gate, up = rows(SCALES, _INNER).split(1)
            if agrees(theirs, gating.eager, gate, up):
                return gating, interleaved
    return None


def _has_foreign_implementation(module: Any) -> bool:
    name = getattr(getattr(module, "config", None), "_experts_implementation", None)
    if name is None:
        return False
    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

    function = ALL_EXPERTS_FUNCTIONS.get(name)
    return function is not None and not home_of(function).startswith(("transformers.", "torchweld."))


def _are_products_replaced() -> bool:
    """Whether another library replaces or intercepts one of the products with which experts' own code computes."""
    is_stock = torch.bmm is _BMM and home_of(F.grouped_mm) == "torch.nn.functional"
    # Both conditions are asked at every call, since each notes its changes for a checkpoint's recomputation.
    return any([_replaced_stacked_products.holds(Experts, not is_stock), is_product_replaced(nn.Linear)])


@dataclass(frozen=True)
class Experts(Rule):
    """A module that takes the hidden states, the chosen experts and their weights."""

    assumptions: Assumptions
    form: ExpertsForm

    def __call__(self, module: Any, forward: Forward, args: Args, kwargs: Kwargs) -> Any:
        call = by_name(module, args, kwargs)
        inputs: list[Any] = [call.get(name) for name in module._torchweld_parameters[:3]]
        if (
            not _are_products_replaced()
            and len(call) == 3
            and all(isinstance(item, Tensor) for item in inputs)
            and self.form.can_run(module, inputs[0])
            and self.assumptions.hold(module)
            and not _has_foreign_implementation(module)
        ):
            return self.form.run(module, *inputs)
        return forward(module, *args, **kwargs)


@dataclass(frozen=True)
class InputScaledExperts(Experts):
    """A block like Llama 4's, whose own code runs every expert on every token, scaled by the router's sparse scores."""

    def compute(self, block: Any, x: Tensor) -> tuple[Tensor, Tensor]:
        hidden = x.reshape(-1, x.shape[-1])
        scores, logits = block.router(hidden)
        weights, index = scores.topk(block.router.top_k)
        scaled, index = (hidden[:, None] * weights[:, :, None]).flatten(0, 1), index.reshape(-1, 1)
        routed = self.form.run(block.experts, scaled, index, scaled.new_ones(index.shape))
        shared = block.shared_expert(hidden)
        return (shared + routed.unflatten(0, weights.shape).sum(1)).to(shared.dtype), logits

    def __call__(self, module: Any, forward: Forward, args: Args, kwargs: Kwargs) -> Any:
        inputs = [*args, *kwargs.values()]
        if (
            not _are_products_replaced()
            and len(inputs) == 1
            and self.assumptions.hold(module)
            # Even a hook that only gathers the experts' parameters needs their module to be called.
            and not module.experts._forward_pre_hooks
            and self.form.can_run(module.experts, *inputs)
        ):
            return self.compute(module, *inputs)
        return forward(module, *args, **kwargs)


def _shapes_of(module: nn.Module) -> dict[str, tuple[int, ...]]:
    return {name: shape_of(parameter) for name, parameter in module.named_parameters(recurse=False)}


def _is_dense(module: Any) -> bool:
    """Whether it is a stack of experts that takes no routing."""
    is_stacked = isinstance(module, nn.Module) and len(_shapes_of(module).get("down_proj", ())) == 3
    return is_stacked and len(parameters_of(stock_class(module).forward)) == 2


def _find_forms(module: nn.Module) -> list[ExpertsForm] | str:
    """The forms that its weights and its activation allow, or the reason why there is none."""
    shapes = _shapes_of(module)
    first = "gate_up_proj" if "gate_up_proj" in shapes else "up_proj"
    has_gate, has_bias = first == "gate_up_proj", "down_proj_bias" in shapes
    names = {first, "down_proj", *([f"{first}_bias", "down_proj_bias"] if has_bias else [])}
    if set(shapes) != names or len(shapes["down_proj"]) != 3:
        return "its weights are not one stacked gate_up_proj or up_proj and one down_proj"

    # transformers' other experts functions leave out the module's forward, and call these.
    twin = twin_of(module, **dict.fromkeys(names, (1,)))
    act_fn = getattr(twin, "act_fn", F.silu)

    def usual_gate(x: Tensor) -> Tensor:
        gate, up = x.chunk(2, -1)
        return act_fn(gate) * up

    function = getattr(twin, "_apply_gate", usual_gate) if has_gate else act_fn
    if (found := find_activation(function, has_gate)) is None:
        return "moe does not compute its activation"
    (count, rows_of_down, columns), parts = shapes["down_proj"], 1 + has_gate
    layouts = {False: (count, parts * columns, rows_of_down), True: (count, columns, parts * rows_of_down)}
    return [ExpertsForm(*found, transposed, has_bias) for transposed in layouts if layouts[transposed] == shapes[first]]


def _small_twin(module: Any, form: ExpertsForm, features: int, inner: int) -> Any:
    # Under expert parallelism the weights have the whole stack's shape, but the code sees only this rank's experts.
    stacked = shape_of(module.down_proj)[0]
    count, first = min(stacked, getattr(module, "num_experts", stacked)), form.first_name()
    weights = {first: (inner if first == "up_proj" else 2 * inner, features), "down_proj": (features, inner)}
    biases = {f"{name}_bias": (count, shape[0]) for name, shape in weights.items()}
    twin = twin_of(module, **dict.fromkeys(weights, (1,)), **biases)
    for name, shape in weights.items():
        weight = noise(count, *shape) / shape[1] ** 0.5
        twin._parameters[name] = nn.Parameter(weight.mT.contiguous() if form.is_transposed else weight)
    return twin


def _probe_routed(module: Any, form: ExpertsForm) -> Rule | None:
    twin = _small_twin(module, form, _FEATURES, _INNER)
    index = torch.rand(2 * len(SCALES), len(twin.down_proj)).argsort(1)[:, :2]
    inputs = rows(SCALES, _FEATURES).flatten(0, 1), noise(*index.shape)
    if agrees(lambda x, w: twin.forward(x, index, w), lambda x, w: form.run(twin, x, index, w), *inputs, twin=twin):
        return Experts(Assumptions.of(module, bypassed=dict(module.named_children())), form)
    return None


def _probe_input_scaled(block: Any, form: ExpertsForm) -> Rule | None:
    if dict(block.named_children()).keys() != {"router", "experts", "shared_expert"}:
        return None
    features, twin = shape_of(block.experts.down_proj)[2 if form.is_transposed else 1], twin_of(block)
    vars(twin).pop("router", None)  # which, as a linear layer, was given a stand-in
    twin.router, twin.experts = twin_of(block.router), _small_twin(block.experts, form, features, 2)
    twin.router.weight = nn.Parameter(noise(*shape_of(block.router.weight)) / features**0.5)
    # The router is called, but a hook on it could make its scores dense.
    own = Assumptions.of(block, bypassed=["router"])
    of_experts = Assumptions.of(block.experts, bypassed=dict(block.experts.named_children()))
    bypassed = *own.bypassed, ("experts", stock_class(block.experts), of_experts)
    rule, x = InputScaledExperts(replace(own, bypassed=bypassed), form), rows(SCALES, features)
    return rule if agrees(twin.forward, functools.partial(rule.compute, twin), x, twin=twin) else None


def find_experts(module: Any) -> Finding | None:
    """Experts that take no routing are switched, or reported, with the block that holds them."""
    is_block = _is_dense(module._modules.get("experts"))
    is_stacked = len(_shapes_of(module).get("down_proj", ())) == 3
    if not is_block and (_is_dense(module) or not (type(module).__name__.endswith("Experts") or is_stacked)):
        return None
    if _has_foreign_implementation(module):
        return Finding(reason="another library provides its experts_implementation")
    if is_block and (replaced := find_replaced_code(stock_class(module.experts))):
        return Finding(reason=replaced)
    forms = _find_forms(module.experts if is_block else module)
    if isinstance(forms, str):
        return Finding(reason=forms)
    for form in forms:
        if rule := (_probe_input_scaled if is_block else _probe_routed)(module, form):
            return Finding(rule)
    return Finding(reason="its experts do more than two projections round an activation")
