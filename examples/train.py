"""Trains one small model twice from the same seed, on torchweld and on plain PyTorch, and compares the runs."""

import argparse
import math
import multiprocessing
import resource
import statistics
import sys
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

import torchweld
from examples.hybrid_model import HybridModel, Parts
from examples.plain_parts import PLAIN_PARTS


@dataclass(frozen=True)
class Settings:
    device: str
    width: int
    layers: int
    batch: int
    context: int
    steps: int
    learning_rate: float


ON_GPU = Settings("cuda", width=512, layers=4, batch=16, context=2048, steps=100, learning_rate=1e-3)
ON_CPU = Settings("cpu", width=128, layers=3, batch=4, context=256, steps=100, learning_rate=3e-3)


@dataclass(frozen=True)
class Outcome:
    loss: float
    tokens_per_second: float
    peak_mib: float
    backends: dict[str, str]


class BackendLog(TorchFunctionMode):
    """While it is entered, notes which backend takes each torchweld op."""

    def __init__(self) -> None:
        super().__init__()
        self.backends: dict[str, str] = {}

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(function, "namespace", None) == "torchweld":
            name = function.overloadpacket.__name__
            self.backends[name] = torchweld.select_backend(name, *args, **kwargs or {}).name
        return function(*args, **kwargs or {})


def show_progress(label: str, step: int, steps: int, loss: float) -> None:
    done = 30 * step // steps
    line = f"{label:<10}[{'#' * done}{'.' * (30 - done)}] {step}/{steps}  loss {loss:.3f}"
    if sys.stdout.isatty():
        print(f"\r{line}", end="\n" if step == steps else "", flush=True)
    elif 4 * step // steps > 4 * (step - 1) // steps:
        print(line, flush=True)


def peak_mib(device: str) -> float:
    if device == "cuda":
        return torch.cuda.max_memory_allocated() / 2**20
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10


def train(label: str, text: bytes, settings: Settings) -> Outcome:
    log = BackendLog()
    torch.manual_seed(0)
    model = HybridModel(settings.width, settings.layers, Parts() if label == "torchweld" else PLAIN_PARTS)
    model.to(settings.device)
    optimizer = torch.optim.AdamW(model.parameters(), settings.learning_rate, betas=(0.9, 0.95), fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / 10, (1 + math.cos(math.pi * step / settings.steps)) / 2)
    )
    windows = (
        torch.frombuffer(bytearray(text), dtype=torch.uint8).to(settings.device).unfold(0, settings.context + 1, 1)
    )
    starts = torch.randint(len(windows), (settings.steps, settings.batch)).to(settings.device)
    low_precision = settings.device == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)

    losses, seconds, memory_before = [], [], peak_mib(settings.device)
    for step, batch in enumerate(starts, 1):
        began = time.perf_counter()
        with (
            torch.autocast(settings.device, torch.bfloat16, enabled=low_precision),
            log if step == 1 else nullcontext(),
        ):
            loss = model(windows[batch].long())
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        seconds.append(time.perf_counter() - began)
        show_progress(label, step, settings.steps, losses[-1])

    speed = settings.batch * settings.context / statistics.median(seconds)
    return Outcome(statistics.fmean(losses[-10:]), speed, peak_mib(settings.device) - memory_before, log.backends)


def byte_entropy(text: bytes) -> float:
    return -sum(count / len(text) * math.log(count / len(text)) for count in Counter(text).values())


def print_comparison(ours: Outcome, plain: Outcome, entropy: float) -> None:
    rows = [
        ("", "torchweld", "PyTorch"),
        ("final loss, nats a byte", f"{ours.loss:.4f}", f"{plain.loss:.4f}"),
        ("tokens a second", f"{ours.tokens_per_second:,.0f}", f"{plain.tokens_per_second:,.0f}"),
        ("peak memory of training, MiB", f"{ours.peak_mib:,.0f}", f"{plain.peak_mib:,.0f}"),
        *((op, backend, "eager") for op, backend in ours.backends.items()),
    ]
    print("", *(f"{label:<30}{left:>12}{right:>12}" for label, left, right in rows), sep="\n")
    print(f"\nThe losses differ by {abs(ours.loss / plain.loss - 1):.2%}. Byte frequencies alone give {entropy:.4f}.")


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/demo", description=__doc__)
    parser.add_argument(
        "text_file", nargs="?", type=Path, help="by default, the language reference that ships with Python"
    )
    parser.add_argument("--steps", type=int, default=100)
    options = parser.parse_args()
    try:
        text = options.text_file.read_bytes() if options.text_file else "\n".join(topics.values()).encode()
    except OSError as error:
        parser.error(f"cannot read text_file: {error}")
    if len(text) < 64:
        parser.error(f"text_file must hold at least 64 bytes, but {options.text_file} has {len(text)}")
    if options.steps < 1:
        parser.error(f"--steps must be at least 1, but got {options.steps}")

    settings = ON_GPU if torch.cuda.is_available() else ON_CPU
    settings = replace(settings, steps=options.steps, context=min(settings.context, len(text) // 2))
    place = torch.cuda.get_device_name() if settings.device == "cuda" else "the CPU"
    print(f"Training on {len(text):,} bytes, {settings.batch} x {settings.context} at a time, on {place}\n", flush=True)
    outcomes = []
    for label in ("torchweld", "PyTorch"):
        # A process each, so that neither run's peak memory includes the other's.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            outcomes.append(process.submit(train, label, text, settings).result())
    print_comparison(outcomes[0], outcomes[1], byte_entropy(text))


if __name__ == "__main__":
    main()
