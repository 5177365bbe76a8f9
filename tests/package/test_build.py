"""The build, its kernel cache and its progress reports.

setup.py, CMake and nvcc are real here. torch, the op layer and the kernels are stand-ins of a few lines each.
"""

import ctypes
import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest

from scripts import kernel_cache, progress, toolchain

ROOT = Path(__file__).resolve().parents[2]
BUILD_FILES = ["setup.py", "CMakeLists.txt", "csrc/kernels/CMakeLists.txt"]
KERNEL = "__global__ void {name}_kernel(int* x) {{ {body} }}\nint {name}() {{ return {value}; }}\n"
STAND_INS = {
    "csrc/kernels/op/deep/launch.cu": KERNEL.format(name="generic", body="*x = 1;", value=1),
    # This instruction assembles only for sm_90a.
    "csrc/kernels/op/sm90/launch.cu": KERNEL.format(name="hopper", body='asm("wgmma.fence.sync.aligned;");', value=20),
    "csrc/ops/op/op.cpp": "int portable() { return 300; }\n",
    "csrc/ops/op/aten.cpp": "",
    "csrc/ops/op/cuda.cpp": "int generic(), hopper(), portable();\n"
    'extern "C" [[gnu::visibility("default")]] int answer() { return generic() + hopper() + portable(); }\n',
    "csrc/bindings/module.cpp": "",
    **{f"torch/lib/lib{name}.so": "/* an empty linker script */" for name in ("c10", "c10_cuda", "torch_cpu")},
    **{f"torch/include/{name}.h": "" for name in ("ATen/ATen", "torch/library", "torch/csrc/autograd/custom_function")},
}


class Checkout:
    def __init__(self, folder, cache):
        self.folder, self.cache, self.builds = folder, cache, 0
        nvccs = toolchain.installed_nvccs()
        if not nvccs:
            pytest.skip("needs nvcc")
        shutil.copytree(ROOT / "scripts", folder / "scripts")
        for name, text in (STAND_INS | {name: (ROOT / name).read_text() for name in BUILD_FILES}).items():
            self.write(name, text)
        torch = {"version": "2.11.0", "cuda": nvccs[0].release, "cxx11_abi": True, "folder": str(folder / "torch")}
        self.write("python", f"#!/bin/sh\necho '{json.dumps(torch | {'archs': [90]})}'\n").chmod(0o755)

    def write(self, name, text):
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / name).write_text(text)
        return self.folder / name

    def build(self, into="built", answer=321, **variables):
        """Returns the output, after checking what the library computes. `answer=None` expects a failure."""
        environment = {name: value for name, value in os.environ.items() if not name.startswith("TORCH")} | {
            "PATH": f"{sysconfig.get_path('scripts')}:{os.environ['PATH']}",
            "TORCHWELD_PYTHON": str(self.folder / "python"),
            "XDG_CACHE_HOME": str(self.cache),
        }
        command = [sys.executable, "setup.py", "build_ext", "--build-lib", into]
        result = subprocess.run(command, cwd=self.folder, env=environment | variables, capture_output=True, text=True)
        assert (result.returncode == 0) == (answer is not None), result.stdout + result.stderr
        if answer is not None:
            import torch  # noqa: F401  (It loads the CUDA runtime, which the library links.)

            self.builds += 1  # A process loads each path only once.
            library = self.folder / into / "torchweld/libtorchweld_ops.so"
            assert ctypes.CDLL(shutil.copy(library, library.with_name(f"{self.builds}.so"))).answer() == answer
        return result.stdout + result.stderr


def compiled(output):
    return sorted(re.sub(r".*\.dir/(csrc/)?", "", name) for name in progress.COMPILED_OBJECT.findall(output))


KERNELS = ["op/deep/launch.cu.o", "op/sm90/launch.cu.o"]
UNITY = ["Unity/unity_cuda_cxx.cxx.o", "Unity/unity_portable_cxx.cxx.o", "bindings/module.cpp.o"]


def test_two_installs_at_once_leave_kernels_for_another_checkout(tmp_path):
    first, second = (Checkout(tmp_path / name, tmp_path / "cache") for name in ("sm90/first", "second"))
    with ThreadPoolExecutor() as pool:
        outputs = list(pool.map(first.build, ["one", "other"]))
    assert any(compiled(output) == UNITY + KERNELS and "compiling 5 files" in output for output in outputs)
    (entry,) = (tmp_path / "cache/torchweld").iterdir()
    assert compiled(second.build()) == UNITY

    entry.write_bytes(entry.read_bytes()[:-100])
    assert compiled(second.build()) == UNITY + KERNELS
    assert compiled(first.build()) == UNITY


