"""Times a training step of transformers and diffusers models at their real widths, stock and patched."""

import argparse
import importlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

import torchweld
from benchmarks.harness import clock, random

Workload = tuple[torch.nn.Module, Callable[[], Tensor]]


def _language_model(family: str, **sizes: Any) -> Workload:
    """Four layers and the head, on 2 x 8192 tokens."""
    transformers = importlib.import_module("transformers")
    config = transformers.AutoConfig.for_model(family, num_hidden_layers=4, **sizes)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        ids = torch.randint(config.vocab_size, (2, 8192))
    return model, lambda: model(ids, labels=ids, use_cache=False).loss


def _vae_decoder() -> Workload:
    """SDXL's, on one image of 1024 pixels."""
    decoder_class = importlib.import_module("diffusers.models.autoencoders.vae").Decoder
    with torch.device("cuda"):
        model = decoder_class(4, 3, ("UpDecoderBlock2D",) * 4, (128, 256, 512, 512)).bfloat16()
    latent = random(1, 4, 128, 128)
    return model, lambda: model(latent).float().square().mean()


MODELS: dict[str, Callable[[], Workload]] = {
    "llama-3-8b": partial(_language_model, "llama", vocab_size=128256, intermediate_size=14336, num_key_value_heads=8),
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


def measure(model: torch.nn.Module, find_loss: Callable[[], Tensor]) -> tuple[float, int, float]:
    """A step's milliseconds and peak MiB, parameters included, and its loss."""

    def step() -> Tensor:
        loss = find_loss()
        loss.backward()
        model.zero_grad()
        return loss.detach()

    torch.cuda.reset_peak_memory_stats()
    loss = step().item()
    peak_mib = torch.cuda.max_memory_allocated() >> 20
    return clock(step)[0], peak_mib, loss


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.models", description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"any of {', '.join(MODELS)}; all by default")
    options = parser.parse_args()
    if unknown := set(options.models) - set(MODELS):
        parser.error(f"unknown model {', '.join(sorted(unknown))}")
    if not torch.cuda.is_available():
        parser.error("the benchmarks need a GPU")

    print(f"{torch.cuda.get_device_name()}\n{'':<28}{'step, ms':>10}{'peak MiB':>10}{'loss':>10}")
    for name in options.models or MODELS:
        torch.manual_seed(0)
        model, find_loss = MODELS[name]()
        for label in ("stock", "patched"):
            if label == "patched":
                torchweld.patch(model)
            milliseconds, peak_mib, loss = measure(model, find_loss)
            print(f"{f'{name}, {label}':<28}{milliseconds:>10.1f}{peak_mib:>10}{loss:>10.4f}", flush=True)
        del model, find_loss


if __name__ == "__main__":
    main()
