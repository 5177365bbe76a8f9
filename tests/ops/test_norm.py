import pytest
import torch
import torch.nn.functional as F

import torchweld
from tests.registry.norm import (
    DYT_SPEC,
    LARGE_CLUSTER_WIDTHS,
    LAYER_SPEC,
    RMS_SPEC,
    SPECS,
    SWIGLU_SPEC,
    dyt_call,
    layer_call,
    rms_call,
    with_some_rows_shifted,
)
from tests.support.accuracy import check
from tests.support.layouts import LAYOUTS
from tests.support.running import evaluate
from tests.support.spec import Maker, Target, kernel_targets, main_targets, on_targets

SPEC = RMS_SPEC  # ties this module's tests to the folder of all four ops

each_row_op = pytest.mark.parametrize("spec", SPECS, ids=str)
each_norm = pytest.mark.parametrize(
    ("spec", "call"), [(RMS_SPEC, rms_call), (LAYER_SPEC, layer_call)], ids=["rms", "layer"]
)


@each_norm
def test_the_reference_is_pytorchs(spec, call):
    arguments = call(Maker(dtype=torch.float64), (2, 5, 7), axes=2, eps=0.01)
    torch.testing.assert_close(spec.reference(**arguments), getattr(F, spec.name)(**arguments))


@on_targets(SPEC, every_dtype=True, choose=main_targets)
def test_the_default_eps_is_pytorchs(target):
    x = target.maker(scale=1e-8 if target.dtype == torch.float64 else 3e-4).normal(5, 64)
    torch.testing.assert_close(torchweld.rms_norm(x, 64, backend=target.backend), F.rms_norm(x, [64]))


def at_size(spec, make, rows, width):
    """The typical call at another size, made on the device."""
    torch.manual_seed(0)
    arguments = spec.typical(make, 70)
    for name, value in arguments.items():
        if torch.is_tensor(value) and name != "alpha":
            arguments[name] = value.new_empty((rows, width) if value.dim() > 1 else width).normal_()
    return arguments | ({"normalized_shape": width} if "normalized_shape" in arguments else {})


@on_targets(SPEC, choose=kernel_targets)
@each_row_op
@pytest.mark.parametrize(
    ("rows", "width"),
    [
        (3000001, 5),
        (70001, 128),
        (170001, 37),
        (2003, 4096),
        (2003, 4099),
        (2004, 3420),
        (401, 24576),
        (203, 50257),
        (83, 80001),
        (43, 140008),
        (23, 400008),
    ],
)
def test_blocks_that_take_many_iterations(target, spec, rows, width):
    """The prefetch stages wrap around, and the parameters' gradients come from many partial sums."""
    arguments = at_size(spec, target.maker(), rows, width)
    first = check(spec, target, arguments)
    again = evaluate(spec, spec.function, arguments, upstream=first.upstream)
    assert all(torch.equal(again[name], first[name]) for name in first)


@each_row_op
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_many_blocks_on_the_cpu(spec, dtype):
    target = Target("cpu", "aten", dtype)
    check(spec, target, at_size(spec, target.maker(), 601, 1001))


def test_a_gates_gradient_survives_an_overflow_of_the_other():
    gate, up = torch.tensor([3e38, -3e38], requires_grad=True), torch.tensor([0.25, 0.25], requires_grad=True)
    torchweld.swiglu(gate, up).backward(torch.tensor([4.0, 4.0]))
    assert gate.grad.tolist() == [1, 0] and up.grad.tolist() == [torch.inf, 0]


