"""The accuracy rule. The truth is the reference in float64 on the same rounded inputs, and each tensor must pass both:

1. max|x - truth| <= 2 max|eager - truth| + one rounding, where eager is the reference in the inputs' dtype;
2. rms(x - truth) / rms(truth) is under a limit, since rule 1 passes whatever eager also gets wrong.

A sum whose terms cancel carries their rounding errors, however small it is itself. So an error also passes if its norm
(the maximum for rule 1, the Euclidean for rule 2) is within a few roundings of the sum of the terms' magnitudes. They
are summed in quadrature, as independent errors add: a plain sum would excuse almost any error in a long sum.
"""

from functools import cache, partial

import torch

from tests.support.running import evaluate, in_float64, map_tensors

# Limits of rule 2 in bfloat16, float16 and float32.
POINTWISE = (0.004, 0.0005, 1e-5)
MATRIX_OUTPUT = (0.005, 0.001, 1e-5)
MATRIX_GRADIENT = (0.008, 0.002, 2e-5)
GATE_GRADIENT = (0.02, 0.005, 2e-4)
LOGARITHM = (0.001, 0.0002, 1e-5)

MOST_ELEMENTS_ON_THE_CPU = 2**21


def rms(tensor):
    return tensor.square().mean().sqrt().item()


def distinct_count(tensor):
    """Copies of one sum, as from an expert that a token chose twice, share one error and must count once."""
    return tensor.float().unique().numel()


def assert_accurate(name, actual, truth, eager, dtype, limits, term_norm=lambda: 0.0, term_roundings=3):
    """`term_norm` gives the largest norm of any element's terms. It is slow, and is called only if it can matter."""
    assert actual.shape == truth.shape, f"{name} has shape {actual.shape}, not {truth.shape}"
    stored = torch.finfo(actual.dtype)
    actual, eager, finite = actual.double(), eager.double(), truth.isfinite()
    if not truth.numel():
        return
    is_infinite_alike, is_finite = ((actual == truth) | finite).all(), (actual.isfinite() | ~finite).all()
    actual, truth, eager = (x.where(finite, 0) for x in (actual, truth, eager))
    error, eager_error, count = actual - truth, (eager - truth).abs().nan_to_num(nan=torch.inf), finite.sum()
    sizes = [(x.square().sum() / count.clamp(min=1)).sqrt() for x in (truth, error)]
    peaks = [x.abs().max() for x in (truth, error, eager_error)]
    # One read serves them all, because each wait is slow on a GPU that many test processes share.
    figures = torch.stack([x.double() for x in (is_infinite_alike, is_finite, *sizes, *peaks)]).tolist()
    is_infinite_alike, is_finite, size, rms_error, peak, largest, eager_largest = figures
    assert is_infinite_alike, f"{name} differs where the truth is infinite"
    assert is_finite, f"{name} is not finite"

    if name.startswith("d") and peak < 1e-13:
        # A gradient that is zero throughout has no relative error. The upstream gradient's size is 1.
        peak = size = 1.0
    if dtype == torch.float64:
        assert rms_error <= 1e-10 * size + 1e-24, f"{name} is off by {rms_error:.2e} in {size:.2e}"
        return

    # No result can do better than the spacing of its subnormal numbers, and kernels flush those of float32 to zero.
    spacing = max(stored.tiny * stored.eps, torch.finfo(torch.float32).tiny)
    rounding = torch.finfo(dtype).eps * (16 if dtype == torch.float32 else 1)

    def within_terms(norm):
        return norm <= term_roundings * rounding * term_norm()

    allowed = 2 * eager_largest + rounding * peak + spacing
    assert largest <= allowed or within_terms(largest), f"{name} is off by up to {largest:.2e}, not {allowed:.2e}"
    limit = limits[[torch.bfloat16, torch.float16, torch.float32].index(dtype)]
    assert rms_error <= limit * size + spacing or within_terms(rms_error * distinct_count(truth[finite]) ** 0.5), (
        f"{name} is off by {rms_error:.2e} in {size:.2e}, over the limit of {limit}"
    )


class Oracle:
    """The reference's results for one call, in float64 and in the call's own dtype."""

    def __init__(self, spec, arguments, actual, how):
        # The many small launches of a reference are slow on a GPU that many test processes share.
        tensors = [x for x in (*arguments.values(), *actual.values()) if torch.is_tensor(x)]
        is_small = sum(x.numel() for x in tensors) <= MOST_ELEMENTS_ON_THE_CPU
        self.place = partial(map_tensors, torch.Tensor.cpu) if is_small else dict
        self.spec, self.upstream, arguments = spec, self.place(actual.upstream), self.place(arguments)
        self.widened, self.term_norm = in_float64(arguments), cache(self._term_norm)
        how = {**how, "upstream": self.upstream, "arrange_upstream": None}
        self.truth, self.eager = (evaluate(spec, spec.reference, given, **how) for given in (self.widened, arguments))

    def _term_norm(self, name, is_vendor_float32):
        terms_of = {**self.spec.terms, **(self.spec.vendor_terms if is_vendor_float32 else {})}
        if name not in terms_of:
            return 0.0
        unused = {result: torch.zeros_like(self.truth[result]) for result in self.spec.result_names(self.widened)}
        terms = terms_of[name](self.widened, unused | in_float64(self.upstream))
        return terms.reshape(self.truth[name].numel(), -1).norm(dim=1).max().item()

    def objections(self, target, actual):
        """Gives a line for each tensor that breaks the rule."""
        assert actual.keys() == self.truth.keys()
        # Only matrix products round their terms to 16 bits. The other ops form them in float32.
        roundings = 3 if self.spec.is_matrix_op or target.dtype == torch.float32 else 1
        is_vendor_float32 = (target.backend, target.dtype) == ("vendor", torch.float32)
        for name, tensor in self.place(actual).items():
            truth, eager = self.truth[name], self.eager[name]
            assert tensor.dtype == eager.dtype, f"{name} is {tensor.dtype}, not {eager.dtype}"
            if not tensor.is_floating_point():  # indices, which may come in any order along the last axis
                if not torch.equal(tensor.sort().values, truth.sort().values):
                    yield f"{name} differ"
                continue
            limits, term_norm = self.spec.limits[name], partial(self.term_norm, name, is_vendor_float32)
            try:
                assert_accurate(name, tensor, truth, eager, target.dtype, limits, term_norm, roundings)
            except AssertionError as failure:
                yield str(failure).splitlines()[0]


def check(spec, target, arguments, *, reference_options=None, **how):
    """Holds a call's results and gradients to the rule, and returns them by name. `how` goes to `evaluate`."""
    spec.skip_unless_taken(target, arguments)
    actual = evaluate(spec, spec.function, arguments | {"backend": target.backend}, **how)
    objections = list(Oracle(spec, arguments | (reference_options or {}), actual, how).objections(target, actual))
    assert not objections, "; ".join(objections)
    return actual
