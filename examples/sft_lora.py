"""Fine-tunes a pretrained model with TRL's SFTTrainer and LoRA, stock and patched, and compares the runs."""

import argparse
import gc
import statistics
import tempfile
import time
from itertools import pairwise
from pydoc_data.topics import topics
from typing import Any

import datasets  # type: ignore[import-untyped]
import peft
import torch
import transformers
from trl.trainer.sft_config import SFTConfig
from trl.trainer.sft_trainer import SFTTrainer

import torchweld


class Stopwatch(transformers.TrainerCallback):
    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self.times = [time.perf_counter()]

    def on_log(self, *args: Any, **kwargs: Any) -> None:
        """Logging has read the step's loss, so the GPU has finished it."""
        if "loss" in kwargs["logs"]:
            self.times.append(time.perf_counter())


def help_topics(characters: int) -> list[dict[str, str]]:
    """Each passage of Python's own help is cut into a prompt, and a completion for the model to learn."""
    passages = [
        text[start : start + characters] for text in topics.values() for start in range(0, len(text), characters)
    ]
    # The prompt is short enough to leave room for a completion even if each character is a token.
    cuts = [(text, text.find(" ", len(text) // 6)) for text in passages]
    return [{"prompt": text[:cut].rstrip(), "completion": " " + text[cut:].strip()} for text, cut in cuts if cut > 0]


def finetune(options: argparse.Namespace, tokenizer: Any, is_patched: bool, folder: str) -> str:
    """Returns a row of the comparison. The losses are those of passages that it does not train on."""
    on_gpu = torch.cuda.is_available()
    transformers.set_seed(0)
    stopwatch = Stopwatch()
    data = datasets.Dataset.from_list(help_topics(3 * options.context)).train_test_split(test_size=8, seed=0)
    trainer = SFTTrainer(
        transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype="bfloat16" if on_gpu else "float32"),
        SFTConfig(
            folder,
            max_steps=options.steps,
            per_device_train_batch_size=options.batch,
            max_length=options.context,
            learning_rate=options.learning_rate,
            use_cpu=not on_gpu,
            bf16=on_gpu,
            logging_steps=1,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
        ),
        train_dataset=data["train"],
        eval_dataset=data["test"],
        processing_class=tokenizer,
        peft_config=peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"),
        callbacks=[stopwatch],
    )
    trainer.remove_callback(transformers.PrinterCallback)
    if is_patched:
        print(torchweld.patch_trainer(trainer), end="\n\n")
    before = trainer.evaluate()["eval_loss"]
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    trainer.train()

    steps = [entry for entry in trainer.state.log_history if "loss" in entry]
    timeline = zip([0, *(step["num_tokens"] for step in steps)], stopwatch.times, strict=True)
    speed = statistics.median((tokens - done) / (end - start) for (done, start), (tokens, end) in pairwise(timeline))
    memory = f"{torch.cuda.max_memory_allocated() >> 20:,}" if on_gpu else "-"
    return f"{before:>12.4f}{trainer.evaluate()['eval_loss']:>12.4f}{speed:>12,.0f}{memory:>12}"


def main(arguments: list[str] | None = None) -> None:
    on_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(prog="python -m examples.sft_lora", description=__doc__)
    default = "HuggingFaceTB/SmolLM2-135M-Instruct"
    parser.add_argument("model", nargs="?", default=default, help="a name on the Hugging Face Hub, or a folder")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--batch", type=int, default=16 if on_gpu else 2)
    parser.add_argument("--context", type=int, default=1024 if on_gpu else 64)
    parser.add_argument("--learning-rate", type=float, default=5e-4)
    options = parser.parse_args(arguments)
    if min(options.steps, options.batch, options.context - 15) < 1:
        parser.error("--steps and --batch must be at least 1, and --context at least 16")
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    except (OSError, ValueError) as error:
        parser.error(f"cannot read model: {error}")

    datasets.disable_progress_bars()
    rows = [f"{'':<8}{'loss before':>12}{'loss after':>12}{'tokens/s':>12}{'peak MiB':>12}"]
    for label in ("stock", "patched"):
        gc.collect()  # The first trainer's memory must not count in the second's peak.
        with tempfile.TemporaryDirectory() as folder:
            rows.append(f"{label:<8}{finetune(options, tokenizer, label == 'patched', folder)}")
    print(*rows, sep="\n")


if __name__ == "__main__":
    main()
