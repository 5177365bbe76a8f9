"""The delta rule with a gate for each key channel, and with the gate's activation."""

import dataclasses
from functools import partial

import pytest
import torch

import torchweld
from tests.contract import test_autograd, test_compile, test_values
from tests.registry.gated_delta_rule import CHANNEL_SAMPLES, SPEC, STATELESS, call, channel_call
from tests.support.accuracy import check, rms
from tests.support.running import assert_same_bits, evaluate, in_float64
from tests.support.spec import Maker, on_targets

CHANNEL_SPEC = dataclasses.replace(
    SPEC,
    typical=partial(channel_call, batch=2, heads=(2, 4), qk_l2norm=True, activated=True, gate_lower_bound=-5.0),
    tiny=partial(SPEC.tiny, channels=True),
)


@pytest.mark.parametrize(
    "test",
    [
        test_values.test_any_strides,
        test_values.test_inputs_are_left_alone,
        test_compile.test_opcheck,
        test_compile.test_one_full_graph_serves_every_length,
    ],
    ids=lambda test: test.__name__,
)
@on_targets(SPEC)
def test_channel_gates_keep_the_contract(test, target):
    torch.compiler.reset()
    layout = ["off_by_one"] if test is test_values.test_any_strides else []
    test(CHANNEL_SPEC, target, *layout)


def test_channel_gates_pass_gradcheck_and_their_terms_add_up():
    test_autograd.test_gradcheck(CHANNEL_SPEC)
    test_values.test_terms_add_up_to_their_tensor(CHANNEL_SPEC)


@pytest.mark.parametrize("name", ["mixed-packed", "activated", "bounded"])
def test_the_chunked_reference_takes_channel_gates(name):
    arguments = CHANNEL_SAMPLES[name](Maker(dtype=torch.float64))
    returned = [function(**arguments) for function in (torchweld.reference.chunked_gated_delta_rule, SPEC.reference)]
    torch.testing.assert_close(*returned, rtol=1e-10, atol=1e-12)


def test_a_channel_gate_decays_its_own_row_of_the_state():
    arguments = channel_call(Maker(), 70, beta=0.0)
    expected = arguments["g"].sum(1).exp()[..., None] * arguments["initial_state"]
    for function in (SPEC.function, SPEC.reference):
        torch.testing.assert_close(function(**arguments)[1], expected)


@on_targets(SPEC, every_dtype=True)
def test_each_channel_has_an_accurate_gradient_however_severe_its_gate(target):
    """A limit on the whole of dg would let the mild channels hide the severe ones."""
    arguments = channel_call(target.maker(), 130, g=(-1.0, -0.5))
    arguments["g"] *= torch.logspace(-3, 1.4, 24, device=target.device)
    arguments["g"][:, [0, 17, 63, 64], :, ::3] = -torch.inf
    actual = evaluate(SPEC, SPEC.function, arguments | {"backend": target.backend})
    truth = evaluate(SPEC, SPEC.reference, in_float64(arguments), upstream=actual.upstream)
    assert not actual["dg"][arguments["g"].isneginf()].any()
    limit = 1e-5 if target.backend == "aten" else SPEC.limits["dg"][target.dtype == torch.float16]
    for ours, exact in zip(actual["dg"].unbind(3), truth["dg"].unbind(3), strict=True):
        assert rms(ours - exact) < limit * rms(exact)


def test_channel_gates_have_kernels_for_keys_up_to_128():
    def select(key_size):
        arguments = call(Maker(dtype=torch.bfloat16), 70, sizes=(key_size, 16), channels=True, activated=True)
        return torchweld.select_backend(SPEC.name, **arguments, capability=(9, 0))

    assert select(128).name == "sm90"
    assert select(136).name == "aten" and "key head sizes up to 128, not 136" in select(136).rejected["sm90"]


@pytest.mark.parametrize("channels", [False, True])
@pytest.mark.parametrize("bound", [None, -5.0])
def test_the_activation_follows_its_formula(channels, bound):
    arguments = call(Maker(), 9, sizes=(4, 3), g=(-9.0, 9.0), channels=channels, activated=True)
    actual = SPEC.function(**arguments, gate_lower_bound=bound)
    x, rate = arguments["g"] + arguments.pop("gate_bias"), arguments.pop("a_log").exp().view(-1, *[1] * channels)
    g = -rate * x.exp().log1p() if bound is None else bound / (1 + (-rate * x).exp())
    torch.testing.assert_close(actual, SPEC.function(**arguments | {"g": g}))


@on_targets(SPEC)
@pytest.mark.parametrize("channels", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_the_bias_is_optional_and_the_raw_gate_may_be_16_bit(target, dtype, channels):
    target = dataclasses.replace(target, dtype=dtype)
    arguments = call(target.maker(), 90, bounds=[0, 70, 90], channels=channels, activated=True, **STATELESS)
    check(SPEC, target, arguments | {"g": arguments["g"].to(dtype), "gate_bias": None})


@on_targets(SPEC)
@pytest.mark.parametrize("bound", [None, -5.0])
@pytest.mark.parametrize("channels", [False, True])
def test_saturated_gates_and_spare_rows_leave_the_parameters_gradients_finite(target, bound, channels):
    arguments = call(target.maker(), 80, bounds=[0, 70], channels=channels, activated=True, gate_lower_bound=bound)
    arguments["backend"] = target.backend

    def step(large, spare):
        g = arguments["g"].clone()
        g[:, 9], g[:, 30], g[:, 70:] = large, -large, spare
        return evaluate(SPEC, SPEC.function, arguments | {"g": g})

    actual = step(torch.inf, torch.nan)
    assert all(tensor.isfinite().all() for tensor in actual.values())
    assert_same_bits(actual, step(1e4, 0.0))
