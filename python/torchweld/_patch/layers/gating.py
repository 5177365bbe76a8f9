"""Finds the options of `gated_activation` that compute a model's own gating code."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchweld._patch.subclass import Kwargs
from torchweld.reference._activations import gated_activation

SCALES = (1e-2, 1, 30, 1e3)
"""The sizes of the rows on which a probe then confirms the whole module."""

_SMALL, _HUGE = 0.25, 1e30
# The two GELUs differ most near 2.7.
_POINTS = (-1e6, -30, -2.7, -1, -_SMALL, 0, _SMALL, 1, 2.7, 30, 1e6)


class Gating(NamedTuple):
    activation: str = "silu"
    alpha: float = 1.0
    limit: float | None = None
    up_offset: float = 0.0

    def options(self) -> Kwargs:
        numbers = {"alpha": self.alpha, "limit": self.limit, "up_offset": self.up_offset}
        return {"activation": self.activation} | {name: as_constant(value) for name, value in numbers.items()}

    def eager(self, gate: Tensor, up: Tensor) -> Tensor:
        """Runs the operators that a model runs. The reference's clamp would take more passes over memory."""
        options = self.options()
        if (limit := options.pop("limit")) is not None:
            gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
        return gated_activation(gate, up, **options)


def as_constant(number: Any) -> Any:
    """With dynamic shapes Dynamo makes numbers symbolic, which a function that runs at trace time cannot take."""
    if number is None or not torch.compiler.is_compiling():
        return number
    from torch.fx.experimental.symbolic_shapes import guard_scalar

    return guard_scalar(number)


def identify(function: Callable[[Tensor, Tensor], Tensor], width: int) -> Gating | None:
    """`function` takes a gate and an up, each ``[1, rows, width]``. Its constants are measured in float64."""

    def at(pairs: Tensor) -> Tensor:
        gate, up = (column[None, :, None].repeat(1, 1, width) for column in pairs.unbind(1))
        return function(gate, up)[0, :, 0].double()

    points = torch.tensor(_POINTS, dtype=torch.float64)
    grid = torch.cartesian_prod(points, points)
    ups = grid.new_tensor([[_SMALL, up] for up in (_SMALL, -_SMALL, 0, _HUGE)])
    try:
        (above, below, at_zero, saturated), expected = at(ups).tolist(), at(grid)
    except Exception:  # Code that cannot take these inputs may still be SwiGLU, which the caller's probe will show.
        return Gating()
    activated = (above - below) / (2 * _SMALL)
    if not 0 < activated < _SMALL:
        return None
    up_offset, limit = _rounded(at_zero / activated), _rounded((saturated - at_zero) / activated)
    alpha = _rounded(math.log(activated / (_SMALL - activated)) / _SMALL)
    for activation, own_alpha in (("silu", 1.0), ("gelu", 1.0), ("gelu_tanh", 1.0), ("silu", alpha)):
        gating = Gating(activation, own_alpha, limit if 0 < limit < _HUGE / 2 else None, up_offset)
        actual = gating.eager(*grid.unbind(1))
        if ((actual - expected).abs() <= 1e-5 * (expected.abs() + grid[:, 1].abs().clamp(max=limit))).all():
            return gating
    return None


def _rounded(value: float) -> float:
    """Takes the error of the measurement off a constant that was written with a few digits."""
    return float(f"{value:.6g}")
