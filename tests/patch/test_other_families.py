"""Every causal language model of transformers that can be shrunk: whatever `patch` switches in it, results stay."""

import copy
import warnings

import pytest
import torch

import torchweld
from tests.support.models import FAMILIES, assert_close, assert_same_gradients, perturb, token_ids, transformers

# Each configuration takes those of these that it knows.
SMALL = (
    FAMILIES["deepseek_v3"]
    | FAMILIES["qwen3_next"]
    | {
        "num_key_value_heads": 4,
        "head_dim": 16,
        "num_local_experts": 4,
        "sliding_window": 9,
        "use_sliding_window": True,
    }
    | {"ffn_dim": 96, "ffn_hidden_size": 96, "d_model": 64, "rotary_dim": 8}
    | {"decoder_layers": 2, "decoder_attention_heads": 4, "decoder_ffn_dim": 96, "is_decoder": True}
    | {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 16, "mamba_chunk_size": 16, "chunk_size": 16}
    | {"num_hidden_layers": 4, "max_window_layers": 2}
)
LEFT_TO_THE_FAMILY = ("layer_types", "rope_parameters")
MOST_PARAMETERS = 30_000_000
MUST_RUN = ("bert", "cohere", "gemma3_text", "gpt_neox", "mixtral", "olmo2", "phi3", "phimoe", "vaultgemma")


def shrink(family):
    default = transformers.AutoConfig.for_model(family)
    names = {name: default.attribute_map.get(name, name) for name in SMALL if name not in LEFT_TO_THE_FAMILY}
    sizes = {own: SMALL[name] for name, own in names.items() if own in vars(default)}
    sizes |= {name: 0.0 for name, value in vars(default).items() if "drop" in name and isinstance(value, float)}
    config = transformers.AutoConfig.for_model(family, **sizes)
    with torch.device("meta"):
        if transformers.AutoModelForCausalLM.from_config(config).num_parameters() > MOST_PARAMETERS:
            raise ValueError("it stays large")
    return perturb(transformers.AutoModelForCausalLM.from_config(config))


def step(model):
    torch.manual_seed(0)
    ids = token_ids(2, 20)
    mask = (torch.arange(20) < torch.tensor([[20], [15]])).long()
    loss = model.train()(input_ids=ids, attention_mask=mask, labels=ids.where(mask.bool(), -100), use_cache=False).loss
    loss.backward()
    return loss


def generate(model):
    mask = (torch.arange(12) >= torch.tensor([[0], [4]])).long()
    options = {"max_new_tokens": 3, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    return torch.stack(model.eval().generate(token_ids(2, 12), attention_mask=mask, **options).logits)


def stock_result(family, action):
    torch.manual_seed(0)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            stock = shrink(family)
            twin = copy.deepcopy(stock)
            return stock, twin, action(stock)
    except Exception:
        if family in MUST_RUN:
            raise
        pytest.skip("the stock model does not run at this size")


each_other_family = pytest.mark.parametrize(
    "family", sorted(transformers.models.auto.modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.keys() - FAMILIES.keys())
)


@each_other_family
def test_a_step(family):
    stock, twin, expected = stock_result(family, step)
    torchweld.patch(twin)
    assert_close(step(twin), expected)
    assert_same_gradients(twin, stock, 2e-3)


@each_other_family
def test_generation(family):
    _, twin, expected = stock_result(family, generate)
    torchweld.patch(twin)
    assert_close(generate(twin), expected)
