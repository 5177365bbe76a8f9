import contextlib

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from torchweld.distributed import aggregate_loss

pytestmark = pytest.mark.xdist_group("ranks")

# Of the rows that have tokens.
FORMULAS = {
    "token-mean": lambda rows: torch.cat(rows).mean(),
    "token-sum": lambda rows: torch.cat(rows).sum(),
    "seq-mean-token-sum": lambda rows: torch.stack([row.sum() for row in rows]).mean(),
    "seq-mean-token-mean": lambda rows: torch.stack([row.mean() for row in rows]).mean(),
    "seq-mean-token-sum-norm": lambda rows: torch.stack([row.sum() / 7 for row in rows]).mean(),
}


def on_ddp(group, mode, micro_batches):
    rank, world = dist.get_rank(group), dist.get_world_size(group)
    model = torch.nn.Linear(5, 1, dtype=torch.float64)
    features = torch.randn(14, 7, 5, dtype=torch.float64)
    mask = torch.arange(7) < torch.tensor([0, 0, 0, 0, 7, 1, 3, 0, 2, 7, 5, 1, 1, 6])[:, None]
    rows = [
        model(row[counted]).square().flatten() for row, counted in zip(features, mask, strict=True) if counted.any()
    ]
    expected = torch.autograd.grad(FORMULAS[mode](rows), list(model.parameters()))

    parallel = DistributedDataParallel(model, process_group=group)
    totals = {"num_tokens": mask.sum(), "num_sequences": len(rows)} if micro_batches > 1 else {}
    for index, part in enumerate(torch.arange(14).tensor_split(world)[rank].tensor_split(micro_batches), 1):
        with parallel.no_sync() if index < micro_batches else contextlib.nullcontext():
            losses = parallel(features[part]).square().squeeze(2).masked_fill(~mask[part], torch.nan)
            aggregate_loss(losses, mask[part], mode, group=group, **totals).backward()
    torch.testing.assert_close(tuple(parameter.grad for parameter in model.parameters()), expected)


@pytest.mark.parametrize("world", [1, 3, 4])
@pytest.mark.parametrize("micro_batches", [1, 2])
@pytest.mark.parametrize("mode", FORMULAS)
def test_uneven_ranks_give_the_one_process_gradient(ranks, world, mode, micro_batches):
    ranks.run(world, on_ddp, mode, micro_batches)


@pytest.mark.parametrize("mode", FORMULAS)
def test_nothing_counted_gives_zero(mode):
    loss = torch.full((2, 3), torch.nan, requires_grad=True)
    result = aggregate_loss(loss, torch.zeros(2, 3), mode)
    result.backward()
    assert result == 0 and not loss.grad.any()


def test_float16_is_summed_in_float32():
    assert aggregate_loss(torch.full((1, 20500), 10.0, dtype=torch.float16), torch.ones(1, 20500)) == 10


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        ({"mode": "mean"}, "mode must be one of"),
        ({"mask": torch.ones(2, 4)}, "mask must be"),
        ({"loss": torch.ones(3)}, "loss must have shape"),
        ({"num_tokens": -1}, "num_tokens must be one number"),
        ({"num_sequences": 4}, "divides by num_tokens"),
        ({"scale_factor": 0}, "scale_factor must be positive"),
    ],
)
def test_bad_argument(options, pattern):
    with pytest.raises(ValueError, match=pattern):
        aggregate_loss(**{"loss": torch.ones(2, 3), "mask": torch.ones(2, 3)} | options)


def on_mismatch(group):
    rank = dist.get_rank(group)
    ones = torch.ones(2, 3 + rank)
    for options, name in [
        ({"mode": list(FORMULAS)[rank]}, "mode"),
        ({"num_tokens": 5 if rank else None}, "num_tokens"),
        ({"mode": "seq-mean-token-sum-norm"}, "scale_factor"),
    ]:
        with pytest.raises(ValueError, match=f"{name}.* must be alike on all ranks"):
            aggregate_loss(ones, ones, group=group, **options)


def test_a_mismatch_raises_on_every_rank(ranks):
    ranks.run(2, on_mismatch)
