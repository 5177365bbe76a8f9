"""The ops under torch.compile and its relatives."""

import pytest
import torch
from torch.utils._pytree import tree_map_only

from tests.registry import each_differentiable_op, each_op_and_target
from tests.support.recording import private_calls
from tests.support.running import assert_same_bits, evaluate, named_results, repeatable, with_leaves
from tests.support.spec import Maker, main_targets


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@each_op_and_target(choose=main_targets)
def test_opcheck(spec, target):
    arguments = repeatable(spec, target, spec.typical(target.maker(), 70))
    (forward, forward_arguments), *backwards = private_calls(spec, arguments)
    torch.library.opcheck(getattr(torch.ops.torchweld, spec.name).default, (), with_leaves(spec, arguments)[0])
    torch.library.opcheck(forward, forward_arguments)
    for backward, given in backwards:
        torch.library.opcheck(backward, tree_map_only(torch.Tensor, torch.Tensor.detach, given))


@each_op_and_target(choose=main_targets)
def test_one_full_graph_serves_every_length(spec, target):
    compiled = torch.compile(spec.function, fullgraph=True, dynamic=True)
    for index, length in enumerate([70, 133, 50]):
        arguments = repeatable(spec, target, spec.typical(target.maker(), length))
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            actual = evaluate(spec, compiled, arguments)
        assert_same_bits(actual, evaluate(spec, spec.function, arguments))


@each_differentiable_op
def test_compiled_autograd(spec):
    arguments = spec.typical(Maker(), 70)
    expected = evaluate(spec, spec.function, arguments)
    arguments, leaves = with_leaves(spec, arguments)
    results = named_results(spec, arguments, spec.function(**arguments))
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager", fullgraph=True)):
        torch.autograd.backward(list(results.values()), list(expected.upstream.values()))
    assert all(torch.equal(leaf.grad, expected[f"d{name}"]) for name, leaf in leaves.items())
