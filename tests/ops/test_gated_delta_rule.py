import dataclasses
from functools import partial
from itertools import accumulate, pairwise

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import torchweld
from tests.registry.gated_delta_rule import SIZES, SPEC, STATELESS, call, with_resets
from tests.support.accuracy import check, rms
from tests.support.running import assert_graph_follows, assert_same_bits, evaluate, in_float64, map_tensors
from tests.support.spec import Maker, kernel_targets, on_targets

PER_TOKEN = ("q", "k", "v", "g", "beta")
chunked_reference = torchweld.reference.chunked_gated_delta_rule
each_gate = pytest.mark.parametrize("channels", [False, True], ids=["head-gates", "channel-gates"])


def tokens(arguments, part):
    return arguments | {name: arguments[name][:, part] for name in PER_TOKEN}


@pytest.mark.parametrize("name", ["length-1", "length-65", "normalized", "plain", "resets", "no-tokens", "packed"])
def test_the_chunked_reference_is_the_recurrence(name):
    arguments = SPEC.samples[name](Maker(dtype=torch.float64))
    returned = [function(**arguments) for function in (chunked_reference, SPEC.reference)]
    torch.testing.assert_close(*returned, rtol=1e-10, atol=1e-12)


@on_targets(SPEC)
@each_gate
def test_a_second_call_continues_the_first(target, channels):
    arguments = call(target.maker(), 150, channels=channels, backend=target.backend)
    whole = SPEC.function(**arguments)
    first, state = SPEC.function(**tokens(arguments, slice(128)))
    second, state = SPEC.function(**tokens(arguments, slice(128, None)) | {"initial_state": state})
    assert torch.equal(torch.cat([first, second], 1), whole[0])
    assert torch.equal(state, whole[1])


@on_targets(SPEC)
def test_a_reset_forgets_the_past_and_has_no_gradient(target):
    arguments = with_resets(target.maker())
    results = evaluate(SPEC, SPEC.function, arguments | {"backend": target.backend})
    assert not results["dg"][arguments["g"].isneginf()].any()
    assert not results["dinitial_state"].any()
    truth, _ = SPEC.reference(**map_tensors(torch.Tensor.double, tokens(arguments, slice(17, None))))
    assert rms(results["out"][:, 17:] - truth) < 0.005 * rms(truth)


@on_targets(SPEC)
def test_within_one_chunk_the_gates_see_the_states_unrounded(target):
    """With beta = 0 the state only decays, so each gate's gradient is the final state times its own."""
    arguments = call(target.maker(), 40, heads=(1, 8), beta=0.0, backend=target.backend)
    results = evaluate(SPEC, SPEC.function, arguments, used=["final_state"])
    decay = arguments["g"].double().sum(1).exp()
    expected = decay * (arguments["initial_state"].double() * results.upstream["final_state"]).sum((2, 3))
    assert rms(results["dg"] - expected[:, None]) < 2e-4 * rms(expected)


@on_targets(SPEC)
def test_gates_may_be_16_bit_or_float32(target):
    target = dataclasses.replace(target, dtype=torch.bfloat16)
    arguments = call(target.maker(), 70)
    check(SPEC, target, arguments | {"g": arguments["g"].bfloat16(), "beta": arguments["beta"].float()})


@on_targets(SPEC)
def test_other_head_sizes(target):
    arguments = call(target.maker(), 70, sizes=(20, 264))
    if target.backend == "aten":
        check(SPEC, target, arguments)
    else:
        with pytest.raises(ValueError, match="multiples of 8 up to 256, not 20/264"):
            SPEC.function(**arguments, backend=target.backend)


@on_targets(SPEC, choose=kernel_targets)
@pytest.mark.parametrize("sizes", [(128, 128), (96, 192)], ids=str)
@each_gate
def test_a_sequence_does_not_depend_on_its_batch(target, sizes, channels):
    """The large batch also takes the other launch shape."""
    batch = call(target.maker(), 200, 20, (2, 4), sizes, channels=channels, qk_l2norm=True, backend=target.backend)
    together = evaluate(SPEC, SPEC.function, batch)

    def last(tensors):
        return map_tensors(lambda tensor: tensor[-1:], tensors)

    assert_same_bits(evaluate(SPEC, SPEC.function, last(batch), upstream=last(together.upstream)), last(together))


