"""A language model, whose own `forward` computes the loss from deferred logits."""

import re
import traceback
import warnings
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import nn

from torchweld._patch.batch.caches import CACHE_NAMES, cache_in
from torchweld._patch.batch.labels import with_labels
from torchweld._patch.batch.stack import wants_cache
from torchweld._patch.code import names_used_by, parameters_of
from torchweld._patch.deferred import CallVariable
from torchweld._patch.guards import are_plain, home_of, is_product_replaced, is_watched
from torchweld._patch.head.logits import Head, UnlabelledTokens, deferring_heads, resolve, unlabelled_tokens
from torchweld._patch.parallel import needs_logits
from torchweld._patch.subclass import (
    Args,
    Finding,
    Forward,
    Kwargs,
    Rule,
    by_name,
    has_foreign_forward,
    rule_of,
    stock_class,
    switch,
    with_changes,
)

keeps_no_logits = CallVariable()
"""Whether the caller, such as a trainer's evaluation, reads only the loss. It is None if that is not known."""
_CPT_READS_LOGITS = "peft's CPT computes a loss of its own from the logits"


def _linear_layers(model: nn.Module, path: tuple[str, ...]) -> tuple[list[nn.Module], str | None]:
    """The layers that may serve as the head, or why the loss cannot be fused.

    Deferred logits outlive the calls of the modules round the head, so none of those may be hooked or sharded.
    """
    head: Any = model
    for name in path:
        if head is not model and (head._forward_hooks or head._forward_pre_hooks or has_foreign_forward(head)):
            return [], "a module round its head is hooked"
        if name not in head._modules:
            return [], "its head has been wrapped or moved"
        head = head._modules[name]
    layers = [head]
    if type(head).__name__ == "ModulesToSaveWrapper" and not (head._forward_hooks or is_watched(head)):
        layers = [head.original_module, *head.modules_to_save.values()]
    for layer in layers:
        if stock_class(layer).forward is not nn.Linear.forward:
            return [], "its head has an adapter or is not a plain Linear"
        if is_product_replaced(nn.Linear):
            return [], "another library or a TorchFunctionMode may change nn.Linear's product"
        if needs_logits(layer):
            return [], "a hook or a wrapper on its head needs the logits"
        if not are_plain(layer.weight) and type(layer.weight).__name__ != "DTensor":
            return [], "its head's weight is quantised"
    return layers, None


def _switch_new_heads(layers: list[nn.Module]) -> None:
    for layer in layers:
        if rule_of(layer, Head) is None:
            switch(layer, (Head(),))


def _resize_token_embeddings(model: Any, *args: Any, **kwargs: Any) -> Any:
    """It makes a new head, which a compiled forward could not switch."""
    embeddings = stock_class(model).resize_token_embeddings(model, *args, **kwargs)
    if rule := rule_of(model, Loss):
        _switch_new_heads(_linear_layers(model, rule.path)[0])
    return embeddings


def _find_other_loss(model: Any, calls_loss_function: bool) -> str | None:
    """Another library's cross-entropy may be an autograd Function, to which deferred logits must not be given."""
    functions: list[Any] = [F.cross_entropy]
    if calls_loss_function:
        from transformers.loss.loss_utils import fixed_cross_entropy

        functions += [fixed_cross_entropy, model.loss_function]
    is_stock = all(home_of(function).startswith(("torch.", "transformers.")) for function in functions)
    return None if is_stock else "another library has replaced its cross-entropy"


def _find_later_cpt(call: Kwargs) -> str | None:
    """peft leaves no mark on a model that it wraps for CPT after `patch`, so only the callers show it."""
    if call.get("inputs_embeds") is None or torch.compiler.is_compiling():
        return None
    callers = (frame.f_code.co_name for frame, _ in traceback.walk_stack(None))
    return _CPT_READS_LOGITS if "_cpt_forward" in callers else None


def _has_own_loss(model: Any) -> bool:
    function = model.__dict__.get("_loss_function")
    return function is not None and not getattr(function, "__module__", "").startswith("transformers.")


