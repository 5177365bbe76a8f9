"""The checks that a switched module makes at each call. Where one fails, the module's own code runs."""

import functools
import inspect
import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from types import BuiltinFunctionType, FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes

from torchweld._backends import Selection, select_backend
from torchweld._patch.code import home, methods_of, names_used_by, parameters_of, strings_in, undecorated
from torchweld._patch.recompute import AsInForward
from torchweld._patch.subclass import Kwargs, has_foreign_forward, stock_class, trace_time_constant

# Their hooks gather parameters, record or measure, and do not depend on what a module takes or returns.
_TRANSPARENT_HOOKS = (
    "torch.distributed.fsdp.",
    "torch.distributed._composable.",
    "torch.distributed._tools.",
    "torch.utils.module_tracker",
    "deepspeed.runtime.zero.",
    "transformers.utils.output_capturing",
    "trl.models.activation_offloading",
)
_watched_inputs, _watched_outputs, _replaced_products = AsInForward(), AsInForward(), AsInForward()


def _any_foreign(*tables: dict[int, Any]) -> bool:
    for table in tables:
        for hook in table.values():
            function = getattr(hook, "hook", getattr(hook, "func", hook))
            if not (getattr(function, "__module__", None) or "").startswith(_TRANSPARENT_HOOKS):
                return True
    return False


def inputs_are_watched(module: nn.Module) -> bool:
    hooks = module._forward_pre_hooks, nn.modules.module._global_forward_pre_hooks
    return _watched_inputs.holds(module, _any_foreign(*hooks) or has_foreign_forward(module))


def output_is_watched(module: nn.Module) -> bool:
    hooks = module._forward_hooks, module._backward_hooks, module._backward_pre_hooks
    is_hooked = _any_foreign(*hooks, nn.modules.module._global_forward_hooks)
    return _watched_outputs.holds(module, is_hooked or has_foreign_forward(module))


def is_watched(module: nn.Module) -> bool:
    return inputs_are_watched(module) or output_is_watched(module)


def hooks_may_load_parameters(module: nn.Module) -> bool:
    """FSDP, DeepSpeed and accelerate load a module's parameters in its hooks, which run only if it is called."""
    return bool(module._forward_pre_hooks) or "_hf_hook" in module.__dict__


def all_are_watched() -> bool:
    return _any_foreign(nn.modules.module._global_forward_pre_hooks, nn.modules.module._global_forward_hooks)


def home_of(function: object) -> str:
    """The module that defines a function, in a form that Dynamo guards on. It is empty for any other callable."""
    return _home(function) if inspect.isfunction(function) else ""


@trace_time_constant
def _home(function: Any) -> str:
    return _cached_home(function)


@functools.lru_cache
def _cached_home(function: Any) -> str:
    return home(undecorated(function))


def has_function_mode() -> bool:
    return any(type(mode).__name__ != "DeviceContext" for mode in torch.overrides._get_current_function_mode_stack())


def is_product_replaced(kind: type[nn.Module]) -> bool:
    """Whether another library replaces or intercepts a linear layer's product. ZeRO-3's function is equivalent."""
    is_stock = F.linear is torch._C._nn.linear or home_of(F.linear).startswith("deepspeed.runtime.zero.")
    is_stock = is_stock and home_of(kind.forward).startswith(("torch.nn.", "transformers."))
    return _replaced_products.holds(kind, not is_stock or has_function_mode())


def are_plain(*tensors: Any) -> bool:
    """Quantised and distributed tensors are subclasses, which the ops do not take."""
    return all(x is None or (type(x) in (Tensor, nn.Parameter) and not x.is_nested) for x in tensors)


Flags = tuple[tuple[str, Any], ...]
_FLAG_TYPES = (bool, int, float, str, type(None), FunctionType, BuiltinFunctionType)


def flags_of(owner: object, names: Iterable[str]) -> Flags:
    """A layer's index is left out: no probe depends on it, and Dynamo would compile each layer anew."""
    values = vars(owner) | {name: None for name, value in getattr(owner, "_parameters", {}).items() if value is None}
    return tuple(
        (name, values[name])
        for name in sorted(values.keys() & set(names) - {"training", "layer_idx"})
        if all(isinstance(item, _FLAG_TYPES) for item in _items(values[name]))
    )


