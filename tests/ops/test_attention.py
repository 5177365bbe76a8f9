import itertools
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import torchweld
from tests.registry.attention import (
    HEAD_SIZES,
    MLA_SPEC,
    NEIGHBORHOOD_SPEC,
    SPEC,
    as_mla,
    dense,
    masked,
    neighborhood,
    packed,
)
from tests.support.accuracy import check, rms
from tests.support.running import assert_graph_follows, assert_same_bits, evaluate, map_tensors, repeatable
from tests.support.spec import Maker, kernel_targets, on_targets


@pytest.mark.parametrize("causal", [False, True])
def test_the_reference_is_pytorchs(causal):
    arguments = dense(Maker(dtype=torch.float64), 9, heads=(4, 2), sizes=(6, 5), causal=causal)
    q, k, v = (arguments[name].transpose(1, 2) for name in "qkv")
    expected = F.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True).transpose(1, 2)
    torch.testing.assert_close(SPEC.reference(**arguments)[0], expected)


def test_the_reference_masks_as_pytorch_does():
    arguments = masked(Maker(dtype=torch.float64), 9, 11, (2, 4), heads=(4, 2), sizes=(6, 5))
    q, k, v = (arguments[name].transpose(1, 2) for name in "qkv")
    expected = F.scaled_dot_product_attention(q, k, v, arguments["mask"], enable_gqa=True).transpose(1, 2)
    torch.testing.assert_close(SPEC.reference(**arguments)[0], expected)


def test_the_reference_packs_as_one_by_one():
    cu_q, cu_k, options = [0, 3, 3, 10], [0, 5, 7, 11], {"causal": True, "window": (2, -1)}
    arguments = packed(Maker(dtype=torch.float64), cu_q, cu_k, sizes=(6, 5), **options)
    parts = [
        SPEC.reference(arguments["q"][None, a:b], arguments["k"][None, c:d], arguments["v"][None, c:d], **options)[0]
        for (a, b), (c, d) in zip(itertools.pairwise(cu_q), itertools.pairwise(cu_k), strict=True)
    ]
    torch.testing.assert_close(SPEC.reference(**arguments)[0], torch.cat(parts))


def test_the_reference_slides_a_neighborhood_inward():
    zeros, identity = torch.zeros(1, 7, 1, 1), torch.eye(7)[None, :, None]
    seen = NEIGHBORHOOD_SPEC.reference(zeros, zeros, identity, 3, dilation=2)[0, :, 0]
    assert [row.nonzero().flatten().tolist() for row in seen] == [[0, 2, 4], [1, 3, 5]] * 2 + [
        [2, 4, 6],
        [1, 3, 5],
        [2, 4, 6],
    ]


@on_targets(SPEC)
def test_a_query_with_no_key_gives_exact_zeros(target):
    results = check(SPEC, target, dense(target.maker(), 200, 60, causal=True))
    assert not results["out"][:, :140].any() and not results["dq"][:, :140].any()
    assert results["lse"][..., :140].isneginf().all()


def kept_only_outside_the_band(make):
    arguments = masked(make, 200, causal=True)
    arguments["mask"][:, :, 150:, 150] = False
    return arguments


UNSEEN = {
    "spare-rows": (lambda make: packed(make, [0, 30, 64], spare=6, sink=0.0), slice(64, None), slice(64, None)),
    "keys-of-an-empty-query": (lambda make: packed(make, [0, 30, 30, 64], [0, 20, 50, 90]), slice(0), slice(20, 50)),
    "left-padding": (lambda make: dense(make, 70, 200, padding=([77, 77], None)), slice(0), slice(77)),
    "right-padding": (lambda make: dense(make, 70, 200, padding=(None, [131, 131])), slice(0), slice(131, None)),
    "masked": (lambda make: masked(make, 70, heads=(4, 2), mask_shape=(2, 4)), slice(0), slice(69, None)),
    "kept-only-outside-the-band": (kept_only_outside_the_band, slice(0), slice(150, 151)),
    "before-the-window": (lambda make: dense(make, 70, 300, window=(50, 0)), slice(0), slice(180)),
}


