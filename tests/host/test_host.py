"""Builds and runs the C++ programs beside this file, which test the kernels' index arithmetic without a GPU."""

import os
import subprocess
from pathlib import Path

import pytest


@pytest.mark.parametrize("source", sorted(Path(__file__).parent.glob("*.cpp")), ids=lambda path: path.stem)
def test_host_program(source, tmp_path, pytestconfig):
    flags = ["-std=c++20", "-O1", "-fsanitize=undefined", "-fno-sanitize-recover", f"-I{pytestconfig.rootpath}/csrc"]
    subprocess.run([os.environ.get("CXX", "c++"), *flags, source, "-o", tmp_path / "program"], check=True)
    result = subprocess.run([tmp_path / "program"], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
