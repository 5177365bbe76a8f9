"""Gated MLPs."""

import copy
import functools
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchweld._ops.activations import gated_activation
from torchweld._patch.guards import Assumptions, are_plain, can_run
from torchweld._patch.layers.gating import SCALES, Gating, identify
from torchweld._patch.probe import agrees, projection_sizes, rows, twin_of
from torchweld._patch.subclass import Args, Finding, Forward, Kwargs, Rule


@dataclass(frozen=True)
class GatedMLP(Rule):
    """The projections are called as modules, so their adapters and hooks keep working."""

    assumptions: Assumptions
    inputs: tuple[str, ...]
    """The gate's projection and the other, or one that gives both."""
    output: str | None
    """None for a gated linear unit that ends with its activation, such as diffusers' GEGLU."""
    gate_is_first: bool = True
    inner_dropout: str | None = None
    """The child that drops some of the activation."""
    dropout: float = 0.0
    """The share of the output that is dropped in training."""
    gating: Gating = field(default_factory=Gating)

    def compute(self, module: Any, x: Tensor) -> Tensor:
        parts = [getattr(module, name)(x) for name in self.inputs]
        first, second = parts if len(parts) == 2 else parts[0].chunk(2, -1)
        gate, up = (first, second) if self.gate_is_first else (second, first)
        is_served = self._can_run(gate) and are_plain(up) and gate.dtype == up.dtype and gate.shape == up.shape
        out = gated_activation(gate, up, **self.gating.options()) if is_served else self.gating.eager(gate, up)
        for name in (self.inner_dropout, self.output):
            out = out if name is None else getattr(module, name)(out)
        return F.dropout(out, self.dropout, module.training) if self.dropout else out

    def _can_run(self, x: Tensor) -> bool:
        return can_run("gated_activation", x, **self.gating.options())

    def __call__(self, module: Any, forward: Forward, args: Args, kwargs: Kwargs) -> Any:
        inputs = [*args, *kwargs.values()]
        # The projections may turn a distributed tensor into plain ones, so the input's class decides nothing.
        if len(inputs) == 1 and (not are_plain(*inputs) or self._can_run(*inputs)) and self.assumptions.hold(module):
            return self.compute(module, *inputs)
        return forward(module, *args, **kwargs)


def _gated_mlps(module: nn.Module, sizes: dict[str, tuple[int, int]]) -> Iterator[GatedMLP]:
    """Each assignment of roles that the projections' sizes allow."""
    others = {name: child for name, child in module.named_children() if name not in sizes}
    inner_dropout = next((name for name, child in others.items() if isinstance(child, nn.Dropout) and child.p), None)
    assumptions = Assumptions.of(module, bypassed=[name for name in others if name != inner_dropout])
    dropouts = [0.0, *(value for name, value in assumptions.flags if "dropout" in name and value)]
    roles: list[tuple[list[str], str | None]] = [([*sizes], None)] if len(sizes) == 1 else []
    for *inputs, last in itertools.permutations(sizes) if len(sizes) in (2, 3) else ():
        if sum(sizes[name][1] for name in inputs) == 2 * sizes[last][0]:
            roles.append((inputs, last))
    for inputs, output in roles:
        for gate_is_first, dropout in itertools.product((True, False) if len(inputs) == 1 else (True,), dropouts):
            yield GatedMLP(assumptions, tuple(inputs), output, gate_is_first, inner_dropout, dropout)


def _run_between_projections(twin: Any, rule: GatedMLP, features: int, gate: Tensor, up: Tensor) -> Tensor:
    """What the module's own code gives its last projection, if the others give `gate` and `up`."""
    parts = [gate, up] if rule.gate_is_first else [up, gate]
    twin = copy.copy(twin).eval()
    for name, part in zip(rule.inputs, parts if len(rule.inputs) == 2 else [torch.cat(parts, -1)], strict=True):
        vars(twin)[name] = lambda x, part=part: part
    if rule.output is not None:
        vars(twin)[rule.output] = lambda x: x
    return twin.forward(gate.new_zeros(*gate.shape[:-1], features))


def find_mlp(module: nn.Module) -> Finding | None:
    kind = type(module).__name__
    if not re.search(r"(MLP|Mlp|FFN|FeedForward|GLU|Expert)$", kind):
        return None
    sizes = {name: pair for name, child in module.named_children() if (pair := projection_sizes(child))}
    others = [child for name, child in module.named_children() if name not in sizes]
    if not sizes or any(child._modules for child in others):
        return None  # it only holds other blocks, which are reported by their own names
    rules = list(_gated_mlps(module, sizes)) if len(sizes) > 1 or kind.endswith("GLU") else []
    if not rules:
        return Finding(reason="it has no gate")
    twin, reason = twin_of(module), "gated_activation does not compute its activation"
    for rule in rules:
        features, width = sizes[rule.inputs[0]][0], sum(sizes[name][1] for name in rule.inputs) // 2
        if gating := identify(functools.partial(_run_between_projections, twin, rule, features), width):
            rule, reason = replace(rule, gating=gating), "it does more than a gated activation between its projections"
            if agrees(twin.forward, functools.partial(rule.compute, twin), rows(SCALES, features), twin=twin):
                return Finding(rule)
    return Finding(reason=reason)
