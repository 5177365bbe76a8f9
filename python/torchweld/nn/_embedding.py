from typing import Any

import torch
from torch import Tensor

from torchweld._ops.embedding import embedding


class Embedding(torch.nn.Embedding):
    """`torch.nn.Embedding` on `torchweld.embedding`, without ``max_norm``, ``scale_grad_by_freq`` and ``sparse``."""

    def __init__(self, *args: Any, backend: str = "auto", **options: Any) -> None:
        super().__init__(*args, **options)
        for name in ("max_norm", "scale_grad_by_freq", "sparse"):
            if getattr(self, name):
                raise NotImplementedError(f"Embedding: torchweld does not support {name}; leave it at its default")
        self.backend = backend

    def forward(self, input: Tensor) -> Tensor:
        return embedding(input, self.weight, self.padding_idx, backend=self.backend)