@on_targets(SPEC)
@pytest.mark.parametrize("length, chunks", [(8, 0), (130, 3)])
@each_gate
def test_beside_the_arguments_autograd_keeps_only_the_kernels_chunks(target, length, chunks, channels):
    arguments = call(target.maker(), length, batch=2, heads=(1, 3), channels=channels, backend=target.backend)
    arguments["v"].requires_grad_()
    given, saved = {x.data_ptr() for x in arguments.values() if torch.is_tensor(x)}, []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        SPEC.function(**arguments)
    expected = 0 if target.backend == "aten" else (1044 if channels else 280) * 64 * chunks * 2 * 3
    assert expected <= sum(x.nbytes for x in saved if x.data_ptr() not in given) <= expected + 2


def assert_within_limits(target, arguments, copies=1, limits=SPEC.limits, oracle=chunked_reference):
    """For calls too long to differentiate token by token. The chunked reference is tested against that above."""
    wide = in_float64(arguments)
    upstream = evaluate(SPEC, SPEC.function, arguments | {"backend": target.backend}).upstream
    truth = evaluate(SPEC, oracle, wide, upstream=upstream)
    batch, upstream = (map_tensors(lambda tensor: torch.cat([tensor] * copies), x) for x in (arguments, upstream))
    for name, tensor in evaluate(SPEC, SPEC.function, batch | {"backend": target.backend}, upstream=upstream).items():
        limit = limits[name][target.dtype == torch.float16]
        assert rms(tensor.chunk(copies)[-1] - truth[name]) < limit * rms(truth[name]), name


@on_targets(SPEC, every_dtype=True, choose=kernel_targets)
@pytest.mark.parametrize("g", [(-1e-5, 0.0), (-0.1, 0.0)], ids=["long-memory", "short-memory"])
@pytest.mark.parametrize("copies", [1, 20], ids=["split", "whole"])
def test_error_does_not_grow_with_length(target, g, copies):
    assert_within_limits(target, call(target.maker(), 32768, heads=(1, 1), g=g, qk_l2norm=True), copies)


@on_targets(SPEC, every_dtype=True, choose=kernel_targets)
@pytest.mark.parametrize("copies", [1, 20], ids=["split", "whole"])
def test_channels_with_long_and_short_memories_stay_accurate(target, copies):
    arguments = call(target.maker(), 4200, heads=(1, 1), g=(-1.0, 0.0), channels=True, qk_l2norm=True)
    arguments["g"] *= torch.logspace(-5, 1, 128, device=target.device)
    assert_within_limits(target, arguments, copies)


# Equal keys make the terms of a chunk's sums large and of alternating sign, and each term is rounded to 16 bits.
EQUAL_KEY_LIMITS = dict.fromkeys(SPEC.limits, (0.05, 0.007)) | {"final_state": (0.005, 0.002), "dg": (0.1, 0.015)}


def with_equal_keys(target, beta, **options):
    arguments = call(target.maker(), 4096, heads=(1, 1), likeness=1.0, qk_l2norm=True, **{"g": 0.0} | options)
    return arguments | {"beta": torch.full_like(arguments["beta"], beta, dtype=arguments["g"].dtype)}


@on_targets(SPEC, every_dtype=True, choose=kernel_targets)
@pytest.mark.parametrize(("beta", "g"), [(1.6, -0.01), (1.9, 0.0), (1.99, 0.0), (1.99, -0.003), (1.999, 0.0), (2, 0.0)])
@pytest.mark.parametrize("copies", [1, 20, 70], ids=["split", "prepared-ahead", "whole"])
def test_a_repeated_key_stays_stable_up_to_beta_2(target, beta, g, copies):
    arguments = with_equal_keys(target, beta, g=g, state=False, output_final_state=False)
    assert_within_limits(target, arguments, copies, EQUAL_KEY_LIMITS)


@on_targets(SPEC, every_dtype=True, choose=kernel_targets)
@pytest.mark.parametrize("sizes", [(128, 128), *SIZES], ids=str)
@pytest.mark.parametrize("copies", [1, 70], ids=["split", "whole"])
def test_a_repeated_key_stays_stable_at_every_head_size(target, sizes, copies):
    assert_within_limits(target, with_equal_keys(target, 1.99, sizes=sizes), copies, EQUAL_KEY_LIMITS)


@on_targets(SPEC, every_dtype=True, choose=kernel_targets)
@pytest.mark.parametrize(("beta", "g", "limit"), [(1.0, -0.01, 0.05), (2, 0.0, 0.05), (1.99, -0.003, 0.1)])
def test_a_repeated_key_stays_stable_under_channel_gates(target, beta, g, limit):
    """Each decayed key is rounded on its own, and near beta = 2 those errors meet large deltas."""
    arguments = with_equal_keys(target, beta, g=(g, 0.0), channels=True, **STATELESS)
    assert_within_limits(target, arguments, limits=dict.fromkeys(SPEC.limits, (limit, limit / 5)))


