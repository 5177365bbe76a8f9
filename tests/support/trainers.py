"""Tiny trainers of TRL's, and a way to compare a patched run with a stock one from the same seed."""

import pytest
import torch

import torchweld
from tests.support.models import assert_close, build, token_ids, transformers
from tests.support.recording import ops_run

trl = pytest.importorskip("trl")
peft = pytest.importorskip("peft")
datasets = pytest.importorskip("datasets")
tokenizers = pytest.importorskip("tokenizers")

WORDS = ["<pad>", "<end>", *(f"w{index}" for index in range(262))]


def make_tokenizer():
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: index for index, word in enumerate(WORDS)}))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="<pad>", eos_token="<end>", additional_special_tokens=[]
    )


def texts(start, least):
    rows = token_ids(3, 4, 12)[start]
    return ["".join(f" {WORDS[token + 2]}" for token in row[: least + index]) for index, row in enumerate(rows)]


def reward(completion_ids, **unused):
    return [float(sum(ids) % 7) for ids in completion_ids]


PROMPTS = {"prompt": texts(0, 6)}
SAMPLING = {"num_generations": 2, "max_completion_length": 4, "temperature": 0.7, "beta": 0.1}
KINDS = {
    "SFT": (PROMPTS | {"completion": texts(1, 3)}, {}),
    "DPO": (PROMPTS | {"chosen": texts(1, 3), "rejected": texts(2, 2)}, {}),
    "KTO": (PROMPTS | {"completion": texts(1, 3), "label": [True, False] * 2}, {}),
    "GRPO": (PROMPTS, SAMPLING),
    "RLOO": (PROMPTS, SAMPLING),
}


def settings(folder, device="cpu"):
    return {
        "output_dir": folder / "out",
        **{"per_device_train_batch_size": 4, "per_device_eval_batch_size": 4, "max_steps": 2, "logging_steps": 1},
        **{"optim": "sgd", "learning_rate": 0.1, "use_cpu": device == "cpu", "bf16": device == "cuda"},
        **{"report_to": [], "save_strategy": "no", "disable_tqdm": True, "gradient_checkpointing": False},
    }


def make_trainer(folder, kind, family="llama", *, lora=False, model_changes=None, device="cpu", **options):
    """The model comes from a folder, since TRL loads the reference model from the same place."""
    build(family, eos_token_id=1, **model_changes or {}).save_pretrained(folder / "model")
    columns, own_options = KINDS[kind]
    data = datasets.Dataset.from_dict(columns)
    transformers.set_seed(0)
    return getattr(trl, f"{kind}Trainer")(
        transformers.AutoModelForCausalLM.from_pretrained(folder / "model"),
        args=getattr(trl, f"{kind}Config")(**settings(folder, device) | own_options | options),
        train_dataset=data,
        eval_dataset=data,
        processing_class=make_tokenizer(),
        peft_config=peft.LoraConfig(target_modules="all-linear", init_lora_weights=False) if lora else None,
        **{"reward_funcs": reward} if own_options else {},
    )


def outcome(trainer):
    """All logged numbers but times, and the weights' change, which under SGD is the sum of the gradients."""
    weights = [weight for weight in trainer.model.parameters() if weight.requires_grad]
    before = torch.nn.utils.parameters_to_vector(weights).detach()
    transformers.set_seed(0)
    trainer.train()
    trainer.evaluate()
    logged = {
        (index, name): value
        for index, entry in enumerate(trainer.state.log_history)
        for name, value in entry.items()
        if not any(word in name for word in ("time", "second", "mfu"))
    }
    return logged, torch.nn.utils.parameters_to_vector(weights).detach() - before


def assert_same_training(make, *, limit=2e-4, **patch_options):
    """Returns the report, and the ops that ran."""
    expected, trainer = outcome(make()), make()
    report = torchweld.patch_trainer(trainer, **patch_options)
    with ops_run() as ops:
        logged, change = outcome(trainer)
    assert logged == pytest.approx(expected[0], rel=limit, abs=limit / 5, nan_ok=True)
    assert change.any()
    assert_close(change, expected[1], 5 * limit)
    return report, ops


CASES = {
    "sft": ("SFT", {"gradient_accumulation_steps": 2, "per_device_train_batch_size": 2}),
    "sft-lora": ("SFT", {"lora": True, "gradient_checkpointing": True, "loss_type": "dft"}),
    "sft-experts": ("SFT", {"family": "qwen3_moe", "padding_free": True, "max_length": None}),
    "dpo": ("DPO", {"use_weighting": True}),
    "dpo-lora-cap": (
        "DPO",
        {"lora": True, "family": "gemma2", "model_changes": {"attn_logit_softcapping": None}},
    ),
    "kto": ("KTO", {}),
    "grpo": ("GRPO", {}),
    "grpo-entropy-bonus": ("GRPO", {"entropy_coef": 0.5, "beta": 0.0}),
    "rloo": ("RLOO", {}),
}
