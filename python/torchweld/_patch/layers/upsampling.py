"""The upsampling layer of diffusers' UNets and decoders, as a sub-pixel convolution.

It repeats each pixel 2 x 2 times and convolves by 3 x 3, so each output reads only 2 x 2 distinct pixels. A transposed
convolution with the summed weights takes four products in the place of nine, and never forms the repeated image.
"""

import functools
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchweld._patch.guards import Assumptions, are_plain, hooks_may_load_parameters, is_product_replaced, wide_dtype
from torchweld._patch.probe import agrees, noise, twin_of
from torchweld._patch.subclass import Args, Finding, Forward, Kwargs, Rule, by_name

FEWEST_PIXELS, FEWEST_ELEMENTS = 2**14, 2**22
"""On a smaller batch, summing the weights costs as much as it saves."""
_MOST_ELEMENTS = 2**29
"""cuDNN's fast kernels index the result by 32 bits."""


def _is_plain(conv: Any) -> bool:
    is_changed = hooks_may_load_parameters(conv) or "_conv_forward" in conv.__dict__
    geometry = conv.kernel_size, conv.stride, conv.padding, conv.dilation, conv.groups, conv.padding_mode
    return not is_changed and geometry == ((3, 3), (1, 1), (1, 1), (1, 1), 1, "zeros")


def _compute(conv: Any, x: Tensor) -> Tensor:
    taps = F.pad(conv.weight.to(wide_dtype(conv.weight)), (1, 1, 1, 1))
    taps = taps[:, :, 1:] + taps[:, :, :-1]
    taps = (taps[..., 1:] + taps[..., :-1]).to(conv.weight.dtype)
    return F.conv_transpose2d(x, taps.flip(2, 3).transpose(0, 1), conv.bias, stride=2, padding=1)


@dataclass(frozen=True)
class Upsample(Rule):
    assumptions: Assumptions

    def __call__(self, module: Any, forward: Forward, args: Args, kwargs: Kwargs) -> Any:
        call = by_name(module, args, kwargs)
        x = call.get("hidden_states")
        if (
            isinstance(x, Tensor)
            and call.get("output_size") is None
            and len(args) <= 2
            and call.keys() <= {"hidden_states", "output_size"}
            and x.dim() == 4
            and max(FEWEST_ELEMENTS, FEWEST_PIXELS * x.shape[1]) <= x.numel() < _MOST_ELEMENTS
            and self.assumptions.hold(module)
            and _is_plain(module.conv)
            and are_plain(x, module.conv.weight, module.conv.bias)
            and F.conv2d is torch.conv2d
            and not is_product_replaced(nn.Conv2d)
        ):
            return _compute(module.conv, x)
        return forward(module, *args, **kwargs)


def find_upsample(module: Any) -> Finding | None:
    if type(module).__name__ != "Upsample2D" or type(getattr(module, "conv", None)) is not nn.Conv2d:
        return None
    twin = twin_of(module)
    twin.channels, twin.conv = 3, nn.Conv2d(3, 2, 3, padding=1, dtype=torch.float32)
    if agrees(twin.forward, functools.partial(_compute, twin.conv), noise(2, 3, 4, 5), twin=twin):
        return Finding(Upsample(Assumptions.of(module, bypassed=["conv"])))
    return Finding(reason="it does more than repeat its pixels and convolve them")
