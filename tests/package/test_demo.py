import dataclasses
import subprocess
import sys
from pydoc_data.topics import topics

import pytest
import torch

from examples import generate, train
from examples.hybrid_model import HybridModel, Parts


def test_both_models_learn_alike():
    text = "\n".join(topics.values()).encode()
    settings = dataclasses.replace(train.ON_CPU, layers=2, context=96, steps=40)
    ours, plain = (train.train(label, text, settings) for label in ("torchweld", "PyTorch"))
    assert ours.loss == pytest.approx(plain.loss, rel=0.02)
    assert ours.loss < train.byte_entropy(text)
    ops = ["embedding", "rms_norm", "causal_conv1d", "gated_delta_rule", "rope", "mla_attention", "cross_entropy"]
    assert (ours.backends, plain.backends) == (dict.fromkeys(ops, "aten"), {})


def test_the_model_does_not_look_ahead():
    model = HybridModel(128, 2, Parts())
    x = torch.randn(1, 80, 128, requires_grad=True)
    model.blocks(x)[:, :50].sum().backward()
    assert x.grad[:, 49].any() and not x.grad[:, 50:].any()


@pytest.mark.parametrize(("content", "message"), [(None, "cannot read text_file"), (b"short", "at least 64 bytes")])
def test_an_unusable_text_is_refused(tmp_path, pytestconfig, content, message):
    if content:
        (tmp_path / "text").write_bytes(content)
    command = [sys.executable, "-m", "examples.train", tmp_path / "text"]
    result = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert result.returncode == 2 and message in result.stderr


def test_generation_continues_what_was_learnt():
    torch.manual_seed(0)
    model, text = generate.Model(), torch.tensor(list(b"one two three four " * 20))
    generate.train(model, text, steps=40)
    continued = generate.generate(model.requires_grad_(False), text[None, :14], 30, temperature=0)
    assert torch.equal(continued[0], text[:44])
