"""Fine-tunes a pretrained transformers model twice on the same batches, stock and patched, and compares the runs."""

import argparse
import statistics
import time
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers
from torch import Tensor

import torchweld


def finetune(model: Any, batches: Tensor, learning_rate: float) -> str:
    """Returns a row of the comparison."""
    optimizer = torch.optim.AdamW(model.train().parameters(), learning_rate, fused=True)
    losses, seconds = [], []
    if batches.is_cuda:
        torch.cuda.reset_peak_memory_stats()
    for ids in batches:
        began = time.perf_counter()
        with torch.autocast(ids.device.type, torch.bfloat16, enabled=ids.is_cuda):
            loss = model(ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        seconds.append(time.perf_counter() - began)
    speed = batches[0].numel() / statistics.median(seconds)
    memory = f"{torch.cuda.max_memory_allocated() >> 20:,}" if batches.is_cuda else "-"
    return f"{losses[0]:>12.4f}{statistics.fmean(losses[-5:]):>12.4f}{speed:>12,.0f}{memory:>12}"


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    parser = argparse.ArgumentParser(prog="python -m examples.finetune", description=__doc__)
    parser.add_argument("model", help="a name on the Hugging Face Hub, or a folder")
    parser.add_argument("text_file", nargs="?", type=Path, help="by default, Python's own help topics")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--batch", type=int, default=8 if device == "cuda" else 2)
    parser.add_argument("--context", type=int, default=1024 if device == "cuda" else 64)
    parser.add_argument("--learning-rate", type=float, default=5e-5)
    options = parser.parse_args()
    if min(options.steps, options.batch, options.context - 1) < 1:
        parser.error("--steps and --batch must be at least 1, and --context at least 2")
    try:
        text = options.text_file.read_text() if options.text_file else "\n".join(topics.values())
        tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    except (OSError, ValueError) as error:
        parser.error(f"cannot read model or text_file: {error}")
    tokens = torch.tensor(tokenizer(text, verbose=False).input_ids)
    if len(tokens) < options.context:
        parser.error(f"text_file must have at least {options.context} tokens, but has {len(tokens)}")
    windows = tokens.unfold(0, options.context, 1)
    starts = torch.randint(len(windows), (options.steps, options.batch), generator=torch.Generator().manual_seed(0))

    rows = [f"{'':<8}{'first loss':>12}{'last loss':>12}{'tokens/s':>12}{'peak MiB':>12}"]
    for label in ("stock", "patched"):
        torch.manual_seed(0)
        model: Any = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
        if label == "patched":
            print(torchweld.patch(model), end="\n\n")
        rows.append(f"{label:<8}{finetune(model.to(device), windows[starts].to(device), options.learning_rate)}")
    print(*rows, sep="\n")


if __name__ == "__main__":
    main()
