import dataclasses

import pytest
import torch

import torchweld
from tests.registry.gated_delta_rule import SPEC, call, with_resets
from tests.support.accuracy import check, rms
from tests.support.running import assert_same_bits, evaluate, map_tensors
from tests.support.spec import Maker, kernel_targets, on_targets

PER_TOKEN = ("q", "k", "v", "g", "beta")
chunked_reference = torchweld.reference.chunked_gated_delta_rule


def tokens(arguments, part):
    return arguments | {name: arguments[name][:, part] for name in PER_TOKEN}


@pytest.mark.parametrize("name", ["length-1", "length-65", "normalized", "plain", "resets", "no-tokens"])
def test_the_chunked_reference_is_the_recurrence(name):
    arguments = SPEC.samples[name](Maker(dtype=torch.float64))
    returned = [function(**arguments) for function in (chunked_reference, SPEC.reference)]
    torch.testing.assert_close(*returned, rtol=1e-10, atol=1e-12)


@on_targets(SPEC)
def test_a_second_call_continues_the_first(target):
    arguments = call(target.maker(), 150, backend=target.backend)
    whole = SPEC.function(**arguments)
    first, state = SPEC.function(**tokens(arguments, slice(128)))
    second, state = SPEC.function(**tokens(arguments, slice(128, None)) | {"initial_state": state})
    assert torch.equal(torch.cat([first, second], 1), whole[0])
    assert torch.equal(state, whole[1])


@on_targets(SPEC)
def test_a_reset_forgets_the_past_and_has_no_gradient(target):
    arguments = with_resets(target.maker())
    results = evaluate(SPEC, SPEC.function, arguments | {"backend": target.backend})
    assert not results["dg"][arguments["g"].isneginf()].any()
    assert not results["dinitial_state"].any()
    truth, _ = SPEC.reference(**map_tensors(torch.Tensor.double, tokens(arguments, slice(17, None))))
    assert rms(results["out"][:, 17:] - truth) < 0.005 * rms(truth)


@on_targets(SPEC)
def test_gates_may_be_16_bit_or_float32(target):
    target = dataclasses.replace(target, dtype=torch.bfloat16)
    arguments = call(target.maker(), 70)
    check(SPEC, target, arguments | {"g": arguments["g"].bfloat16(), "beta": arguments["beta"].float()})


@on_targets(SPEC)
def test_other_head_sizes(target):
    arguments = call(target.maker(), 70, sizes=(24, 40))
    if target.backend == "aten":
        check(SPEC, target, arguments)
    else:
        with pytest.raises(ValueError, match="head sizes 128/128, not 24/40"):
            SPEC.function(**arguments, backend=target.backend)


@on_targets(SPEC, choose=kernel_targets)
def test_a_sequence_does_not_depend_on_its_batch(target):
    """The large batch also takes the other launch shape."""
    batch = call(target.maker(), 200, batch=20, heads=(2, 4), qk_l2norm=True, backend=target.backend)
    together = evaluate(SPEC, SPEC.function, batch)

    def last(tensors):
        return map_tensors(lambda tensor: tensor[-1:], tensors)

    assert_same_bits(evaluate(SPEC, SPEC.function, last(batch), upstream=last(together.upstream)), last(together))


@on_targets(SPEC, every_dtype=True, choose=kernel_targets)
@pytest.mark.parametrize("g", [(-1e-5, 0.0), (-0.1, 0.0)], ids=["long-memory", "short-memory"])
def test_error_does_not_grow_with_length(target, g):
    arguments = call(target.maker(), 32768, heads=(1, 1), g=g, qk_l2norm=True)
    actual = evaluate(SPEC, SPEC.function, arguments | {"backend": target.backend})
    truth = evaluate(SPEC, chunked_reference, map_tensors(torch.Tensor.double, arguments), upstream=actual.upstream)
    for name, tensor in actual.items():
        limit = SPEC.limits[name][target.dtype == torch.float16]
        assert rms(tensor - truth[name]) < limit * rms(truth[name]), name
