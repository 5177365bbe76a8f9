"""A language model's head, and the deferred logits that it returns.

They record a scale, a cap and a slice of the tokens, and turn the `cross_entropy` that they reach into
`linear_cross_entropy`.
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchweld._patch.batch.sharded_states import ShardedStates
from torchweld._patch.deferred import CallVariable, Deferred
from torchweld._patch.guards import are_plain, can_read, can_run, wide_dtype
from torchweld._patch.parallel import head_logits, head_loss, without_gather
from torchweld._patch.subclass import (
    Args,
    Forward,
    Kwargs,
    Rule,
)

deferring_heads = CallVariable(())
unlabelled_tokens = CallVariable()
_fused_loss = CallVariable()

# Finding the labelled tokens makes the host wait for a GPU. It pays from about a millisecond of the head's work.
_LEAST_SKIPPED_MULTIPLY_ADDS = 2**37


class UnlabelledTokens:
    """Their number. It is sent to the host before the layers run, so that reading it does not wait for them."""

    def __init__(self, labels: Tensor) -> None:
        self.count = (labels == -100).sum().to("cpu", non_blocking=labels.is_cuda)
        self.arrival = torch.cuda.current_stream(labels.device).record_event() if labels.is_cuda else None

    @staticmethod
    def of(call: dict[str, Any]) -> "UnlabelledTokens | None":
        """None in a compiled graph or a CUDA graph, whose shapes cannot follow the labels."""
        labels = call.get("labels" if call.get("shift_labels") is None else "shift_labels")
        if not isinstance(labels, Tensor):
            return None
        is_readable = are_plain(labels) and can_read(labels)
        return UnlabelledTokens(labels) if is_readable and (labels.is_cuda or labels.is_cpu) else None

    def are_worth_skipping(self, weight: Tensor) -> bool:
        if not can_read(weight):
            return False
        if self.arrival is not None:
            self.arrival.synchronize()
        return int(self.count) * weight.numel() >= (_LEAST_SKIPPED_MULTIPLY_ADDS if weight.is_cuda else 1)


@dataclass(frozen=True)
class _Formula:
    """``scale * logits[slices]``, or with a cap, ``cap * tanh(scale * logits[slices])``."""

    scale: float = 1.0
    cap: float | None = None
    slices: tuple[Any, ...] = ()
    is_flat: bool = False


class _Projection:
    """One call of the head, which has not run yet."""

    def __init__(self, head: nn.Module, hidden: Tensor | ShardedStates) -> None:
        self.head, self.hidden = head, hidden
        self.needs_gradient, self.is_fused = torch.is_grad_enabled(), False
        self.use: str | None = None
        """What made the real logits necessary."""

    def run(self, loss: Callable[[Any, Tensor], Tensor] | None = None) -> Tensor:
        """The loss is computed inside the head's own call, since only there do FSDP and offloading hold its weight."""
        _fused_loss.set(loss)
        try:
            if loss is None:
                return nn.Module.__call__(self.head, resolve(self.hidden))
            return without_gather(nn.Module.__call__, self.head, resolve(self.hidden))
        finally:
            _fused_loss.set(None)


