"""The accuracy rule. The truth is the reference in float64 on the same rounded inputs, and each tensor must pass both:

1. max|x - truth| <= 2 max|eager - truth| + one rounding, where eager is the reference in the inputs' dtype;
2. rms(x - truth) / rms(truth) is under a limit, since rule 1 passes whatever eager also gets wrong.

A sum whose terms cancel carries their rounding errors, however small it is itself. So an error also passes if its norm
(the maximum for rule 1, the Euclidean for rule 2) is within a few roundings of the sum of the terms' magnitudes. They
are summed in quadrature, as independent errors add: a plain sum would excuse almost any error in a long sum.

Every gradient is such a sum, with a term for each element of the upstream gradient. In quadrature those add up to its
typical size: its RMS when the upstream elements get random signs. Rule 2 may measure against that, which differs from
rms(truth) only where a few sums happen to be small. An op's registry entry gives the terms that cancel for any signs.
In a call of a few rows, rule 2 may measure against those too.
"""

from functools import cached_property

import torch

from tests.support.running import evaluate, in_float64, map_tensors
from tests.support.transfers import fetched

# Limits of rule 2 in bfloat16, float16 and float32.
POINTWISE = (0.004, 0.0005, 1e-5)
MATRIX_OUTPUT = (0.005, 0.001, 1e-5)
MATRIX_GRADIENT = (0.008, 0.002, 2e-5)
GATE_GRADIENT = (0.02, 0.005, 2e-4)
LOGARITHM = (0.001, 0.0002, 1e-5)

FEW_ROWS = 16
MOST_ELEMENTS_ON_THE_CPU = 2**21


def rms(tensor):
    return tensor.square().mean().sqrt().item()


def distinct_count(tensor):
    """Copies of one sum, as from an expert that a token chose twice, share one error and must count once."""
    return tensor.float().unique().numel()


def assert_accurate(name, actual, truth, eager, dtype, limits, terms=None, term_roundings=3):
    """`terms` is slow, and is asked only if it can matter."""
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
        return terms is not None and any(norm <= term_roundings * rounding * x for x in terms.largest_norms())

    allowed = 2 * eager_largest + rounding * peak + spacing
    assert largest <= allowed or within_terms(largest), f"{name} is off by up to {largest:.2e}, not {allowed:.2e}"
    limit = limits[[torch.bfloat16, torch.float16, torch.float32].index(dtype)]
    assert (
        rms_error <= limit * size + spacing
        or within_terms(rms_error * distinct_count(truth[finite]) ** 0.5)
        or (terms is not None and any(rms_error <= limit * rms(norms[finite]) for norms in terms.sizes()))
    ), f"{name} is off by {rms_error:.2e} in {size:.2e}, over the limit of {limit}"


class Terms:
    """Those of one gradient or result. `explicit` is the registry's function for them, if it has one."""

    def __init__(self, oracle, name, explicit):
        self.oracle, self.name, self.explicit = oracle, name, explicit

    @cached_property
    def typical(self):
        squares = [gradients[self.name].square() for gradients in self.oracle.with_random_signs]
        return torch.stack(squares).mean(0).sqrt().nan_to_num(0, 0)

    def largest_norms(self):
        """The largest norm of any element's terms, for each way to split it. The cheaper comes first."""
        if self.explicit:
            yield self.explicit_norms.max().item()
        yield self.typical.max().item()

    def sizes(self):
        """A row's elements can all share the rounding of a few sums, so that only many rows average it out."""
        if self.explicit and all(x.shape[:-1].numel() <= FEW_ROWS for x in self.oracle.upstream.values()):
            yield self.explicit_norms
        yield self.typical

    @cached_property
    def explicit_norms(self):
        spec, arguments, truth = self.oracle.spec, self.oracle.widened, self.oracle.truth
        unused = {result: torch.zeros_like(truth[result]) for result in spec.result_names(arguments)}
        terms = self.explicit(arguments, unused | in_float64(self.oracle.upstream))
        return terms.reshape(*truth[self.name].shape, -1).norm(dim=-1)


class Oracle:
    """The reference's results for one call, in float64 and in the call's own dtype, and each target's `results`."""

    def __init__(self, spec, arguments, results, how):
        first = next(iter(results.values()))
        # The many small launches of a reference are slow on a GPU that many test processes share.
        tensors = [x for x in (*arguments.values(), *first.values()) if torch.is_tensor(x)]
        is_small = sum(x.numel() for x in tensors) <= MOST_ELEMENTS_ON_THE_CPU
        mappings = (arguments, first.upstream, *results.values())
        arguments, self.upstream, *placed = fetched(*mappings) if is_small else mappings
        self.spec, self.results = spec, dict(zip(results, placed, strict=True))
        self.widened, self.how = in_float64(arguments), {**how, "upstream": self.upstream, "arrange_upstream": None}
        self.truth, self.eager = (evaluate(spec, spec.reference, x, **self.how) for x in (self.widened, arguments))

    @cached_property
    def with_random_signs(self):
        generator = torch.Generator().manual_seed(2)

        def flipped(tensor):
            return tensor * (2 * torch.randint(2, tensor.shape, generator=generator) - 1).to(tensor)

        choices = [self.how | {"upstream": map_tensors(flipped, self.upstream)} for _ in range(16)]
        return [evaluate(self.spec, self.spec.reference, self.widened, **how) for how in choices]

    def objections(self, target):
        """Gives a line for each tensor that breaks the rule."""
        actual = self.results[target]
        assert actual.keys() == self.truth.keys()
        # Only matrix products round their terms to 16 bits. The other ops form them in float32.
        roundings = 3 if self.spec.is_matrix_op or target.dtype == torch.float32 else 1
        is_vendor_float32 = (target.backend, target.dtype) == ("vendor", torch.float32)
        explicit = {**self.spec.terms, **(self.spec.vendor_terms if is_vendor_float32 else {})}
        for name, tensor in actual.items():
            truth, eager = self.truth[name], self.eager[name]
            assert tensor.dtype == eager.dtype, f"{name} is {tensor.dtype}, not {eager.dtype}"
            if not tensor.is_floating_point():  # indices, which may come in any order along the last axis
                if not torch.equal(tensor.sort().values, truth.sort().values):
                    yield f"{name} differ"
                continue
            is_gradient = name not in self.spec.result_names(self.widened)
            terms = Terms(self, name, explicit.get(name)) if is_gradient or name in explicit else None
            try:
                assert_accurate(name, tensor, truth, eager, target.dtype, self.spec.limits[name], terms, roundings)
            except AssertionError as failure:
                yield str(failure).splitlines()[0]


def check(spec, target, arguments, *, reference_options=None, **how):
    """Holds a call's results and gradients to the rule, and returns them by name. `how` goes to `evaluate`."""
    spec.skip_unless_taken(target, arguments)
    actual = evaluate(spec, spec.function, arguments | {"backend": target.backend}, **how)
    objections = list(Oracle(spec, arguments | (reference_options or {}), {target: actual}, how).objections(target))
    assert not objections, "; ".join(objections)
    return actual
