"""Stands in for ``liger_kernel.transformers`` and its ``functional``."""

from torchweld.compat.liger._experts import LigerExperts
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
    "LigerExperts",
    "LigerFusedLinearCrossEntropyLoss",
    "LigerFusedLinearJSD",
    "liger_cross_entropy",
    "liger_fused_linear_cross_entropy",
    "liger_fused_linear_jsd",
]
