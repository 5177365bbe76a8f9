"""Each rank computes a zigzag shard of every document of a batch."""

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import torchweld.distributed as distributed
from torchweld._patch.batch.layout import Documents, Layout, Window, band_of
from torchweld._patch.batch.packing import Packing, Tokens, bounds_of, require_causal
from torchweld._patch.code import home
from torchweld._patch.guards import home_of, hooks_may_load_parameters, is_product_replaced, is_watched
from torchweld._patch.subclass import Kwargs, stock_class
from torchweld.distributed._group import Group

outside_graphs: Callable[[Any], Any] = torch._disable_dynamo  # type: ignore[attr-defined]
"""The functions of `torchweld.distributed` plan their transfers on the host."""

_SHORT_PIECES = 400
"""With fewer tokens of an average document on a rank, the delta rule's tokens are fewer bytes than its states."""


@dataclass(frozen=True)
class Shard(Packing):
    """`cu_seqlens`, which stays on the CPU, and `places` describe all ranks' tokens, and `index` this rank's."""

    ranks: Group
    size: int
    """The tokens of the shard. After them, `index` may name one that no other token sees."""
    copies: Tensor
    """``[T]``, true for a token that only fills up its document, and for the one past the shard."""
    leftpad_k: Tensor | None
    """If padding is read, the documents are the whole rows, with this much padding after their real tokens."""
    cleared: Tensor | None
    """``[1, size]``, the padding for which attention gives 0."""
    left_padding: Tensor | None
    """The part of it for which the delta rule gives 0 too."""

    are_sequences: ClassVar[bool] = False

    @staticmethod
    def among(ranks: Group, tokens: Tokens, lengths: Tensor | None, extra: Tensor | None) -> "Shard":
        """`lengths` are those of a packed batch's documents. Every rank also computes the token `extra`."""
        real, leftpad_k, cleared, left_padding = tokens.real, None, None, None
        is_padded = lengths is None and tokens.keeps_padding
        if is_padded:
            is_left = real.cumsum(1) == 0
            order = tokens.index.gather(1, (tokens.index[:1] + is_left.sum(1, keepdim=True)) % real.shape[1]).flatten()
            lengths = torch.full_like(tokens.index[:, 0], real.shape[1])
        elif lengths is None:
            order, lengths = tokens.index[real], real.sum(1)
        else:
            order = tokens.index.flatten()

        # A document's last token repeats up to a multiple of the chunks. Causality hides the copies from the rest.
        lengths = lengths[lengths > 0]
        whole = lengths + -lengths % (2 * ranks.size)
        repeats = torch.ones_like(order).index_add(0, lengths.cumsum(0) - 1, whole - lengths)
        places = F.pad(repeats.cumsum(0), (1, 0))[tokens.places_of(order)]
        bounds = bounds_of(whole, order.device)
        repeated = order.repeat_interleave(repeats)
        both = torch.stack([repeated, F.pad(repeated.diff() == 0, (1, 0))])
        index, copies = distributed.zigzag_shard(both, group=ranks, cu_seqlens=bounds, check=False)
        if is_padded:
            leftpad_k = (whole - real.sum(1)).int()
            left_padding = is_left.flatten()[index][None].to(tokens.device)
            cleared = ~real.flatten()[index][None].to(tokens.device) if tokens.clears_padding else left_padding
        size = len(index)
        if extra is not None:
            index, copies = torch.cat([index, extra.view(1)]), F.pad(copies, (0, 1), value=1)
        index, places, real, copies = (x.to(tokens.device) for x in (index, places, real, copies.bool()))
        return Shard(None, bounds, index, places, real, ranks, size, copies, leftpad_k, cleared, left_padding)

    def _across_ranks(self, **bounds: Tensor) -> Kwargs:
        """The stack has compared the ranks' batches."""
        return {"group": self.ranks, "check": False} | bounds

    def _trimmed(self, x: Tensor) -> Tensor:
        return x if x.shape[1] == self.size else x[:, : self.size]

    def _extended(self, out: Tensor) -> Tensor:
        return out if len(self.index) == self.size else torch.cat([out, torch.zeros_like(out[:, :1])], 1)

    @staticmethod
    def _without(padding: Tensor | None, out: Tensor) -> Tensor:
        return out if padding is None else out.masked_fill(padding.to(out.device)[:, :, None, None], 0)

    @outside_graphs
    def restore(self, x: Tensor) -> Tensor:
        whole = distributed.zigzag_gather(self._trimmed(x), **self._across_ranks(cu_seqlens=self.cu_seqlens))
        return Packing.restore(self, whole)

    def pairs(self, window: Window) -> Tensor:
        raise RuntimeError(
            "under context_parallel, an attention layer cannot run its own code, as it must for a hook that may read "
            "eager attention's weights, or for an option or a use of attention_mask that torchweld does not know"
        )

    def padding_mask(self, mask: Tensor | None) -> Tensor:
        return self.take(self.real)

    @outside_graphs
    def attend(self, op: Callable[..., Tensor], operands: Sequence[Tensor], window: Window, **options: Any) -> Tensor:
        require_causal(window)
        operands = [self._trimmed(x) for x in operands]
        if len(operands) == 5:  # MLA whose keys and values had to be made first
            q_nope, q_rope, k_nope, k_rope, v = operands
            k_rope = k_rope.expand(*k_nope.shape[:3], -1)
            operands = [torch.cat([q_nope, q_rope], 3), torch.cat([k_nope, k_rope], 3), v]
        if len(operands) == 3:  # with four, `op` is already that of `latent_ring`
            op = cast(Any, distributed.context_parallel_attention)
        if self.leftpad_k is None:
            options |= self._across_ranks(**dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), self.cu_seqlens))
            return self._extended(op(*(x[0] for x in operands), **band_of(window), **options)[None])
        # As in `Reflection`, reversed rows have their padding on the left. A reversed shard is that of a reversed row.
        options |= self._across_ranks(leftpad_k=self.leftpad_k)
        rows = (x[0].unflatten(0, (len(self.leftpad_k), -1)).flip(1) for x in operands)
        out = op(*rows, window=(0, window[0]), **options).flip(1).flatten(0, 1)
        return self._extended(self._without(self.cleared, out[None]))

    @outside_graphs
    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None, **options: Any) -> Tensor:
        options |= self._across_ranks(cu_seqlens=self.cu_seqlens)
        return self._extended(distributed.context_parallel_causal_conv1d(self._trimmed(x), weight, bias, **options)[0])

    @outside_graphs
    def delta_rule(self, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, **options: Any) -> Tensor:
        options |= self._across_ranks(cu_seqlens=self.cu_seqlens)
        if self.size < _SHORT_PIECES * (len(self.cu_seqlens) - 1) and v.shape[2] % self.ranks.size == 0:
            options["comm"] = "all_to_all"
        out, _ = distributed.context_parallel_gated_delta_rule(*map(self._trimmed, (q, k, v, g, beta)), **options)
        return self._extended(self._without(self.left_padding, out))


