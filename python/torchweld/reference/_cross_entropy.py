import torch
from torch import Tensor


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    softcap: float | None = None,
    inplace_backward: bool = False,
) -> Tensor:
    """See `torchweld.cross_entropy`."""
    counted = target != ignore_index
    logits = input.to(torch.promote_types(input.dtype, torch.float32)).masked_fill(~counted[..., None], 0)
    if softcap is not None:
        logits = softcap * torch.tanh(logits / softcap)
    weight = logits.new_ones(logits.shape[-1]) if weight is None else weight.detach().to(logits.dtype)
    index = target.long() * counted
    surprise = -logits.log_softmax(-1)

    class_term = (1 - label_smoothing) * weight[index] * surprise.gather(-1, index[..., None])[..., 0]
    if label_smoothing > 0:
        class_term = class_term + label_smoothing * (weight * surprise).mean(-1)
    class_term, z_term = class_term * counted, z_loss * logits.logsumexp(-1).square() * counted
    if reduction == "none":
        return class_term + z_term
    if reduction == "sum":
        return class_term.sum() + z_term.sum()
    total_weight = (weight[index] * counted).sum().masked_fill(~counted.any(), 1)
    return class_term.sum() / total_weight + z_term.sum() / counted.sum().clamp(min=1)