def test_a_lasting_folder_compiles_only_what_changed(tmp_path):
    checkout, lasting = Checkout(tmp_path / "source", tmp_path / "cache"), {"TORCHWELD_BUILD_DIR": "lasting"}
    checkout.build(**lasting)
    assert compiled(checkout.build(**lasting)) == []
    checkout.write("csrc/ops/op/op.cpp", "int portable() { return 400; }\n")
    assert compiled(checkout.build(answer=421, **lasting)) == ["ops/op/op.cpp.o"]
    checkout.write("csrc/kernels/op/deep/launch.cu", KERNEL.format(name="generic", body="*x = 1;", value=2))
    assert compiled(checkout.build(answer=422, **lasting)) == KERNELS[:1]
    checkout.write("csrc/kernels/op/deep/launch.cu", STAND_INS["csrc/kernels/op/deep/launch.cu"])
    assert compiled(checkout.build(answer=421, **lasting)) == []
    assert compiled(checkout.build(answer=421, NVCC_APPEND_FLAGS="-DUNSEEN_BY_NINJA", **lasting)) == KERNELS


def test_a_strict_build_checks_kernels_that_a_lenient_one_compiled(tmp_path):
    checkout, lasting = Checkout(tmp_path / "source", tmp_path / "cache"), {"TORCHWELD_BUILD_DIR": "lasting"}
    checkout.write("csrc/kernels/op/deep/launch.cu", KERNEL.format(name="generic", body="int unused;", value=1))
    checkout.build(**lasting)
    assert "never referenced" in checkout.build(answer=None, TORCHWELD_STRICT="1", **lasting)
    assert len(list((tmp_path / "cache/torchweld").iterdir())) == 1


def test_a_build_needs_no_cache_and_a_prebuilt_library_no_toolkit(tmp_path):
    (tmp_path / "a file").touch()
    checkout = Checkout(tmp_path / "source", tmp_path / "a file")
    assert "the kernels are not cached" in checkout.build()
    output = checkout.build("other", TORCHWELD_PREBUILT="built/torchweld", CUDA_HOME=str(tmp_path / "no toolkit"))
    assert compiled(output) == ["bindings/module.cpp.o"]


@pytest.fixture
def recipe(tmp_path, monkeypatch):
    for name in ("CMakeLists.txt", "csrc/kernels/op/plan.h", "csrc/ops/op/op.cpp", "scripts/strict-nvcc", "nvcc"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("#!/bin/sh\n")
    (tmp_path / "nvcc").chmod(0o755)
    monkeypatch.setattr(kernel_cache, "ROOT", tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return kernel_cache.Recipe(str(tmp_path / "nvcc"), [90], strict=True, lineinfo=False)


@pytest.mark.parametrize(
    "name", ["CMakeLists.txt", "csrc/kernels/op/plan.h", "scripts/strict-nvcc", "nvcc", "csrc/ops/op/op.cpp"]
)
def test_an_entry_outlives_only_changes_that_leave_the_kernels_alone(recipe, tmp_path, name):
    kernel_cache.store(recipe.entry(), b"library")
    (tmp_path / name).write_text("#!/bin/sh\necho changed\n")
    assert kernel_cache.load(recipe) == (b"library" if name.startswith("csrc/ops") else None)


def test_an_entry_serves_only_its_own_settings(recipe, monkeypatch):
    kernel_cache.store(recipe.entry(), b"library")
    assert kernel_cache.load(replace(recipe, strict=False)) == b"library"
    assert kernel_cache.load(replace(recipe, archs=[80, 90])) is None
    assert kernel_cache.load(replace(recipe, lineinfo=True)) is None
    monkeypatch.setenv("CUDAFLAGS", "-G")
    assert kernel_cache.load(recipe) is None


@pytest.mark.parametrize("damage", [lambda x: b"", lambda x: x[:-1], lambda x: x + b"\0", lambda x: x[:-1] + b"?"])
def test_a_damaged_entry_is_not_used(recipe, damage):
    kernel_cache.store(recipe.entry(), b"library")
    recipe.entry().write_bytes(damage(recipe.entry().read_bytes()))
    assert kernel_cache.load(recipe) is None


def test_a_reader_sees_a_whole_entry_while_others_write_it(recipe):
    libraries = [bytes([index]) * 2**20 for index in range(4)]

    def write_and_read(library):
        kernel_cache.store(recipe.entry(), library)
        return kernel_cache.load(recipe)

    with ThreadPoolExecutor(4) as pool:
        assert all(found in libraries for found in pool.map(write_and_read, libraries * 5))


def test_the_least_recently_used_entry_makes_room(recipe):
    recipes = [replace(recipe, archs=[arch]) for arch in range(kernel_cache.MOST_ENTRIES + 1)]
    for age, each in enumerate(recipes[:-1]):
        kernel_cache.store(each.entry(), b"library")
        os.utime(each.entry(), (age, age))
    kernel_cache.load(recipes[0])
    kernel_cache.store(recipes[-1].entry(), b"library")
    assert [each for each in recipes if not kernel_cache.load(each)] == [recipes[1]]


def test_the_estimate_follows_the_pace_of_the_machine():
    estimate = progress.Estimate({str(index): 30 for index in range(40)}, jobs=2)
    assert estimate.report(0) == "compiled 0 of 40 files in 0 s; about 10 minutes left"
    for index in range(20):
        estimate.finish(str(index), elapsed=30 * (index + 1))
    assert estimate.report(600) == "compiled 20 of 40 files in 600 s; about 8 minutes left"
    assert estimate.report(1500).endswith("longer than estimated")
