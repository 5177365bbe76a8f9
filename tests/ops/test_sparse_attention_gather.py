"""The gather kernels. The registry's typical call does not reach them, so the contract's tests of it run again here."""

import dataclasses
import subprocess
import sys
from functools import partial

import pytest
import torch

import torchweld
from tests.contract import test_devices as devices
from tests.contract import test_values as values
from tests.registry import sparse_attention
from tests.registry.sparse_attention import latent
from tests.support.accuracy import check
from tests.support.layouts import LAYOUTS
from tests.support.running import assert_same_bits, evaluate, map_tensors, repeatable
from tests.support.spec import Maker, hopper_targets, on_targets

SPEC = dataclasses.replace(
    sparse_attention.SPEC,
    typical=partial(latent, heads=6, keys=150, slots=100, sink=0.0),
    # The other batch entries are zeros, which are distinct indices only in a list of one slot.
    huge={"past-2^32": (2**15 + 2, lambda make, batch: latent(make, 4, 64, batch=batch, keys=8, slots=1, empty=0.0))},
)


on_hopper = on_targets(SPEC, choose=hopper_targets)
on_hopper_in_every_dtype = on_targets(SPEC, every_dtype=True, choose=hopper_targets)

CONTRACT = {
    "each-result-alone": values.test_each_result_alone,
    "inputs-are-left-alone": values.test_inputs_are_left_alone,
    "bit-for-bit": partial(values.test_results_repeat_bit_for_bit, repeats=3),
    "side-streams": devices.test_side_streams,
    "graph": devices.test_a_graph_replays_with_new_contents,
    **{name: partial(values.test_any_strides, layout=name) for name in LAYOUTS},
}


@on_hopper
@pytest.mark.parametrize("name", CONTRACT)
def test_contract(target, name):
    CONTRACT[name](SPEC, target)


@on_hopper_in_every_dtype
def test_small_and_large_numbers(target):
    for scale in (1e-3, 30.0):
        values.test_small_and_large_inputs(SPEC, target, scale)
    values.test_small_gradients_survive_a_loss_scale(SPEC, target)


@pytest.mark.full
@pytest.mark.xdist_group("huge")
@on_hopper
def test_a_huge_batch(target):
    devices.test_the_last_of_a_huge_batch_equals_a_small_call(SPEC, target, "past-2^32")


@on_hopper
@pytest.mark.parametrize("size", [512, 576])
def test_unlisted_rows_and_keyless_queries_may_hold_nan(target, size):
    arguments = repeatable(SPEC, target, latent(target.maker(), 8, size=size))
    unlisted, indices = target.maker().indices([0, 40, 299]), arguments["indices"]
    indices.masked_fill_(torch.isin(indices, unlisted), -1)[:, 5] = -1
    expected = evaluate(SPEC, SPEC.function, arguments)
    arguments["q"][:, 5] = arguments["kv"][:, unlisted] = torch.nan
    assert_same_bits(evaluate(SPEC, SPEC.function, arguments), expected)
    atomic = evaluate(SPEC, SPEC.function, arguments | {"deterministic": False})
    torch.testing.assert_close(atomic["dkv"], expected["dkv"], rtol=0.01, atol=1e-4)
    assert not atomic["dkv"][:, unlisted].any() and not atomic["out"][:, 5].any()


@on_hopper
def test_the_order_and_dtype_of_the_indices_change_no_bit(target):
    arguments = repeatable(SPEC, target, latent(target.maker(), 8))
    changed = arguments | {"indices": arguments["indices"].flip(2).long()}
    assert_same_bits(*(evaluate(SPEC, SPEC.function, given) for given in (changed, arguments)))


@on_hopper
def test_keys_that_span_several_bitmaps(target):
    arguments = repeatable(SPEC, target, latent(target.maker(), 4, batch=1))
    expected, step = evaluate(SPEC, SPEC.function, arguments), 901
    spread = arguments["kv"].new_full((1, 300 * step, 1, 576), torch.nan)
    spread[:, ::step] = arguments["kv"]
    actual = evaluate(
        SPEC, SPEC.function, arguments | {"kv": spread, "indices": (arguments["indices"] * step).clamp(min=-1)}
    )
    assert_same_bits(actual | {"dkv": actual["dkv"][:, ::step]}, expected)


@on_hopper
def test_lists_that_are_entered_in_the_middle(target):
    """It takes many keys, and more queries than blocks."""
    arguments = latent(target.maker(), 400, heads=2, batch=1, keys=10300, slots=300) | {"backend": target.backend}
    atomic, ordered = (evaluate(SPEC, SPEC.function, arguments | {"deterministic": flag}) for flag in (False, True))
    torch.testing.assert_close(atomic, ordered, rtol=0.01, atol=1e-4)


@on_hopper
def test_deterministic_strips_cross_batch_entries(target):
    """The terms of 227 such lists fill a strip."""
    arguments = latent(target.maker(), 170, heads=2, keys=2100, slots=2048, empty=0.1, deterministic=True)
    check(SPEC, target, arguments)


@pytest.mark.sanitize
@on_hopper
def test_deterministic_sums_over_more_keys_than_blocks(target):
    """A block then takes ten keys, of which each may have no term, one or several."""
    arguments = latent(target.maker(), 170, heads=2, keys=40001, slots=200) | {"backend": target.backend}
    atomic, ordered = (evaluate(SPEC, SPEC.function, arguments | {"deterministic": flag}) for flag in (False, True))
    torch.testing.assert_close(atomic, ordered, rtol=0.01, atol=1e-4)


BAD_INDEX_PROGRAM = """
import sys, torch, torchweld
q = torch.ones(1, 2, 4, 576, dtype=torch.bfloat16, device="cuda")
indices = torch.tensor([[[0, 1, -1], [0, -1, int(sys.argv[1])]]], device="cuda")
torchweld.sparse_attention(q, q[:, :, :1], indices, scale=1.0, head_dim_v=512, backend="sm90")
torch.cuda.synchronize()
"""


@on_hopper
@pytest.mark.parametrize("index", [2, 2**32 + 1, 0], ids=["past-the-keys", "wrapping", "repeated"])
def test_bad_index(target, index):
    result = subprocess.run([sys.executable, "-c", BAD_INDEX_PROGRAM, str(index)], capture_output=True, text=True)
    assert result.returncode != 0
    assert any("indices" in line and "Assertion" in line for line in result.stderr.splitlines())


@pytest.mark.parametrize(
    ("options", "capability", "backend"),
    [
        ({}, (9, 0), "sm90"),
        ({"size": 512, "head_dim_v": None}, (9, 0), "sm90"),
        ({}, (8, 0), "aten"),
        ({"head_dim_v": None}, (9, 0), "aten"),
        ({"size": 544}, (9, 0), "aten"),
        ({"has_values": True}, (9, 0), "aten"),
    ],
    ids=str,
)
def test_routing(options, capability, backend):
    arguments = map_tensors(lambda tensor: tensor.to("meta"), latent(Maker(dtype=torch.bfloat16), 3, **options))
    assert torchweld.select_backend("sparse_attention", **arguments, capability=capability).name == backend
