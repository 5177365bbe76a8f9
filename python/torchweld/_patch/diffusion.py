"""The residual block of diffusers' UNets and autoencoders, in which SiLU joins the group norms."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from torchweld._patch.layers import GROUP_NORM_RULE, is_silu
from torchweld._patch.rule import Rule


def _activated(block: Any, norm: nn.Module, x: Tensor) -> Tensor:
    is_switched = type(norm).forward is GROUP_NORM_RULE.forward and "forward" not in vars(norm)
    return norm(x, activation="silu") if is_switched else block.nonlinearity(norm(x))


def _forward(self: Any, input_tensor: Tensor, temb: Tensor | None, **ignored: Any) -> Tensor:
    x = self.conv1(_activated(self, self.norm1, input_tensor))
    if self.time_emb_proj is not None:
        temb = self.time_emb_proj(temb if self.skip_time_act else self.nonlinearity(temb))[:, :, None, None]
    if temb is not None and self.time_embedding_norm == "default":
        x = x + temb
    x = self.conv2(self.dropout(_activated(self, self.norm2, x)))
    out = x + (input_tensor if self.conv_shortcut is None else self.conv_shortcut(input_tensor))
    return out if self.output_scale_factor == 1 else out / self.output_scale_factor


def _find_obstacle(block: Any, ancestors: Sequence[nn.Module]) -> str | None:
    if not is_silu(block.nonlinearity):
        return "its activation is not SiLU"
    if block.time_embedding_norm == "scale_shift":
        return "it scales and shifts between its norm and SiLU"
    return None if block.upsample is None and block.downsample is None else "it resamples"


RULES = [Rule(("diffusers.models.resnet.ResnetBlock2D",), _forward, _find_obstacle)]
