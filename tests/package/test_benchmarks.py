"""The benchmarks need a GPU, but their calls can be checked without one."""

import sys
from unittest.mock import Mock

import pytest
import torch

import torchweld
from benchmarks import harness, models, scaling, short_sequences, sweep
from benchmarks.cases import GROUPS
from benchmarks.harness import Case, Ceilings, as_leaves, run_step, upstream_for
from tests.support.models import assert_close, build, token_ids
from tests.support.recording import ops_run


class InPlaceOfTheGpu(torch.overrides.TorchFunctionMode):
    def __init__(self, device):
        super().__init__()
        self.device = torch.device(device)

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function is torch.device and args == ("cuda",):
            return self.device
        return function(*args, **kwargs | ({"device": self.device} if str(kwargs.get("device")) == "cuda" else {}))


def test_both_sides_of_each_call_of_the_sweep_compute_the_same():
    torch.manual_seed(0)
    for call in sweep.calls(length=16):
        inputs = call.inputs(torch.float32)
        assert sweep.largest_difference(call, inputs, torch.randn_like(call.plain(*inputs))) < 1e-4, call.name


@pytest.mark.parametrize("group", GROUPS)
def test_each_case_has_the_shapes_of_its_oracle(group, monkeypatch):
    monkeypatch.setattr("benchmarks.attention.create_block_mask", lambda *sizes: None)
    with InPlaceOfTheGpu("meta"):
        for case in GROUPS[group]():
            ours, inputs = case.contenders["torchweld"], as_leaves(case, case.make_inputs())
            upstream = upstream_for(ours(*inputs))
            results = [case.shrink(x) for x in run_step(ours, inputs, upstream)]
            if group in ("moe", "mla_decode"):  # Their oracles read values, so only the step is checked.
                assert results[0].shape[:-1] == case.shrink(inputs[0]).shape[:-1]
                continue
            small = as_leaves(case, tuple(map(case.shrink, inputs)), torch.float32)
            truth = run_step(case.oracle, small, case.shrink(upstream))
            assert [x.shape for x in results] == [x.shape for x in truth], case.name


@pytest.mark.parametrize("peer", ["peer", "missing", "broken", None])
def test_only_a_named_peer_that_ran_takes_turns_with_us(peer, monkeypatch):
    contenders = {"torchweld": torch.sin, "other": torch.exp, "peer": lambda x: x + 5}
    contenders |= {"missing": Mock(side_effect=ImportError), "broken": Mock(side_effect=RuntimeError)}
    case = Case("", lambda: (torch.ones(()),), contenders, torch.sin, peer_in_turn=peer)
    turns = []

    def clock_once(step):
        """The times rise with each round, so that counting the warm-up round would lower their median."""
        turns.append(round(step()[0].item()))
        return turns[-1] + (len(turns) - 1) // 2 - (1 + harness.ROUNDS_IN_TURN) // 2

    monkeypatch.setattr(harness, "clock_once", clock_once)
    monkeypatch.setattr(harness, "clock", lambda step: (100, 0))
    monkeypatch.setattr(harness, "peak_mib", lambda step: 0)
    times = {row["contender"]: row.get("step_ms") for row in harness.run_case(case, Ceilings(1, 1), lambda name: True)}
    alone = {"floor": 0, "torchweld": 100, "other": 100, "peer": 100, "broken": None}
    assert times == alone | ({"torchweld": 1, "peer": 6} if peer == "peer" else {})
    assert turns == ([1, 6] * (1 + harness.ROUNDS_IN_TURN) if peer == "peer" else [])


def test_short_sequences_hold_the_same_tokens_as_the_long_ones():
    for lengths in short_sequences.batches(32).values():
        assert sum(lengths) == 32
        with ops_run() as ops:
            assert all(x.isfinite().all() for step in short_sequences.steps(lengths).values() for x in step())
        assert set(ops) == {"attention", "gated_delta_rule", "causal_conv1d"}


@pytest.mark.parametrize("tokens", [scaling.TOKENS, scaling.FACTOR * scaling.TOKENS])
def test_the_scaled_calls_reach_every_op(tokens):
    with torch.device("meta"), ops_run() as ops:
        for call in scaling.calls(tokens):
            gradients = call.step()()[1:]
            assert [x.shape for x in gradients] == call.shapes[: len(call.shapes) - call.constants], call.name
    assert set(ops) == set(torchweld._library.build_info["sources"])


def test_the_step_under_sft_trainer():
    pytest.importorskip("trl", minversion="1.21")
    with InPlaceOfTheGpu("cpu"):
        trainer, find_loss = models._under_sft_trainer("qwen3", (2, 16), **models._widths(64, 32, 48, 2, 1, 16))
    models.CONTENDERS["torchweld, trainer"](trainer)
    with ops_run() as ops:
        loss = find_loss()
    assert {"attention", "linear_loss"} <= set(ops)
    ids = torch.tensor(trainer.train_dataset["input_ids"], device=loss.device)
    logits = trainer.model(ids).logits[:, :-1].float()
    assert_close(loss, torch.nn.functional.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten()), 0.01)


@pytest.mark.parametrize("contender", [name for name in models.CONTENDERS if "compile" in name])
def test_a_compiled_peer_keeps_its_delta_rule_out_of_the_graphs(contender, monkeypatch):
    model, is_traced = build("qwen3_next"), []

    def delta_rule(query, key, value, **_):
        is_traced.append(torch.compiler.is_compiling())
        return value, None

    monkeypatch.setattr(sys.modules[type(model).__module__], "torch_chunk_gated_delta_rule", delta_rule)
    models.CONTENDERS[contender](model)
    with torch.compiler.set_stance(force_backend="eager"):
        model(token_ids(1, 8), use_cache=False)
    assert is_traced == [False]
