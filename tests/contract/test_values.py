"""Results and gradients against the reference."""

import pytest
import torch

from tests.registry import SPECS, each_named, each_op_and_target
from tests.support.accuracy import check
from tests.support.layouts import LAYOUTS
from tests.support.running import (
    assert_same_bits,
    differentiable_names,
    evaluate,
    map_tensors,
    repeatable,
    tensor_names,
)
from tests.support.spec import Maker, kernel_targets, main_targets


@each_named("samples", every_dtype=True)
def test_sample(spec, target, name):
    check(spec, target, spec.sample(name, target))


@pytest.mark.sanitize
@each_named("samples", choose=kernel_targets)
def test_sample_is_finite(spec, target, name):
    """No reference runs here, so that compute-sanitizer spends its time on our kernels."""
    evaluation = evaluate(spec, spec.function, spec.sample(name, target) | {"backend": target.backend})
    assert not any(tensor.cpu().isnan().any() for tensor in evaluation.values())


@pytest.mark.sanitize
@each_op_and_target(choose=kernel_targets)
def test_misaligned_call_is_finite(spec, target):
    arguments = map_tensors(LAYOUTS["off_by_one"], spec.typical(target.maker(), 70))
    evaluation = evaluate(spec, spec.function, arguments | {"backend": target.backend})
    assert not any(tensor.cpu().isnan().any() for tensor in evaluation.values())


@each_op_and_target(every_dtype=True)
@pytest.mark.parametrize("scale", [1e-3, 30.0])
def test_small_and_large_inputs(spec, target, scale):
    check(spec, target, spec.typical(target.maker(scale=scale), 70))


@pytest.mark.parametrize("spec", [spec for spec in SPECS if spec.terms], ids=str)
def test_terms_add_up_to_their_tensor(spec):
    for name, terms in {**spec.terms, **spec.vendor_terms}.items():
        calls = (sample(Maker(dtype=torch.float64)) for sample in (spec.tiny, *spec.samples.values()))
        evaluations = ((arguments, evaluate(spec, spec.reference, arguments)) for arguments in calls)
        arguments, truth = next((arguments, truth) for arguments, truth in evaluations if name in truth)
        total = terms(arguments, truth.upstream).reshape(*truth[name].shape, -1).sum(-1)
        torch.testing.assert_close(total, truth[name])


@each_op_and_target()
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_strides(spec, target, layout):
    arrange, arguments = LAYOUTS[layout], spec.typical(target.maker(), 70)
    for name in tensor_names(arguments):
        check(spec, target, arguments | {name: arrange(arguments[name])})
    check(spec, target, arguments, arrange_upstream=arrange)


@each_op_and_target()
def test_each_gradient_alone(spec, target):
    arguments = spec.typical(target.maker(), 70)
    for wanted in [[], *([name] for name in differentiable_names(spec, arguments))]:
        check(spec, target, arguments, wanted=wanted)


@each_op_and_target()
def test_each_result_alone(spec, target):
    arguments = spec.typical(target.maker(), 70)
    for name in spec.result_names(arguments):
        check(spec, target, arguments, used=[name])


@each_op_and_target(every_dtype=True, where=lambda spec, target: target.dtype == torch.float16)
def test_small_gradients_survive_a_loss_scale(spec, target):
    check(spec, target, spec.typical(target.maker(), 70), arrange_upstream=lambda x: (x.float() * 1e-7 * 65536).to(x))


@each_op_and_target()
def test_inputs_are_left_alone(spec, target):
    arguments = spec.typical(target.maker(), 70) | {"backend": target.backend}
    upstream = evaluate(spec, spec.function, map_tensors(torch.clone, arguments)).upstream
    before = map_tensors(torch.clone, arguments), map_tensors(torch.clone, upstream)
    evaluate(spec, spec.function, arguments, upstream=upstream)
    assert_same_bits(arguments, before[0])
    assert_same_bits(upstream, before[1])


@each_named("samples", choose=main_targets)
def test_fresh_memory_may_hold_anything(spec, target, name):
    """Deterministic mode fills every new tensor, workspaces included, with NaN."""
    arguments = repeatable(spec, target, spec.sample(name, target))
    expected = evaluate(spec, spec.function, arguments)
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        actual = evaluate(spec, spec.function, arguments)
    finally:
        torch.use_deterministic_algorithms(False)
    for result, tensor in expected.items():
        torch.testing.assert_close(actual[result], tensor)


@each_op_and_target()
@pytest.mark.parametrize("repeats", [3, pytest.param(100, marks=pytest.mark.full)])
def test_results_repeat_bit_for_bit(spec, target, repeats):
    arguments = repeatable(spec, target, spec.typical(target.maker(), 150 if target.backend == "aten" else 1500))
    first = evaluate(spec, spec.function, arguments)
    for _ in range(repeats):
        assert_same_bits(evaluate(spec, spec.function, arguments, upstream=first.upstream), first)
