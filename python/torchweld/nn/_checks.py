"""Argument checks that the whole layers share."""

from torch import Tensor


def require_positive(layer: str, **sizes: int) -> None:
    for name, size in sizes.items():
        if size < 1:
            raise ValueError(f"{layer}: {name} must be positive, but got {size}")


def require_hidden_states(layer: str, hidden_states: Tensor, hidden_size: int) -> None:
    if hidden_states.dim() != 3 or hidden_states.shape[2] != hidden_size:
        raise ValueError(
            f"{layer}: hidden_states must have shape [batch, tokens, {hidden_size}], "
            f"but has shape {list(hidden_states.shape)}"
        )
