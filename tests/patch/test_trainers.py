"""`patch_trainer` against the real trainers. Each runs twice from the same seed, stock and patched."""

import functools
import pickle

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import torchweld
from tests.support.models import assert_close, assert_same_gradients, build, token_ids, transformers
from tests.support.ranks import Ranks
from tests.support.recording import ops_run
from tests.support.trainers import CASES, KINDS, WORDS, assert_same_training, make_trainer, peft, settings
from torchweld._patch.head import trl_head
from torchweld._patch.head.logits import UnlabelledTokens

trl = pytest.importorskip("trl", minversion="1.21")
kernels = pytest.importorskip("trl.kernels")
trl_utils = pytest.importorskip("trl.trainer.utils")

pytestmark = pytest.mark.filterwarnings("error:patch")
on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


@pytest.fixture
def stock_head_calls(monkeypatch):
    """Counts the calls of TRL's own Function on more than a probe's few classes."""
    function, calls = kernels.ChunkedLogProbFunction, []
    apply = function.apply

    def counting(*args):
        calls.extend([args[0].shape] * (len(args[1]) == len(WORDS)))
        return apply(*args)

    monkeypatch.setattr(function, "apply", counting)
    return calls


@pytest.mark.parametrize("name", CASES)
def test_training_is_unchanged(name, tmp_path):
    kind, options = CASES[name]
    report, ops = assert_same_training(lambda: make_trainer(tmp_path, kind, **options), strict=True)
    assert ops["linear_loss"] >= 3 and ops["attention"]
    has_reference = kind != "SFT" and not options.get("lora") and options.get("beta") != 0
    assert ("ref_model" in report.switched) == has_reference
    assert ("ref_model.model.layers.0.self_attn" in report.switched) == has_reference


@pytest.mark.parametrize(
    ("device", "dtype", "differentiates_entropy"),
    [
        ("cpu", torch.float32, False),
        ("cpu", torch.float32, True),
        # On a GPU, float32 stays with TRL's head, and an entropy with a gradient, which DPO lacks, takes other kernels.
        pytest.param("cuda", torch.bfloat16, False, marks=pytest.mark.gpu),
    ],
    ids=str,
)
def test_policy_and_reference_with_equal_weights_tie_exactly(device, dtype, differentiates_entropy):
    """DPO logs which reward is larger, so a rounding error in the first step would show as an accuracy."""
    head = trl_head._Logprobs(kernels.ChunkedLogProbFunction)
    head.differentiates_entropy = differentiates_entropy
    hidden, weight = (x.to(device, dtype).requires_grad_() for x in (torch.randn(500, 64), torch.randn(264, 64) / 8))
    inputs = hidden, weight, None, torch.randint(264, (500,), device=device), 1.0, 64, None, 1.0
    with ops_run() as ops:
        policy = head.apply(*inputs, ("log_probs", *trl_head._STATISTICS), None, None, None)
        with torch.no_grad():
            reference = head.apply(*inputs, ("log_probs",), None, None, None)
    assert ops["linear_loss"] == 2 and torch.equal(policy[0], reference[0])
    assert all(unasked is None for unasked in reference[1:])


@on_each_device
def test_mixed_precision(device, tmp_path):
    """accelerate has wrapped the reference model's forward by the time that it is patched."""
    make = lambda: make_trainer(tmp_path, "DPO", device=device, bf16=True, max_steps=1)  # noqa: E731
    trainers = [make(), make()]
    torchweld.patch_trainer(trainers[1], strict=True)
    with ops_run() as ops:
        losses = [trainer.train().training_loss for trainer in trainers]
    assert ops["linear_loss"] == 2 and losses[1] == pytest.approx(losses[0], rel=0.01)
    gradient_norms = [trainer.state.log_history[0]["grad_norm"] for trainer in trainers]
    assert gradient_norms[1] == pytest.approx(gradient_norms[0], rel=0.03)


class NormalisedTokens(TorchDispatchMode):
    """Counts those of the last norm in backward. A hook would keep the stack from leaving any out."""

    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is torch.ops.torchweld._norm_bwd.default:
            self.count = args[0].shape[:-1].numel()
        return op(*args, **(kwargs or {}))