@on_targets(SPEC)
@pytest.mark.parametrize("name", UNSEEN)
def test_unseen_rows_may_hold_nan_and_get_zeros(target, name):
    sample, queries, keys = UNSEEN[name]
    arguments = repeatable(SPEC, target, sample(target.maker()))
    SPEC.skip_unless_taken(target, arguments)
    expected = evaluate(SPEC, SPEC.function, arguments)
    for operand, rows in zip("qkv", (queries, keys, keys), strict=True):
        arguments[operand][..., rows, :, :] = torch.nan
        assert not expected[f"d{operand}"][..., rows, :, :].any()
    assert not expected["out"][..., queries, :, :].any()
    assert_same_bits(evaluate(SPEC, SPEC.function, arguments), expected)


@on_targets(SPEC)
@pytest.mark.parametrize("spoiled", ["qkv", "q", "k", "v"])
def test_a_nan_stays_in_its_sequence(target, spoiled):
    arguments = repeatable(SPEC, target, packed(target.maker(), [0, 30, 50, 90]))
    for name in spoiled:
        arguments[name][30:50] = torch.nan
    results = evaluate(SPEC, SPEC.function, arguments)
    for name in ("out", "dq", "dk", "dv"):
        assert results[name][:30].isfinite().all() and results[name][50:].isfinite().all()
    if target.backend == "vendor":  # It hides the NaN from its kernels, but a loss scaler must still see it.
        dependents = ("out", "dq", "dk") if spoiled == "v" else ("out", "dq", "dk", "dv")
        assert all(results[name][30:50].isnan().all() for name in dependents)


@on_targets(SPEC, every_dtype=True)
def test_one_key_with_a_very_low_score(target):
    arguments = dense(target.maker(), 3, 1, sizes=(64, 64), scale=1.0, return_lse=False)
    arguments["q"].fill_(-1.25), arguments["k"].fill_(1.25)
    if (target.backend, target.dtype) != ("vendor", torch.float32):
        check(SPEC, target, arguments)
        return
    # The true gradients of q and k are 0. PyTorch's kernels leave the rounding errors of two sums of 64 products.
    check(SPEC, target, arguments, wanted=["v"])
    results = evaluate(SPEC, SPEC.function, arguments | {"backend": "vendor"})
    assert max(results["dq"].abs().max(), results["dk"].abs().max()) < 2e-5


@on_targets(SPEC)
@pytest.mark.parametrize("sink", [100.0, -100.0, -torch.inf])
def test_extreme_sinks(target, sink):
    arguments = dense(target.maker(), 70, 50, causal=True) | {"sink": torch.full((2,), sink, device=target.device)}
    results = check(SPEC, target, arguments)
    assert (results["lse"][..., :20] == sink).all() or results["lse"][..., :20].sub(sink).abs().max() < 1e-4


@on_targets(SPEC)
@pytest.mark.parametrize("softcap", [None, 1.0])
def test_saturated_scores(target, softcap):
    """With a near one-hot softmax, the gradients of q and k are small differences of the values' large ones."""
    arguments = dense(target.maker(), 150, sizes=(64, 64), scale=4.0, causal=True, softcap=softcap)
    SPEC.skip_unless_taken(target, arguments)
    results = evaluate(SPEC, SPEC.function, arguments | {"backend": target.backend})
    truth = evaluate(SPEC, SPEC.reference, map_tensors(torch.Tensor.double, arguments), upstream=results.upstream)
    for name, tensor in results.items():
        assert rms(tensor - truth[name]) < (0.008 if target.dtype == torch.bfloat16 else 1e-4) * rms(truth[name]), name


