"""Bad input gets an error that names the argument."""

import functools
import inspect
import math
import sys
import typing

import pytest
import torch

import torchweld
from tests.registry import SPECS, each_named, each_op
from tests.support.fresh_process import call_with_bad_index, run_in_fresh_process
from tests.support.running import evaluate, tensor_names
from tests.support.spec import Maker, main_targets

ERRORS = [pytest.param(spec, *error, id=f"{spec}-{index}") for spec in SPECS for index, error in enumerate(spec.errors)]


@pytest.mark.parametrize(("spec", "spoil", "exception", "pattern"), ERRORS)
def test_bad_argument(spec, spoil, exception, pattern):
    arguments = spec.typical(Maker(), 70)
    arguments |= spoil(arguments)
    with pytest.raises(exception, match=f"^{spec.name}: .*{pattern}"):
        spec.function(**arguments)
    with pytest.raises(exception, match=pattern):
        torchweld.select_backend(spec.name, **arguments)


@each_op
def test_each_tensor_has_its_dtype_and_device_checked(spec):
    arguments = spec.typical(Maker(), 70)
    for name in tensor_names(arguments):
        with pytest.raises(TypeError, match=f"{name} must be .* but is int16"):
            spec.function(**arguments | {name: arguments[name].to(torch.int16)})
        with pytest.raises(ValueError, match=rf"(: {name} must be on the device|on the device of {name},)"):
            spec.function(**arguments | {name: arguments[name].to("meta")})


@each_op
@pytest.mark.parametrize("autocast", [False, True])
def test_none_and_sparse_tensors_are_refused_by_name(spec, autocast):
    arguments, parameters = spec.typical(Maker(), 70), inspect.signature(spec.function).parameters
    for function in (spec.function, functools.partial(torchweld.select_backend, spec.name)):
        for name in tensor_names(arguments):
            with torch.autocast("cpu", enabled=autocast):
                with pytest.raises(TypeError, match=f"^{spec.name}: .*{name} must be a strided tensor, .* Sparse"):
                    function(**arguments | {name: arguments[name].to_sparse()})
                if parameters[name].annotation is torch.Tensor:
                    with pytest.raises(TypeError, match=f"^{spec.name}: {name} must be a tensor, but is None"):
                        function(**arguments | {name: None})


REAL_OPTIONS = [
    pytest.param(spec, name, id=f"{spec}-{name}")
    for spec in SPECS
    for name, parameter in inspect.signature(spec.function).parameters.items()
    if float in (parameter.annotation, *typing.get_args(parameter.annotation))
]


@pytest.mark.parametrize(("spec", "name"), REAL_OPTIONS)
def test_a_number_beyond_float32_is_refused(spec, name):
    """Such as the largest double for "no cap", which would otherwise give NaN."""
    too_small = [1e-50] if name in ("softcap", "temperature") else []
    for value in [math.nan, math.inf, sys.float_info.max, 1e39, -1e39, *too_small]:
        with pytest.raises(ValueError, match=f"^{spec.name}: {name} must be"):
            spec.function(**spec.typical(Maker(), 70) | {name: value})


@pytest.mark.parametrize(("spec", "name"), [option for option in REAL_OPTIONS if option.values[1] == "softcap"])
def test_the_largest_cap_changes_nothing(spec, name):
    arguments = spec.typical(Maker(dtype=torch.float32), 70)
    capped, plain = (evaluate(spec, spec.function, arguments | {name: cap}) for cap in (1e30, None))
    torch.testing.assert_close(capped, plain, rtol=1e-4, atol=1e-4)


@each_op
def test_a_named_backend_is_never_swapped(spec):
    arguments = spec.typical(Maker(dtype=torch.bfloat16), 70)
    for backend in spec.kernels:
        with pytest.raises(ValueError, match=f'backend "{backend}" cannot run this call: .* not on an NVIDIA GPU'):
            spec.function(**arguments, backend=backend)
    with pytest.raises(ValueError, match=r'backend must be one of "auto", .* but got "triton"'):
        spec.function(**arguments, backend="triton")


@each_named("bad_indices", choose=main_targets)
def test_bad_index(spec, target, name, tmp_path):
    sample, argument = spec.bad_indices[name]
    if target.device == "cpu":
        with pytest.raises(ValueError, match=argument):
            spec.function(**sample(target.maker()), backend=target.backend)
        return
    # A device-side assertion ends the process's use of the GPU.
    exit_code = run_in_fresh_process(call_with_bad_index, spec.name, name, target.backend, errors=tmp_path / "errors")
    assert exit_code != 0
    assert any(argument in line and "Assertion" in line for line in (tmp_path / "errors").read_text().splitlines())
