"""Builds the op library and its bindings with CMake. docs/install.md lists the switches."""

import contextlib
import json
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.command.dist_info import dist_info

sys.path.insert(0, str(Path(__file__).resolve().parent))  # installers leave this folder off the path

from scripts.source_digest import source_digests
from scripts.toolchain import Nvcc, Torch, choose_kernels, find_torch, missing_compiler

ROOT = Path(__file__).resolve().parent
LIBRARY = "libtorchweld_ops.so"
BUILD_INFO = "build_info.json"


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


def link_folders(nvcc: Nvcc, build: Path) -> list[str]:
    """NVIDIA's wheels lack two things that nvcc and CMake look for: a folder lib64, and the name libcudart.so."""
    libraries, links = Path(nvcc.path).parents[1] / "lib", build / "cudart"
    links.mkdir(parents=True, exist_ok=True)
    (links / "libcudart.so").unlink(missing_ok=True)
    (links / "libcudart.so").symlink_to(next(libraries.glob("libcudart.so.*")))
    return [str(links), str(libraries)]


def plan_library(torch: Torch, build: Path) -> tuple[dict[str, object], dict[str, object]]:
    """CMake's settings for the op library, and the record of them that import checks."""
    archs, nvcc, reason = choose_kernels(torch)
    settings: dict[str, object] = {"TORCH_DIR": torch.folder, "TORCHWELD_ARCHS": ";".join(map(str, archs))}
    info: dict[str, object] = {
        "torch": torch.version,
        "cuda": torch.cuda,
        "cxx11_abi": torch.cxx11_abi,
        "nvcc": nvcc.release if nvcc else None,
        "archs": archs,
        "portable_reason": reason,
        "sources": source_digests(),
    }
    if nvcc:
        settings["CMAKE_CUDA_COMPILER"] = nvcc.path
        if nvcc.from_wheel:
            folders = link_folders(nvcc, build)
            settings["CMAKE_LIBRARY_PATH"] = ";".join(folders)
            settings["CMAKE_CUDA_FLAGS"] = " ".join(shlex.quote(f"-L{folder}") for folder in folders)
        capabilities = ", ".join(str(arch / 10) for arch in archs)
        announce(f"building kernels for compute capability {capabilities} with {nvcc.path}")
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
            settings, info = plan_library(torch, build)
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
        setup_requires=missing_compiler(),
        cmdclass={"build_ext": BuildWithCMake, "dist_info": CheckTorchEarly},
    )