@on_targets(SPEC, every_dtype=True)
def test_scores_that_rise_from_tile_to_tile(target):
    """The steps lie both under and far over what the kernels take without moving the origin of their weights."""
    make = target.maker()
    arguments = dense(make, 700, heads=(8, 8), sizes=(64, 64), causal=True)
    arguments["q"][..., 0] = 8
    arguments["k"][..., 0] = make.indices([-120, -119, -20, -17, 0, 2]).repeat_interleave(128)[:700, None]
    results = evaluate(SPEC, SPEC.function, arguments | {"backend": target.backend}, wanted=[])
    truth = evaluate(SPEC, SPEC.reference, map_tensors(torch.Tensor.double, arguments), wanted=[])
    for name, tensor in results.items():
        assert rms(tensor - truth[name]) < SPEC.limits[name][target.dtype != torch.bfloat16] * rms(truth[name]), name


@on_targets(SPEC)
@pytest.mark.parametrize("scale", [0.0, -0.1])
def test_a_scale_that_is_not_positive(target, scale):
    arguments = dense(target.maker(), 70, scale=scale, causal=True)
    if target.backend == "aten":
        check(SPEC, target, arguments)
    else:
        with pytest.raises(ValueError, match="needs a positive scale"):
            SPEC.function(**arguments, backend=target.backend)


def dropout_mask(target, arguments, backend):
    """With equal scores and one-hot values, the output shows the weights, 64 keys at a time."""
    q, k = torch.zeros_like(arguments["q"]), torch.zeros_like(arguments["k"])
    one_hot = torch.eye(k.shape[1], dtype=k.dtype, device=k.device)[None, :, None].expand(*k.shape[:3], -1)
    shown = []
    for values in one_hot.split(64, -1):
        torch.manual_seed(0)
        shown.append(torchweld.attention(q, k, values, dropout_p=arguments["dropout_p"], backend=backend))
    return torch.cat(shown, -1).transpose(1, 2) > 0


@on_targets(SPEC)
@pytest.mark.parametrize("sizes", HEAD_SIZES[:4], ids=str)
def test_dropout_drops_the_same_weights_in_both_directions(target, sizes):
    arguments = dense(target.maker(), 150, 192, heads=(4, 2), sizes=sizes, causal=True, softcap=9.0, dropout_p=0.25)
    mask = dropout_mask(target, arguments, "aten")
    torch.manual_seed(0)
    check(SPEC, target, arguments, reference_options={"dropout_mask": mask})


@on_targets(SPEC, choose=kernel_targets)
def test_single_tokens_drop_the_same_weights_as_other_sequences(target):
    arguments = packed(target.maker(), [*range(30), 40], heads=(4, 2), sizes=(64, 64), dropout_p=0.25, sink=0.0)
    torch.manual_seed(0)
    actual = evaluate(SPEC, SPEC.function, arguments | {"backend": target.backend})
    torch.manual_seed(0)
    expected = evaluate(SPEC, SPEC.function, arguments | {"backend": "aten"}, upstream=actual.upstream)
    for name in ("out", "dq", "dk", "dv"):
        assert rms(actual[name] - expected[name]) < 0.01 * rms(expected[name]), name


@on_targets(SPEC)
def test_dropout_is_even_and_uncorrelated(target):
    arguments = dense(target.maker(), 256, heads=(4, 2), sizes=(64, 64), dropout_p=0.25)
    SPEC.skip_unless_taken(target, arguments)
    noise = dropout_mask(target, arguments, target.backend).double() - 0.75
    tolerance = 5 * noise.numel() ** -0.5
    assert abs(noise.mean()) < tolerance * 0.44
    for shifts in itertools.product([0, 1], [0, 1], [0, 1, 2, 8], [0, 1, 2, 8]):
        assert not any(shifts) or abs((noise * noise.roll(shifts, (0, 1, 2, 3))).mean()) < tolerance * 0.19 * 1.5


