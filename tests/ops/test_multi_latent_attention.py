"""The whole layer, against transformers' own."""

import copy
from itertools import pairwise

import pytest
import torch

from tests.registry.rope import SPEC  # noqa: F401  (runs these tests with that op's)
from tests.support.accuracy import rms
from tests.support.spec import Target, case
from torchweld.nn import MultiLatentAttention

on_each_device = pytest.mark.parametrize(
    "target", [case(Target("cpu", "auto", torch.float32)), case(Target("cuda", "auto", torch.bfloat16))]
)


def make_layer(target, **options):
    torch.manual_seed(0)
    layer = MultiLatentAttention(48, 2, kv_lora_rank=32, device=target.device, dtype=target.dtype, **options)
    for parameter in layer.parameters():
        torch.nn.init.normal_(parameter, std=parameter.shape[1] ** -0.5 if parameter.dim() == 2 else 1)
    return layer


def assert_close(actual, expected):
    limit = 1e-4 if actual.dtype == torch.float32 else 0.03
    assert actual.shape == expected.shape and rms(actual.double() - expected) <= limit * rms(expected.double())


@pytest.mark.parametrize("options", [{"q_lora_rank": 24}, {"q_lora_rank": None, "rope_interleave": False}], ids=str)
def test_results_and_gradients_are_those_of_transformers(options):
    modeling = pytest.importorskip("transformers.models.deepseek_v3.modeling_deepseek_v3")
    target = Target("cpu", "auto", torch.float32)
    sizes = {"hidden_size": 48, "num_attention_heads": 2, "num_key_value_heads": 2, "kv_lora_rank": 32}
    config = modeling.DeepseekV3Config(**sizes, **options, attn_implementation="sdpa")
    ours, theirs = make_layer(target, **options), modeling.DeepseekV3Attention(config, 0)
    theirs.load_state_dict(ours.state_dict())
    x, upstream = target.maker().normal(2, 2, 70, 48)
    cos, sin = modeling.DeepseekV3RotaryEmbedding(config)(x, torch.arange(70)[None])
    actual, (expected, _) = ours(x, cos[0, :, :32], sin[0, :, :32]), theirs(x, (cos, sin), None)
    assert_close(actual, expected)
    torch.autograd.backward([actual, expected], [upstream, upstream])
    for name, parameter in ours.named_parameters():
        assert_close(parameter.grad, theirs.get_parameter(name).grad)


@on_each_device
def test_packed_sequences_equal_separate_calls_in_float64(target):
    make, bounds = target.maker(), [0, 2, 2, 72, 100]
    layer, x, phases = make_layer(target), make.normal(1, 105, 48), make.normal(105, 32, dtype=torch.float32)
    out = layer(x, phases.cos(), phases.sin(), cu_seqlens=make.indices(bounds))
    exact, x, phases = copy.deepcopy(layer).double(), x.double(), phases.double()
    alone = [
        exact(x[:, start:end], phases[start:end].cos(), phases[start:end].sin()) for start, end in pairwise(bounds)
    ]
    expected = torch.cat([*alone, torch.zeros_like(x[:, 100:])], 1)
    assert_close(out, expected)
    torch.autograd.backward([out, expected], [x.to(out), x])
    for parameter, truth in zip(layer.parameters(), exact.parameters(), strict=True):
        assert_close(parameter.grad, truth.grad)


def test_bad_arguments():
    with pytest.raises(ValueError, match="qk_rope_head_dim must be even, but got 3"):
        MultiLatentAttention(8, 2, qk_rope_head_dim=3)
    with pytest.raises(ValueError, match="q_lora_rank must be positive"):
        MultiLatentAttention(8, 2, q_lora_rank=0)
    layer, table = MultiLatentAttention(8, 1), torch.ones(5, 32)
    with pytest.raises(ValueError, match=r"hidden_states must have shape \[batch, tokens, 8\]"):
        layer(torch.ones(5, 8), table, table)
    with pytest.raises(ValueError, match="cos must have 32 angles"):
        layer(torch.ones(1, 5, 8), table[:, :16], table[:, :16])
    with pytest.raises(ValueError, match="cu_seqlens needs a batch of 1, but got 2"):
        layer(torch.ones(2, 5, 8), table, table, cu_seqlens=torch.tensor([0, 5]))
