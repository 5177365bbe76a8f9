"""Finds the user's torch, chooses the GPU architectures and drives CMake. docs/install.md lists the switches."""

import contextlib
import functools
import json
import os
import re
import runpy
import shutil
import subprocess
import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.command.dist_info import dist_info

ROOT = Path(__file__).resolve().parent
LIBRARY = "libtorchweld_ops.so"
BUILD_INFO = "build_info.json"
OLDEST_TORCH = (2, 10)
OLDEST_ARCH = 80
NAMED_ARCHS = {"Turing": "7.5", "Ampere": "8.0;8.6", "Ada": "8.9", "Hopper": "9.0", "Blackwell": "10.0;12.0"}

TORCH_QUERY = """
import json, os, torch
gpus = [torch.cuda.get_device_capability(i) for i in range(torch.cuda.device_count() * torch.cuda.is_available())]
print(json.dumps(dict(
    version=torch.__version__, cuda=torch.version.cuda, cxx11_abi=torch.compiled_with_cxx11_abi(),
    folder=os.path.dirname(torch.__file__), archs=[10 * major + minor for major, minor in gpus])))
"""


@dataclass(frozen=True)
class Torch:
    version: str
    cuda: str | None
    cxx11_abi: bool
    folder: str
    archs: list[int]


def users_python() -> str:
    """The interpreter being installed into, which an isolated build may not be running under."""
    if chosen := os.environ.get("TORCHWELD_PYTHON"):
        return chosen
    if re.search(r"builds-v|build-env-", sys.prefix):
        outside = [folder for folder in os.get_exec_path() if not folder.startswith(sys.prefix)]
        return shutil.which("python", path=os.pathsep.join(outside)) or sys.executable
    return sys.executable


@functools.cache
def find_torch() -> Torch:
    python, environment = users_python(), dict(os.environ)
    if "pip-build-env-" in environment.get("PYTHONPATH", ""):  # how pip hides the user's packages
        del environment["PYTHONPATH"]
        environment.pop("PYTHONNOUSERSITE", None)
    answer = subprocess.run([python, "-c", TORCH_QUERY], env=environment, capture_output=True, text=True)
    if answer.returncode != 0:
        raise SystemExit(
            f"torchweld builds against your own torch, but {python} cannot import one:\n{answer.stderr[-500:]}\n"
            f"Run `{python} -m pip install torch` first. If that is the wrong interpreter, name the right one in "
            "TORCHWELD_PYTHON or pass --no-build-isolation."
        )
    torch = Torch(**json.loads(answer.stdout.splitlines()[-1]))
    if tuple(int(part) for part in torch.version.split(".")[:2]) < OLDEST_TORCH:
        raise SystemExit(
            f"torchweld needs torch {OLDEST_TORCH[0]}.{OLDEST_TORCH[1]} or later, but {python} has {torch.version}. "
            f"Run `{python} -m pip install --upgrade torch`."
        )
    return torch


def find_nvcc() -> str | None:
    if home := os.environ.get("CUDA_HOME"):
        return shutil.which("nvcc", path=f"{home}/bin")
    return shutil.which("nvcc") or shutil.which("nvcc", path="/usr/local/cuda/bin")


def parse_arch_list(text: str) -> list[int]:
    for name, archs in NAMED_ARCHS.items():
        text = text.replace(name, archs)
    entries = [re.fullmatch(r"(\d+)\.(\d)[af]?(\+PTX)?", entry) for entry in re.findall(r"[^;,\s]+", text)]
    if not all(entries):
        raise SystemExit(f"TORCH_CUDA_ARCH_LIST must look like '8.0;9.0', but is {text!r}.")
    return [int(entry[1] + entry[2]) for entry in entries if entry]


def choose_archs(torch: Torch, nvcc: str | None, arch_list: str | None) -> tuple[list[int], str]:
    """The capabilities to build kernels for and, if there are none, why."""
    wanted = parse_arch_list(arch_list) if arch_list else torch.archs
    archs = sorted({arch for arch in wanted if arch >= OLDEST_ARCH})
    if torch.cuda is None:
        return [], f"torch {torch.version} has no CUDA support"
    if not wanted:
        return [], "no GPU was found and TORCH_CUDA_ARCH_LIST is not set"
    if not archs:
        return [], "the kernels need compute capability 8.0 or later"
    if nvcc is None:
        return [], "nvcc was not found (set CUDA_HOME)"
    return archs, ""


