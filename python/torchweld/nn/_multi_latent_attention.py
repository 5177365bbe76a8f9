import torch
from torch import Tensor, nn

from torchweld._ops.attention import mla_attention
from torchweld._ops.mla_decode import mla_decode
from torchweld._ops.rope import rope
from torchweld.nn._checks import require_hidden_states, require_positive
from torchweld.nn._rows import RMSNorm


def _require(holds: Tensor, message: str) -> None:
    if holds.device.type != "cpu":
        torch._assert_async(holds.all(), f"MultiLatentAttention: {message}")
    elif not holds.all():
        raise ValueError(f"MultiLatentAttention: {message}")


def _write_cache(
    kv_cache: Tensor, block_table: Tensor, count: int, sequences: Tensor, positions: Tensor, rows: Tensor
) -> None:
    """Of `count` sequences. Indices are checked first, since a negative one would wrap round to another's page."""
    if (
        kv_cache.dim() != 3
        or kv_cache.shape[2] != rows.shape[2]
        or not kv_cache.shape[1]
        or kv_cache.dtype != rows.dtype
    ):
        raise ValueError(
            f"MultiLatentAttention: kv_cache must be [pages, page_size, {rows.shape[2]}] of {rows.dtype}, "
            f"but is {list(kv_cache.shape)} of {kv_cache.dtype}"
        )
    if block_table.dim() != 2 or len(block_table) != count:
        raise ValueError(
            f"MultiLatentAttention: block_table must have shape [{count}, max_pages], but has {list(block_table.shape)}"
        )
    page_size = kv_cache.shape[1]
    _require(sequences < count, "cu_seqlens must end at the last token")
    _require(positions >= 0, "cache_seqlens must count the new tokens too")
    _require(positions < block_table.shape[1] * page_size, "block_table must have an entry for every token")
    pages = block_table[sequences, positions // page_size]
    _require((pages >= 0) & (pages < len(kv_cache)), "block_table must name pages of kv_cache")
    kv_cache[pages, positions % page_size] = rows


class MultiLatentAttention(nn.Module):
    """A whole causal MLA layer, with the ``state_dict`` of transformers' ``DeepseekV3Attention``.

    Args:
        hidden_size: The width of the input and the output.
        num_heads: Heads of the queries, keys and values.
        q_lora_rank: The width of the queries' bottleneck, or None for a single projection.
        kv_lora_rank: The width of the latent from which keys and values are made.
        qk_nope_head_dim: The part of a query or key head that is not rotated.
        qk_rope_head_dim: The rotated part. All heads share the key's.
        v_head_dim: The size of a value head.
        rope_interleave: Rotate adjacent features together, as DeepSeek's checkpoints do.
        scale: Of the scores. Defaults to ``(qk_nope_head_dim + qk_rope_head_dim) ** -0.5``, which YaRN changes.
        eps: That of the two bottlenecks' norms.
    """

    def __init__(
        self,
        hidden_size: int,
        num_heads: int,
        *,
        q_lora_rank: int | None = None,
        kv_lora_rank: int = 512,
        qk_nope_head_dim: int = 128,
        qk_rope_head_dim: int = 64,
        v_head_dim: int = 128,
        rope_interleave: bool = True,
        scale: float | None = None,
        eps: float = 1e-6,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        require_positive(
            "MultiLatentAttention",
            hidden_size=hidden_size,
            num_heads=num_heads,
            kv_lora_rank=kv_lora_rank,
            qk_nope_head_dim=qk_nope_head_dim,
            qk_rope_head_dim=qk_rope_head_dim,
            v_head_dim=v_head_dim,
        )
        if q_lora_rank is not None:
            require_positive("MultiLatentAttention", q_lora_rank=q_lora_rank)
        if qk_rope_head_dim % 2:
            raise ValueError(f"MultiLatentAttention: qk_rope_head_dim must be even, but got {qk_rope_head_dim}")
        self.hidden_size, self.num_heads = hidden_size, num_heads
        self.q_lora_rank, self.kv_lora_rank = q_lora_rank, kv_lora_rank
        self.qk_nope_head_dim, self.qk_rope_head_dim, self.v_head_dim = qk_nope_head_dim, qk_rope_head_dim, v_head_dim
        self.rope_interleave, self.scale = rope_interleave, scale

        def linear(inputs: int, outputs: int) -> nn.Linear:
            return nn.Linear(inputs, outputs, bias=False, device=device, dtype=dtype)

        queries = num_heads * (qk_nope_head_dim + qk_rope_head_dim)
        if q_lora_rank is None:
            self.q_proj = linear(hidden_size, queries)
        else:
            self.q_a_proj = linear(hidden_size, q_lora_rank)
            self.q_a_layernorm = RMSNorm(q_lora_rank, eps, device=device, dtype=dtype)
            self.q_b_proj = linear(q_lora_rank, queries)
        self.kv_a_proj_with_mqa = linear(hidden_size, kv_lora_rank + qk_rope_head_dim)
        self.kv_a_layernorm = RMSNorm(kv_lora_rank, eps, device=device, dtype=dtype)
        self.kv_b_proj = linear(kv_lora_rank, num_heads * (qk_nope_head_dim + v_head_dim))
        self.o_proj = linear(num_heads * v_head_dim, hidden_size)

    def forward(self, hidden_states: Tensor, cos: Tensor, sin: Tensor, *, cu_seqlens: Tensor | None = None) -> Tensor:
        """Mixes each token with those before it.

        Args:
            hidden_states: ``[B, T, hidden_size]``.
            cos: ``[T, qk_rope_head_dim / 2]``, or that for each batch entry, as for `torchweld.rope`.
            sin: Likewise.
            cu_seqlens: ``[N + 1]`` bounds of sequences packed along ``T``, which needs ``B = 1``.
        """
        self._check(hidden_states, cos, cu_seqlens)
        return self._attend(*self._project(hidden_states, cos, sin), cu_seqlens)

    @torch.no_grad()
    def prefill(
        self,
        hidden_states: Tensor,
        cos: Tensor,
        sin: Tensor,
        kv_cache: Tensor,
        block_table: Tensor,
        *,
        cu_seqlens: Tensor | None = None,
    ) -> Tensor:
        """`forward` without gradients, which also writes the start of each sequence to a paged cache.

        ``kv_cache`` is ``[pages, page_size, kv_lora_rank + qk_rope_head_dim]``, and ``block_table [N, max_pages]`` must
        name a page for every token. Packed prompts must fill ``T``.
        """
        self._check(hidden_states, cos, cu_seqlens)
        q_nope, q_rope, latent, k_rope = self._project(hidden_states, cos, sin)
        out = self._attend(q_nope, q_rope, latent, k_rope, cu_seqlens)
        positions = torch.arange(latent.shape[1], device=latent.device)[None]
        sequences = torch.arange(len(latent), device=latent.device)[:, None]
        if cu_seqlens is not None:
            sequences = torch.bucketize(positions, cu_seqlens[1:].contiguous(), right=True)
            positions = positions - cu_seqlens[sequences]
        count = len(latent) if cu_seqlens is None else len(cu_seqlens) - 1
        _write_cache(kv_cache, block_table, count, sequences, positions, torch.cat([latent, k_rope[:, :, 0]], 2))
        return out

    @torch.no_grad()
    def decode(
        self,
        hidden_states: Tensor,
        cos: Tensor,
        sin: Tensor,
        kv_cache: Tensor,
        block_table: Tensor,
        cache_seqlens: Tensor,
    ) -> Tensor:
        """Appends a few tokens to each sequence of the cache, and mixes them with all before them.

        ``cache_seqlens [B]`` counts the new tokens too, and ``cos`` and ``sin`` are those of their positions. The
        up-projection is absorbed into the queries and the result, so no key or value is ever made.
        """
        self._check(hidden_states, cos, None)
        batch, tokens, _ = hidden_states.shape
        if cache_seqlens.shape != (batch,):
            raise ValueError(
                f"MultiLatentAttention: cache_seqlens must have shape [{batch}], but has {list(cache_seqlens.shape)}"
            )
        q_nope, q_rope, latent, k_rope = self._project(hidden_states, cos, sin)
        positions = cache_seqlens[:, None] + torch.arange(-tokens, 0, device=latent.device)
        sequences = torch.arange(batch, device=latent.device)[:, None]
        _write_cache(kv_cache, block_table, batch, sequences, positions, torch.cat([latent, k_rope[:, :, 0]], 2))

        up = self._up_projection(latent).reshape(self.num_heads, -1, self.kv_lora_rank)
        to_keys, to_values = up.split([self.qk_nope_head_dim, self.v_head_dim], 1)
        q = torch.cat([torch.einsum("bthd,hdc->bthc", q_nope, to_keys), q_rope], 3)
        scale = (self.qk_nope_head_dim + self.qk_rope_head_dim) ** -0.5 if self.scale is None else self.scale
        mixed = mla_decode(q, kv_cache, block_table, cache_seqlens, scale=scale, head_dim_v=self.kv_lora_rank)
        return self.o_proj(torch.einsum("bthc,hdc->bthd", mixed, to_values).flatten(2))

    def _up_projection(self, latent: Tensor) -> Tensor:
        """As a matrix. The ``weight`` of a wrapped module would lack its adapter, so that one maps the identity."""
        if type(self.kv_b_proj) is nn.Linear:
            return self.kv_b_proj.weight
        return self.kv_b_proj(torch.eye(self.kv_lora_rank, dtype=latent.dtype, device=latent.device)).T

    def _project(self, hidden_states: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Gives q_nope, q_rope, the latent and k_rope."""
        if self.q_lora_rank is None:
            q = self.q_proj(hidden_states)
        else:
            q = self.q_b_proj(self.q_a_layernorm(self.q_a_proj(hidden_states)))
        q_nope, q_rope = self._split_heads(q, self.qk_rope_head_dim)
        latent, k_rope = self.kv_a_proj_with_mqa(hidden_states).split([self.kv_lora_rank, self.qk_rope_head_dim], 2)
        q_rope, k_rope = (rope(x, cos, sin, interleaved=self.rope_interleave) for x in (q_rope, k_rope.unsqueeze(2)))
        return q_nope, q_rope, self.kv_a_layernorm(latent), k_rope

    def _attend(
        self, q_nope: Tensor, q_rope: Tensor, latent: Tensor, k_rope: Tensor, cu_seqlens: Tensor | None
    ) -> Tensor:
        k_nope, v = self._split_heads(self.kv_b_proj(latent), self.v_head_dim)
        operands = [x if cu_seqlens is None else x.squeeze(0) for x in (q_nope, q_rope, k_nope, k_rope, v)]
        out = mla_attention(*operands, causal=True, scale=self.scale, cu_seqlens_q=cu_seqlens, cu_seqlens_k=cu_seqlens)
        return self.o_proj(out.view(v.shape).flatten(2))

    def _split_heads(self, projected: Tensor, second_size: int) -> tuple[Tensor, ...]:
        heads = projected.unflatten(2, (self.num_heads, self.qk_nope_head_dim + second_size))
        return heads.split([self.qk_nope_head_dim, second_size], 3)

    def _check(self, hidden_states: Tensor, cos: Tensor, cu_seqlens: Tensor | None) -> None:
        require_hidden_states("MultiLatentAttention", hidden_states, self.hidden_size)
        if cos.shape[-1:] != (self.qk_rope_head_dim // 2,):
            raise ValueError(
                f"MultiLatentAttention: cos must have {self.qk_rope_head_dim // 2} angles for each token, "
                f"but has shape {list(cos.shape)}"
            )
        if cu_seqlens is not None and len(hidden_states) != 1:
            raise ValueError(f"MultiLatentAttention: cu_seqlens needs a batch of 1, but got {len(hidden_states)}")
