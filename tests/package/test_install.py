"""The build's choices, the check at import, and `pip install .` itself."""

import json
import os
import runpy
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
import torch

import torchweld

ROOT = Path(__file__).resolve().parents[2]


@pytest.fixture(scope="module")
def build():
    return runpy.run_path(str(ROOT / "setup.py"))


@pytest.mark.parametrize(
    ("cuda", "present", "nvcc", "arch_list", "archs", "reason"),
    [
        ("13.0", [90, 90], "nvcc", None, [90], ""),
        ("13.0", [90], "nvcc", "8.0 8.6+PTX", [80, 86], ""),
        ("13.0", [], "nvcc", "7.5;9.0a;Ada", [89, 90], ""),
        ("13.0", [], "nvcc", None, [], "no GPU"),
        ("13.0", [75], "nvcc", None, [], "8.0 or later"),
        ("13.0", [90], None, None, [], "nvcc was not found"),
        (None, [], "nvcc", "9.0", [], "no CUDA support"),
    ],
)
def test_choice_of_architectures(build, cuda, present, nvcc, arch_list, archs, reason):
    chosen, why = build["choose_archs"](build["Torch"]("2.11.0", cuda, True, "", present), nvcc, arch_list)
    assert chosen == archs and reason in why and bool(reason) == bool(why)


def test_a_malformed_arch_list_is_refused(build):
    with pytest.raises(SystemExit, match="TORCH_CUDA_ARCH_LIST"):
        build["parse_arch_list"]("sm_90")


def test_a_build_for_another_torch_names_both_and_the_cure(tmp_path):
    package = shutil.copytree(Path(torchweld.__file__).parent, tmp_path / "torchweld")
    info = json.loads((package / "build_info.json").read_text())
    (package / "build_info.json").write_text(json.dumps(info | {"torch": "2.9.1"}))
    result = subprocess.run([sys.executable, "-c", "import torchweld"], cwd=tmp_path, capture_output=True, text=True)
    for part in ("ImportError", "torch 2.9.1", torch.__version__.partition("+")[0], "pip install --force-reinstall"):
        assert part in result.stderr


def test_the_report_lists_each_op():
    report = subprocess.check_output([sys.executable, "-m", "torchweld"], text=True)
    assert torch.__version__ in report and "Built:" in report
    assert all(op in report for op in ("attention", "gated_delta_rule", "cross_entropy", "group_norm"))


def pip_install(tmp_path, with_torch):
    """Installs a copy of the checkout, as a user without a GPU would, into a new environment. Gives its Python."""
    source = shutil.copytree(
        ROOT, tmp_path / "source", ignore=shutil.ignore_patterns(".*", "build", "*.so", "*.egg-info", "build_info.json")
    )
    venv.create(tmp_path / "env", with_pip=True)
    python = tmp_path / "env/bin/python"
    if with_torch:  # a plain path, so that the editable torchweld there is not picked up
        packages = Path(sysconfig.get_path("purelib", vars={"base": tmp_path / "env"}))
        (packages / "torch.pth").write_text(str(Path(torch.__file__).parents[1]))
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("TORCH", "PYTHON"))}
    environment["CUDA_VISIBLE_DEVICES"] = ""
    command = [python, "-m", "pip", "install", "--verbose", "--no-deps", source]
    return python, subprocess.run(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


@pytest.mark.install
def test_pip_stops_early_without_torch(tmp_path):
    python, result = pip_install(tmp_path, with_torch=False)
    assert result.returncode != 0 and f"{python} -m pip install torch" in result.stdout


PROGRAM = """
import torch, torchweld
x = torch.randn(2, 4, 9, requires_grad=True)
torch.testing.assert_close(torchweld.group_norm(x, 2), torch.nn.functional.group_norm(x, 2))
print(torchweld.__file__)
"""


@pytest.mark.install
def test_pip_builds_the_portable_backend_against_the_users_torch(tmp_path):
    python, result = pip_install(tmp_path, with_torch=True)
    assert result.returncode == 0, result.stdout[-4000:]
    assert 'building only the portable "aten" backend' in result.stdout
    shutil.rmtree(tmp_path / "source")
    assert subprocess.check_output([python, "-c", PROGRAM], cwd=tmp_path, text=True).startswith(str(tmp_path / "env"))