@on_targets(SPEC, choose=kernel_targets)
@pytest.mark.parametrize("width", [80001, 400008])
def test_second_reductions_in_any_sequence_of_rows(target, width):
    make = target.maker()
    arguments = at_size(LAYER_SPEC, make, 20_000_000 // width, width)
    arguments["input"][make.uniform(len(arguments["input"])) < 0.6] += 50
    check(LAYER_SPEC, target, arguments)


@on_targets(SPEC, choose=kernel_targets)
@pytest.mark.parametrize("width", [24, 97, 1536])
def test_a_row_does_not_depend_on_its_neighbours(target, width):
    x = target.maker().normal(300, width)
    x[::2] += 50  # which sends these rows through a second round of sums
    assert torch.equal(torchweld.layer_norm(x, width)[1::2], torchweld.layer_norm(x[1::2].contiguous(), width))


@on_targets(SPEC, choose=main_targets)
@each_row_op
@pytest.mark.parametrize("width", [3, 37, 96, 4099, 20000])
def test_a_nan_stays_in_its_row(target, spec, width):
    arguments = at_size(spec, target.maker(), 9, width) | {"backend": target.backend}
    name = "up" if spec is SWIGLU_SPEC else "input"
    arguments[name][4, -1] = torch.nan
    results = evaluate(spec, spec.function, arguments)
    for result in ("out", "dgate" if spec is SWIGLU_SPEC else "dinput"):
        assert results[result].isnan().any(1).tolist() == [row == 4 for row in range(9)]


@on_targets(SPEC, choose=main_targets)
@pytest.mark.parametrize("width", [100, 4096, 40000, 140001])
def test_a_small_spread_far_from_zero(target, width):
    arguments = layer_call(Maker(target.device, scale=0.01), (3, width), parameters=[], shift=100.0)
    actual = evaluate(LAYER_SPEC, LAYER_SPEC.function, arguments | {"backend": target.backend})
    truth = evaluate(LAYER_SPEC, LAYER_SPEC.reference, arguments | {"input": arguments["input"].double()})
    assert (actual["out"] - truth["out"]).abs().max() < 1e-4
    assert (actual["dinput"] - truth["dinput"]).abs().max() < 1e-4 * truth["dinput"].abs().max()


@on_targets(SPEC, every_dtype=True, choose=kernel_targets)
@pytest.mark.parametrize("width", LARGE_CLUSTER_WIDTHS)
def test_large_clusters_of_which_some_reduce_twice(target, width):
    check(LAYER_SPEC, target, with_some_rows_shifted(target.maker(), width))


@on_targets(SPEC, every_dtype=True, choose=kernel_targets)
@pytest.mark.parametrize("width", [37, 159])
def test_short_rows_that_start_with_an_outlier(target, width):
    arguments = layer_call(target.maker(), (50, width))
    arguments["input"][:, 0] = 3000
    check(LAYER_SPEC, target, arguments)


@on_targets(SPEC)
def test_a_constant_row_gives_the_bias(target):
    arguments = layer_call(target.maker(scale=0.0), (3, 37), shift=12345.0, backend=target.backend)
    torch.testing.assert_close(torchweld.layer_norm(**arguments), arguments["bias"].expand(3, 37))


@on_targets(SPEC, every_dtype=True, choose=main_targets)
@pytest.mark.parametrize("activation", ["silu", "sigmoid"])
def test_saturated_gates(target, activation):
    arguments = rms_call(target.maker(), (50, 128), gated=True, gate_activation=activation)
    check(RMS_SPEC, target, arguments | {"gate": arguments["gate"] * 300})


@on_targets(SPEC, choose=main_targets)
def test_saturated_tanh(target):
    check(DYT_SPEC, target, dyt_call(target.maker(scale=100.0), (200, 128)))


@pytest.mark.parametrize("scale", [1e-6, 1.0, 5.0])
def test_the_tanh_of_the_cpu_is_accurate(scale):
    target = Target("cpu", "aten", torch.float32)
    check(DYT_SPEC, target, dyt_call(target.maker(scale=scale), (200, 128)))


@on_targets(SPEC, choose=kernel_targets)
@pytest.mark.parametrize("layout", ["guarded", "middle_axes_swapped", "off_by_one"])
def test_strided_rows_are_read_in_place(target, layout):
    x = LAYOUTS[layout](target.maker().normal(64, 32, 512))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    torchweld.rms_norm(x, 512, gate=x)
    assert torch.cuda.max_memory_allocated() - before < 2 * x.nbytes


@each_row_op
def test_autograd_keeps_only_the_arguments(spec):
    arguments, saved = spec.typical(Maker(), 70), []
    tensors = [value.requires_grad_() for value in arguments.values() if torch.is_tensor(value)]
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor.data_ptr()), lambda _: None):
        spec.function(**arguments)
    assert sorted(saved) == sorted(tensor.data_ptr() for tensor in tensors)


@pytest.mark.full
@pytest.mark.xdist_group("huge")
@on_targets(SPEC, choose=kernel_targets)
@pytest.mark.parametrize("spec", [LAYER_SPEC, DYT_SPEC], ids=str)
def test_parameter_gradients_past_32_bits(target, spec):
    small = at_size(spec, target.maker(), 3, 4096)
    expected = evaluate(spec, spec.function, small)

    def placed_last(tensor):
        return F.pad(tensor, (0, 0, 2**20, 0))

    upstream = {"out": placed_last(expected.upstream["out"])}
    actual = evaluate(spec, spec.function, small | {"input": placed_last(small["input"])}, upstream=upstream)
    for name, tensor in expected.items():
        torch.testing.assert_close(actual[name][-len(tensor) :], tensor)
    del actual, upstream
    torch.cuda.empty_cache()  # other processes share the card


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("RMSNorm", {}),
        ("RMSNorm", {"eps": 0.1, "elementwise_affine": False}),
        ("LayerNorm", {"eps": 0.1}),
        ("LayerNorm", {"bias": False}),
        ("LayerNorm", {"elementwise_affine": False}),
    ],
)
@pytest.mark.parametrize("shape", [5, (6, 5)], ids=str)
def test_the_modules_stand_in_for_pytorchs(name, options, shape):
    theirs, ours = (getattr(library.nn, name)(shape, **options) for library in (torch, torchweld))
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter)
    ours.load_state_dict(theirs.state_dict())
    x = Maker().normal(3, 6, 5)
    torch.testing.assert_close(ours(x), theirs(x))


def test_a_gated_module_with_an_offset_starts_at_scale_one():
    module = torchweld.nn.RMSNorm(5, weight_offset=1.0, gate_activation="sigmoid")
    x, gate = Maker().normal(2, 3, 5)
    assert not module.weight.any() and "weight_offset=1.0" in repr(module)
    torch.testing.assert_close(module(x, gate), F.rms_norm(x, [5]) * gate.sigmoid())


@pytest.mark.parametrize("beta", [False, True])
def test_the_dyt_module_has_ligers_keys(beta):
    module, x = torchweld.nn.DyT(5, beta, init_alpha=0.7), Maker().normal(3, 5)
    shapes = {name: tuple(tensor.shape) for name, tensor in module.state_dict().items()}
    assert shapes == {"alpha": (1,), "gamma": (5,)} | ({"beta": (5,)} if beta else {})
    torch.testing.assert_close(module(x), (0.7 * x).tanh())
