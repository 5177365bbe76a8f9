"""Attention layers. Their own `forward` runs, and finds torchweld in transformers' table of attention functions."""

import functools
import inspect
import os
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from torchweld._ops.attention import attention
from torchweld._patch.batch.context_parallel import PyTorchShard
from torchweld._patch.batch.layout import CAUSAL, FULL, Documents, Layout, Padding, Window
from torchweld._patch.batch.masks import Mask, Sizes, describe, needs_our_attention
from torchweld._patch.code import globals_of, home, methods_of, names_used_by, parameters_of, rebind, strings_in
from torchweld._patch.guards import (
    are_plain,
    beside,
    can_run,
    has_kernel,
    has_varlen_kernel,
    output_is_watched,
    sdpa_is_faster,
)
from torchweld._patch.layers.implementations import NAME, attention_kind, find_foreign_attention, keywords_read_by
from torchweld._patch.layers.rope import replace_rope
from torchweld._patch.probe import agrees, noise, twin_of
from torchweld._patch.subclass import (
    Args,
    Finding,
    Forward,
    Kwargs,
    Rule,
    by_name,
    rule_of,
    stock_class,
    trace_time_constant,
)

_SERVED = ("scaling", "dropout", "is_causal", "softcap", "s_aux", "sliding_window", "output_attentions", "layer_idx")
_BOUNDS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")
HAS_INDEXER = "an indexer or a compressor chooses its keys"
_UNSERVED = {
    "position_bias": "it adds a bias to its scores",
    "indices": HAS_INDEXER,
    "block_indices": HAS_INDEXER,
}


@dataclass(frozen=True)
class Plan:
    """How `attention` is to compute one call of a layer."""

    layout: Layout
    cleared: Tensor | None = None
    """The padding queries, which flash attention leaves at 0."""
    mask: Tensor | None = None
    """The pairs to keep, where no layout describes them."""

    def run(self, op: Any, operands: list[Tensor], options: Kwargs) -> Tensor:
        out = self.layout.attend(
            op if self.mask is None else functools.partial(op, mask=self.mask),
            operands,
            scale=options.get("scaling"),
            dropout_p=options.get("dropout") or 0.0,
            softcap=options.get("softcap") or None,
            sink=beside(operands[0], options.get("s_aux")),
            deterministic=is_deterministic(options.get("deterministic")),
        )
        return out if self.cleared is None else out.masked_fill(self.cleared.to(out.device)[:, :, None, None], 0)


@trace_time_constant
def _environment_asks_for_determinism() -> bool:
    return os.environ.get("FLASH_ATTENTION_DETERMINISTIC") == "1"


def is_deterministic(asked: bool | None) -> bool:
    is_asked = _environment_asks_for_determinism() if asked is None else asked
    return is_asked or torch.are_deterministic_algorithms_enabled()


def plan_call(module: Any, kind: str | None, mask: Any, sizes: Sizes, options: Kwargs) -> Plan | None:
    """What the attention function of that kind would make of the call, or None if `attention` cannot compute it."""
    rule, (batch, queries, keys), described = rule_of(module, Attention), sizes, describe(mask)
    if kind is None or (kind == "sdpa" and _has_sinks(options)):
        return None
    if kind == "eager" and (rule is None or not rule.serves_eager or _needs_weights(module, options)):
        return None
    if described is not None and not _fits(described, sizes):
        return None
    is_causal, bounds = options.get("is_causal"), options.get("cu_seq_lens_q")
    is_causal = bool(getattr(module, "is_causal", True) if is_causal is None else is_causal)
    if isinstance(rule, WindowAttention) and mask is None and bounds is not None and not is_causal:
        return Plan(Layout(FULL, Documents(None, bounds)))
    if kind == "flash":
        return _plan_flash(mask, described, sizes, is_causal, options)

    if mask is not None and described is None:
        return None
    # Without a mask, SDPA alone follows the layer's flag, and it lines up the first query with the first key.
    is_causal = is_causal and kind in ("sdpa", NAME) and queries > 1
    if described is None and is_causal and queries != keys:
        return None
    layout = Layout(CAUSAL if is_causal else FULL) if described is None else described.layout
    # Without `patch`, no stack has read the bounds. They also reach towers and cross-attention, which are not causal.
    is_unread = kind == NAME and layout.documents is None and layout.padding is None
    if is_unread and bounds is not None and layout.window[1] == 0 and queries == keys:
        layout = Layout(layout.window, Documents.from_bounds(bounds, options.get("cu_seq_lens_k"), batch, queries))
    return Plan(layout)


