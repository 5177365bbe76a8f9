"""Times a training step of transformers and diffusers models at their real widths, patched and in other ways."""

import argparse
import importlib.util
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor

import torchweld
from benchmarks.harness import clock, random
from benchmarks.peers import allow_fla_backward

Workload = tuple[Any, Callable[[], Tensor]]
"""A model or a trainer, and what computes its loss."""


def _plain(ids: Tensor) -> dict[str, Tensor]:
    return {"input_ids": ids, "labels": ids}


def _packed(ids: Tensor) -> dict[str, Tensor]:
    """The row holds ten documents of unequal lengths."""
    documents = [torch.arange(ids.shape[1] * share // 32) for share in (8, 1, 4, 2, 6, 1, 3, 2, 4, 1)]
    return _plain(ids) | {"position_ids": torch.cat(documents)[None]}


def _padded(ids: Tensor) -> dict[str, Tensor]:
    """55% of the four rows' tokens are real, and the second half of each row's are labelled."""
    at, lengths = torch.arange(ids.shape[1]), (torch.tensor([1, 0.6, 0.4, 0.2]) * ids.shape[1]).long()[:, None]
    labels = ids.where((at < lengths) & (at >= lengths // 2), -100)
    return {"input_ids": ids, "attention_mask": (at < lengths).long(), "labels": labels}


def _one_prompt(ids: Tensor) -> dict[str, Tensor]:
    """The rows share their first three quarters, and the rest is labelled."""
    is_completion = torch.arange(ids.shape[1]) >= ids.shape[1] * 3 // 4
    return {"input_ids": ids.where(is_completion, ids[0]), "labels": ids.where(is_completion, -100)}


def _language_model(
    family: str,
    shape: tuple[int, int] = (2, 8192),
    make_batch: Callable[[Tensor], dict[str, Tensor]] = _plain,
    has_lora: bool = False,
    **sizes: Any,
) -> Workload:
    """Four layers and the head, unless `sizes` says otherwise."""
    transformers = importlib.import_module("transformers")
    config = transformers.AutoConfig.for_model(family, **{"num_hidden_layers": 4, "pad_token_id": None} | sizes)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        batch = make_batch(torch.randint(config.vocab_size, shape))
        if has_lora:
            peft = importlib.import_module("peft")
            model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear"))
    autocast = torch.autocast("cuda", torch.bfloat16, enabled=has_lora)
    return model, autocast(lambda: model(**batch, use_cache=False).loss)


def _under_sft_trainer(family: str, shape: tuple[int, int], **sizes: Any) -> Workload:
    """A step is the trainer's own loss and its backward, without checkpointing or the optimizer."""
    datasets, tokenizers, transformers, trl = map(
        importlib.import_module, ("datasets", "tokenizers", "transformers", "trl")
    )
    model = _language_model(family, shape, **sizes)[0]
    data = datasets.Dataset.from_dict({"input_ids": torch.randint(model.config.vocab_size, shape).tolist()})
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<end>": 0}))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>", pad_token="<end>")
    options = {"max_length": shape[1], "gradient_checkpointing": False, "bf16": False, "report_to": []}
    trainer = trl.SFTTrainer(
        model, trl.SFTConfig(tempfile.gettempdir(), **options), train_dataset=data, processing_class=tokenizer
    )
    batch = {name: x.to(model.device) for name, x in trainer.data_collator(list(trainer.train_dataset)).items()}
    return trainer, lambda: trainer.compute_loss(trainer.model, dict(batch))


def _widths(vocabulary: int, hidden: int, inner: int, heads: int, key_heads: int, head_size: int) -> dict[str, Any]:
    sizes = {"vocab_size": vocabulary, "hidden_size": hidden, "intermediate_size": inner}
    return sizes | {"num_attention_heads": heads, "num_key_value_heads": key_heads, "head_dim": head_size}


def _vae_decoder() -> Workload:
    """SDXL's, on one image of 1024 pixels."""
    decoder_class = importlib.import_module("diffusers.models.autoencoders.vae").Decoder
    with torch.device("cuda"):
        model = decoder_class(4, 3, ("UpDecoderBlock2D",) * 4, (128, 256, 512, 512)).bfloat16()
    latent = random(1, 4, 128, 128)
    return model, lambda: model(latent).float().square().mean()


_QWEN3_8B = _widths(151936, 4096, 12288, 32, 8, 128)
_THREE_WINDOWS = ["sliding_attention"] * 3 + ["full_attention"]
MODELS: dict[str, Callable[[], Workload]] = {
    "llama-3-8b": partial(_language_model, "llama", vocab_size=128256, intermediate_size=14336, num_key_value_heads=8),
    "qwen3-8b": partial(_language_model, "qwen3", (2, 4096), **_QWEN3_8B),
    "qwen3-1.7b-all-28-layers": partial(
        _language_model, "qwen3", (2, 4096), num_hidden_layers=28, **_widths(151936, 2048, 6144, 16, 8, 128)
    ),
    "llama-3-8b-lora": partial(
        _language_model, "llama", (2, 4096), has_lora=True, **_widths(128256, 4096, 14336, 32, 8, 128)
    ),
    "qwen3-8b-padded": partial(_language_model, "qwen3", (4, 2048), _padded, **_QWEN3_8B),
    "qwen3-8b-one-prompt": partial(_language_model, "qwen3", (4, 4096), _one_prompt, **_QWEN3_8B),
    "qwen3-8b-sft": partial(_under_sft_trainer, "qwen3", (2, 4096), **_QWEN3_8B),
    "gemma4": partial(
        _language_model, "gemma4_text", (1, 8192), layer_types=_THREE_WINDOWS, hidden_size_per_layer_input=0
    ),
    "kimi-linear": partial(_language_model, "kimi_linear", (1, 4096), num_experts=64),
    "glm-5": partial(_language_model, "glm_moe_dsa", (1, 8192), num_hidden_layers=2),
    "smollm3-packed": partial(
        _language_model, "smollm3", (1, 8192), _packed, **_widths(128256, 2048, 11008, 16, 4, 128)
    ),
    "gemma3-4b": partial(
        _language_model,
        "gemma3_text",
        (2, 4096),
        **_widths(262208, 2560, 10240, 8, 4, 256),
        sliding_window=1024,
        layer_types=_THREE_WINDOWS,
    ),
    "gpt-oss-20b": partial(
        _language_model, "gpt_oss", (4, 2048), **_widths(201088, 2880, 2880, 64, 8, 64), num_local_experts=32
    ),
    "deepseek-v2-lite": partial(
        _language_model,
        "deepseek_v3",
        vocab_size=102400,
        hidden_size=2048,
        intermediate_size=10944,
        num_attention_heads=16,
        num_key_value_heads=16,
        q_lora_rank=None,
        first_k_dense_replace=1,
        moe_intermediate_size=1408,
        n_routed_experts=64,
        n_shared_experts=2,
        num_experts_per_tok=6,
        n_group=1,
        topk_group=1,
    ),
    "qwen3-next": partial(_language_model, "qwen3_next", num_experts=64),
    "sdxl-vae-decoder": _vae_decoder,
}


def _apply_liger(model: Any, fuses_head: bool) -> None:
    """The experts stay with ``torch._grouped_mm``, which is faster than Liger's are without minutes of tuning."""
    patches = importlib.import_module("liger_kernel.transformers.monkey_patch")
    loss = {"fused_linear_cross_entropy": fuses_head, "cross_entropy": not fuses_head}
    if model.config.model_type == "deepseek_v3":  # which Liger does not know, though its parts are Llama's
        patches.apply_liger_kernel_to_llama(**loss)
        if fuses_head:
            model.forward = MethodType(patches.llama_lce_forward, model)
    else:
        patches._apply_liger_kernel_to_instance(model, swiglu=False, **loss)
    for module in model.modules():
        if type(module).__name__ == "DeepseekV3RMSNorm":
            patches._patch_rms_norm_module(module)
        elif type(module).__name__.endswith("MLP") and hasattr(module, "gate_proj"):
            patches._patch_swiglu_module(module, patches.LigerSwiGLUMLP)


def _channels_last(model: Any, then: Callable[[Any], object]) -> None:
    then(model.to(memory_format=torch.channels_last))


def _keep_the_delta_rule_uncompiled(model: torch.nn.Module) -> None:
    """While torch 2.11's compiler traces it, transformers' wrapper calls its own slow loop in place of fla."""
    modeling = vars(sys.modules[type(model).__module__])
    for name in {"torch_chunk_gated_delta_rule", "chunk_kimi_delta_attention"} & modeling.keys():
        modeling[name] = torch.compiler.disable(modeling[name])


def _compile_whole(model: torch.nn.Module) -> None:
    _keep_the_delta_rule_uncompiled(model)
    model.compile()


def _compile_each_layer(model: torch.nn.Module) -> None:
    _keep_the_delta_rule_uncompiled(model)
    for module in model.modules():
        if type(module).__name__.endswith(("DecoderLayer", "ResnetBlock2D")):
            module.compile()


def _compile_each_layer_and_the_loss(model: Any) -> None:
    _compile_each_layer(model)
    model = model.get_base_model() if hasattr(model, "get_base_model") else model
    model.loss_function = torch.compile(model.loss_function)


CONTENDERS: dict[str, Callable[[Any], object]] = {
    "torchweld": torchweld.patch,
    "torchweld, channels last": partial(_channels_last, then=torchweld.patch),
    "torchweld, shared prefixes": partial(torchweld.patch, share_prefixes=True),
    "torchweld, trainer": torchweld.patch_trainer,
    "stock": lambda model: None,
    "stock, channels last": partial(_channels_last, then=lambda model: None),
    "fla": lambda model: allow_fla_backward(),
    "torch.compile": _compile_whole,
    "torch.compile, each layer": _compile_each_layer,
    "torch.compile, each layer and the loss": _compile_each_layer_and_the_loss,
    "Liger": partial(_apply_liger, fuses_head=True),
    "Liger, logits kept": partial(_apply_liger, fuses_head=False),
}


def contenders_of(name: str) -> list[str]:
    if "sft" in name:
        return ["torchweld, trainer", "stock"]
    suits = {
        "trainer": False,
        "channels last": "vae" in name,
        "fla": name in ("qwen3-next", "kimi-linear"),
        "Liger": not any(word in name for word in ("vae", "lora", "kimi", "glm")),
        "the loss": "vae" not in name,
        "shared prefixes": "prompt" in name,
    }
    return [contender for contender in CONTENDERS if all(suits[word] for word in suits if word in contender)]


def make_step(name: str, contender: str) -> Callable[[], Tensor]:
    """For a process of its own: peers change globals, and transformers looks for fla once, as it is imported."""
    if contender == "stock" or "fla" not in contenders_of(name):
        sys.modules["fla"] = None  # type: ignore[assignment]
    elif importlib.util.find_spec("fla"):
        allow_fla_backward()
    torch.manual_seed(0)
    subject, find_loss = MODELS[name]()
    CONTENDERS[contender](subject)
    model = subject if isinstance(subject, torch.nn.Module) else subject.model

    def step() -> Tensor:
        loss = find_loss()
        loss.backward()
        model.zero_grad()
        return loss.detach()

    return step


def measure(step: Callable[[], Tensor]) -> dict[str, float]:
    """The peak includes the parameters."""
    milliseconds, _ = clock(step, 1000)
    torch.cuda.reset_peak_memory_stats()
    loss = step().item()
    return {"step_ms": round(milliseconds, 1), "peak_mib": torch.cuda.max_memory_allocated() >> 20, "loss": loss}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.models", description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"any of {', '.join(MODELS)}; all by default")
    parser.add_argument("--only", choices=CONTENDERS, help="time this contender, on one model")
    options = parser.parse_args()
    if unknown := set(options.models) - set(MODELS):
        parser.error(f"unknown model {', '.join(sorted(unknown))}")
    if not torch.cuda.is_available():
        parser.error("the benchmarks need a GPU")
    if options.only:
        if len(options.models) != 1 or options.only not in contenders_of(options.models[0]):
            parser.error("--only needs one model, which that contender suits")
        return print(json.dumps(measure(make_step(options.models[0], options.only))))

    print(torch.cuda.get_device_name())
    for name in options.models or MODELS:
        for contender in contenders_of(name):
            command = [sys.executable, "-m", "benchmarks.models", name, "--only", contender]
            result = subprocess.run(command, capture_output=True, text=True)
            last_line = (result.stderr if result.returncode else result.stdout).strip().rpartition("\n")[2]
            print(name, contender, last_line, sep=" | ", flush=True)


if __name__ == "__main__":
    main()
