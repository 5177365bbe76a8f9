import torch
from torch import Tensor, nn

from torchweld._ops.attention import mla_attention
from torchweld._ops.rope import rope
from torchweld.nn._rows import RMSNorm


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
        sizes = {
            "hidden_size": hidden_size,
            "num_heads": num_heads,
            "q_lora_rank": q_lora_rank,
            "kv_lora_rank": kv_lora_rank,
            "qk_nope_head_dim": qk_nope_head_dim,
            "qk_rope_head_dim": qk_rope_head_dim,
            "v_head_dim": v_head_dim,
        }
        for name, size in sizes.items():
            if size is not None and size < 1:
                raise ValueError(f"MultiLatentAttention: {name} must be positive, but got {size}")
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
        if self.q_lora_rank is None:
            q = self.q_proj(hidden_states)
        else:
            q = self.q_b_proj(self.q_a_layernorm(self.q_a_proj(hidden_states)))
        q_nope, q_rope = self._split_heads(q, self.qk_rope_head_dim)
        latent, k_rope = self.kv_a_proj_with_mqa(hidden_states).split([self.kv_lora_rank, self.qk_rope_head_dim], 2)
        k_nope, v = self._split_heads(self.kv_b_proj(self.kv_a_layernorm(latent)), self.v_head_dim)
        q_rope, k_rope = (rope(x, cos, sin, interleaved=self.rope_interleave) for x in (q_rope, k_rope.unsqueeze(2)))

        operands = [x if cu_seqlens is None else x.squeeze(0) for x in (q_nope, q_rope, k_nope, k_rope, v)]
        out = mla_attention(*operands, causal=True, scale=self.scale, cu_seqlens_q=cu_seqlens, cu_seqlens_k=cu_seqlens)
        return self.o_proj(out.view(v.shape).flatten(2))

    def _split_heads(self, projected: Tensor, second_size: int) -> tuple[Tensor, ...]:
        heads = projected.unflatten(2, (self.num_heads, self.qk_nope_head_dim + second_size))
        return heads.split([self.qk_nope_head_dim, second_size], 3)

    def _check(self, hidden_states: Tensor, cos: Tensor, cu_seqlens: Tensor | None) -> None:
        if hidden_states.dim() != 3 or hidden_states.shape[2] != self.hidden_size:
            raise ValueError(
                f"MultiLatentAttention: hidden_states must have shape [batch, tokens, {self.hidden_size}], "
                f"but has shape {list(hidden_states.shape)}"
            )
        if cos.shape[-1:] != (self.qk_rope_head_dim // 2,):
            raise ValueError(
                f"MultiLatentAttention: cos must have {self.qk_rope_head_dim // 2} angles for each token, "
                f"but has shape {list(cos.shape)}"
            )
        if cu_seqlens is not None and len(hidden_states) != 1:
            raise ValueError(f"MultiLatentAttention: cu_seqlens needs a batch of 1, but got {len(hidden_states)}")