def stays_with_sdpa(kind: str | None, mask: Any, options: Kwargs, x: Tensor, key_size: int, value_size: int) -> bool:
    """Without a mask there is no padding, window or document to gain from, so only the kernel's own speed counts."""
    is_plain = kind == "sdpa" and mask is None and not options.get("softcap") and options.get("cu_seq_lens_q") is None
    return is_plain and sdpa_is_faster(x, key_size, value_size)


def _gains_from_packing(mask: Any, options: Kwargs, key: Tensor, value: Tensor) -> bool:
    """The model's own attention would visit every pair of a packed row, through a dense mask."""
    is_packed = isinstance(mask, Mask) and mask.layout.documents is not None
    is_plain = not options.get("softcap") and not options.get("dropout")
    return is_packed and is_plain and has_varlen_kernel(value, key.shape[3], value.shape[3])


def _plan_with_mask(mask: Any, query: Tensor, key: Tensor, value: Tensor) -> Plan | None:
    """SDPA follows a mask alone, whatever the layer's flags say."""
    if not isinstance(mask, Tensor) or not are_plain(mask) or mask.dtype != torch.bool or mask.dim() != 4:
        return None
    sizes = *query.shape[:3], key.shape[2]
    if mask.device != query.device or not all(
        given in (1, size) for given, size in zip(mask.shape, sizes, strict=True)
    ):
        return None
    if not can_run("attention", value, key.shape[3], value.shape[3], mask=torch.Size([1, 1, 1, 1])):
        return None
    return Plan(Layout(FULL), mask=mask.expand(-1, -1, *sizes[2:]))


def _fits(mask: Mask, sizes: Sizes) -> bool:
    """A wrapper may have changed the layer's input or cache since the mask was made."""
    (batch, queries, keys), left = sizes, mask.layout.window[0]
    has_keys = keys == mask.sizes[2] or (left >= 0 and left + queries <= keys < mask.sizes[2])
    return batch == mask.sizes[0] and queries == mask.sizes[1] and has_keys


def _needs_weights(module: Any, options: Kwargs) -> bool:
    is_asked = options.get("output_attentions") or getattr(getattr(module, "config", None), "output_attentions", False)
    return bool(is_asked) or output_is_watched(module)


def _flash_window(is_causal: bool, size: Any) -> Window:
    left, right = size if isinstance(size, tuple) else FULL if size is None else (size - 1, size - 1)
    return left, 0 if is_causal else right


def _plan_flash(mask: Any, described: Any, sizes: Sizes, is_causal: bool, options: Kwargs) -> Plan | None:
    """Flash attention takes only the padding from its mask, and all else from the layer's keywords."""
    (batch, queries, keys), window = sizes, _flash_window(is_causal, options.get("sliding_window"))
    bounds, positions = options.get("cu_seq_lens_q"), options.get("position_ids")
    documents, padding = (None, None) if described is None else (described.layout.documents, described.layout.padding)
    if described is None and mask is not None:
        if not isinstance(mask, Tensor) or mask.shape != (batch, keys):
            return None
        padding, has_gaps = Padding.of(mask.bool())
        if has_gaps:
            return None
    elif documents is None and padding is None and bounds is not None:
        if options.get("cu_seq_lens_k") is not bounds or queries != keys:  # as with a paged cache
            return None
        documents = Documents.from_bounds(bounds, None, batch, queries)
    elif mask is None and positions is not None and positions.dim() == 2 and queries == keys:
        documents = Documents.from_starts((positions.diff() <= 0).expand(batch, -1))
    if options.get("block_table") is not None or (padding is not None and queries != keys and not is_causal):
        return None
    if padding is not None and is_causal and documents is None and queries == keys:
        padding = replace(padding, is_on_right=False)  # only queries that are cleared could see it
    layout = Layout.of(window, documents, padding, queries)
    return None if layout is None else Plan(layout, None if padding is None else ~padding.real[:, -queries:])


def has_unserved_option(function: Any, options: Kwargs) -> bool:
    return any(options.get(name) is not None for name in keywords_read_by(function) if name not in _SERVED)


