"""The accuracy rule. The truth is the reference in float64 on the same rounded inputs, and each tensor must pass both:

1. max|x - truth| <= 2 max|eager - truth| + floor, where eager is the reference in the inputs' dtype;
2. rms(x - truth) / rms(truth) is under a limit, since rule 1 passes whatever eager also gets wrong.
"""

import torch

from tests.support.running import evaluate, in_float64

# Limits of rule 2 in bfloat16, float16 and float32.
POINTWISE = (0.004, 0.0005, 1e-5)
MATRIX_OUTPUT = (0.005, 0.001, 1e-5)
MATRIX_GRADIENT = (0.008, 0.002, 2e-5)
GATE_GRADIENT = (0.02, 0.005, 2e-4)
LOGARITHM = (0.001, 0.0002, 1e-5)


def rms(tensor):
    return tensor.square().mean().sqrt().item()


def assert_accurate(name, actual, truth, eager, dtype, limits, cancels=False, least=0.0):
    """With `cancels`, the truth is near zero by cancellation, and errors count against the upstream gradient's 1.

    They count against at least `least` in any case.
    """
    assert actual.shape == truth.shape, f"{name} has shape {actual.shape}, not {truth.shape}"
    stored = torch.finfo(actual.dtype)
    actual, eager, finite = actual.double(), eager.double(), truth.isfinite()
    assert torch.equal(actual[~finite], truth[~finite]), f"{name} differs where the truth is infinite"
    if not finite.any():
        return
    actual, truth, eager = actual[finite], truth[finite], eager[finite]
    assert actual.isfinite().all(), f"{name} is not finite"

    cancels = cancels or (name.startswith("d") and truth.abs().max().item() < 1e-13)
    peak, size = (max(float(cancels), least, value) for value in (truth.abs().max().item(), rms(truth)))
    spacing = stored.tiny * stored.eps  # of subnormal numbers: no result of this dtype can do better
    error = actual - truth
    if dtype == torch.float64:
        assert rms(error) <= 1e-10 * size + 1e-24, f"{name} is off by {rms(error):.2e} in {size:.2e}"
        return
    floor = torch.finfo(dtype).eps * peak * (16 if dtype == torch.float32 else 1) + spacing
    allowed = 2 * (eager - truth).abs().nan_to_num(nan=torch.inf).max().item() + floor
    assert error.abs().max().item() <= allowed, f"{name} is off by up to {error.abs().max():.2e}, not {allowed:.2e}"
    limit = limits[[torch.bfloat16, torch.float16, torch.float32].index(dtype)]
    assert rms(error) <= limit * size + spacing, f"{name} has relative error {rms(error) / size:.2e}, over {limit}"


def check(spec, target, arguments, *, cancels=(), reference_options=None, **how):
    """Holds a call's results and gradients to the rule, and returns them by name. `how` goes to `evaluate`."""
    actual = evaluate(spec, spec.function, arguments | {"backend": target.backend}, **how)
    arguments = arguments | (reference_options or {})
    how = {**how, "upstream": actual.upstream, "arrange_upstream": None}
    widened = in_float64(arguments)
    truth, eager = (evaluate(spec, spec.reference, given, **how) for given in (widened, arguments))
    assert actual.keys() == truth.keys()
    failures = []
    for name, tensor in actual.items():
        assert tensor.dtype == eager[name].dtype, f"{name} is {tensor.dtype}, not {eager[name].dtype}"
        least = actual.upstream["out"].double().norm().item() / 10 if name in spec.scalar_sums else 0.0
        try:
            assert_accurate(
                name, tensor, truth[name], eager[name], target.dtype, spec.limits[name], name in cancels, least
            )
        except AssertionError as failure:
            failures.append(str(failure).splitlines()[0])
    assert not failures, "; ".join(failures)
    return actual
