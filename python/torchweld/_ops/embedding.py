import torch
from torch import Tensor


def embedding(input: Tensor, weight: Tensor, padding_idx: int | None = None, *, backend: str = "auto") -> Tensor:
    """``weight[input]``. Backward sums in float32 and in a fixed order, and a very frequent id does not slow it.

    Args:
        input: Ids of any shape, int32 or int64.
        weight: ``[V, D]``.
        padding_idx: A row that gets no gradient. A negative one counts from the end.
        backend: ``"auto"``, or a backend that must run the call or raise.
    """
    return torch.ops.torchweld.embedding.default(input, weight, padding_idx, backend=backend)