def attend(
    kind: str | None,
    stock: Any,
    eager: Any,
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any = None,
    *args: Any,
    **options: Any,
) -> Any:
    """An attention function of transformers that stands in for `stock`. Operands are ``[B, H, S, D]``."""
    # SDPA has no cap and no sinks, so it cannot stand in for ours on a call that has them.
    lacks_option = kind in ("sdpa", NAME) and bool(options.get("softcap") or (kind == NAME and _has_sinks(options)))
    plan, shard = None, PyTorchShard.instead_of(stock) if kind is None and attention_mask is None else None
    if (
        (kind is not None or shard is not None)
        and not args
        and not isinstance(options.get("scaling"), Tensor)
        and are_plain(query, key, value)
        and query.dim() == key.dim() == value.dim() == 4
        and len(query) == len(key)
        and key.shape[:3] == value.shape[:3]
        and (query.dtype == key.dtype == value.dtype or torch.is_autocast_enabled(query.device.type))
        and (
            lacks_option
            or needs_our_attention(attention_mask)
            or can_run("attention", value, key.shape[3], value.shape[3])
            or _gains_from_packing(attention_mask, options, key, value)
        )
        and not has_unserved_option(stock, options)
        and not stays_with_sdpa(kind, attention_mask, options, value, key.shape[3], value.shape[3])
    ):
        plan = plan_call(module, kind or "sdpa", attention_mask, (len(query), query.shape[2], key.shape[2]), options)
        if plan is None and kind in ("sdpa", NAME) and (kind == NAME or not _has_sinks(options)):
            plan = _plan_with_mask(attention_mask, query, key, value)
    if plan is not None and shard is not None:
        plan = Plan(Layout(plan.layout.window, shard))
    if plan is not None:
        # Eager attention, unlike the others, looks at the layer's mode itself.
        dropout = {"dropout": 0.0} if kind == "eager" and not module.training else {}
        return plan.run(attention, [x.transpose(1, 2) for x in (query, key, value)], options | dropout), None

    mask = attention_mask
    is_packed = isinstance(mask, Mask) and mask.layout.documents is not None and mask.layout.padding is None
    if kind == "flash" and is_packed and not needs_our_attention(mask):
        bounds, longest = mask.layout.documents.cu_seqlens.int(), len(query) * query.shape[2]
        mask, options = None, options | dict(zip(_BOUNDS, (bounds, bounds, longest, longest), strict=True))
    while isinstance(mask, Mask):
        mask = mask.stock()
    if lacks_option and eager is not None:
        return eager(module, query, key, value, _additive(mask, module, query, key, options), *args, **options)
    has_windows = rule_of(module, WindowAttention) is not None
    if has_windows and kind not in (None, "flash") and options.get("cu_seq_lens_q") is not None:
        lengths = options["cu_seq_lens_q"].diff().tolist()
        options = {name: option for name, option in options.items() if name not in _BOUNDS}
        windows = zip(*(x.split(lengths, 2) for x in (query, key, value)), strict=True)
        return torch.cat([stock(module, *window, mask, *args, **options)[0] for window in windows], 1), None
    return stock(module, query, key, value, mask, *args, **options)


def _has_sinks(options: Kwargs) -> bool:
    return options.get("s_aux") is not None


def _additive(mask: Tensor | None, module: Any, query: Tensor, key: Tensor, options: Kwargs) -> Tensor | None:
    """The mask of eager attention, from that of SDPA."""
    if mask is None and query.shape[2] > 1 and options.get("is_causal", getattr(module, "is_causal", True)):
        mask = query.new_ones(1, 1, query.shape[2], key.shape[2], dtype=torch.bool).tril()
    if mask is None or mask.dtype != torch.bool:
        return mask
    return query.new_zeros(mask.shape).masked_fill(~mask, torch.finfo(query.dtype).min)


class Table:
    """Stands for an `AttentionInterface`. It reads the real one at each call, so later entries keep their effect."""

    def __init__(self, stock: Any, attend: Any = attend) -> None:
        self.stock, self.attend = stock, attend

    def get_interface(self, name: str | None, default: Any) -> Any:
        kind = attention_kind(name, self.stock)
        is_unloaded = kind == "flash" and name not in self.stock
        stock = self.stock["flash_attention_2"] if is_unloaded else self.stock.get_interface(name, default)
        return functools.partial(self.attend, kind, stock, default)

    def get(self, name: str | None, default: Any = None) -> Any:
        return self.get_interface(name, default) if name in self.stock or name == "eager" else default

    def __getitem__(self, name: str) -> Any:
        return functools.partial(self.attend, attention_kind(name, self.stock), self.stock[name], None)

    def __contains__(self, name: str) -> bool:
        return name in self.stock


