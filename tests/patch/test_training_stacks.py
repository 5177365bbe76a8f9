"""A patched model under the libraries that people train with."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import torchweld
from tests.support.models import (
    assert_close,
    assert_same_gradients,
    assert_same_step,
    build,
    stock_and_patched,
    token_ids,
    transformers,
)
from tests.support.ranks import Ranks

each_kind_of_mixer = pytest.mark.parametrize("family", ["llama", "deepseek_v3", "qwen3_next"])


@each_kind_of_mixer
@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(family, reentrant):
    (stock, patched), ids = stock_and_patched(family), token_ids(2, 20)
    patched.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same_step(stock, patched, input_ids=ids, labels=ids)


@each_kind_of_mixer
@pytest.mark.parametrize("given", ["nothing", "mask", "cu_seq_lens_q", "position_ids"])
def test_compile(family, given):
    torch.compiler.reset()
    (_, eager), ids = stock_and_patched(family), token_ids(2, 20)
    batch = {
        "nothing": {},
        "mask": {"attention_mask": torch.arange(20) >= torch.tensor([[0], [4]])},
        "cu_seq_lens_q": {"cu_seq_lens_q": torch.tensor([0, 7, 20, 40])},
        "position_ids": {"position_ids": torch.arange(20)[None] % 7},
    }[given]
    compiled = copy.deepcopy(eager)
    compiled.compile(fullgraph=given != "position_ids", backend="aot_eager")
    assert assert_same_step(eager, compiled, input_ids=ids, labels=ids, **batch).logits is None


LORA_TARGETS = {
    "projections": ("deepseek_v3", {"target_modules": ["kv_b_proj", "embed_tokens"]}),
    "head": ("deepseek_v3", {"target_modules": ["o_proj", "lm_head"]}),
    "gate": ("llama", {"target_modules": ["gate_proj"]}),
    "experts": (
        "deepseek_v3",
        {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]},
    ),
    "router": ("qwen3_moe", {"target_modules": [], "target_parameters": ["gate.weight"]}),
    "all-linear": ("qwen3_next", {"target_modules": "all-linear"}),
}


@pytest.mark.parametrize("patched_first", [False, True])
@pytest.mark.parametrize("adapted", LORA_TARGETS)
def test_lora(patched_first, adapted):
    peft = pytest.importorskip("peft")
    family, targets = LORA_TARGETS[adapted]
    models, ids = [], token_ids(2, 20)
    for is_patched in (False, True):
        model = build(family)
        if is_patched and patched_first:
            torchweld.patch(model)
        models.append(peft.get_peft_model(model, peft.LoraConfig(**targets, init_lora_weights=False)))
    if not patched_first:
        torchweld.patch(models[1])
    output = assert_same_step(*models, input_ids=ids, labels=ids)
    assert (output.logits is None) == (adapted != "head")


def test_trainer_with_gradient_accumulation(tmp_path):
    pytest.importorskip("accelerate")
    rows = [
        {"input_ids": ids, "labels": ids.masked_fill(torch.arange(20) < index, -100)}
        for index, ids in enumerate(token_ids(16, 20))
    ]
    options = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4, "max_steps": 3, "optim": "sgd"}
    quiet = {"report_to": [], "save_strategy": "no", "disable_tqdm": True}
    outcomes, (stock, patched) = [], stock_and_patched("qwen3_next")
    for model in (stock, patched):
        arguments = transformers.TrainingArguments(tmp_path, learning_rate=0.5, use_cpu=True, **options, **quiet)
        trainer = transformers.Trainer(model, arguments, train_dataset=rows, eval_dataset=rows)
        outcomes.append((trainer.train().training_loss, trainer.evaluate()["eval_loss"]))
    assert outcomes[1] == pytest.approx(outcomes[0], rel=1e-4)
    assert_close(patched.lm_head.weight, stock.lm_head.weight)


def _check_on_rank(group):
    rank = dist.get_rank(group)
    (stock, replicated), ids = stock_and_patched("qwen3_next"), token_ids(2, 2, 20)
    sharded = copy.deepcopy(replicated)
    stock(ids.flatten(0, 1), labels=ids.flatten(0, 1)).loss.backward()

    wrapped = torch.nn.parallel.DistributedDataParallel(replicated)
    wrapped(ids[rank], labels=ids[rank]).loss.backward()
    assert_same_gradients(replicated, stock)

    mesh = init_device_mesh("cpu", (2,))
    for part in (*sharded.model.layers, sharded.model.embed_tokens, sharded.lm_head, sharded):
        fully_shard(part, mesh=mesh)
    output = sharded(ids[rank], labels=ids[rank])
    assert output.logits is None
    output.loss.backward()
    for ours, theirs in zip(sharded.parameters(), stock.parameters(), strict=True):
        assert_close(ours.grad.full_tensor(), theirs.grad, 1e-3)


def test_ddp_and_fsdp_equal_one_process(request):
    pair = Ranks(2)  # of its own, since the mesh spans all ranks
    request.addfinalizer(pair.stop)
    pair.run(2, _check_on_rank)
