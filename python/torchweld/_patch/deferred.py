"""Stand-ins for tensors that torchweld's ops make unnecessary: masks, logits and an indexer's scores."""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only


class CallVariable:
    """What a model's `forward` tells the code that it calls. No checkpointed layer reads one.

    Each thread has its own value, as `nn.DataParallel` needs. Dynamo can trace neither a `ContextVar` nor a read of a
    thread's own value, so compiled code reads a shared copy.
    """

    def __init__(self, default: Any = None) -> None:
        self.default = self.shared = default
        self.local = threading.local()

    def get(self) -> Any:
        return self.shared if torch.compiler.is_compiling() else getattr(self.local, "value", self.default)

    def set(self, value: Any) -> Any:
        """Returns the value to restore."""
        previous = self.get()
        self.shared = self.local.value = value
        return previous


class Deferred:
    """Any use that a subclass does not define computes the real tensor, so unknown code is slower but not wrong."""

    def tensor(self, use: str) -> Tensor:
        raise NotImplementedError

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or not hasattr(Tensor, name):
            raise AttributeError(name)
        return getattr(self.tensor(name), name)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        use = getattr(function, "__name__", "a function")
        args, kwargs = tree_map_only(Deferred, lambda deferred: deferred.tensor(use), (args, kwargs or {}))
        return function(*args, **kwargs)


def _operator(name: str) -> Callable[..., Any]:
    return lambda self, *args: getattr(self.tensor(name), f"__{name}__")(*args)


_BINARY = ("add", "sub", "mul", "truediv", "pow", "matmul", "and", "or", "xor")
_OTHERS = ("getitem", "setitem", "len", "iter", "neg", "abs", "invert", "eq", "ne", "lt", "le", "gt", "ge")
for _name in (*_BINARY, *(f"r{name}" for name in _BINARY), *_OTHERS):
    setattr(Deferred, f"__{_name}__", _operator(_name))
