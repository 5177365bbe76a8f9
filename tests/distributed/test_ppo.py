import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from tests.support.models import IMAGE_TOKEN, assert_same_gradients, stock_and_patched, token_ids

pytestmark = pytest.mark.xdist_group("ranks")


def on_update(group):
    """Each rank has two micro-batches of one answer about an image, and all answers differ in length."""
    from examples import ppo  # needs transformers

    stock, patched = stock_and_patched("qwen2_5_vl")
    rollouts, token_losses = [], []
    for index, ids in enumerate(token_ids(2 * dist.get_world_size(), 1, 30)):
        ids = ids.index_fill(1, torch.arange(3, 7), IMAGE_TOKEN)
        inputs = {
            "input_ids": ids,
            "pixel_values": torch.randn(16, 3 * 2 * 2 * 2),
            "image_grid_thw": torch.tensor([[1, 4, 4]]),
            "mm_token_type_ids": (ids == IMAGE_TOKEN).int(),
        }
        distribution = torch.distributions.Categorical(logits=stock(**inputs).logits[:, :-1])
        logprobs = distribution.log_prob(ids[:, 1:])
        old, advantage = logprobs.detach() + 0.2 * torch.randn(1, 29), torch.randn(1, 1)
        is_answer = torch.arange(29)[None] >= 8 + 3 * index
        rollouts.append(ppo.Rollouts(inputs, is_answer, old, advantage))
        ratio = (logprobs - old).exp()
        gain = advantage * (ratio.clamp(max=1 + ppo.CLIP) if advantage > 0 else ratio.clamp(min=1 - ppo.CLIP))
        token_losses.append((-gain - ppo.ENTROPY_BONUS * distribution.entropy())[is_answer])
    torch.cat(token_losses).mean().backward()

    mine = rollouts[2 * dist.get_rank() :][:2]
    ppo.accumulate_gradients(DistributedDataParallel(ppo.Policy(patched)), mine)
    assert_same_gradients(patched, stock)
    assert patched.model.visual.blocks[0].attn.qkv.weight.grad.any()


def test_a_ppo_update_of_a_vision_model_equals_the_stock_one_process_update(ranks):
    ranks.run(4, on_update)
