"""The same values, lying differently in memory. Whatever surrounds them is NaN, or a huge index."""

import torch


def _poisoned(like, shape):
    return like.new_full(shape, torch.nan if like.is_floating_point() else 2**30)


def transposed(tensor):
    return tensor.permute(*reversed(range(tensor.dim()))).contiguous().permute(*reversed(range(tensor.dim())))


def middle_axes_swapped(tensor):
    """Heads before tokens, as model libraries hold them."""
    return tensor.transpose(-2, -3).contiguous().transpose(-2, -3) if tensor.dim() >= 3 else tensor


def guarded(tensor):
    """A margin on every side of every axis, which keeps the alignment of the last."""
    if tensor.dim() == 0:
        return tensor
    margins = [1] * (tensor.dim() - 1) + [8]
    room = _poisoned(tensor, [size + 2 * margin for size, margin in zip(tensor.shape, margins, strict=True)])
    inside = tuple(slice(margin, margin + size) for size, margin in zip(tensor.shape, margins, strict=True))
    return room[inside].copy_(tensor)


def every_other(tensor):
    return _poisoned(tensor, (*tensor.shape, 2))[..., 0].copy_(tensor)


def off_by_one(tensor):
    return _poisoned(tensor, (tensor.numel() + 2,))[1:-1].view(tensor.shape).copy_(tensor)


def expanded(tensor):
    """Stride 0 on the first axis. This one changes the values, so it leaves index tensors alone."""
    return tensor[:1].expand(tensor.shape) if tensor.dim() and tensor.is_floating_point() else tensor


LAYOUTS = {
    layout.__name__: layout for layout in (transposed, middle_axes_swapped, guarded, every_other, off_by_one, expanded)
}
