"""PPO-style updates of a patched transformers model, without its logits. Run it alone, or under ``torchrun``.

The reward is a toy: the share of an answer's tokens that are digits.
"""

import argparse
import contextlib
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import torchweld
from torchweld.distributed import aggregate_loss

CLIP, ENTROPY_BONUS = 0.2, 0.001


@dataclass(frozen=True)
class Rollouts:
    """One micro-batch. The last three are `[batch, tokens - 1]`, or broadcast to that."""

    inputs: dict[str, Tensor]
    is_answer: Tensor
    old_logprobs: Tensor
    advantages: Tensor


class Policy(nn.Module):
    """Gives each next token's log-probability, and the entropy there."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: Tensor, **inputs: Tensor) -> tuple[Tensor, Tensor]:
        hidden = self.model.base_model(input_ids=input_ids, use_cache=False, **inputs).last_hidden_state
        head = self.model.get_output_embeddings()
        return torchweld.linear_logprobs(hidden[:, :-1], head.weight, input_ids[:, 1:], head.bias, return_entropy=True)


def accumulate_gradients(policy: nn.Module, micro_batches: Sequence[Rollouts]) -> None:
    """Leaves the gradient of the mean over the answer tokens of all ranks and micro-batches."""
    tokens = torch.stack([batch.is_answer.sum() for batch in micro_batches]).sum()
    if dist.is_initialized():
        dist.all_reduce(tokens)
    for batch in micro_batches:
        waits = isinstance(policy, DistributedDataParallel) and batch is not micro_batches[-1]
        with policy.no_sync() if waits else contextlib.nullcontext():  # type: ignore[operator]
            logprobs, entropy = policy(**batch.inputs)
            ratio = (logprobs - batch.old_logprobs).exp()
            gain = torch.minimum(ratio * batch.advantages, ratio.clamp(1 - CLIP, 1 + CLIP) * batch.advantages)
            aggregate_loss(-gain - ENTROPY_BONUS * entropy, batch.is_answer, num_tokens=tokens).backward()


@torch.no_grad()
def roll_out(policy: Policy, tokenizer: Any, prompt: Tensor) -> tuple[Rollouts, float]:
    """Eight answers to one prompt, and their mean reward."""
    sampling = {"do_sample": True, "top_k": 0, "min_new_tokens": 12, "max_new_tokens": 12, "num_return_sequences": 8}
    ids = policy.model.generate(prompt, attention_mask=torch.ones_like(prompt), pad_token_id=0, **sampling)
    answers = ids[:, prompt.shape[1] :].tolist()
    is_digit = [[tokenizer.decode([token]).strip().isdigit() for token in answer] for answer in answers]
    rewards = torch.tensor(is_digit, device=ids.device).float().mean(1, keepdim=True)
    is_answer = (torch.arange(1, ids.shape[1], device=ids.device) >= prompt.shape[1]).expand(len(ids), -1)
    advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-6)
    return Rollouts({"input_ids": ids}, is_answer, policy(ids)[0], advantages), rewards.mean().item()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m examples.ppo", description=__doc__)
    parser.add_argument("model", help="a name on the Hugging Face Hub, or a folder")
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--prompt", default="The numbers were")
    options = parser.parse_args()

    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    if "LOCAL_RANK" in os.environ:
        if device.type != "cpu":
            torch.accelerator.set_device_index(int(os.environ["LOCAL_RANK"]))
        dist.init_process_group(dist.get_default_backend_for_device(device))
    rank = dist.get_rank() if dist.is_initialized() else 0
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
        model: Any = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    except (OSError, ValueError) as error:
        parser.error(f"cannot read model: {error}")
    torchweld.patch(model.to(device))
    policy = Policy(model).eval()  # dropout would move the ratio before any update
    trained = DistributedDataParallel(policy) if dist.is_initialized() else policy
    optimizer = torch.optim.AdamW(policy.parameters(), 2e-5)
    prompt = tokenizer(options.prompt, return_tensors="pt").input_ids.to(device)

    torch.manual_seed(rank)
    for step in range(options.steps):
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type != "cpu", cache_enabled=False):
            micro_batches, rewards = zip(*(roll_out(policy, tokenizer, prompt) for _ in range(2)), strict=True)
            for _ in range(2):
                accumulate_gradients(trained, micro_batches)
                optimizer.step()
                optimizer.zero_grad()
        if rank == 0:
            print(f"step {step}: reward {sum(rewards) / 2:.2f}", flush=True)
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