@dataclass(frozen=True)
class Loss(Rule):
    path: tuple[str, ...]
    """The head's name in the model."""
    calls_loss_function: bool
    always: bool
    strict: bool
    reported: str | None
    """The obstacle that `patch` has already warned about."""

    members: ClassVar[dict[str, Any]] = {"resize_token_embeddings": _resize_token_embeddings}

    def _applies(self, model: Any, call: Kwargs) -> bool:
        kept, return_dict = call.get("logits_to_keep", 0), call.get("return_dict")
        reads_only_loss = keeps_no_logits.get()
        return bool(
            (model.training or (self.always if reads_only_loss is None else reads_only_loss))
            and call.get("labels") is not None
            and isinstance(kept, int)
            and kept == 0
            and (getattr(model.config, "return_dict", True) if return_dict is None else return_dict)
            and not _has_own_loss(model)
        )

    def __call__(self, module: Any, forward: Forward, args: Args, kwargs: Kwargs) -> Any:
        call = by_name(module, args, kwargs)
        if not self._applies(module, call):
            return forward(module, *args, **kwargs)
        heads, reason = _linear_layers(module, self.path)
        reason = reason or _find_other_loss(module, self.calls_loss_function) or _find_later_cpt(call)
        if reason is not None:
            self._report(module, reason)
            return forward(module, *args, **kwargs)
        if not torch.compiler.is_compiling():
            _switch_new_heads(heads)

        changes: Kwargs = {}
        if (count := call.get("num_items_in_batch")) is not None:  # with no counted token, 0 / 0 would be NaN
            changes["num_items_in_batch"] = count + (count == 0)
        drops_cache = not call.get("use_cache") and cache_in(call) is None
        # Whether there is a cache decides how transformers reads positions, so with those the stack drops it.
        if drops_cache and call.get("position_ids") is None and "use_cache" in module._torchweld_parameters:
            changes["use_cache"] = False
        args, kwargs = with_changes(module, args, kwargs, changes)

        unlabelled = UnlabelledTokens.of(call)
        outer = deferring_heads.set(tuple(heads)), wants_cache.set(not drops_cache), unlabelled_tokens.set(unlabelled)
        try:
            output = with_labels(module, call, forward, module, *args, **kwargs)
        finally:
            deferring_heads.set(outer[0])
            wants_cache.set(outer[1])
            unlabelled_tokens.set(outer[2])
        return self._without_deferred_logits(module, output, drops_cache)

    def _without_deferred_logits(self, model: Any, output: Any, drops_cache: bool) -> Any:
        if not isinstance(output, dict):
            return resolve(output)
        fields = {name: resolve(value) for name, value in output.items()}
        if fields.get("logits") is not None:
            self._report(model, "its forward computes more from the logits than a scale, a cap and cross-entropy")
            drops_cache = False
        kept = {name: value for name, value in fields.items() if not (drops_cache and name in CACHE_NAMES)}
        return type(output)(**kept)

    def _report(self, model: Any, reason: str) -> None:
        message = f"patch: the loss of {type(model).__name__} is not fused, because {reason}"
        if self.strict:
            raise RuntimeError(message)
        if reason != self.reported and not torch.compiler.is_compiling():
            warnings.warn(message, stacklevel=1)


def find_loss(model: Any, always: bool, strict: bool) -> tuple[Finding | None, list[nn.Module]]:
    """The finding for a model that takes labels and has a language head, and the layers that are to get `Head`."""
    kind = stock_class(model)
    if kind.__module__.startswith("peft.") and getattr(model, "peft_type", None) == "CPT":
        return Finding(reason=_CPT_READS_LOGITS), []
    if not hasattr(kind, "get_output_embeddings") or "labels" not in parameters_of(kind.forward):
        return None, []
    head = model.get_output_embeddings()
    path = next((name for name, module in model.named_modules() if module is head), None)
    if not path:
        return Finding(reason="it names no output embeddings") if "ForCausalLM" in kind.__name__ else None, []
    names = names_used_by(kind)
    names |= {type(child).__name__ for name, child in model.named_children() if name in names}
    losses = {name for name in names if re.search(r"^loss_function$|CrossEntropy|cross_entropy", name)}
    if not losses or not losses <= {"loss_function", "CrossEntropyLoss", "cross_entropy"}:
        return Finding(reason="it does not take its loss from loss_function or PyTorch's cross-entropy"), []
    steps, calls_loss_function = tuple(path.split(".")), "loss_function" in losses
    heads, reason = _linear_layers(model, steps)
    reason = "it has its own loss_function" if _has_own_loss(model) else reason
    reason = reason or _find_other_loss(model, calls_loss_function)
    return Finding(Loss(steps, calls_loss_function, always, strict, reason), reason), heads
