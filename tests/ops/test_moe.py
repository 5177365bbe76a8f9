import pytest
import torch

import torchweld
from tests.registry.moe import SPEC, call, with_loads
from tests.support.accuracy import check
from tests.support.running import assert_same_bits, evaluate, map_tensors, with_leaves
from tests.support.spec import Maker, Target, case, kernel_targets, on_targets

on_kernels = on_targets(SPEC, choose=kernel_targets)
WEIGHTS = ("gate_up_weight", "down_weight")


def run(target, arguments, **how):
    return evaluate(SPEC, SPEC.function, arguments | {"backend": target.backend}, **how)


def test_the_reference_is_the_dense_formula():
    arguments = call(Maker(dtype=torch.float64), 20)
    gate, up = torch.einsum("td,eid->tei", arguments["hidden"], arguments["gate_up_weight"]).chunk(2, -1)
    of_experts = torch.einsum("tei,edi->ted", gate * gate.sigmoid() * up, arguments["down_weight"])
    shares = torch.zeros(20, 6, dtype=torch.float64).scatter_add(
        1, arguments["expert_index"], arguments["expert_weight"]
    )
    torch.testing.assert_close(SPEC.reference(**arguments), torch.einsum("te,ted->td", shares[:, :5], of_experts))


@on_targets(SPEC)
def test_what_is_not_routed_cannot_change_anything(target):
    arguments = call(target.maker(), 150)
    index = arguments["expert_index"]
    index[(index == 2) | (index == 4)] = 5
    expected = run(target, arguments)
    unrouted = (index == 5).all(1)
    arguments["hidden"][unrouted] = arguments["expert_weight"][index == 5] = torch.nan
    for name in WEIGHTS:
        arguments[name][2::2] = torch.nan
        assert not expected[f"d{name}"][2::2].any()
    upstream = {"out": expected.upstream["out"].masked_fill(unrouted[:, None], torch.nan)}
    assert_same_bits(run(target, arguments, upstream=upstream), expected)
    assert unrouted.any() and not expected["out"][unrouted].any() and not expected["dexpert_weight"][index == 5].any()


@on_targets(SPEC)
def test_a_nan_reaches_only_its_token_and_its_expert(target):
    arguments = with_loads(target.maker(), [70, 3, 70])
    token = arguments["expert_index"].flatten().tolist().index(1)
    arguments["hidden"][token, 7] = torch.nan
    for name, tensor in run(target, arguments).items():
        spoiled = tensor.isnan().flatten(1).any(1).nonzero().flatten().tolist()
        assert spoiled == ([1] if name[1:] in WEIGHTS else [token]), name


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("wanted", [None, ["down_weight"], ["expert_weight"]], ids=str)
def test_an_expert_of_many_blocks_on_the_cpu(dtype, wanted):
    target = Target("cpu", "aten", dtype)
    check(SPEC, target, with_loads(target.maker(), [601, 3], features=16, intermediate=500), wanted=wanted)


@on_kernels
def test_a_token_does_not_depend_on_its_batch(target):
    arguments = call(target.maker(), 700, 264, 136)
    whole = run(target, arguments)

    def some(tensor):
        return tensor[333:340] if len(tensor) == 700 else tensor

    part = run(target, map_tensors(some, arguments), upstream=map_tensors(some, whole.upstream))
    assert all(torch.equal(part[name], some(whole[name])) for name in ("out", "dhidden", "dexpert_weight"))


MANY_TILES = {
    "skewed": lambda make: with_loads(make, [9000 // rank**2 for rank in range(1, 41)], features=520, intermediate=264),
    "512-experts": lambda make: call(make, 2000, 64, 32, experts=512, choices=10),
    "several-stripes": lambda make: with_loads(make, [300, 100], features=4360, intermediate=2184),
    "long-chunks": lambda make: call(make, 40000, 8, 8, experts=64, choices=8),
}


@on_kernels
@pytest.mark.parametrize("name", MANY_TILES)
def test_many_tiles(target, name):
    """Each block takes several tiles, in an order that changes from run to run."""
    arguments = MANY_TILES[name](target.maker())
    first = check(SPEC, target, arguments)
    for _ in range(5):
        assert_same_bits(run(target, arguments, upstream=first.upstream), first)


@pytest.mark.parametrize("target", [case(t) for t in [Target("cpu", "aten", torch.bfloat16), *kernel_targets(SPEC)]])
def test_tiny_hidden_states(target):
    check(SPEC, target, call(target.maker(), 70, deviation=1e-3))


def test_only_the_preactivation_is_saved_beside_the_inputs():
    arguments, _ = with_leaves(SPEC, call(Maker(), 50))
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor.numel()), lambda _: None):
        torchweld.moe(**arguments)
    assert sum(saved) - sum(tensor.numel() for tensor in arguments.values()) == (50 * 2 + 1) * 2 * 40


@on_kernels
def test_the_saved_preactivation_is_zero_where_nothing_was_routed(target):
    arguments, _ = with_leaves(SPEC, call(target.maker(), 50))
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor), lambda _: None):
        torchweld.moe(**arguments, backend=target.backend)
    routed = int((arguments["expert_index"] < 5).sum())
    assert saved[0].any(1).tolist() == [row < routed for row in range(50 * 2 + 1)]


@on_kernels
def test_frozen_experts_get_no_gradient_buffers(target):
    arguments = call(target.maker(), 8, 512, 256, experts=32)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    run(target, arguments, wanted=["hidden", "expert_weight"])
    assert torch.cuda.max_memory_allocated() - before < arguments["down_weight"].nbytes / 8


@pytest.mark.parametrize(
    ("sizes", "reason"),
    [({"features": 20}, "not 20 and 40"), ({"intermediate": 4}, "not 72 and 4"), ({"experts": 8193}, "not 8193")],
)
def test_sizes_without_a_kernel_say_why(sizes, reason):
    selection = torchweld.select_backend("moe", **call(Maker("meta", torch.bfloat16), 3, **sizes), capability=(9, 0))
    assert selection.name == "aten" and reason in selection.warning


@pytest.mark.full
@pytest.mark.xdist_group("huge")
@on_kernels
@pytest.mark.parametrize(
    ("tokens", "experts", "features", "intermediate"), [(2**21 + 300, 2, 2048, 8), (300, 2100, 1024, 1024)]
)
def test_more_than_2_to_the_32_elements(target, tokens, experts, features, intermediate):
    """A small call hides at the end of many zero tokens, or of many unused experts."""
    small = with_loads(target.maker(), [0, 300], features=features, intermediate=intermediate)
    expected = run(target, small)

    def placed_last(tensor):
        large = tensor.new_zeros(experts if tensor.dim() == 3 else tokens, *tensor.shape[1:])
        large[-len(tensor) :] = tensor
        return large

    large = map_tensors(placed_last, small)
    large["expert_index"][-300:] = experts - 1
    actual = run(target, large, upstream=map_tensors(placed_last, expected.upstream))
    for name, tensor in expected.items():
        assert torch.equal(actual[name][-len(tensor) :], tensor), name
    del actual, large
    torch.cuda.empty_cache()  # other processes share the card
