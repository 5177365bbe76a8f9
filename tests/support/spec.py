"""What a registry entry tells the contract suite, and where the suite runs it."""

import random
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import pytest
import torch

import torchweld
from tests.support.transfers import sent_to
from torchweld._backends import OPS

Arguments = dict[str, Any]


class Maker:
    """Makes seeded tensors, with the same values on any device."""

    def __init__(self, device="cpu", dtype=torch.float32, seed=0, scale=1.0):
        self.device, self.dtype, self.scale = device, dtype, scale
        self.wide = torch.promote_types(dtype, torch.float32)
        self.random = random.Random(seed)
        self.generator = torch.Generator().manual_seed(seed)

    def placed(self, values, dtype):
        return sent_to(self.device, values, dtype)

    def normal(self, *shape, dtype=None, scale=None, shift=0.0):
        """Unless `scale` is given, these are the operands that the suite may make small or large."""
        values = torch.randn(shape, generator=self.generator) * (self.scale if scale is None else scale) + shift
        return self.placed(values, dtype or self.dtype)

    def uniform(self, *shape, low=0.0, high=1.0, dtype=None):
        values = torch.rand(shape, generator=self.generator) * (high - low) + low
        return self.placed(values, dtype or self.dtype)

    def integers(self, bound, *shape, dtype=torch.int64):
        return self.placed(torch.randint(bound, shape, generator=self.generator), dtype)

    def indices(self, values, dtype=torch.int32):
        return self.placed(torch.tensor(values, dtype=dtype), dtype)


Sample = Callable[[Maker], Arguments]


@dataclass(frozen=True)
class OpSpec:
    name: str
    sources: str
    """The folder under csrc/ops, which is also the stem of the private schemas."""
    typical: Callable[[Maker, int], Arguments]
    """A call of the given length that passes each kind of tensor and suits every backend."""
    tiny: Sample
    """Small enough for gradcheck."""
    samples: Mapping[str, Sample]
    draw: Sample
    """A random call, from `Maker.random`."""
    errors: list[tuple[Callable[[Arguments], Arguments], type[Exception], str]]
    """Changes that spoil the typical call, with the exception and a pattern for its message."""
    limits: Mapping[str, tuple[float, float, float]]
    """A row of tests/support/accuracy.py for each result, and for the gradient of each argument as "d<name>"."""
    result_names: Callable[[Arguments], list[str]] = lambda arguments: ["out"]
    has_gradients: bool = True
    constants: frozenset[str] = frozenset()
    """Floating results that have no gradient, and arguments that usually need none."""
    terms: Mapping[str, Callable[[Arguments, Arguments], torch.Tensor]] = field(default_factory=dict)
    """For each tensor that may consist of a few sums: their terms along further axes, given the arguments and the
    results' upstream gradients in float64. A random call can bring all of a few sums near zero."""
    vendor_terms: Mapping[str, Callable[[Arguments, Arguments], torch.Tensor]] = field(default_factory=dict)
    """Likewise, for float32 sums that only PyTorch's own kernels let cancel. Every other backend must do without."""
    deterministic: Arguments = field(default_factory=dict)
    """The options under which backward repeats bit for bit."""
    huge: Mapping[str, tuple[int, Callable[[Maker, int], Arguments]]] = field(default_factory=dict)
    """Batch sizes that pass 32-bit limits, each with a maker of calls whose batch entries are independent."""
    bad_indices: Mapping[str, tuple[Sample, str]] = field(default_factory=dict)
    """Calls with a bad value in an index tensor, and the name that the error must give."""
    takes: Callable[[str, Arguments], bool] = lambda backend, arguments: True
    """Whether a backend other than "aten" implements a call's options and sizes. A test compares it with routing."""
    vendor_dtypes: tuple[torch.dtype, ...] = ()
    """The dtypes of the "vendor" backend, if the op has one."""

    def is_taken(self, target, arguments):
        return target.backend == "aten" or self.takes(target.backend, arguments)

    def skip_unless_taken(self, target, arguments):
        if not self.is_taken(target, arguments):
            pytest.skip(f'"{target.backend}" does not implement this call')

    def sample(self, name, target):
        arguments = self.samples[name](target.maker())
        self.skip_unless_taken(target, arguments)
        return arguments

    @property
    def function(self):
        return getattr(torchweld, self.name)

    @property
    def reference(self):
        return getattr(torchweld.reference, self.name)

    @property
    def kernels(self):
        return [backend for backend in OPS[self.name].backends if backend not in ("vendor", "aten")]

    @property
    def is_matrix_op(self):
        return bool(OPS[self.name].autocast_operands)

    def __str__(self):
        return self.name


@dataclass(frozen=True)
class Target:
    device: str
    backend: str
    dtype: torch.dtype

    def maker(self, **options):
        return Maker(self.device, self.dtype, **options)

    def obstacle(self, spec):
        """Why this machine's GPU or this build cannot run the target, if it cannot."""
        if self.device != "cuda":
            return None
        capability = torch.cuda.get_device_capability()
        if self.backend == "sm90" and capability != (9, 0):
            return "needs a Hopper GPU"
        if self.backend == "sm90" and 90 not in torchweld._library.build_info["archs"]:
            return "needs a build for capability 9.0"
        if self.backend == "vendor" and spec and spec.sources == "moe" and capability[0] not in (9, 10):
            return "needs PyTorch's grouped GEMM, of capability 9 or 10"
        return None

    def __str__(self):
        return f"{self.device}-{self.backend}-{str(self.dtype).removeprefix('torch.')}"


def targets(spec, every_dtype=False):
    """Each backend in its main dtype, or in all that it takes."""
    halves = [torch.bfloat16, torch.float16]
    dtypes = {("cpu", "aten"): [torch.float32, torch.float64, *halves], ("cuda", "aten"): [torch.float32, halves[0]]}
    for backend in spec.kernels:
        dtypes["cuda", backend] = halves if spec.is_matrix_op else [*halves, torch.float32]
    dtypes["cpu", "vendor"] = dtypes["cuda", "vendor"] = spec.vendor_dtypes
    return [Target(*place, dtype) for place, kinds in dtypes.items() for dtype in kinds[: None if every_dtype else 1]]


def kernel_targets(spec, every_dtype=False):
    return [target for target in targets(spec, every_dtype) if target.backend in spec.kernels]


def hopper_targets(spec, every_dtype=False):
    return [target for target in targets(spec, every_dtype) if target.backend == "sm90"]


def main_targets(spec, every_dtype=False):
    """The portable backend on the CPU only, and all the others."""
    return [target for target in targets(spec, every_dtype) if target.device == "cpu" or target.backend != "aten"]


def case(target, *values):
    """A pytest parameter set that is marked for the GPU if its target needs one."""
    marks = [pytest.mark.gpu] if target.device == "cuda" else []
    return pytest.param(target, *values, id="-".join(map(str, (*values, target))), marks=marks)


def on_targets(spec, every_dtype=False, choose=targets):
    return pytest.mark.parametrize("target", [case(target) for target in choose(spec, every_dtype)])
