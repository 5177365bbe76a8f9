"""A way to switch one kind of module, and the subclass that carries it out."""

import functools
import importlib
import inspect
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import FunctionType
from typing import Any

from torch import nn

from torchweld._patch.likeness import fingerprint

TESTED_FILE = Path(__file__).with_name("tested.json")
TESTED: dict[str, dict[str, list[str]]] = json.loads(TESTED_FILE.read_text())
"""The `releases` of each library that passed the tests, and the `code` of each exemplar in them, as fingerprints."""

Obstacle = Callable[[Any, Sequence[nn.Module]], str | None]


@dataclass(frozen=True)
class Rule:
    exemplars: tuple[str, ...]
    """Classes, by their import paths. The rule takes every class whose code is a tested version of theirs."""
    forward: Callable[..., Any]
    """It can reach the replaced one as ``self._stock_forward``."""
    obstacle: Obstacle | None = None
    """Why a module, with the given ancestors, cannot be switched."""
    attributes: Callable[[type], dict[str, Any]] | None = None
    """What ``forward`` needs to know of the stock class, as attributes of the subclass."""
    variant: Callable[..., Any] | None = None
    """The part in which rules that share a ``forward`` differ. It becomes the method ``_variant``."""

    def takes(self, kind: type) -> bool:
        return any(fingerprint(kind) in _tested_code(exemplar) for exemplar in self.exemplars)


def in_transformers(**classes_by_model: str) -> tuple[str, ...]:
    """``llama="LlamaMLP"`` gives that class's import path."""
    return tuple(f"transformers.models.{model}.modeling_{model}.{name}" for model, name in classes_by_model.items())


def class_at(path: str) -> type:
    file, _, name = path.rpartition(".")
    return getattr(importlib.import_module(file), name)


def _tested_code(exemplar: str) -> list[str]:
    if not exemplar.startswith("torch."):
        return TESTED["code"].get(exemplar, [])
    code = fingerprint(class_at(exemplar))  # what PyTorch's own layers compute does not change
    return [code] if code else []


def rule_of(module: nn.Module) -> Rule | None:
    return getattr(type(module), "_torchweld_rule", None)


# A module's class is swapped, and not its `forward` attribute, so that copies and replicas use their own parameters.
@functools.cache
def switched_class(stock: Any, rule: Rule) -> Any:
    def reduce(module: nn.Module, protocol: int) -> tuple[Any, ...]:
        return _new_switched, (stock, rule), module.__getstate__()

    members = {
        "forward": _under_signature(rule.forward, stock.forward),
        "_stock_forward": stock.forward,
        "_variant": rule.variant,
        "_torchweld_rule": rule,
        "__reduce_ex__": reduce,
        # Saved configurations and lists of layers to wrap go by these.
        "__module__": stock.__module__,
        "__qualname__": stock.__qualname__,
    }
    return type(stock)(stock.__name__, (stock,), members | (rule.attributes(stock) if rule.attributes else {}))


def _new_switched(stock: type, rule: Rule) -> nn.Module:
    return object.__new__(switched_class(stock, rule))


def _under_signature(function: Any, stock_forward: Callable[..., Any]) -> Any:
    """``Trainer`` and ``generate`` read the signature, so a function that takes anything shows the stock one."""
    if not function.__code__.co_flags & inspect.CO_VARARGS:
        return function
    twin: Any = FunctionType(function.__code__, function.__globals__, "forward")
    twin.__signature__ = inspect.signature(stock_forward)
    return twin


def cache_in(call: dict[str, Any]) -> Any:
    """transformers 5.24 gave it one name in place of two, and still accepts those."""
    for name in ("cache", "past_key_values", "cache_params"):
        if call.get(name) is not None:
            return call[name]
    return None


def parameter_names(stock: Any) -> dict[str, Any]:
    """For `by_name`."""
    return {"_parameter_names": tuple(inspect.signature(stock.forward).parameters)[1:-1]}


def by_name(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    names = module._parameter_names[: len(args)]
    if len(names) < len(args) or any(name in kwargs for name in names):
        raise TypeError(f"{type(module).__name__}.forward got too many positional arguments")
    return dict(zip(names, args, strict=True)) | kwargs
