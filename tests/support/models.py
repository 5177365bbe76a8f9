"""Tiny models of the main kinds in transformers, and ways to compare it with its stock twin."""

import collections
import contextlib
import copy

import pytest
import torch

import torchweld
from tests.support.accuracy import rms
from tests.support.recording import ops_run

transformers = pytest.importorskip("transformers")

VOCABULARY = 264
IMAGE_TOKEN = 260

_DENSE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "initializer_range": 0.08,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
_ROUTED = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_SHARED = _ROUTED | {"shared_expert_intermediate_size": 32}
_WINDOW = {"sliding_window": 9}
_SOME_WINDOWS = _WINDOW | {"use_sliding_window": True, "max_window_layers": 1}
_HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 64,
}
_LATENT = {
    "num_key_value_heads": 4,
    "kv_lora_rank": 24,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 16,
    "v_head_dim": 24,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "first_k_dense_replace": 1,
    "n_group": 1,
    "topk_group": 1,
}
_YARN = {"rope_type": "yarn", "factor": 4.0, "mscale": 1.0, "mscale_all_dim": 1.0, "rope_theta": 1e4}
_GROWING_QUERIES = {"llama_4_scaling_beta": 0.5, "original_max_position_embeddings": 8, "partial_rotary_factor": 0.5}
_MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
_TOWER = {
    "depth": 2,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_heads": 2,
    "out_hidden_size": 64,
    "patch_size": 2,
}
_IMAGES = {
    "image_token_id": IMAGE_TOKEN,
    "video_token_id": 261,
    "vision_start_token_id": 262,
    "vision_end_token_id": 263,
}

FAMILIES = {
    "llama": _DENSE,
    "mistral": _DENSE | _WINDOW,
    "qwen2": _DENSE | _SOME_WINDOWS,
    "qwen2_moe": _DENSE | _SHARED | _SOME_WINDOWS,
    "qwen3": _DENSE | {"tie_word_embeddings": True},
    "qwen3_moe": _DENSE | _ROUTED | {"output_router_logits": True},
    "gemma2": _DENSE
    | _WINDOW
    | {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0, "query_pre_attn_scalar": 9},
    "gpt2": {"vocab_size": VOCABULARY, "n_embd": 64, "n_layer": 2, "n_head": 4, "scale_attn_by_inverse_layer_idx": True}
    | dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.0)
    | {"initializer_range": 0.08, "pad_token_id": 0, "bos_token_id": None, "eos_token_id": None},
    "deepseek_v2": _DENSE | _LATENT | {"q_lora_rank": None},
    "deepseek_v3": _DENSE | _LATENT | {"q_lora_rank": 40, "rope_parameters": _YARN},
    "glm4_moe_lite": _DENSE | _LATENT | {"q_lora_rank": 40, "rope_interleave": False},
    "mistral4": _DENSE | _LATENT | {"q_lora_rank": 40, "head_dim": 32, "rope_parameters": _YARN | _GROWING_QUERIES},
    "gpt_oss": _DENSE | _WINDOW | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "gemma3_text": _DENSE | _WINDOW | {"layer_types": ["sliding_attention", "full_attention"]},
    "olmo_hybrid": _DENSE | _HYBRID | {"head_dim": 16},
    "qwen3_next": _DENSE | _SHARED | _HYBRID,
    "qwen3_5_text": _DENSE | _HYBRID,
    "qwen3_5": _IMAGES | {"text_config": _DENSE | _HYBRID, "vision_config": _TOWER | {"num_position_embeddings": 16}},
    "qwen3_5_moe": _IMAGES
    | {"text_config": _DENSE | _SHARED | _HYBRID, "vision_config": _TOWER | {"num_position_embeddings": 16}},
    "qwen2_5_vl": _IMAGES
    | {
        "text_config": _DENSE | {"rope_parameters": _MROPE},
        "vision_config": _TOWER | {"window_size": 8, "fullatt_block_indexes": [1]},
    },
}

each_family = pytest.mark.parametrize("family", FAMILIES)


def build(family, **changes):
    """Gemma 2's stock model caps its scores only under eager attention, and SDPA has no sinks for gpt-oss."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **copy.deepcopy(FAMILIES[family]) | changes)
    has_tower = "vision_config" in FAMILIES[family]
    make = (transformers.AutoModelForImageTextToText if has_tower else transformers.AutoModelForCausalLM).from_config
    if family == "mistral4":  # which the automatic class does not list
        make = transformers.Mistral4ForCausalLM._from_config
    return perturb(make(config, attn_implementation="eager" if family in ("gemma2", "gpt_oss") else "sdpa"))


def perturb(model):
    """Initial norm weights and biases would hide a missing term."""
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith("A_log"):
                parameter.uniform_(-4, -1)  # long memories, so that a lost or leaked state shows
            elif parameter.dim() == 1:
                parameter.add_(0.1 * torch.randn_like(parameter))
    return model.train()


def stock_and_patched(family, **changes):
    stock = build(family, **changes)
    patched = copy.deepcopy(stock)
    torchweld.patch(patched)
    return stock, patched


def token_ids(*shape):
    return torch.randint(1, 256, shape, generator=torch.Generator().manual_seed(1))


def assert_close(actual, expected, limit=2e-4):
    actual, expected = actual.double(), expected.double()
    assert actual.shape == expected.shape and rms(actual - expected) <= limit * rms(expected) + 1e-8


def assert_same_gradients(patched, stock, limit=2e-4):
    for (name, ours), theirs in zip(patched.named_parameters(), stock.parameters(), strict=True):
        assert (ours.grad is None) == (theirs.grad is None), name
        if ours.grad is not None:
            assert_close(ours.grad, theirs.grad, limit)


def assert_same_backward(patched, stock, actual, expected):
    """Compares each parameter's gradients from `actual` and `expected`, for several random upstream gradients at once.

    Under a single one, the gradient of a scalar parameter can happen to cancel to the size of its rounding error.
    """
    gradients = collections.defaultdict(list)
    for upstream in torch.randn(4, *expected.shape, generator=torch.Generator().manual_seed(2)).to(expected):
        patched.zero_grad()
        stock.zero_grad()
        torch.autograd.backward([actual, expected], [upstream] * 2, retain_graph=True)
        for (name, ours), theirs in zip(patched.named_parameters(), stock.parameters(), strict=True):
            assert (ours.grad is None) == (theirs.grad is None), name
            if ours.grad is not None:
                gradients[name].append(torch.stack([ours.grad, theirs.grad]))
    assert gradients
    for name in gradients:
        assert_close(*torch.stack(gradients[name], 1))


def assert_same_step(stock, patched, runs=("attention",), **batch):
    """Returns the patched model's output. `runs` names private ops that it must reach."""
    expected = stock(**batch)
    with ops_run() if runs else contextlib.nullcontext(set()) as ops:
        actual = patched(**batch)
    assert set(ops) >= set(runs)
    assert type(actual) is type(expected)
    assert_close(actual.loss, expected.loss)
    torch.autograd.backward([expected.loss, actual.loss])
    assert_same_gradients(patched, stock)
    return actual
