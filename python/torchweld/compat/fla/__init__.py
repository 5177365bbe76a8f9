"""Stands in for the gated delta rule of ``fla``, flash-linear-attention."""

from torchweld.compat.fla.ops import chunk_gated_delta_rule, fused_recurrent_gated_delta_rule

__all__ = ["chunk_gated_delta_rule", "fused_recurrent_gated_delta_rule"]