@on_targets(SPEC, choose=kernel_targets)
@pytest.mark.parametrize("period", [2, 7, 64])
def test_a_repeated_phrase_stays_stable(target, period):
    arguments = call(target.maker(), 4096, heads=(1, 1), g=0.0, beta=2.0, qk_l2norm=True)
    arguments["k"] = arguments["k"][:, torch.arange(4096) % period]
    assert_within_limits(target, arguments, limits=dict.fromkeys(SPEC.limits, (0.05,)))


@on_targets(SPEC, choose=kernel_targets)
@pytest.mark.parametrize("norms", [(60, 60), (300, 300), (1e4, 1e4), (1, 1e3), (1e-3, 1e-3)], ids=str)
@pytest.mark.parametrize(
    ("length", "key_size", "channels"),
    [*((200, size, False) for size in (64, 96, 192, 256)), (4200, 128, False), (200, 128, True)],
)
def test_bfloat16_keys_may_leave_the_range_of_float16(target, norms, length, key_size, channels):
    """Each key has one of the two norms, and beta = 1 / (k . k) makes its write exact."""
    make = target.maker()
    arguments = call(make, length, sizes=(key_size, 64), likeness=0.7, channels=channels)
    k = arguments["k"] * make.indices(norms, make.dtype)[make.integers(2, 1, length, 1, 1)]
    arguments |= {"k": k, "beta": 1 / k.float().square().sum(-1).expand(-1, -1, 2)}
    assert_within_limits(target, arguments, limits=dict.fromkeys(SPEC.limits, (0.02,)))


@pytest.mark.full
@on_targets(SPEC, choose=kernel_targets)
def test_32768_correlated_tokens_follow_the_recurrence(target):
    arguments = call(target.maker(), 32768, heads=(1, 1), g=(-1e-3, 0.0), likeness=0.3, qk_l2norm=True)
    truth = SPEC.reference(**map_tensors(lambda tensor: tensor.cpu().double(), arguments))
    for actual, expected in zip(SPEC.function(**arguments, backend=target.backend), truth, strict=True):
        assert rms(actual.cpu() - expected) < SPEC.limits["out"][0] * rms(expected)


@on_targets(SPEC, choose=kernel_targets)
@pytest.mark.parametrize("sizes", [(128, 128), *SIZES], ids=str)
def test_splitting_keeps_the_whole_history(target, sizes):
    """Writes are so weak that the initial state still fills the last one, after many segments."""
    bounds = [0, 700, 700, 4100, 4130] if sizes[0] % 64 or sizes[0] == 128 else None
    arguments = call(target.maker(), 4200, sizes=sizes, g=(-1e-4, 0.0), beta=(0.0, 0.02), bounds=bounds)
    assert_within_limits(target, arguments)


@pytest.mark.sanitize
@on_targets(SPEC, choose=kernel_targets)
def test_a_split_call_repeats(target):
    arguments = call(target.maker(), 4096, heads=(1, 1), sizes=(96, 40), bounds=[0, 1100], backend=target.backend)
    assert_same_bits(*(evaluate(SPEC, SPEC.function, arguments) for _ in range(2)))


@on_targets(SPEC, choose=kernel_targets)
@pytest.mark.parametrize("sizes", [(128, 128), *SIZES], ids=str)
@pytest.mark.parametrize(("batch", "bounds"), [(1, None), (3, None), (1, [0, 1300])], ids=["one", "three", "packed"])
def test_scans_wait_for_their_chunks(target, sizes, batch, bounds):
    """From 2048 tokens, Hopper prepares them meanwhile. Fewer of the same tokens must give the same bits."""
    arguments = call(target.maker(), 2100, batch, (2, 4), sizes, bounds=bounds)
    whole, part = (SPEC.function(**tokens(arguments, slice(end)), backend=target.backend)[0] for end in (2100, 1344))
    assert torch.equal(whole[:, :1344], part)
    assert_within_limits(target, arguments)


@on_targets(SPEC, choose=kernel_targets)
@pytest.mark.parametrize("bounds", [None, [0, 1300]], ids=["dense", "packed"])
def test_scans_wait_for_their_chunks_under_channel_gates(target, bounds):
    assert_within_limits(target, call(target.maker(), 2100, heads=(17, 17), bounds=bounds, channels=True))


