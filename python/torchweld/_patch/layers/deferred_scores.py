"""Indexers that hand their scores to transformers' selection functions, such as GLM-5.3-Flash's and Qwen4's.

Their own `forward` runs. Its product of queries and keys is deferred, and records the steps that `index_topk` has: a
positive scale, ReLU and a weighted sum over the heads. Any other step computes the real scores.
"""

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchweld._ops.sparse_attention import index_topk
from torchweld._patch.batch.caches import cache_in
from torchweld._patch.batch.mask_functions import current_batch
from torchweld._patch.batch.masks import Mask, describe
from torchweld._patch.code import globals_of, names_used_by, parameters_of
from torchweld._patch.deferred import Deferred
from torchweld._patch.guards import are_plain, can_run, matmul_dtype, output_is_watched, require, wide_dtype
from torchweld._patch.probe import noise, probing
from torchweld._patch.subclass import Args, Forward, Kwargs, Rule, by_name, stock_class, with_changes

_SELECTIONS = ("select_compression_indices", "select_indexer_tokens")
_PARAMETERS = ("scores", "attention_mask", "budget", "group_size", "include_tail")
_PRODUCTS, _RECTIFIED, _WEIGHTED, _SUMMED = range(4)


class _Scores(Deferred):
    """`q` is ``[B, S, H, D]``, `k` is ``[B, N, D]``, and `weights` is ``[B, S, H]``, or None for ones."""

    def __init__(self, stage: int, q: Tensor, k: Tensor, weights: Tensor | None, make: Callable[[], Tensor]) -> None:
        self.stage, self.q, self.k, self.weights, self.make = stage, q, k, weights, make

    def tensor(self, use: str) -> Tensor:
        return self.make()

    def then(self, step: Callable[[Tensor], Tensor], stage: int | None, weights: Tensor | None = None) -> Any:
        """Records a step that leads to `stage`, and runs one that leads to none."""
        if stage is None:
            return step(self.make())
        return _Scores(stage, self.q, self.k, self.weights if weights is None else weights, lambda: step(self.make()))

    def _scaled(self, factor: Any, operation: Any) -> Any:
        keeps_order = isinstance(factor, (int, float)) and factor > 0
        return self.then(lambda scores: operation(scores, factor), self.stage if keeps_order else None)

    def __mul__(self, factor: Any) -> Any:
        return self._scaled(factor, operator.mul)

    def __truediv__(self, divisor: Any) -> Any:
        return self._scaled(divisor, operator.truediv)

    def relu(self) -> Any:
        return self.then(torch.relu, _RECTIFIED if self.stage == _PRODUCTS else None)

    def sum(self, *args: Any, **kwargs: Any) -> Any:
        is_over_heads = self.stage == _RECTIFIED and not args and kwargs == {"dim": -2}
        return self.then(lambda scores: scores.sum(*args, **kwargs), _SUMMED if is_over_heads else None)

    def squeeze(self, *args: Any, **kwargs: Any) -> Any:
        is_of_heads = self.stage == _WEIGHTED and not kwargs and args == (-2,)
        return self.then(lambda scores: scores.squeeze(*args, **kwargs), _SUMMED if is_of_heads else None)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is F.relu and not (kwargs or {}).get("inplace"):
            return args[0].relu()
        return super().__torch_function__(function, types, args, kwargs)


class _Torch:
    """Stands for the module `torch`."""

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)

    @staticmethod
    def matmul(left: Any, right: Any, **kwargs: Any) -> Any:
        if kwargs or not are_plain(left) or left.dim() != 4:
            return torch.matmul(left, right, **kwargs)
        if isinstance(right, _Scores):
            is_weighting = right.stage == _RECTIFIED and left.shape == (*right.q.shape[:2], 1, right.q.shape[2])
            return right.then(left.matmul, _WEIGHTED if is_weighting else None, left[:, :, 0])
        if are_plain(right) and right.dim() == 4 and right.shape[:3] == (len(left), 1, left.shape[3]):
            return _Scores(_PRODUCTS, left, right[:, 0].mT, None, lambda: left @ right)
        return torch.matmul(left, right)


