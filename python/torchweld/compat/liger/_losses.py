"""Liger's losses. ``accum_dtype`` is ignored, since sums are always float32."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from torchweld._ops.cross_entropy import cross_entropy
from torchweld._ops.linear_loss import linear_cross_entropy, linear_jsd
from torchweld.compat._common import refuse


@dataclass
class CrossEntropyOutput:
    loss: Tensor
    z_loss: Tensor | None = None
    """The part of ``loss`` that ``lse_square_scale`` adds. It has no gradient."""
    token_accuracy: Tensor | None = None
    predicted_tokens: Tensor | None = None


def _with_z_loss(
    loss: Tensor, z_terms: Callable[[], Tensor] | None, counted: Tensor, reduction: str
) -> CrossEntropyOutput:
    if z_terms is None:
        return CrossEntropyOutput(loss, torch.zeros_like(loss))
    with torch.no_grad():
        each = z_terms()
    if reduction == "none":
        return CrossEntropyOutput(loss, each)
    return CrossEntropyOutput(loss, each.sum() if reduction == "sum" else each.sum() / counted.sum().clamp(min=1))


def liger_cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    lse_square_scale: float = 0.0,
    softcap: float | None = None,
    return_z_loss: bool = False,
    return_token_accuracy: bool = False,
    return_predicted_tokens: bool = False,
) -> Tensor | CrossEntropyOutput:
    """Unlike Liger's, it leaves ``input`` as it was."""
    refuse(
        size_average=size_average is not None,
        reduce=reduce is not None,
        return_token_accuracy=return_token_accuracy,
        return_predicted_tokens=return_predicted_tokens,
    )
    op = partial(cross_entropy, input, target, ignore_index=ignore_index, z_loss=lse_square_scale, softcap=softcap)
    loss = op(weight, reduction=reduction, label_smoothing=label_smoothing)
    if not return_z_loss:
        return loss
    z_terms = partial(op, loss.new_zeros(input.shape[-1]), reduction="none") if lse_square_scale else None
    return _with_z_loss(loss, z_terms, target != ignore_index, reduction)


def liger_fused_linear_cross_entropy(
    input: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    ce_weight: Tensor | None = None,
    ignore_index: int = -100,
    lse_square_scale: float = 0.0,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
    softcap: float | None = None,
    return_z_loss: bool = False,
    accum_dtype: torch.dtype | None = None,
    use_token_scaling: bool = False,
    return_token_accuracy: bool = False,
    return_predicted_tokens: bool = False,
) -> Tensor | CrossEntropyOutput:
    """``return_z_loss`` computes the logits once more."""
    refuse(
        use_token_scaling=use_token_scaling,
        return_token_accuracy=return_token_accuracy,
        return_predicted_tokens=return_predicted_tokens,
    )
    op = partial(
        linear_cross_entropy,
        input,
        weight,
        target,
        bias,
        ignore_index=ignore_index,
        z_loss=lse_square_scale,
        softcap=softcap,
    )
    loss = op(class_weight=ce_weight, reduction=reduction, label_smoothing=label_smoothing)
    if not return_z_loss:
        return loss
    z_terms = partial(op, class_weight=loss.new_zeros(len(weight)), reduction="none") if lse_square_scale else None
    return _with_z_loss(loss, z_terms, target != ignore_index, reduction)


def liger_fused_linear_jsd(
    student_input: Tensor,
    student_weight: Tensor,
    teacher_input: Tensor,
    teacher_weight: Tensor,
    shift_labels: Tensor | None = None,
    jsd_beta: float = 0.5,
    ignore_index: int = -100,
    temperature: float = 1.0,
    accum_dtype: torch.dtype | None = None,
) -> Tensor:
    """The mean over the counted tokens."""
    return linear_jsd(
        student_input,
        student_weight,
        teacher_input,
        teacher_weight,
        shift_labels,
        beta=jsd_beta,
        temperature=temperature,
        ignore_index=ignore_index,
    )


class _CrossEntropyOptions(nn.Module):
    """As in Liger, class weights are a plain attribute: they are not in the ``state_dict``, and ``to`` skips them."""

    def __init__(
        self,
        ignore_index: int,
        lse_square_scale: float,
        label_smoothing: float,
        reduction: str,
        softcap: float | None,
        return_z_loss: bool,
    ) -> None:
        super().__init__()
        self.ignore_index, self.lse_square_scale, self.label_smoothing = ignore_index, lse_square_scale, label_smoothing
        self.reduction, self.softcap, self.return_z_loss = reduction, softcap, return_z_loss

    def _bound(
        self, function: Callable[..., Tensor | CrossEntropyOutput]
    ) -> Callable[..., Tensor | CrossEntropyOutput]:
        return partial(
            function,
            ignore_index=self.ignore_index,
            lse_square_scale=self.lse_square_scale,
            label_smoothing=self.label_smoothing,
            reduction=self.reduction,
            softcap=self.softcap,
            return_z_loss=self.return_z_loss,
        )


class LigerCrossEntropyLoss(_CrossEntropyOptions):
    def __init__(
        self,
        weight: Tensor | None = None,
        ignore_index: int = -100,
        lse_square_scale: float = 0.0,
        label_smoothing: float = 0.0,
        reduction: str = "mean",
        softcap: float | None = None,
        return_z_loss: bool = False,
        return_token_accuracy: bool = False,
        return_predicted_tokens: bool = False,
    ) -> None:
        refuse(return_token_accuracy=return_token_accuracy, return_predicted_tokens=return_predicted_tokens)
        super().__init__(ignore_index, lse_square_scale, label_smoothing, reduction, softcap, return_z_loss)
        self.weight = weight

    def forward(self, _input: Tensor, target: Tensor) -> Tensor | CrossEntropyOutput:
        return self._bound(liger_cross_entropy)(_input, target, self.weight)


class LigerFusedLinearCrossEntropyLoss(_CrossEntropyOptions):
    def __init__(
        self,
        ce_weight: Tensor | None = None,
        ignore_index: int = -100,
        lse_square_scale: float = 0.0,
        label_smoothing: float = 0.0,
        reduction: str = "mean",
        softcap: float | None = None,
        return_z_loss: bool = False,
        accum_dtype: torch.dtype | None = None,
        use_token_scaling: bool = False,
        return_token_accuracy: bool = False,
        return_predicted_tokens: bool = False,
    ) -> None:
        refuse(
            use_token_scaling=use_token_scaling,
            return_token_accuracy=return_token_accuracy,
            return_predicted_tokens=return_predicted_tokens,
        )
        super().__init__(ignore_index, lse_square_scale, label_smoothing, reduction, softcap, return_z_loss)
        self.ce_weight = ce_weight

    def forward(
        self, lin_weight: Tensor, _input: Tensor, target: Tensor, bias: Tensor | None = None
    ) -> Tensor | CrossEntropyOutput:
        return self._bound(liger_fused_linear_cross_entropy)(_input, lin_weight, target, bias, self.ce_weight)


class LigerFusedLinearJSD(nn.Module):
    def __init__(
        self,
        jsd_beta: float = 0.5,
        ignore_index: int = -100,
        temperature: float = 1.0,
        accum_dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.jsd_beta, self.ignore_index, self.temperature = jsd_beta, ignore_index, temperature

    def forward(
        self,
        student_input: Tensor,
        student_weight: Tensor,
        teacher_input: Tensor,
        teacher_weight: Tensor,
        shift_labels: Tensor | None,
    ) -> Tensor:
        models = student_input, student_weight, teacher_input, teacher_weight
        return liger_fused_linear_jsd(*models, shift_labels, self.jsd_beta, self.ignore_index, self.temperature)