def nvcc_release(nvcc: str, torch: Torch) -> str:
    release = re.findall(r"release (\d+\.\d+)", subprocess.check_output([nvcc, "--version"], text=True))[0]
    if release.split(".")[0] != str(torch.cuda).split(".")[0]:
        raise SystemExit(
            f"{nvcc} is CUDA {release}, but torch {torch.version} uses CUDA {torch.cuda}. "
            "Point CUDA_HOME at a toolkit of the same major version."
        )
    return release


def build_jobs() -> str:
    if chosen := os.environ.get("MAX_JOBS"):
        return chosen
    gibibytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") >> 30
    return str(max(1, min(len(os.sched_getaffinity(0)), gibibytes // 2)))


def announce(message: str) -> None:
    print(f"torchweld: {message}", flush=True)
    if not sys.stdout.isatty():  # pip hides the output of a build that succeeds
        with contextlib.suppress(OSError), open("/dev/tty", "w") as terminal:
            print(f"\ntorchweld: {message}", file=terminal)


def plan_library(torch: Torch) -> tuple[dict[str, object], dict[str, object]]:
    """CMake's settings for the op library, and the record of them that import checks."""
    nvcc = find_nvcc()
    archs, reason = choose_archs(torch, nvcc, os.environ.get("TORCH_CUDA_ARCH_LIST"))
    settings: dict[str, object] = {"TORCH_DIR": torch.folder, "TORCHWELD_ARCHS": ";".join(map(str, archs))}
    info: dict[str, object] = {
        "torch": torch.version,
        "cuda": torch.cuda,
        "cxx11_abi": torch.cxx11_abi,
        "nvcc": nvcc_release(nvcc, torch) if nvcc and archs else None,
        "archs": archs,
        "portable_reason": reason,
        "sources": runpy.run_path(str(ROOT / "scripts/source_digest.py"))["source_digests"](),
    }
    if archs:
        settings["CMAKE_CUDA_COMPILER"] = nvcc
        announce("building kernels for compute capability " + ", ".join(str(arch / 10) for arch in archs))
    else:
        announce(f'building only the portable "aten" backend, because {reason}')
    return settings, info


class CheckTorchEarly(dist_info):
    """Fails while pip is still reading metadata, before it downloads a torch of its own choosing."""

    def run(self) -> None:
        find_torch()
        super().run()


class BuildWithCMake(build_ext):
    def run(self) -> None:
        import pybind11

        torch = find_torch()
        bindings = Path(self.get_ext_fullpath("torchweld._C"))
        build = Path(os.environ.get("TORCHWELD_BUILD_DIR", self.build_temp)).resolve()
        if prebuilt := os.environ.get("TORCHWELD_PREBUILT"):
            library = Path(prebuilt).resolve() / LIBRARY
            if not (library.is_file() and library.with_name(BUILD_INFO).is_file()):
                raise SystemExit(f"TORCHWELD_PREBUILT must hold {LIBRARY} and {BUILD_INFO}, but {prebuilt} does not.")
            settings: dict[str, object] = {"TORCHWELD_PREBUILT": library.parent}
            info = json.loads(library.with_name(BUILD_INFO).read_text())
        else:
            library = build / "lib" / LIBRARY
            settings, info = plan_library(torch)
            settings["TORCHWELD_PREBUILT"] = ""
        settings |= {
            "CMAKE_BUILD_TYPE": "Release",
            "TORCH_CXX11_ABI": int(torch.cxx11_abi),
            "BINDING_INCLUDE_DIRS": f"{sysconfig.get_path('include')};{pybind11.get_include()}",
            "BINDING_SUFFIX": bindings.name.removeprefix("_C"),
            **{switch: os.environ.get(switch, "0") for switch in ("TORCHWELD_STRICT", "TORCHWELD_LINEINFO")},
        }
        generator = ["-GNinja"] if shutil.which("ninja") and not (build / "CMakeCache.txt").exists() else []
        definitions = [f"-D{name}={value}" for name, value in settings.items()]
        subprocess.check_call(["cmake", "-S", ROOT, "-B", build, *generator, *definitions])
        subprocess.check_call(["cmake", "--build", build, "--parallel", build_jobs()])

        bindings.parent.mkdir(parents=True, exist_ok=True)
        for built in (library, build / "lib" / bindings.name):
            # Renamed into place: writing over a library crashes the processes that have it loaded.
            Path(shutil.copy(built, bindings.with_name("incoming.so"))).replace(bindings.with_name(built.name))
        bindings.with_name(BUILD_INFO).write_text(json.dumps(info, indent=2) + "\n")


if __name__ == "__main__":
    setup(
        ext_modules=[Extension("torchweld._C", sources=[])],
        cmdclass={"build_ext": BuildWithCMake, "dist_info": CheckTorchEarly},
    )