def _items(value: object) -> tuple[object, ...]:
    return value if isinstance(value, tuple) else (value,)


def _flags_hold(owner: object, flags: Flags) -> bool:
    return all(getattr(owner, name, None) == value for name, value in flags)


@dataclass(frozen=True)
class Assumptions:
    """What was true of a module when its probe passed, and must stay true for a hand-written forward to stand in."""

    flags: Flags
    config_flags: Flags
    methods: tuple[str, ...]
    """The methods that the instance does not override."""
    bypassed: tuple[tuple[str, type, "Assumptions"], ...]
    """The children that the hand-written forward does not call."""
    unused_arguments: tuple[str, ...]

    @staticmethod
    def of(module: nn.Module, bypassed: Iterable[str] = (), served: Iterable[str] | None = None) -> "Assumptions":
        """`served` names the arguments that the hand-written forward reads or may ignore, after the first."""
        methods = methods_of(stock_class(module))
        names = names_used_by(stock_class(module))
        arguments = {*parameters_of(methods["forward"])[2:], *strings_in(methods["forward"])}
        children = {name: getattr(module, name) for name in bypassed}
        return Assumptions(
            flags_of(module, names),
            flags_of(module.config, names) if "config" in names else (),
            tuple(name for name in methods if name != "forward"),
            tuple((name, stock_class(child), Assumptions.of(child)) for name, child in children.items()),
            () if served is None else tuple(sorted(arguments - set(served))),
        )

    def hold(self, module: Any, call: Kwargs | None = None) -> bool:
        for name, kind, assumptions in self.bypassed:
            child = getattr(module, name)
            if stock_class(child) is not kind or is_watched(child) or not assumptions.hold(child):
                return False
        return (
            _flags_hold(module, self.flags)
            and (not self.config_flags or _flags_hold(module.config, self.config_flags))
            and not any(name in module.__dict__ for name in self.methods)
            and (call is None or all(call.get(name) is None for name in self.unused_arguments))
        )


_EXAMPLES: dict[str, Callable[..., tuple[Any, ...]]] = {
    "attention": lambda new, key, value: (new(1, 1, 1, key), new(1, 1, 1, key), new(1, 1, 1, value)),
    "index_topk": lambda new, heads, size: (new(1, 1, heads, size), new(1, 1, size), new(1, 1, heads)),
    "sparse_attention": lambda new, heads, key: (new(1, 1, heads, key), new(1, 1, 1, key), new(1, 1, 1).long()),
    "gated_delta_rule": lambda new, key, value, *gates: (
        *_EXAMPLES["attention"](new, key, value),
        *(new(1, 1, 1, *gates), new(1, 1, 1)),
    ),
    "moe": lambda new, experts, hidden, inner, first_rows: (
        *(new(1, hidden), new(experts, first_rows, hidden), new(experts, hidden, inner)),
        *(new(1, 1).long(), new(1, 1)),
    ),
    "linear_cross_entropy": lambda new: (new(1, 8), new(8, 8), new(1).long()),
    "causal_conv1d": lambda new, width: (new(1, 1, 8), new(8, width)),
    "rms_norm": lambda new: (new(1, 8), 8),
    "layer_norm": lambda new: (new(1, 8), 8),
    "group_norm": lambda new: (new(1, 8, 8), 1),
    "gated_activation": lambda new: (new(8), new(8)),
    "rope": lambda new: (new(1, 1, 1, 8), new(1, 4), new(1, 4)),
    "embedding": lambda new: (new(1).long(), new(1, 8)),
}
_AUTOCAST_OPS = ("attention", "index_topk", "sparse_attention", "gated_delta_rule", "moe", "linear_cross_entropy")
_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def can_run(op: str, x: Tensor, *sizes: int, **options: Any) -> bool:
    """Whether to give `op` a tensor like `x`. On a GPU, PyTorch's own kernels are faster than the "aten" backend.

    An option that is a `torch.Size` stands for a tensor of that shape.
    """
    if not are_plain(x) or x.dtype not in _DTYPES or x.numel() == 0:
        return False
    if not is_on_gpu(x):
        return True
    dtype = matmul_dtype(x) if op in _AUTOCAST_OPS else x.dtype
    return has_kernel(op, x.device, dtype, *(operator.index(size) for size in sizes), **options)


