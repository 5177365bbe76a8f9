"""Bad input gets an error that names the argument."""

import subprocess
import sys

import pytest
import torch

import torchweld
from tests.registry import SPECS, each_named, each_op
from tests.support.running import tensor_names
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
def test_a_named_backend_is_never_swapped(spec):
    arguments = spec.typical(Maker(dtype=torch.bfloat16), 70)
    for backend in spec.kernels:
        with pytest.raises(ValueError, match=f'backend "{backend}" cannot run this call: .* not on an NVIDIA GPU'):
            spec.function(**arguments, backend=backend)
    with pytest.raises(ValueError, match=r'backend must be one of "auto", .* but got "triton"'):
        spec.function(**arguments, backend="triton")


BAD_INDEX_PROGRAM = """
import sys, torch
from tests.registry import SPECS
from tests.support.spec import Maker
op, name, backend = sys.argv[1:]
spec = next(spec for spec in SPECS if spec.name == op)
spec.function(**spec.bad_indices[name][0](Maker("cuda", torch.bfloat16)), backend=backend)
torch.cuda.synchronize()
"""


@each_named("bad_indices", choose=main_targets)
def test_bad_index(spec, target, name, pytestconfig):
    sample, argument = spec.bad_indices[name]
    if target.device == "cpu":
        with pytest.raises(ValueError, match=argument):
            spec.function(**sample(target.maker()))
        return
    # A device-side assertion ends the process's use of the GPU.
    command = [sys.executable, "-c", BAD_INDEX_PROGRAM, spec.name, name, target.backend]
    result = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True, timeout=120)
    assert result.returncode != 0
    assert any(argument in line and "Assertion" in line for line in result.stderr.splitlines())
