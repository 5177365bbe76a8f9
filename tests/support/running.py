"""Runs a call forward and backward, and names what comes out."""

import torch
from torch.utils._pytree import tree_leaves

from tests.support.transfers import sent_to


class Evaluation(dict):
    """Results by name, and the gradient of each argument as "d<name>"."""

    upstream: dict


def map_tensors(function, arguments):
    return {name: function(value) if torch.is_tensor(value) else value for name, value in arguments.items()}


def in_float64(arguments):
    return map_tensors(lambda tensor: tensor.double() if tensor.is_floating_point() else tensor, arguments)


def tensor_names(arguments):
    return [name for name, value in arguments.items() if torch.is_tensor(value)]


def differentiable_names(spec, arguments):
    floating = (name for name in tensor_names(arguments) if arguments[name].is_floating_point())
    return [name for name in floating if name not in spec.constants]


def with_leaves(spec, arguments, wanted=None):
    wanted = differentiable_names(spec, arguments) if wanted is None else wanted
    leaves = {name: arguments[name].detach().requires_grad_() for name in wanted}
    return arguments | leaves, leaves


def named_results(spec, arguments, returned):
    tensors = [tensor for tensor in tree_leaves(returned) if tensor is not None]
    return dict(zip(spec.result_names(arguments), tensors, strict=True))


def random_upstream(spec, results):
    generator = torch.Generator().manual_seed(1)
    return {
        name: sent_to(result.device, torch.randn(result.shape, generator=generator), result.dtype)
        for name, result in results.items()
        if name not in spec.constants
    }


def evaluate(spec, function, arguments, *, wanted=None, used=None, upstream=None, arrange_upstream=None):
    """`wanted` names the arguments to differentiate by, and `used` the results that count. Both default to all."""
    arguments, leaves = with_leaves(spec, arguments, wanted)
    results = named_results(spec, arguments, function(**arguments))
    if upstream is None:
        upstream = random_upstream(spec, {name: results[name] for name in used or results})
    if arrange_upstream:
        upstream = map_tensors(arrange_upstream, upstream)

    evaluation = Evaluation(map_tensors(torch.Tensor.detach, results))
    evaluation.upstream = upstream
    if leaves:
        reached = [name for name in upstream if results[name].requires_grad]
        gradients = (
            [torch.zeros_like(leaf) for leaf in leaves.values()]
            if not reached
            else torch.autograd.grad(
                [results[name] for name in reached],
                list(leaves.values()),
                [upstream[name].to(results[name].dtype) for name in reached],
                materialize_grads=function is spec.reference,
            )
        )
        evaluation.update({f"d{name}": gradient for name, gradient in zip(leaves, gradients, strict=True)})
    return evaluation


def assert_same_bits(actual, expected):
    assert actual.keys() == expected.keys()
    for name in tensor_names(expected):
        if actual[name].dtype == expected[name].dtype and torch.equal(actual[name], expected[name]):
            continue
        torch.testing.assert_close(actual[name], expected[name], rtol=0, atol=0, equal_nan=True, msg=f"{name} differs")


def assert_graph_follows(spec, arguments, **new_contents):
    """Captures a step, gives some arguments new contents, and compares the replay with a fresh call."""
    upstream, graph = evaluate(spec, spec.function, arguments).upstream, torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = evaluate(spec, spec.function, arguments, upstream=upstream)
    for name, contents in new_contents.items():
        arguments[name].copy_(contents)
    graph.replay()
    assert_same_bits(replayed, evaluate(spec, spec.function, arguments))


def repeatable(spec, target, arguments):
    """The arguments of a call on `target` whose results and gradients repeat bit for bit."""
    return arguments | spec.deterministic | {"backend": target.backend}