class Logits(Deferred):
    def __init__(self, projection: _Projection, formula: _Formula, rows: Tensor, make: Callable[[str], Tensor]) -> None:
        self.projection, self.formula, self.make = projection, formula, make
        self.rows = rows
        """The hidden states, sliced as the logits are."""
        self.made: Tensor | None = None

    def tensor(self, use: str) -> Tensor:
        if self.made is None:
            self.projection.use = self.projection.use or use
            # Only an autograd Function turns forward-mode AD off. It took this object for a constant.
            if self.projection.needs_gradient and not (
                torch.compiler.is_compiling() or torch._C._is_fwd_grad_enabled()
            ):
                raise RuntimeError(
                    "the model gives its logits to an autograd Function: call patch with fuse_loss=False"
                )
            with torch.set_grad_enabled(self.projection.needs_gradient):  # a metric may be the first to look
                self.made = self.make(use)
        return self.made

    def _then(self, step: Callable[[Tensor], Tensor], use: str, formula: _Formula | None, rows: Any = None) -> Any:
        """Records the step if `formula` describes its result, and otherwise runs it."""
        if formula is None or self.projection.use is not None:
            return step(self.tensor(use))
        return Logits(self.projection, formula, self.rows if rows is None else rows, lambda use: step(self.tensor(use)))

    def _scaled(self, factor: Any, operation: Any) -> Any:
        formula = None
        if isinstance(factor, (int, float)) and factor > 0:
            scale, cap = self.formula.scale, self.formula.cap
            changes = {"scale": operation(scale, factor)} if cap is None else {"cap": operation(cap, factor)}
            formula = replace(self.formula, **changes)
        return self._then(lambda logits: operation(logits, factor), operation.__name__, formula)

    def __mul__(self, factor: Any) -> Any:
        return self._scaled(factor, operator.mul)

    __rmul__ = __mul__

    def __truediv__(self, divisor: Any) -> Any:
        return self._scaled(divisor, operator.truediv)

    def tanh(self) -> Any:
        return self._then(torch.tanh, "tanh", replace(self.formula, cap=1.0) if self.formula.cap is None else None)

    def contiguous(self) -> Any:
        return self._then(lambda logits: logits.contiguous(), "contiguous", self.formula)

    def to(self, *args: Any, **kwargs: Any) -> Any:
        is_cast = len(args) == 1 and not kwargs and args[0] in (torch.float32, self.rows.dtype, self.rows.device)
        return self._then(lambda logits: logits.to(*args, **kwargs), "to", self.formula if is_cast else None)

    def __getitem__(self, index: Any) -> Any:
        index = index if isinstance(index, tuple) else (index,)
        keeps_classes = index[-1] == slice(None) if Ellipsis in index or len(index) == self.rows.dim() else True
        if self.formula.is_flat or not all(item is ... or isinstance(item, slice) for item in index):
            return self.tensor("indexing")[index]
        formula = replace(self.formula, slices=(*self.formula.slices, index)) if keeps_classes else None
        return self._then(lambda logits: logits[index], "slicing", formula, self.rows[index])

    def reshape(self, *shape: Any) -> Any:
        is_flat = len(shape) == 2 and shape[1] == self.shape[-1] and shape[0] in (-1, self.shape[:-1].numel())
        formula = replace(self.formula, is_flat=True) if is_flat else None
        return self._then(lambda logits: logits.reshape(*shape), "reshape", formula)

    view = reshape

    @property
    def shape(self) -> torch.Size:
        leading = [self.rows.shape[:-1].numel()] if self.formula.is_flat else self.rows.shape[:-1]
        return torch.Size([*leading, self.projection.head.out_features])  # type: ignore[list-item]

    @property
    def device(self) -> torch.device:
        return self.rows.device

    def size(self, axis: int | None = None) -> Any:
        return self.shape if axis is None else self.shape[axis]

    def float(self) -> Any:
        return self._then(lambda logits: logits.float(), "float", self.formula)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is torch.tanh and len(args) == 1 and not kwargs:
            return args[0].tanh()
        if function is F.cross_entropy and len(args) == 2 and args[0]._can_fuse(args[1], kwargs):
            return args[0]._cross_entropy(args[1], kwargs)
        return Deferred.__torch_function__(function, types, args, kwargs)

    def _can_fuse(self, target: Any, options: Kwargs) -> bool:
        return (
            self.projection.use is None
            and isinstance(target, Tensor)
            and target.shape == self.shape[:-1]
            and target.dim() == 1
            and all(options.get(name) is None for name in ("weight", "size_average", "reduce"))
        )

    def _cross_entropy(self, target: Tensor, options: Kwargs) -> Tensor:
        formula = self.formula
        scale = formula.scale * (formula.cap or 1)
        options = {name: options[name] for name in ("ignore_index", "reduction", "label_smoothing") if name in options}

        def loss(head: Any, hidden: Tensor) -> Tensor:
            for index in formula.slices:
                hidden = hidden[index]
            hidden, labels, bias = hidden.flatten(0, -2), target.to(hidden.device), head.bias
            op = head_loss if can_run("linear_cross_entropy", hidden) else _plain_cross_entropy
            unlabelled = None if options.get("reduction") == "none" else unlabelled_tokens.get()
            if unlabelled is not None and unlabelled.are_worth_skipping(head.weight):
                counted = (labels != options.get("ignore_index", -100)).nonzero()[:, 0]
                hidden, labels = hidden.index_select(0, counted), labels[counted]
            if abs(scale - 1) > 1e-12:  # dividing by a cap and multiplying again is not exact
                hidden, bias = hidden * scale, None if bias is None else bias * scale
            return op(hidden, head.weight, labels, bias, softcap=formula.cap, **options)

        def summed(local: Tensor, labels: Tensor) -> Tensor:
            part = Logits(_Projection(self.projection.head, local), replace(formula, slices=()), local, self.make)
            return part._cross_entropy(labels, options | {"reduction": "sum"})

        self.projection.is_fused = True
        if isinstance(states := self.projection.hidden, ShardedStates) and options.get("reduction") != "none":
            return states.loss(summed, formula.slices, target, options)
        return self.projection.run(loss).to(target.device)


def _plain_cross_entropy(
    hidden: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None, softcap: float | None, **options: Any
) -> Tensor:
    """The model's own formula, for a GPU on which `linear_cross_entropy` has no kernel and would be slower."""
    logits = head_logits(hidden, weight, bias).to(wide_dtype(hidden))
    logits = logits if softcap is None else (logits / softcap).tanh() * softcap
    if options.get("reduction", "mean") != "mean":
        return F.cross_entropy(logits, target, **options)
    count = (target != options.get("ignore_index", -100)).sum().clamp(min=1)
    return F.cross_entropy(logits, target, **options | {"reduction": "sum"}) / count


def _call_head(head: Any, *args: Any, **kwargs: Any) -> Any:
    """This precedes the head's hooks, so that they run once, when the logits or the loss are computed."""
    rows = None if len(args) != 1 or kwargs else args[0].rows if isinstance(args[0], ShardedStates) else args[0]
    if rows is None or not any(head is other for other in deferring_heads.get()) or not are_plain(rows):
        return nn.Module.__call__(head, *args, **kwargs)
    projection = _Projection(head, args[0])
    return Logits(projection, _Formula(), rows, lambda use: projection.run())


@dataclass(frozen=True)
class Head(Rule):
    members: ClassVar[dict[str, Any]] = {"__call__": _call_head}

    def __call__(self, module: Any, forward: Forward, args: Args, kwargs: Kwargs) -> Any:
        loss = _fused_loss.get()
        return forward(module, *args, **kwargs) if loss is None else loss(module, *args)


def resolve(value: Any) -> Any:
    """Puts real logits in the place of deferred ones, or None if only a fused loss has used them."""
    if type(value) in (tuple, list):
        return type(value)(resolve(item) for item in value)
    if isinstance(value, ShardedStates):
        return value.tensor("the output")
    if not isinstance(value, Logits):
        return value
    return None if value.projection.is_fused and value.projection.use is None else value.tensor("the output")
