"""Copies between the CPU and a GPU that seldom wait. Each wait is slow on a GPU that many test processes share."""

import torch

MOST_PINNED_ELEMENTS = 2**21


def sent_to(device, tensor, dtype):
    is_pinned = torch.device(device).type == "cuda" and 0 < tensor.numel() <= MOST_PINNED_ELEMENTS
    return (tensor.pin_memory() if is_pinned else tensor).to(device, dtype, non_blocking=True)


def fetched(*mappings):
    """Copies of the mappings, with their tensors on the CPU."""
    devices = {x.device for mapping in mappings for x in mapping.values() if torch.is_tensor(x) and x.is_cuda}
    copies = [
        {name: x.to("cpu", non_blocking=x.is_cuda) if torch.is_tensor(x) else x for name, x in mapping.items()}
        for mapping in mappings
    ]
    for device in devices:
        torch.cuda.current_stream(device).synchronize()
    return copies
