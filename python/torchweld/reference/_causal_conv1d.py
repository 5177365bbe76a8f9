from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor


def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """See `torchweld.causal_conv1d`."""
    if initial_state is None:
        sequences = len(x) if cu_seqlens is None else len(cu_seqlens) - 1
        initial_state = x.new_zeros(sequences, x.shape[2], weight.shape[1] - 1)
    if cu_seqlens is None:
        out, final_state = _convolve(x, weight, bias, initial_state)
    else:
        bounds = cu_seqlens.tolist()
        parts = [
            _convolve(x[:, start:end], weight, bias, state[None])
            for (start, end), state in zip(pairwise(bounds), initial_state, strict=True)
        ]
        out = torch.cat([*(part for part, _ in parts), torch.zeros_like(x[:, bounds[-1] :])], 1)
        final_state = torch.cat([initial_state[:0], *(state for _, state in parts)])
    if activation is not None:
        out = getattr(F, activation)(out)
    return out.to(x.dtype), final_state if output_final_state else None


def _convolve(x: Tensor, weight: Tensor, bias: Tensor | None, state: Tensor) -> tuple[Tensor, Tensor]:
    inputs, tokens = torch.cat([state.mT, x], 1), x.shape[1]
    out = weight[:, -1] * x
    for start, tap in enumerate(weight.T[:-1]):
        out = out.addcmul(tap, inputs[:, start : start + tokens])
    return out if bias is None else out + bias, inputs[:, tokens:].mT
