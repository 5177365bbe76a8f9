"""Stands in for ``fla.ops.gated_delta_rule``. Both functions are one op here, which picks its kernel by length."""

from typing import Any

import torch
from torch import Tensor

from torchweld._ops.gated_delta_rule import gated_delta_rule, log_decay
from torchweld.compat._common import refuse

__all__ = ["chunk_gated_delta_rule", "fused_recurrent_gated_delta_rule"]


def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
    beta: Tensor | None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    chunk_indices: Tensor | None = None,
    cp_context: object = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """``use_gate_in_kernel``, ``A_log`` and ``dt_bias`` come as further keywords. Launch hints are ignored."""
    return fused_recurrent_gated_delta_rule(
        q,
        k,
        v,
        g,
        beta=beta,
        scale=scale,
        initial_state=initial_state,
        output_final_state=output_final_state,
        use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel,
        use_beta_sigmoid_in_kernel=use_beta_sigmoid_in_kernel,
        allow_neg_eigval=allow_neg_eigval,
        state_v_first=state_v_first,
        cu_seqlens=cu_seqlens,
        cp_context=cp_context,
        **kwargs,
    )


def fused_recurrent_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    gk: Tensor | None = None,
    gv: Tensor | None = None,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """An absent ``g`` is 0, and an absent ``beta`` 1. Unlike fla's, this one has gradients."""
    refuse(gk=gk, gv=gv, cp_context=kwargs.get("cp_context"), head_first=kwargs.get("head_first"))
    flags = {"use_gate_in_kernel": use_gate_in_kernel, "use_beta_sigmoid_in_kernel": use_beta_sigmoid_in_kernel}
    for name, flag in flags.items():
        if isinstance(flag, Tensor):  # older releases took cu_seqlens in this position
            raise TypeError(f"{name} must be a bool, but is a tensor; pass cu_seqlens by keyword")
    if allow_neg_eigval and not use_beta_sigmoid_in_kernel:
        raise ValueError("allow_neg_eigval needs use_beta_sigmoid_in_kernel=True")

    wide = torch.promote_types(q.dtype, torch.float32)
    if use_gate_in_kernel:
        if g is None or A_log is None:
            raise ValueError("use_gate_in_kernel needs g and A_log")
        g = log_decay(g.to(wide), A_log, dt_bias)
    if use_beta_sigmoid_in_kernel and beta is not None:
        beta = beta.to(wide).sigmoid() * (2 if allow_neg_eigval else 1)
    v_first = state_v_first or kwargs.get("transpose_state_layout", False)
    if initial_state is not None:
        initial_state = (initial_state.mT if v_first else initial_state).to(wide)

    out, final_state = gated_delta_rule(
        q,
        k,
        v,
        v.new_zeros(v.shape[:3], dtype=wide) if g is None else g,
        v.new_ones(v.shape[:3], dtype=wide) if beta is None else beta,
        scale=scale,
        initial_state=initial_state,
        output_final_state=output_final_state,
        qk_l2norm=use_qk_l2norm_in_kernel,
        cu_seqlens=cu_seqlens,
    )
    return out, final_state.mT.contiguous() if v_first and final_state is not None else final_state
