"""Fused training kernels for PyTorch."""

from torchweld import _library  # noqa: F401  (registers torch.ops.torchweld, so it comes first)

# isort: split
from torchweld import nn, reference
from torchweld._backends import BackendWarning, Selection, select_backend
from torchweld._ops.attention import attention, mla_attention, neighborhood_attention
from torchweld._ops.cross_entropy import cross_entropy
from torchweld._ops.gated_delta_rule import gated_delta_rule
from torchweld._ops.group_norm import group_norm
from torchweld._ops.linear_loss import linear_cross_entropy, linear_jsd, linear_logprobs

__version__ = "0.1.0"

__all__ = [
    "BackendWarning",
    "Selection",
    "attention",
    "cross_entropy",
    "gated_delta_rule",
    "group_norm",
    "linear_cross_entropy",
    "linear_jsd",
    "linear_logprobs",
    "mla_attention",
    "neighborhood_attention",
    "nn",
    "reference",
    "select_backend",
]