@on_targets(SPEC)
def test_checkpointing_replays_the_dropout_mask(target):
    arguments = repeatable(SPEC, target, dense(target.maker(), 70, dropout_p=0.5))
    SPEC.skip_unless_taken(target, arguments)

    def checkpointed(q, k, v, **options):
        return checkpoint(lambda *operands: SPEC.function(*operands, **options), q, k, v, use_reentrant=False)

    runs = []
    for function in (SPEC.function, checkpointed):
        torch.manual_seed(0)
        runs.append(evaluate(SPEC, function, arguments))
    assert_same_bits(*runs)


@on_targets(SPEC, choose=kernel_targets)
def test_each_replay_of_a_graph_drops_anew(target):
    arguments = dense(
        target.maker(), 64, heads=(1, 1), sizes=(64, 64), dropout_p=0.5, return_lse=False, backend=target.backend
    )
    identity = torch.eye(64, dtype=target.dtype, device="cuda")[None, :, None].repeat(2, 1, 1, 1)
    graph, masks = torch.cuda.CUDAGraph(), []
    with torch.cuda.graph(graph):
        results = evaluate(SPEC, SPEC.function, arguments | {"v": identity}, upstream={"out": identity})
    for _ in range(2):
        graph.replay()
        masks.append(results["out"] > 0)
        assert torch.equal(masks[-1], results["dv"].transpose(1, 3) > 0)
    assert not torch.equal(*masks)


@on_targets(SPEC, choose=kernel_targets)
def test_a_graph_replays_with_new_lengths(target):
    arguments = repeatable(SPEC, target, packed(target.maker(), [0, 100, 300, 500], causal=True))
    bounds = torch.tensor([0, 401, 401, 470])
    assert_graph_follows(SPEC, arguments, cu_seqlens_q=bounds, cu_seqlens_k=bounds)


@on_targets(SPEC, choose=kernel_targets)
@pytest.mark.parametrize("sizes", HEAD_SIZES[:4], ids=str)
@pytest.mark.parametrize("options", [{"causal": True}, {}, {"window": (300, 100)}], ids=["causal", "full", "window"])
def test_more_tiles_than_blocks(target, sizes, options):
    arguments = dense(target.maker(), 1500, batch=3, heads=(12, 6), sizes=sizes, **options)
    check(SPEC, target, arguments)
    first = check(SPEC, target, arguments | {"deterministic": True})
    for _ in range(5):
        assert_same_bits(
            evaluate(SPEC, SPEC.function, repeatable(SPEC, target, arguments), upstream=first.upstream), first
        )


@on_targets(SPEC, choose=kernel_targets)
@pytest.mark.parametrize("sizes", HEAD_SIZES[:4], ids=str)
def test_a_window_over_whole_groups_of_heads(target, sizes):
    """There are enough tiles for a block to take all three heads of a group."""
    check(SPEC, target, dense(target.maker(), 700, batch=16, heads=(9, 3), sizes=sizes, window=(200, 0)))


# On Hopper a block takes several heads in each of these, and dQ is rounded while other blocks still run.
LONG_ITEMS = {
    "dense": lambda make, **options: dense(make, 1100, **options),
    "padded": lambda make, **options: dense(make, 1100, batch=3, padding=([0, 300, 0], [900, 1100, 0]), **options),
    "packed": lambda make, **options: packed(
        make, [0, 900, 900, 1000, 2000], [0, 1100, 1800, 1800, 2900], 3, **options
    ),
}


@on_targets(SPEC, choose=kernel_targets)
@pytest.mark.parametrize("sizes", HEAD_SIZES[:5], ids=str)
@pytest.mark.parametrize("name", LONG_ITEMS)
def test_many_long_items_of_several_heads(target, sizes, name):
    arguments = LONG_ITEMS[name](target.maker(), heads=(32, 8), sizes=sizes, causal=True)
    check(SPEC, target, arguments)
    assert_graph_follows(SPEC, repeatable(SPEC, target, arguments), v=arguments["v"].flip(-1))


@pytest.mark.sanitize
@on_targets(SPEC, choose=kernel_targets)
def test_long_items_with_few_queries_repeat(target):
    arguments = packed(target.maker(), [0, 70, 70, 80], [0, 2100, 2200, 2200], heads=(32, 16), sizes=(64, 64))
    assert_same_bits(*(evaluate(SPEC, SPEC.function, repeatable(SPEC, target, arguments)) for _ in range(2)))