def matmul_dtype(x: Tensor) -> torch.dtype:
    """The dtype in which a matrix product takes `x`."""
    is_cast = x.dtype != torch.float64 and torch.is_autocast_enabled(x.device.type)
    return torch.get_autocast_dtype(x.device.type) if is_cast else x.dtype


def is_on_gpu(x: Tensor) -> bool:
    return x.is_cuda


def sdpa_is_faster(x: Tensor, key_size: int, value_size: int) -> bool:
    """Whether PyTorch's own kernel beats ours at full or causal attention over whole rows of a tensor like `x`."""
    return is_on_gpu(x) and _sdpa_is_faster(x.device, matmul_dtype(x), *map(operator.index, (key_size, value_size)))


@trace_time_constant
def _sdpa_is_faster(device: torch.device, dtype: torch.dtype, key_size: int, value_size: int) -> bool:
    """FlashAttention-2 is a little faster than "sm80", but needs equal sizes. On capability 10, cuDNN is far faster."""
    backend = _selection("attention", device, dtype, (key_size, value_size)).name
    return backend == "vendor" or (backend == "sm80" and key_size == value_size)


def has_varlen_kernel(x: Tensor, key_size: int, value_size: int) -> bool:
    """Whether `attention` has a kernel, ours or PyTorch's, for a packed call without dropout or a cap."""
    return is_on_gpu(x) and _has_varlen_kernel(x.device, matmul_dtype(x), *map(operator.index, (key_size, value_size)))


@trace_time_constant
def _has_varlen_kernel(device: torch.device, dtype: torch.dtype, key_size: int, value_size: int) -> bool:
    return _selection("attention", device, dtype, (key_size, value_size)).name != "aten"


@trace_time_constant
def has_kernel(op: str, device: torch.device, dtype: torch.dtype, *sizes: int, **options: Any) -> bool:
    """The "vendor" backend counts only if it beat "sm80". Otherwise the module's own code runs the same kernels."""
    selection = _selection(op, device, dtype, sizes, **options)
    return selection.name != "aten" and not (selection.name == "vendor" and "sm80" in selection.rejected)


@functools.cache
def _selection(op: str, device: torch.device, dtype: torch.dtype, sizes: tuple[int, ...], **options: Any) -> Selection:
    with _disable_current_modes():  # which would count or record the making of the examples
        element = torch.empty((), device=device, dtype=dtype)
        tensors = {name: element.expand(shape) for name, shape in options.items() if isinstance(shape, torch.Size)}
        tensors |= {"mask": tensors["mask"].bool()} if "mask" in tensors else {}
        arguments = _EXAMPLES[op](lambda *shape: element.expand(shape), *sizes)
        return select_backend(op, *arguments, **options | tensors)


def can_read(x: Tensor) -> bool:
    """Whether a tensor's values can be read on the host, which no compiled graph or CUDA graph allows."""
    return not (torch.compiler.is_compiling() or x.is_meta or is_capturing(x))


def is_capturing(x: Tensor) -> bool:
    return not torch.compiler.is_compiling() and x.is_cuda and torch.cuda.is_current_stream_capturing()


def version_of(x: object) -> int:
    """It grows when a tensor is changed in place."""
    return x._version if isinstance(x, Tensor) and not x.is_inference() else 0


def require(condition: Tensor, message: str) -> None:
    if not can_read(condition):
        torch._assert_async(condition, message)
    elif not condition:
        raise RuntimeError(message)


def beside(x: Tensor, parameter: Any) -> Any:
    """The ops take a float32 parameter beside any input, but not one 16-bit dtype beside the other, as autocast can."""
    return parameter if parameter is None or parameter.dtype == x.dtype else parameter.to(wide_dtype(x))


def wide_dtype(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)