def tokens_in_a_step(trainer, **options):
    torchweld.patch_trainer(trainer, **options)
    with NormalisedTokens() as tokens:
        trainer.train()
    return tokens.count


@pytest.mark.parametrize("kind", ["DPO", "GRPO", "RLOO"])
def test_prompts_are_shared_by_default(kind, tmp_path):
    make = functools.partial(make_trainer, tmp_path, kind, lora=kind == "DPO", max_steps=1, gradient_checkpointing=True)
    assert 0 < tokens_in_a_step(make()) < 0.8 * tokens_in_a_step(make(), share_prefixes=False)


def test_padding_is_left_out(tmp_path):
    trainer = make_trainer(tmp_path, "SFT", lora=True, max_steps=1, gradient_checkpointing=True, bf16=True)
    assert tokens_in_a_step(trainer) == sum(map(len, trainer.train_dataset["input_ids"]))


@pytest.mark.parametrize("are_worth_skipping", [False, True])
def test_the_head_gathers_labelled_tokens_only_where_that_pays(are_worth_skipping, tmp_path, monkeypatch):
    targets, linear_logprobs = [], trl_head.linear_logprobs

    def recording(hidden, weight, target, *args, **kwargs):
        targets.extend([target] * (len(weight) == len(WORDS)))
        return linear_logprobs(hidden, weight, target, *args, **kwargs)

    monkeypatch.setattr(trl_head, "linear_logprobs", recording)
    monkeypatch.setattr(UnlabelledTokens, "are_worth_skipping", lambda self, weight: are_worth_skipping)
    assert_same_training(lambda: make_trainer(tmp_path, "SFT"))
    labelled = sum(len(text.split()) + 1 for text in KINDS["SFT"][0]["completion"])
    assert {target.numel() == labelled for target in targets} == {are_worth_skipping}


def test_unpatch_and_other_trainers(tmp_path, stock_head_calls):
    trainer, other = make_trainer(tmp_path, "DPO"), make_trainer(tmp_path, "DPO")

    def evaluate(trainer):
        stock_head_calls.clear()
        with ops_run() as ops:
            trainer.evaluate()
        return bool(ops), ops["linear_loss"], len(stock_head_calls)

    for _ in range(2):
        torchweld.patch(trainer.model, fuse_loss=False)
        torchweld.patch_trainer(trainer)
        torchweld.patch_trainer(trainer)
        assert evaluate(trainer) == (True, 2, 0) and evaluate(other) == (False, 0, 2)
        torchweld.unpatch(trainer)
        assert evaluate(trainer) == (False, 0, 2)
    assert torchweld.patch_trainer(trainer, fuse_loss=False).skipped[""] == "fuse_loss is off"
    assert evaluate(trainer) == (True, 0, 2)


def test_a_scaled_and_padded_head_with_a_bias(tmp_path):
    trainer, ids = make_trainer(tmp_path, "SFT"), token_ids(2, 9) % 200
    models = [build("llama", logit_scale=0.25, unpadded_vocab_size=201, final_logit_softcapping=0.3) for _ in range(2)]
    for model in models:
        model.lm_head.bias = torch.nn.Parameter(torch.linspace(-1, 1, len(WORDS)))
        trl_utils.add_fused_lm_head(model, temperature=0.5, outputs=("entropy", "mean_logits"))
    trainer.model = models[1]
    torchweld.patch_trainer(trainer, strict=True)
    for _ in range(2):  # The second step knows that the entropy is differentiated.
        with ops_run() as ops:
            outputs = [model(ids, labels=ids, fused_lm_head=True) for model in models]
            sum(output.loss + output.entropy.sum() for output in outputs).backward()
        torch.testing.assert_close(dict(outputs[1]), dict(outputs[0]))
        assert_close(models[1].lm_head.bias.grad, models[0].lm_head.bias.grad)
        assert_close(models[1].model.norm.weight.grad, models[0].model.norm.weight.grad)
    assert ops["linear_loss"] == 1


def test_a_checkpointed_head_whose_entropy_is_differentiated(tmp_path):
    trainers, ids = [make_trainer(tmp_path, "SFT") for _ in range(2)], token_ids(2, 9)
    torchweld.patch_trainer(trainers[1])

    def loss(model):
        output = model(ids, labels=ids, fused_lm_head=True)
        return output.loss + output.entropy.mean()

    for calls in (6, 4):  # The second step knows that the entropy is differentiated.
        with ops_run() as ops:
            sum(checkpoint(loss, trainer.model, use_reentrant=False) for trainer in 2 * trainers).backward()
        assert_same_gradients(trainers[1].model, trainers[0].model)
        assert ops["linear_loss"] == calls