class _Choice(Deferred):
    """What a selection function returns. Only the indexer's rule knows the dtype from which the operands were cast."""

    def __init__(
        self, scores: _Scores, counts: Tensor, budget: int, ratio: int, has_tail: bool, make: Callable[[], Tensor]
    ) -> None:
        self.scores, self.counts, self.budget, self.ratio = scores, counts, budget, ratio
        self.has_tail, self.make = has_tail, make

    def tensor(self, use: str) -> Tensor:
        return self.make()

    def compute(self, dtype: torch.dtype) -> Tensor:
        """The keys were pooled from a row of slots. The counts, less 1, are the real tokens' slots.

        Padding has no slot. Counts of one axis describe a packed row, and skip to a new group at each document.
        """
        q, k, weights, ratio = self.scores.q, self.scores.k, self.scores.weights, self.ratio
        counts = torch.atleast_2d(self.counts)[:, -(q.shape[1] + 1) :].contiguous()
        slots, steps = counts[:, 1:] - 1, counts.diff()
        every_slot = torch.arange(k.shape[1] * ratio, device=q.device).repeat(len(q), 1)
        tokens = torch.searchsorted(counts, every_slot, right=True).clamp(1, q.shape[1]) - 1
        bounds = None
        if self.counts.dim() == 1:
            bounds = F.pad(slots.where(steps > 1, 0)[0].cummax(0).values, (1, 0))
            bounds = torch.cat([bounds, torch.full_like(bounds[:1], every_slot.shape[1])])

        rows = torch.arange(len(q), device=q.device)[:, None]
        q, k = q.detach().to(dtype)[rows, tokens], k.detach().to(dtype)
        weights = torch.ones_like(q[..., 0]) if weights is None else weights.detach()[rows, tokens]
        groups = index_topk(q, k, weights.to(wide_dtype(q)), self.budget // ratio, ratio=ratio, cu_seqlens=bounds)
        offsets = torch.arange(ratio, dtype=torch.int32, device=q.device)
        chosen = (groups[rows, slots.clamp(min=0)][..., None] * ratio + offsets).flatten(2)
        chosen = F.pad(chosen, (0, self.budget % ratio), value=-1)
        if self.has_tail:  # the tokens of the query's own group, which is not complete
            ends = counts[:, 1:, None].int()
            tail = ends // ratio * ratio + offsets[:-1]
            chosen = torch.cat([chosen, tail.where(tail < ends, -1)], 2)
        return tokens.int()[rows[..., None], chosen.clamp(min=0)].where((chosen >= 0) & (steps > 0)[..., None], -1)


def _deferring(stock: Any) -> Any:
    names = parameters_of(stock)

    def select(*args: Any, **kwargs: Any) -> Any:
        call = dict(zip(names, args, strict=False)) | kwargs
        scores, budget, ratio = call["scores"], call["budget"], call.get("group_size", 1)
        if not isinstance(scores, _Scores):
            return stock(*args, **kwargs)

        def make() -> Tensor:
            return stock(**call | {"scores": scores.make()})

        if scores.stage != _SUMMED or budget < ratio:
            return make()
        return _Choice(scores, call["attention_mask"], budget, ratio, call.get("include_tail", True), make)

    return select


@functools.cache
def _is_known(stock: Any) -> bool:
    names = parameters_of(stock)
    if names not in (_PARAMETERS[:3], _PARAMETERS):
        return False
    options = [{}] if len(names) == 3 else [{"group_size": 2}, {"group_size": 2, "include_tail": False}]
    padded = F.pad(torch.tensor([[0, 0, *[1] * 9, 0], [1] * 12]).cumsum(1), (1, 0))
    packed = torch.tensor([*range(-2, 4), *range(5, 14)])  # documents of 3 and 9 tokens

    def agrees(counts: Tensor, options: Kwargs) -> bool:
        batch, keys = (2, 12) if counts.dim() == 2 else (1, 14)
        # No product is negative, so that ReLU makes no ties.
        q, k = noise(batch, 12, 4, 8).abs(), noise(batch, 1, 8, keys // options.get("group_size", 1)).abs()
        scores = _Torch.matmul(noise(batch, 12, 1, 4), _Torch.matmul(q, k).relu()).squeeze(-2)
        choice = _deferring(stock)(scores, counts, 5, **options)
        return torch.equal(choice.compute(torch.float32).sort().values, choice.make().sort().values)

    with probing():
        return all(agrees(counts, given) for counts in (padded, packed) for given in options)


@dataclass(frozen=True)
class Indexer(Rule):
    """The scores stay real with a cache, whose keys reach further back, and for a hook, which sees the keys' order."""

    @staticmethod
    def replace_global(name: str, value: Any) -> Any:
        return _Torch() if value is torch else _deferring(value) if name in _SELECTIONS else value

    def __call__(self, module: Any, forward: Forward, args: Args, kwargs: Kwargs) -> Any:
        call = by_name(module, args, kwargs)
        x, given = call["hidden_states"], call["attention_mask"]
        counts = given.stock() if isinstance(given, Mask) else given
        # A recomputation finds no batch, but the first pass has made this check.
        batch = current_batch.get()
        if batch is not None and batch.documents is not None and counts.dim() != 1:
            require(
                batch.documents.are_whole_rows(),
                "this model's indexer would mix packed documents: pack them into one row, and run it without a cache, "
                "torch.compile or a CUDA graph",
            )
        args, kwargs = with_changes(module, args, kwargs, {"attention_mask": counts})
        if cache_in(call) is not None or describe(given) is None or output_is_watched(module):
            return stock_class(module).forward(module, *args, **kwargs)
        result = forward(module, *args, **kwargs)
        if isinstance(result, _Choice) and can_run("index_topk", x, *result.scores.q.shape[2:], topk=1):
            return result.compute(matmul_dtype(x))
        return result.tensor("its result") if isinstance(result, Deferred) else result


def has_known_selection(indexer: Any) -> bool:
    """An indexer that masks its scores itself, as Kolibri's does, would always compute them."""
    kind = stock_class(indexer)
    selections = [value for _, name, value in globals_of(kind) if name in _SELECTIONS]
    takes_states = {"hidden_states", "attention_mask"} <= {*parameters_of(kind.forward)}
    is_plain = takes_states and "masked_fill" not in names_used_by(kind)
    return is_plain and bool(selections) and all(map(_is_known, selections))
