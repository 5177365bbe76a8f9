import torch
from torch import Tensor


def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    qk_l2norm: bool = False,
    cu_seqlens: Tensor | None = None,
    backend: str = "auto",
) -> tuple[Tensor, Tensor | None]:
    """The linear attention of Gated DeltaNet.

    For each token: ``S = exp(g) * S``, then ``S += k (beta * (v - S^T k))^T``, then ``out = S^T (scale * q)``.

    Args:
        q: ``[B, T, Hk, K]``.
        k: ``[B, T, Hk, K]``.
        v: ``[B, T, Hv, V]``. Value head ``h`` reads key head ``h // (Hv / Hk)``.
        g: ``[B, T, Hv]``, at most 0. ``-inf`` resets the state.
        beta: ``[B, T, Hv]``, in [0, 2].
        scale: Defaults to ``K ** -0.5``.
        initial_state: ``[N, Hv, K, V]`` in float32 (float64 for float64), for ``N`` sequences. Defaults to zeros.
        output_final_state: Also return the last state, shaped as the first.
        qk_l2norm: First multiply ``q`` and ``k`` by ``rsqrt(sum of squares + 1e-6)``.
        cu_seqlens: ``[N + 1]``, the bounds of sequences packed along ``T``, with ``B = 1``. An empty sequence passes
            its state through. Tokens past the last bound get zero output and gradients.
        backend: ``"auto"``, or a backend that must run the call or raise.

    Returns:
        ``out [B, T, Hv, V]``, and the final state or None.
    """
    return torch.ops.torchweld.gated_delta_rule.default(
        q,
        k,
        v,
        g,
        beta,
        scale=scale,
        initial_state=initial_state,
        output_final_state=output_final_state,
        qk_l2norm=qk_l2norm,
        cu_seqlens=cu_seqlens,
        backend=backend,
    )


def log_decay(step: Tensor, a_log: Tensor, bias: Tensor | None) -> Tensor:
    """The `g` of a Gated DeltaNet layer, in at least float32."""
    wide = torch.promote_types(step.dtype, torch.float32)
    step = step.to(wide) if bias is None else step.to(wide) + bias
    return -a_log.to(wide).exp() * torch.nn.functional.softplus(step)
