"""Arguments go by position here, to pin Liger's order."""

import pytest
import torch
import torch.nn.functional as F

from tests.registry.linear_loss import JSD_SPEC, SPEC, call, jsd_call
from tests.support.running import evaluate
from tests.support.spec import Maker
from torchweld.compat import liger

OPTIONS = {"ignore_index": 3, "z_loss": 0.01, "label_smoothing": 0.1, "softcap": 4.0}


def functional(hidden, weight, target, bias, class_weight, reduction, with_z):
    logits = F.linear(hidden, weight, bias)
    return liger.liger_cross_entropy(logits, target, class_weight, None, 3, None, reduction, 0.1, 0.01, 4.0, with_z)


def module(hidden, weight, target, bias, class_weight, reduction, with_z):
    loss = liger.LigerCrossEntropyLoss(class_weight, 3, 0.01, 0.1, reduction, 4.0, with_z)
    return loss(F.linear(hidden, weight, bias), target)


def fused_functional(hidden, weight, target, bias, class_weight, reduction, with_z):
    return liger.liger_fused_linear_cross_entropy(
        hidden, weight, target, bias, class_weight, 3, 0.01, 0.1, reduction, 4.0, with_z, torch.float32
    )


def fused_module(hidden, weight, target, bias, class_weight, reduction, with_z):
    loss = liger.LigerFusedLinearCrossEntropyLoss(class_weight, 3, 0.01, 0.1, reduction, 4.0, with_z, torch.float32)
    return loss(weight, hidden, target, bias)


@pytest.mark.parametrize("function", [functional, module, fused_functional, fused_module])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_cross_entropy(function, reduction):
    arguments = call(Maker(), (30,), 50, bias=0.0, weighted=True, reduction=reduction, **OPTIONS)
    expected = evaluate(SPEC, SPEC.reference, arguments)
    given = {name: value for name, value in arguments.items() if name not in OPTIONS}
    torch.testing.assert_close(dict(evaluate(SPEC, function, given | {"with_z": False})), dict(expected))

    output = function(**given | {"hidden": given["hidden"].requires_grad_()}, with_z=True)
    torch.testing.assert_close(output.loss, expected["out"])
    without_z = SPEC.reference(**arguments | {"z_loss": 0.0})
    torch.testing.assert_close(output.z_loss, expected["out"] - without_z, rtol=1e-4, atol=1e-5)
    assert output.loss.requires_grad and not output.z_loss.requires_grad
    assert output.token_accuracy is None and output.predicted_tokens is None


def test_no_z_loss_is_zero():
    output = liger.liger_fused_linear_cross_entropy(*call(Maker(), (5,), 10).values(), return_z_loss=True)
    assert output.loss > 0 and output.z_loss == 0


@pytest.mark.parametrize("ignored", [None, 0.3])
def test_jsd(ignored):
    arguments = jsd_call(Maker(), (30,), 50, ignored=ignored, beta=0.2, ignore_index=3, temperature=2.0)
    models = [arguments[name] for name in ("hidden", "weight", "teacher_hidden", "teacher_weight")]
    expected, labels = JSD_SPEC.reference(**arguments), arguments.get("target")
    torch.testing.assert_close(liger.liger_fused_linear_jsd(*models, labels, 0.2, 3, 2.0), expected)
    torch.testing.assert_close(liger.LigerFusedLinearJSD(0.2, 3, 2.0)(*models, labels), expected)


def test_a_module_compiles():
    hidden, weight, target = call(Maker(), (5,), 10).values()
    loss = liger.LigerFusedLinearCrossEntropyLoss()
    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(weight, hidden, target), loss(weight, hidden, target))


@pytest.mark.parametrize("name", ["return_token_accuracy", "return_predicted_tokens", "use_token_scaling"])
def test_what_is_not_built_is_refused(name):
    with pytest.raises(NotImplementedError, match=name):
        liger.liger_fused_linear_cross_entropy(*call(Maker(), (5,), 10).values(), **{name: True})
    with pytest.raises(NotImplementedError, match=name):
        liger.LigerFusedLinearCrossEntropyLoss(**{name: True})


@pytest.mark.parametrize(
    ("name", "value"), [("size_average", False), ("reduce", False), ("return_token_accuracy", True)]
)
def test_the_unfused_loss_refuses_too(name, value):
    with pytest.raises(NotImplementedError, match=name):
        liger.liger_cross_entropy(torch.ones(1, 2), torch.tensor([0]), **{name: value})