@on_targets(SPEC, choose=kernel_targets)
@each_gate
@pytest.mark.parametrize(
    ("length", "batch", "heads", "sizes"),
    [
        (2048, 1, (16, 32), (128, 128)),
        (2100, 1, (18, 18), (128, 64)),
        (2500, 2, (25, 25), (128, 128)),
        (3001, 1, (6, 24), (64, 136)),
        (2113, 5, (16, 32), (128, 128)),
        (8250, 2, (16, 32), (128, 128)),
        (2113, 8, (16, 32), (128, 128)),
    ],
    ids=str,
)
def test_kernels_that_overlap_give_the_bits_of_those_that_take_turns(target, channels, length, batch, heads, sizes):
    """On Hopper, a long dense call overlaps its kernels in both directions. A packed batch of several does not."""
    dense = call(target.maker(), length, batch, heads, sizes, channels=channels, backend=target.backend, **STATELESS)
    overlapped = evaluate(SPEC, SPEC.function, dense)

    def in_one_row(tensors):
        return map_tensors(lambda tensor: tensor.flatten(0, 1)[None], tensors)

    bounds = target.maker().indices([0, *range(0, batch * length + 1, length)])
    packed = in_one_row(dense) | {"cu_seqlens": bounds}
    in_turn = evaluate(SPEC, SPEC.function, packed, upstream=in_one_row(overlapped.upstream))
    assert_same_bits(in_one_row(overlapped), in_turn)
    assert_graph_follows(SPEC, dense, v=dense["v"].flip(1))


@on_targets(SPEC, choose=kernel_targets)
@pytest.mark.parametrize(
    ("length", "copies", "heads", "sizes"),
    [
        (8250, 16, (2, 4), (128, 128)),
        (8250, 33, (2, 4), (64, 40)),
        (2100, 63, (2, 4), (96, 192)),
        (32800, 4, (2, 4), (64, 64)),
    ],
    ids=["tokens", "tokens-and-batch", "batch", "split"],
)
def test_strips_keep_the_whole_history(target, length, copies, heads, sizes):
    """Backward halves a large call. Writes are so weak that each half depends on the other's state."""
    arguments = call(target.maker(), length, 1, heads, sizes, g=(-1e-4, 0.0), beta=(0.0, 0.02))
    assert_within_limits(target, arguments, copies)


@pytest.mark.gpu
@pytest.mark.parametrize(("batch", "length"), [(1, 16384), (8, 2048)])
def test_strips_halve_the_saved_states(batch, length):
    """Without strips, the saved states would take 640 MiB, and the results and kept chunks 525 more."""
    arguments = call(Maker("cuda", torch.bfloat16), length, batch, (16, 32), (128, 128), **STATELESS)
    inputs = [arguments[name].requires_grad_() for name in PER_TOKEN]
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out, _ = SPEC.function(**arguments)
    torch.autograd.grad(out, inputs, out)
    assert torch.cuda.max_memory_allocated() - before < 880 << 20


@pytest.mark.sanitize
@on_targets(SPEC, choose=kernel_targets)
@each_gate
def test_a_call_that_prepares_ahead_repeats(target, channels):
    heads = (17, 17) if channels else (1, 12)
    arguments = call(target.maker(), 2050, heads=heads, sizes=(64, 64), channels=channels, backend=target.backend)
    assert_same_bits(*(evaluate(SPEC, SPEC.function, arguments) for _ in range(2)))


@on_targets(SPEC)
@each_gate
@pytest.mark.parametrize(
    ("bounds", "states"),
    [([0, 70, 80, 80, 230], {}), ([0, 1, 33, 66, 70, 80, 80, 81, 90, 110, 230], STATELESS)],
    ids=["states", "no-states"],
)
def test_packed_equals_one_by_one_and_nothing_leaks(target, bounds, states, channels):
    packed = call(target.maker(), 240, bounds=bounds, channels=channels, qk_l2norm=True, **states)
    packed["backend"] = target.backend
    for name in PER_TOKEN:
        packed[name][:, 70:80] = packed[name][:, 230:] = torch.nan
    together = evaluate(SPEC, SPEC.function, packed)
    assert not any(tensor[:, 230:].any() for name, tensor in together.items() if "state" not in name)
    for index, (begin, end) in enumerate(pairwise(bounds)):

        def cut(tensors, index=index, part=slice(begin, end)):  # noqa: B008
            sized = {
                name: x[index : index + 1] if "state" in name else x[:, part]
                for name, x in tensors.items()
                if torch.is_tensor(x) and name != "cu_seqlens"
            }
            return {name: x for name, x in tensors.items() if not torch.is_tensor(x)} | sized

        if begin != 70:
            assert_same_bits(evaluate(SPEC, SPEC.function, cut(packed), upstream=cut(together.upstream)), cut(together))


