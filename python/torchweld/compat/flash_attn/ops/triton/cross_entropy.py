import torch
from torch import Tensor

from torchweld._ops.cross_entropy import cross_entropy
from torchweld.compat._common import refuse

__all__ = ["cross_entropy_loss"]


def cross_entropy_loss(
    logits: Tensor,
    labels: Tensor,
    precomputed_lse: Tensor | None = None,
    label_smoothing: float = 0.0,
    logit_scale: float = 1.0,
    lse_square_scale: float = 0.0,
    ignore_index: int = -100,
    inplace_backward: bool = False,
    process_group: object = None,
) -> tuple[Tensor, Tensor]:
    """Each token's loss, and the part of it that is z-loss, which has no gradient."""
    refuse(precomputed_lse=precomputed_lse, process_group=process_group)
    if logit_scale != 1:
        logits = logits.float() * logit_scale
    losses = cross_entropy(
        logits,
        labels,
        ignore_index=ignore_index,
        reduction="none",
        label_smoothing=label_smoothing,
        z_loss=lse_square_scale,
        inplace_backward=inplace_backward,
    )
    if lse_square_scale == 0:
        return losses, torch.zeros_like(losses)
    no_class_term = losses.new_zeros(logits.shape[-1])
    z_losses = cross_entropy(
        logits.detach(), labels, no_class_term, ignore_index=ignore_index, reduction="none", z_loss=lse_square_scale
    )
    return losses, z_losses