class Sink(torch.autograd.Function):
    """DDP passes all outputs through such a Function when it looks for unused parameters, as `Trainer` has it do."""

    @staticmethod
    def forward(context, *outputs):
        context.set_materialize_grads(False)
        return tuple(output.clone() for output in outputs)

    @staticmethod
    def backward(context, *gradients):
        return gradients


def test_an_entropy_that_is_only_logged_costs_nothing_under_ddp(tmp_path):
    trainer, ids = make_trainer(tmp_path, "SFT"), token_ids(2, 9)
    torchweld.patch_trainer(trainer)
    with ops_run() as ops:
        output = trainer.model(ids, labels=ids, fused_lm_head=True)
        Sink.apply(output.loss, output.entropy)[0].backward()
    assert ops["linear_loss"] == 1


def test_a_model_that_was_patched_before_compiles_with_the_head(tmp_path):
    torch.compiler.reset()
    trainer, ids = make_trainer(tmp_path, "SFT"), token_ids(2, 9)
    stock, model = (build("llama", num_hidden_layers=1) for _ in range(2))
    torchweld.patch(model)
    for each in (stock, model):
        trl_utils.add_fused_lm_head(each, outputs=("entropy", "is_top1"))
    trainer.model, graphs = model, []
    torchweld.patch_trainer(trainer, strict=True)
    assert_close(model(ids).logits, stock(ids).logits)

    compiled = torch.compile(model, fullgraph=True, backend=lambda graph, inputs: graphs.append(graph) or graph)
    outputs = [each(ids, labels=ids.masked_fill(ids < 99, -100), fused_lm_head=True) for each in (compiled, stock)]
    torch.testing.assert_close(*map(dict, outputs))
    sum(output.loss + output.entropy.mean() for output in outputs).backward()
    assert_same_gradients(model, stock)
    assert "torchweld.linear_logprobs" in graphs[0].code


def test_a_float32_head_is_reported(tmp_path):
    with pytest.warns(UserWarning, match="cast_lm_head_to_fp32"):
        report = torchweld.patch_trainer(make_trainer(tmp_path, "GRPO", cast_lm_head_to_fp32=True))
    assert "a GPU runs TRL's own head" in report.skipped[""]


def test_a_sampling_mask_is_left_to_trl(tmp_path, stock_head_calls):
    trainer, ids = make_trainer(tmp_path, "SFT"), token_ids(2, 9)
    call = {"labels": ids, "fused_lm_head": True, "support_ids": torch.stack([ids, ids + 1], -1)}
    expected = trainer.model(ids, **call).log_probs
    torchweld.patch_trainer(trainer)
    with pytest.warns(UserWarning, match="TRL's own LM head runs, because the call has support_ids"):
        assert_close(trainer.model(ids, **call).log_probs, expected)
    assert len(stock_head_calls) == 2


class InBits(kernels.ChunkedLogProbFunction):
    @classmethod
    def apply(cls, *args):
        logprobs, entropy, *others = kernels.ChunkedLogProbFunction.apply(*args)
        return logprobs, entropy / 0.693, *others


def test_a_function_that_another_library_puts_in_later_runs(tmp_path, monkeypatch):
    trainer, ids = make_trainer(tmp_path, "SFT"), token_ids(2, 9)
    torchweld.patch_trainer(trainer)
    expected = trainer.model(ids, labels=ids, fused_lm_head=True).entropy / 0.693
    monkeypatch.setattr(trl_utils, "_ChunkedLogProbFunction", InBits)
    assert_close(trainer.model(ids, labels=ids, fused_lm_head=True).entropy, expected)


