"""The benchmarks need a GPU, but their calls can be checked without one."""

import pytest
import torch

import torchweld
from benchmarks import in_turn, models, scaling, short_sequences, sweep
from benchmarks.cases import GROUPS
from benchmarks.harness import Case, as_leaves, run_step, upstream_for
from tests.support.models import assert_close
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


def test_contenders_in_turn_alternate_and_leave_out_their_first_step(monkeypatch):
    def missing(x):
        raise ImportError

    contenders = {"torchweld": torch.sin, "peer": torch.cos, "other": torch.exp, "missing": missing}
    case = Case("", lambda: (torch.zeros(()),), contenders, torch.sin)
    results = []

    def clock(step):
        results.append(step()[0].item())
        return 1000 if len(results) <= 2 else 2 + results[-1]

    monkeypatch.setattr(in_turn, "clock_once", clock)
    assert in_turn.median_times(case, "peer") == {"torchweld": 2, "peer": 3}
    assert results == [0, 1] * (1 + in_turn.ROUNDS)
    assert list(in_turn.median_times(case, "missing")) == ["torchweld"]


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
