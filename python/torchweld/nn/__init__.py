"""Modules whose ``state_dict`` keys are those of the modules they replace."""

from torchweld.nn._group_norm import GroupNorm

__all__ = ["GroupNorm"]