def is_table(value: object) -> bool:
    return any(kind.__name__ == "AttentionInterface" for kind in type(value).__mro__)


@dataclass(frozen=True)
class Attention(Rule):
    serves_eager: bool
    """Whether the model's own eager function computes what `attention` does."""

    @staticmethod
    def replace_global(name: str, value: Any) -> Any:
        return Table(value) if is_table(value) else replace_rope(name, value)

    def __call__(self, module: Any, forward: Forward, args: Args, kwargs: Kwargs) -> Any:
        if "output_attentions" in module._torchweld_parameters:
            call = by_name(module, args, kwargs)
            if call.get("output_attentions") and not isinstance(call.get("attention_mask"), Mask):
                return stock_class(module).forward(module, *args, **kwargs)
        return forward(module, *args, **kwargs)


@dataclass(frozen=True)
class WindowAttention(Attention):
    """A vision tower's layer, which attends to all windows in one call only if it believes that it has flash."""

    @staticmethod
    def replace_global(name: str, value: Any) -> Any:
        if name != "is_flash_attention_requested":
            return Attention.replace_global(name, value)
        return lambda config: attention_kind(config._attn_implementation) is not None or value(config)

    def __call__(self, module: Any, forward: Forward, args: Args, kwargs: Kwargs) -> Any:
        return forward(module, *args, **{name: value for name, value in kwargs.items() if name not in _BOUNDS})


def _serves_eager(module: nn.Module, eager: Any, keywords: set[str]) -> bool:
    twin = twin_of(module)
    sinks = getattr(twin, "sinks", None) if "s_aux" in keywords else None
    group = getattr(twin, "num_key_value_groups", 1)
    heads = 2 * group if sinks is None else len(sinks)
    options = {"scaling": 0.7, "dropout": 0.0, "softcap": 2.0, "s_aux": sinks}
    options = {name: value for name, value in options.items() if name in keywords}
    mask = torch.full((1, 1, 5, 5), torch.finfo(torch.float32).min).triu(1)

    def ours(*operands: Tensor) -> Tensor:
        return Plan(Layout(CAUSAL)).run(attention, [x.transpose(1, 2) for x in operands], options)

    operands = 3 * noise(2, heads, 5, 8), noise(2, heads // group, 5, 8), noise(2, heads // group, 5, 8)
    return agrees(lambda *operands: eager(twin, *operands, mask, **options)[0], ours, *operands, twin=twin)


def find_attention(module: nn.Module) -> Finding | None:
    kind = stock_class(module)
    used = {name: value for _, name, value in globals_of(kind)}
    if not any(map(is_table, used.values())):
        return None
    methods = methods_of(kind).values()
    if all(rebind(method, lambda name, value: None if is_table(value) else value) is method for method in methods):
        return Finding(reason="a decorator hides its forward")
    keywords = set().union(*map(strings_in, methods))
    eager = next((value for name, value in used.items() if name.endswith("eager_attention_forward")), None)
    is_own = inspect.isfunction(eager) and home(eager).startswith((kind.__module__, "transformers."))
    has_windows = "cu_seqlens" in parameters_of(kind.forward) and "cu_seq_lens_q" in keywords
    rule = (WindowAttention if has_windows else Attention)(is_own and _serves_eager(module, eager, keywords))
    return Finding(rule, _find_obstacle(module, rule, keywords))


def _find_obstacle(module: Any, rule: Attention, keywords: set[str]) -> str | None:
    name = getattr(getattr(module, "config", None), "_attn_implementation", None)
    if reason := find_foreign_attention(name):
        return reason
    if attention_kind(name) == "eager" and not rule.serves_eager:
        return 'its eager attention is not plain softmax attention; attn_implementation="sdpa" may be switched'
    for keyword, reason in _UNSERVED.items():
        if keyword in keywords:
            return reason
    if any(getattr(module, name, None) is not None for name in ("indexer", "compressor")):
        return HAS_INDEXER
    if "masked_fill" in names_used_by(stock_class(module)):
        return "it builds its own mask"
    weight, size = next(module.parameters(), None), getattr(module, "head_dim", None)
    if weight is not None and weight.is_cuda and isinstance(size, int):
        is_served = has_kernel("attention", weight.device, torch.bfloat16, size, size)
        return None if is_served else f"torchweld has no kernel for heads of {size} on this GPU"
    return None