def test_empty_sequences_without_states_take_no_memory():
    def step(bounds):
        arguments = call(Maker(), 70, sizes=(32, 32), bounds=bounds, state=False, output_final_state=False)
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recorded:
            results = evaluate(SPEC, SPEC.function, arguments)
        return results, sum(max(event.self_cpu_memory_usage, 0) for event in recorded.events())

    (expected, usual_bytes), (actual, allocated_bytes) = step([0, 30, 70]), step([0, *[30] * 2000, 70])
    assert_same_bits(actual, expected)
    assert allocated_bytes < 1.1 * usual_bytes


@on_targets(SPEC, choose=kernel_targets)
@pytest.mark.parametrize("longest", [3, 30], ids=["recurrent", "chunked"])
def test_more_sequences_than_a_block_has_threads(target, longest):
    make = target.maker()
    lengths = [make.random.randint(0, longest) for _ in range(2500)]
    arguments = call(make, sum(lengths), sizes=(16, 8), bounds=[0, *accumulate(lengths)], backend=target.backend)
    arguments["cu_seqlens"] = arguments["cu_seqlens"].long()
    out, state = SPEC.function(**arguments)
    # As a dense batch, padded with tokens that change nothing.
    present = torch.arange(longest, device="cuda") < make.indices(lengths)[:, None]
    dense = {name: arguments[name].new_zeros(*present.shape, *arguments[name].shape[2:]) for name in PER_TOKEN}
    for name, tensor in dense.items():
        tensor[present] = arguments[name][0]
    expected_out, expected_state = SPEC.function(**arguments | dense | {"cu_seqlens": None})
    assert torch.equal(out[0], expected_out[present]) and torch.equal(state, expected_state)


@on_targets(SPEC, choose=kernel_targets)
@pytest.mark.parametrize("states", [{}, STATELESS], ids=["states", "no-states"])
@pytest.mark.parametrize("heads", [2, 12], ids=["split", "whole"])
def test_long_sequences_among_many_short_ones(target, heads, states):
    """The long ones come after a block's worth of others, and a scan's block takes several sequences in turn."""
    lengths = [1, 0, 3] * 400 + [40, 2500, 70] + [33, 2] * 100
    bounds = [0, *accumulate(lengths)]
    arguments = call(target.maker(), bounds[-1], heads=(1, heads), sizes=(16, 8), bounds=bounds, **states)
    assert_within_limits(target, arguments, oracle=partial(SPEC.function, backend="aten"))


@pytest.mark.gpu
@each_gate
def test_memory_follows_tokens_and_not_sequences(channels):
    def peak(lengths):
        make = Maker("cuda", torch.bfloat16)
        arguments = call(make, 4096, heads=(32, 32), bounds=[0, *accumulate(lengths)], channels=channels, **STATELESS)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        evaluate(SPEC, SPEC.function, arguments)
        return torch.cuda.max_memory_allocated() - before

    assert peak([1024] * 2 + [1, 0] * 2048) < 1.5 * peak([1024] * 4)


@on_targets(SPEC, choose=kernel_targets)
@each_gate
@pytest.mark.parametrize("states", [{}, STATELESS], ids=["states", "no-states"])
@pytest.mark.parametrize("length", [12, 300, 4200], ids=["short", "chunked", "split"])
def test_a_graph_replays_with_new_bounds(target, length, states, channels):
    captured = call(target.maker(), length, bounds=[0, 1, 2, length], channels=channels, **states)
    captured["backend"] = target.backend
    fresh = captured | {"cu_seqlens": target.maker().indices([0, length // 2, length // 2, length - 3])}
    expected = evaluate(SPEC, SPEC.function, fresh)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        actual = evaluate(SPEC, SPEC.function, captured, upstream=expected.upstream)
    captured["cu_seqlens"].copy_(fresh["cu_seqlens"])
    graph.replay()
    assert_same_bits(actual, expected)


@on_targets(SPEC)
@each_gate
def test_generation_continues_a_prefill(target, channels):
    arguments = call(target.maker(), 110, batch=2, channels=channels, qk_l2norm=True)
    truth, final_state = SPEC.reference(**map_tensors(torch.Tensor.double, arguments))
    state, outputs = arguments["initial_state"], []
    for begin, end in pairwise([0, 100, 101, 102, 110]):
        step = tokens(arguments, slice(begin, end)) | {"initial_state": state, "backend": target.backend}
        out, state = SPEC.function(**step)
        outputs.append(out)
    assert rms(torch.cat(outputs[1:], 1) - truth[:, 100:]) < 0.005 * rms(truth[:, 100:])
    assert rms(state - final_state) < 0.005 * rms(final_state)