@pytest.mark.parametrize("change", ["results", "no head"])
def test_another_release_of_trl_runs_its_own_head(change, tmp_path, monkeypatch):
    monkeypatch.setattr(trl_utils, "_ChunkedLogProbFunction", InBits)
    trainer, ids = make_trainer(tmp_path, "SFT"), token_ids(2, 9)
    if change == "no head":
        del trainer.model.forward
    with pytest.raises(RuntimeError, match="an LM head that torchweld does not know"):
        torchweld.patch_trainer(trainer, strict=True)
    with pytest.warns(UserWarning, match="an LM head that torchweld does not know"):
        assert "does not know" in torchweld.patch_trainer(trainer).skipped[""]
    with ops_run() as ops:
        output = trainer.model.train()(ids, labels=ids, **{"fused_lm_head": True} if change == "results" else {})
    assert ops["attention"] and not ops["linear_loss"] and output.loss > 0


def new_model():
    return build("llama")


def plain_trainer(
    folder, kind=transformers.Trainer, *, model=None, has_model_init=False, compute_metrics=None, **options
):
    rows = [{"input_ids": ids, "labels": ids.masked_fill(ids < 100, -100)} for ids in token_ids(4, 12)]
    return kind(
        **{"model_init": new_model} if has_model_init else {"model": model or new_model()},
        args=transformers.TrainingArguments(**settings(folder) | options),
        train_dataset=rows,
        eval_dataset=rows,
        compute_metrics=compute_metrics,
    )


@pytest.mark.parametrize(("keeps_logits", "fuse_loss"), [(False, True), (True, True), (True, "always")])
def test_an_evaluation_builds_logits_only_to_keep_them(keeps_logits, fuse_loss, tmp_path):
    metrics = (lambda result: {"peak": result.predictions.max()}) if keeps_logits else None
    make = functools.partial(plain_trainer, tmp_path, compute_metrics=metrics)
    _, ops = assert_same_training(make, strict=True, fuse_loss=fuse_loss)
    assert ops["linear_loss"] == (2 if keeps_logits else 3)


def test_a_model_that_accelerate_has_wrapped(tmp_path):
    trainer = plain_trainer(tmp_path, bf16=True)
    trainer.train()
    expected, attributes = trainer.evaluate()["eval_loss"], set(vars(trainer))
    for change, calls in [(torchweld.patch_trainer, 1), (torchweld.unpatch, 0), (torchweld.patch_trainer, 1)]:
        change(trainer)
        with ops_run() as ops:
            assert trainer.evaluate()["eval_loss"] == pytest.approx(expected, rel=0.005)
        assert ops["linear_loss"] == calls and (set(vars(trainer)) == attributes) == (calls == 0)
    ids = token_ids(1, 5).to(trainer.model.device)
    assert trainer.model(ids, labels=ids).logits is not None


def test_a_model_that_train_makes_anew(tmp_path):
    trainer = plain_trainer(tmp_path, has_model_init=True)
    torchweld.patch_trainer(trainer)
    with ops_run() as ops:
        trainer.train()
    assert ops["linear_loss"] == 2


def test_a_pickled_trainer_stays_patched(tmp_path):
    trainer = plain_trainer(tmp_path, has_model_init=True)
    torchweld.patch_trainer(trainer)
    # accelerate's state cannot be pickled once any trainer of the process has run.
    left_out = {name: vars(trainer).pop(name) for name in ("args", "accelerator", "gather_function")}
    loaded, ids = pickle.loads(pickle.dumps(trainer)), token_ids(2, 9)
    vars(loaded).update(left_out)
    with ops_run() as ops:
        loaded.evaluate()
        loaded.call_model_init()(ids, labels=ids)
    assert ops["linear_loss"] == 2