@on_targets(SPEC, choose=kernel_targets)
def test_thousands_of_packed_sequences(target):
    bounds = [0, *itertools.accumulate(index % 4 for index in range(2500))]
    check(SPEC, target, packed(target.maker(), bounds, sizes=(64, 64), causal=True))


@on_targets(SPEC, choose=kernel_targets)
@pytest.mark.parametrize("sizes", [(64, 64), (256, 256)], ids=str)
def test_memory_follows_tokens_and_not_sequences(target, sizes):
    def peak_bytes(lengths):
        arguments = packed(target.maker(), [0, *itertools.accumulate(lengths)], heads=(8, 8), sizes=sizes, causal=True)
        leaves = [arguments[name].requires_grad_() for name in "qkv"]
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        out, _ = SPEC.function(**arguments, backend=target.backend)
        torch.autograd.grad(out, leaves, out)
        return torch.cuda.max_memory_allocated() - before

    most = 1.5 * peak_bytes([2048] * 8)
    assert peak_bytes([2048] * 7 + [1] * 2048) < most and peak_bytes([2048] * 8 + [0] * 2048) < most


@on_targets(SPEC, choose=kernel_targets)
def test_deterministic_algorithms_order_the_backward(target):
    arguments = dense(target.maker(), 2000, backend=target.backend)
    expected = evaluate(SPEC, SPEC.function, arguments | {"deterministic": True})
    torch.use_deterministic_algorithms(True)
    try:
        assert_same_bits(evaluate(SPEC, SPEC.function, arguments), expected)
    finally:
        torch.use_deterministic_algorithms(False)


@on_targets(MLA_SPEC, choose=kernel_targets)
def test_mla_copies_none_of_its_inputs(target):
    arguments = as_mla(dense)(target.maker(), 2048, 2048, 1, (16, 16)) | {"backend": target.backend, "causal": True}
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out, _ = MLA_SPEC.function(**arguments)
    assert torch.cuda.max_memory_allocated() - before < 1.1 * out.nbytes


MEMORY_PROGRAM = """
import resource, torch, torchweld
q = torch.randn(1, 16384, 1, 8, requires_grad=True)
torchweld.attention(q[:, :9], q[:, :9], q[:, :9]).sum().backward()
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
torchweld.attention(q, q, q, causal=True).sum().backward()
print((resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) // 1024)
"""


@on_targets(SPEC, choose=kernel_targets)
@pytest.mark.parametrize("blends", [False, True])
def test_a_part_accumulates_into_a_slice_of_the_sums(target, blends):
    make = target.maker()
    sums, part = make.normal(2, 90, 3, 64, dtype=torch.float32), make.normal(2, 70, 3, 64)
    shares = make.uniform(2, 70, 3, dtype=torch.float32) if blends else None
    expected = sums.clone()
    expected[:, 10:80] += shares[..., None] * (part - sums[:, 10:80]) if blends else part
    torch.ops.torchweld._accumulate_(sums[:, 10:80], part, shares)
    torch.testing.assert_close(sums, expected)


def test_the_portable_backend_holds_no_square_matrix():
    """One such matrix would take 1024 MiB."""
    assert int(subprocess.check_output([sys.executable, "-c", MEMORY_PROGRAM])) < 200


def test_a_long_neighborhood_is_cheap():
    """All 2^17 queries against all keys would take minutes."""
    arguments = neighborhood(Maker(), 2**17, 5, batch=1, heads=(1, 1), sizes=(8, 8))
    tail = map_tensors(lambda tensor: tensor[:, -50:], arguments)
    torch.testing.assert_close(
        NEIGHBORHOOD_SPEC.function(**arguments)[:, -40:], NEIGHBORHOOD_SPEC.reference(**tail)[:, -40:]
    )
