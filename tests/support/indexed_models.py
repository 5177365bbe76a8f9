"""What the tests of models with an indexer share."""

import copy
import functools
import pickle

import torch

import torchweld
from tests.support.models import token_ids

SPARSE = {"index_topk", "sparse_attention"}
AT, IDS = torch.arange(30), token_ids(3, 30)
PADDED = (torch.tensor([[0], [5], [0]]) <= AT) & (torch.tensor([[30], [26], [4]]) > AT)


@functools.cache
def _pickled_pair(build, family, **changes):
    stock = build(family, **changes)
    patched = copy.deepcopy(stock)
    assert not [name for name in torchweld.patch(patched).skipped if name.endswith(("self_attn", "indexer"))]
    return pickle.dumps((stock, patched))


def fresh_pair(build, family, **changes):
    """New copies of the model that `build` makes, stock and patched. It is built and patched only once."""
    pair = pickle.loads(_pickled_pair(build, family, **changes))
    torch.manual_seed(0)  # The upstream gradients must not depend on which tests ran before.
    return pair


def first_indexer(model):
    return next(module for name, module in model.named_modules() if name.endswith("indexer"))