class WithPenalty(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = new_model()

    def forward(self, input_ids, labels):
        outputs = self.inner(input_ids, labels=labels)
        return {"loss": outputs.loss + outputs.logits.square().mean()}


def test_a_module_round_the_model_gets_the_logits(tmp_path):
    with pytest.warns(UserWarning, match="the forward of WithPenalty may read the logits"):
        report, ops = assert_same_training(lambda: plain_trainer(tmp_path, model=WithPenalty()))
    assert "WithPenalty" in report.skipped["inner"] and ops["attention"] and not ops["linear_loss"]


@pytest.mark.parametrize("is_inner", [False, True])
def test_context_aware_prompt_tuning_gets_the_logits(is_inner):
    """`patch` sees only the inner model if it comes before `get_peft_model`."""
    prompt = {"cpt_token_ids": [1, 2, 3], "cpt_mask": [1, 1, 1], "cpt_tokens_type_mask": [1, 2, 4]}
    config, ids = peft.CPTConfig(task_type="CAUSAL_LM", **prompt), token_ids(2, 9)
    stock, model = (peft.get_peft_model(new_model(), config) for _ in range(2))
    with pytest.warns(UserWarning, match="CPT computes a loss of its own"), ops_run() as ops:
        torchweld.patch(model.base_model if is_inner else model)
        assert_close(*(each(input_ids=ids, labels=ids).loss for each in (model, stock)))
    assert ops["attention"] and not ops["linear_loss"]


class ReadsLogits(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = model(**inputs)
        loss = outputs.loss + outputs.logits.square().mean()
        return (loss, outputs) if return_outputs else loss


class LogsPredictions(transformers.Trainer):
    def training_step(self, model, inputs, num_items_in_batch=None):
        loss, outputs = self.compute_loss(model.train(), inputs, return_outputs=True)
        self.log({"largest": outputs.logits.max().item()})
        self.accelerator.backward(loss)
        return loss.detach()


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"kind": ReadsLogits}, "its own compute_loss"),
        ({"kind": LogsPredictions}, "its own training_step"),
        ({"label_smoothing_factor": 0.1}, "label_smoothing_factor"),
    ],
)
def test_a_trainer_that_reads_the_logits_gets_them(options, reason, tmp_path):
    with pytest.warns(UserWarning, match=reason):
        report, ops = assert_same_training(lambda: plain_trainer(tmp_path, **options))
    assert reason in report.skipped[""] and ops["attention"] and not ops["linear_loss"]


def test_bad_arguments(tmp_path):
    with pytest.raises(TypeError, match=r"trainer must be a transformers\.Trainer, but is a LlamaForCausalLM"):
        torchweld.patch_trainer(build("llama"))
    with pytest.raises(TypeError, match="fused_loss"):
        torchweld.patch_trainer(plain_trainer(tmp_path), fused_loss=True)


def test_the_example_learns_alike(tmp_path, capsys, monkeypatch):
    from examples import sft_lora

    monkeypatch.setattr(sft_lora, "topics", dict(list(sft_lora.topics.items())[:2]))
    build("llama", vocab_size=384).save_pretrained(tmp_path)
    transformers.ByT5Tokenizer().save_pretrained(tmp_path)
    sft_lora.main([str(tmp_path), "--steps=10", "--batch=2", "--context=32", "--learning-rate=0.01"])
    rows = capsys.readouterr().out.splitlines()
    stock, patched = ([float(cell) for cell in row.split()[1:3]] for row in rows[-2:])
    assert patched == pytest.approx(stock, rel=0.01) and patched[1] < 0.9 * patched[0]
    assert any("q_proj" in row and "switched" in row for row in rows)


def _check_on_rank(group):
    ids, rank = token_ids(2, 2, 12), dist.get_rank(group)
    mesh = init_device_mesh("cpu", (2,))
    for shards_adapters in (False, True):
        config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
        stock, model = (peft.get_peft_model(build("llama"), config).requires_grad_() for _ in range(2))
        for each in (stock, model):
            trl_utils.add_fused_lm_head(each.get_base_model(), outputs=("entropy",))
        adapters = [part for name, part in model.named_modules() if name.endswith(("_A.default", "_B.default"))]
        for part in (*adapters * shards_adapters, *model.get_base_model().model.layers, model):
            fully_shard(part, mesh=mesh)
        trainer = object.__new__(trl.SFTTrainer)
        trainer.model = model
        torchweld.patch_trainer(trainer, strict=True)
        with ops_run() as ops:
            model(input_ids=ids[rank], labels=ids[rank], fused_lm_head=True).loss.backward()
        stock(input_ids=ids.flatten(0, 1), labels=ids.flatten(0, 1), fused_lm_head=True).loss.backward()
        assert ops["linear_loss"] == 1
        for ours, theirs in zip(model.parameters(), stock.parameters(), strict=True):
            if theirs.grad is not None:
                assert_close(ours.grad.full_tensor(), theirs.grad, 1e-3)


def test_fsdp_equals_one_process(request):
    pair = Ranks(2)
    request.addfinalizer(pair.stop)
    pair.run(2, _check_on_rank)
