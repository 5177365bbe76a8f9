import subprocess
import sys

import pytest

from tests.support.models import build, transformers


def run_example(root, *arguments):
    command = [sys.executable, "-m", "examples.finetune", *map(str, arguments)]
    return subprocess.run(command, cwd=root, capture_output=True, text=True)


def test_both_runs_learn_alike(tmp_path, pytestconfig):
    build("llama", vocab_size=384).save_pretrained(tmp_path)
    transformers.ByT5Tokenizer().save_pretrained(tmp_path)
    result = run_example(pytestconfig.rootpath, tmp_path, "--context=64", "--learning-rate=0.003")
    assert result.returncode == 0, result.stderr
    stock, patched = ([float(cell) for cell in row.split()[1:3]] for row in result.stdout.splitlines()[-2:])
    assert patched == pytest.approx(stock, rel=0.02) and patched[1] < 0.8 * patched[0]


def test_a_missing_text_is_refused(tmp_path, pytestconfig):
    result = run_example(pytestconfig.rootpath, tmp_path, tmp_path / "absent")
    assert result.returncode == 2 and "cannot read model or text_file" in result.stderr
