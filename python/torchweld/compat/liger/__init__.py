"""Stands in for ``liger_kernel.transformers`` and its ``functional``."""

from torchweld.compat.liger._experts import LigerExperts
from torchweld.compat.liger._layers import (
    LigerDyT,
    LigerEmbedding,
    LigerGroupNorm,
    LigerLayerNorm,
    LigerRMSNorm,
    liger_attn_res,
    liger_dyt,
    liger_fused_neighborhood_attention,
    liger_group_norm,
    liger_layer_norm,
    liger_rms_norm,
)
from torchweld.compat.liger._losses import (
    CrossEntropyOutput,
    LigerCrossEntropyLoss,
    LigerFusedLinearCrossEntropyLoss,
    LigerFusedLinearJSD,
    liger_cross_entropy,
    liger_fused_linear_cross_entropy,
    liger_fused_linear_jsd,
)

__all__ = [
    "CrossEntropyOutput",
    "LigerCrossEntropyLoss",
    "LigerDyT",
    "LigerEmbedding",
    "LigerExperts",
    "LigerFusedLinearCrossEntropyLoss",
    "LigerFusedLinearJSD",
    "LigerGroupNorm",
    "LigerLayerNorm",
    "LigerRMSNorm",
    "liger_attn_res",
    "liger_cross_entropy",
    "liger_dyt",
    "liger_fused_linear_cross_entropy",
    "liger_fused_linear_jsd",
    "liger_fused_neighborhood_attention",
    "liger_group_norm",
    "liger_layer_norm",
    "liger_rms_norm",
]