def latent_ring(layout: Layout, up: Any) -> Callable[..., Tensor] | None:
    """The op for an MLA layer's latent, if the batch is sharded and the projection `up` is nothing but its weight."""
    if not isinstance(layout.documents, Shard) or stock_class(up).forward is not nn.Linear.forward:
        return None
    is_plain = up.bias is None and type(up.weight) is nn.Parameter and not is_watched(up)
    is_plain = is_plain and not hooks_may_load_parameters(up) and not is_product_replaced(stock_class(up))
    return functools.partial(distributed.context_parallel_mla, kv_up_weight=up.weight) if is_plain else None


@dataclass(frozen=True)
class PyTorchShard(Documents):
    """Rows that PyTorch's `context_parallel`, which accelerate uses, has already cut into zigzag shards."""

    mesh: Any

    @staticmethod
    def instead_of(stock: Any) -> "PyTorchShard | None":
        """None unless the attention function `stock` would reach PyTorch's own ring, outside a compiled graph."""
        function: Any = F.scaled_dot_product_attention
        if torch.compiler.is_compiling() or not home(function).startswith("torch.distributed.tensor.experimental"):
            return None
        closure = inspect.getclosurevars(function).nonlocals
        is_zigzag = getattr(function.__globals__.get("_cp_options"), "enable_load_balance", False)
        is_direct = closure.get("target_fn") is torch._C._nn.scaled_dot_product_attention
        is_direct = is_direct and home_of(stock) == "transformers.integrations.sdpa_attention"
        mesh = closure.get("device_mesh")
        return PyTorchShard(None, None, mesh) if is_zigzag and is_direct and mesh is not None else None

    def attend(self, op: Callable[..., Tensor], operands: Sequence[Tensor], window: Window, **options: Any) -> Tensor:
        q, k, v = operands
        return distributed.context_parallel_attention(
            q, k, v, group=self.mesh, check=False, **band_of(window) | options
        )
