"""What `patch` switches, what it leaves, and how it is undone."""

import copy
import inspect
import io
import re
import subprocess
import sys

import pytest
import torch

import torchweld
from tests.support.models import (
    assert_close,
    assert_same_step,
    build,
    each_family,
    stock_and_patched,
    token_ids,
    transformers,
)

UNKNOWN = "torchweld does not know its code"

# By the last part of their names.
LLAMA = {
    "",
    "model",
    "embed_tokens",
    "self_attn",
    "mlp",
    "input_layernorm",
    "post_attention_layernorm",
    "norm",
    "lm_head",
}
QWEN3 = LLAMA | {"q_norm", "k_norm"}
EXPERTS = {"experts"}
SWITCHED = {
    "llama": LLAMA,
    "mistral": LLAMA,
    "qwen2": LLAMA,
    "qwen2_moe": LLAMA - {"mlp"} | EXPERTS | {"shared_expert"},
    "qwen3": QWEN3,
    "qwen3_moe": QWEN3 - {"mlp"} | EXPERTS,
    "gemma2": LLAMA - {"mlp", "embed_tokens"} | {"pre_feedforward_layernorm", "post_feedforward_layernorm"},
    "gpt2": {"", "transformer", "wte", "wpe", "ln_1", "attn", "ln_2", "ln_f", "lm_head"},
    "deepseek_v2": LLAMA | EXPERTS | {"shared_experts", "kv_a_layernorm"},
    "deepseek_v3": LLAMA | EXPERTS | {"shared_experts", "kv_a_layernorm", "q_a_layernorm"},
    "glm4_moe_lite": LLAMA | EXPERTS | {"shared_experts", "kv_a_layernorm", "q_a_layernorm"},
    "qwen3_5": QWEN3 - {"model"} | {"linear_attn", "language_model", "attn", "norm1", "norm2", "pos_embed"},
    "qwen3_next": QWEN3 - {"mlp"} | EXPERTS | {"shared_expert", "linear_attn"},
    "qwen3_5_text": QWEN3 | {"linear_attn"},
    "qwen3_5_moe": QWEN3 - {"mlp", "model"}
    | EXPERTS
    | {"shared_expert", "linear_attn", "language_model", "attn", "norm1", "norm2", "pos_embed"},
    "qwen2_5_vl": LLAMA - {"model"} | {"language_model", "attn", "norm1", "norm2", "ln_q"},
}
SKIPPED = {
    "gemma2": {"embed_tokens": UNKNOWN, "mlp": "its activation is not SiLU"},
    "gpt2": {"mlp": UNKNOWN},
    "qwen3_5": {"mlp": UNKNOWN},
    "qwen3_5_moe": {"mlp": UNKNOWN},
}


def last_part(name):
    return name.rpartition(".")[2]


def reasons(report):
    return {last_part(name): reason for name, reason in report.skipped.items()}


@each_family
def test_the_report(family):
    report = torchweld.patch(build(family))
    assert set(map(last_part, report.switched)) == SWITCHED[family]
    assert reasons(report) == SKIPPED.get(family, {})


def test_the_report_prints_as_a_table():
    table = str(torchweld.patch(build("gemma2")))
    assert re.search(r"^model\.layers\.\*\.self_attn +2 +switched$", table, re.MULTILINE)
    assert re.search(r"^model\.layers\.\*\.mlp +2 +left: its activation is not SiLU$", table, re.MULTILINE)


@each_family
def test_only_the_model_changes_and_unpatch_undoes_it(family):
    model, ids = build(family), token_ids(2, 9)
    sibling = type(model)(model.config)
    classes, configuration = [type(module) for module in model.modules()], model.config.to_dict()
    state, signature, before = model.state_dict(keep_vars=True), inspect.signature(model.forward), model(ids).logits
    assert torchweld.patch(model) == torchweld.patch(model)
    assert [type(module) for module in sibling.modules()] == classes and model.config.to_dict() == configuration
    assert all(state[name] is tensor for name, tensor in model.state_dict(keep_vars=True).items())
    assert inspect.signature(model.forward) == signature
    torchweld.unpatch(model)
    assert [type(module) for module in model.modules()] == classes and torch.equal(model(ids).logits, before)


def test_a_relative_is_switched_as_far_as_its_code_is_known():
    """Cohere rotates adjacent features under Llama's names, and scales its logits."""
    sizes = {"vocab_size": 264, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1}
    config = transformers.CohereConfig(**sizes, num_attention_heads=2, eos_token_id=1)
    stock, ids = transformers.CohereForCausalLM(config), token_ids(2, 9)
    patched = copy.deepcopy(stock)
    report = torchweld.patch(patched)
    assert report.switched == ["model.embed_tokens", "model.layers.0.mlp"]
    assert report.skipped["model"] == "its self_attn cannot be switched" and report.skipped[""] == UNKNOWN
    assert_same_step(stock, patched, input_ids=ids, labels=ids)


def test_modules_that_others_have_changed_are_left():
    model = build("llama")
    layer = model.model.layers[1]
    layer.self_attn.forward = layer.self_attn.forward
    model.model.embed_tokens.sparse = True
    skipped = torchweld.patch(model).skipped
    assert skipped == {
        "model": "its self_attn cannot be switched",
        "model.embed_tokens": "it uses sparse",
        "model.layers.0.self_attn": "the stack of layers around it is not switched",
        "model.layers.1.self_attn": "another library has replaced its forward",
    }


@pytest.mark.parametrize(
    ("replaced", "left"), [("LlamaRMSNorm.forward", "norm"), ("apply_rotary_pos_emb", "layers.0.self_attn")]
)
def test_code_that_others_have_replaced_in_transformers_is_left(monkeypatch, replaced, left):
    model = build("llama")
    assert torchweld.patch(copy.deepcopy(model)).skipped == {}
    monkeypatch.setattr(f"transformers.models.llama.modeling_llama.{replaced}", lambda *unused: None)
    assert torchweld.patch(model).skipped[f"model.{left}"] == UNKNOWN


def test_code_that_a_later_release_has_changed_is_left_with_a_warning(monkeypatch):
    """Even in the very class that a rule was written for."""
    kind = type(build("llama").model.layers[0].self_attn)
    monkeypatch.setattr(kind, "forward", transformers.models.qwen3.modeling_qwen3.Qwen3MLP.__init__)
    monkeypatch.setattr(sys.modules["transformers"], "__version__", "5.99.0")
    with pytest.warns(UserWarning, match=r"knows the code of transformers 5\.17\.0 to .*, and this is 5\.99\.0"):
        report = torchweld.patch(build("llama"))
    assert report.skipped["model.layers.0.self_attn"] == UNKNOWN and "model.norm" in report.switched


def test_sequence_parallel_flash_attention_is_not_bypassed(monkeypatch):
    model = build("llama")
    model.config._attn_implementation = "flash_attention_2"
    assert torchweld.patch(copy.deepcopy(model)).skipped == {}
    monkeypatch.setattr("transformers.integrations.flash_attention._flash_attention_forward", lambda: None)
    assert "has replaced its flash attention" in torchweld.patch(model).skipped["model"]


def test_a_mask_of_four_axes_and_attention_weights_go_to_the_stock_code():
    (stock, patched), ids = stock_and_patched("gemma2"), token_ids(2, 9)
    assert_same_step(stock, patched, input_ids=ids, labels=ids, attention_mask=torch.randn(2, 1, 9, 9))
    expected, actual = (model(ids, output_attentions=True).attentions for model in (stock, patched))
    assert_close(torch.stack(actual), torch.stack(expected))


@pytest.mark.parametrize(
    "options",
    [{"num_items_in_batch": 50}, {"shift_labels": token_ids(2, 9).flip(1)}, {"ignore_index": token_ids(1).item()}],
    ids=lambda options: next(iter(options)),
)
def test_the_options_of_the_loss(options):
    ids = token_ids(2, 9)
    assert assert_same_step(*stock_and_patched("llama"), input_ids=ids, labels=ids.flip(1), **options).logits is None


def test_an_index_past_the_experts_adds_nothing():
    stock, patched = (model.model.layers[0].mlp.experts for model in stock_and_patched("qwen3_moe"))
    hidden, weights, index = torch.randn(3, 64), torch.rand(3, 2), torch.tensor([[0, 4], [9, 1], [2, 3]])
    assert_close(patched(hidden, index, weights), stock(hidden, index % 4, weights * (index < 4)))


def test_calls_that_need_the_logits_get_them():
    (stock, patched), ids = stock_and_patched("llama"), token_ids(2, 9)
    assert assert_same_step(stock, patched, input_ids=ids, labels=ids[:, -4:], logits_to_keep=4).logits.shape[1] == 4
    assert patched(ids, labels=ids, return_dict=False)[1].shape == (2, 9, 264)
    stock.loss_function = patched.loss_function = lambda logits, **unused: logits.square().mean()
    assert_same_step(stock, patched, input_ids=ids, labels=ids)

    model = build("llama")
    assert torchweld.patch(model, fuse_loss=False).skipped == {"": "fuse_loss is off"}
    assert model(ids, labels=ids).logits is not None


def test_copies_use_their_own_parameters():
    (_, model), ids, file = stock_and_patched("qwen3_next"), token_ids(2, 9), io.BytesIO()
    torch.save(model, file)
    for twin in (copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        output = twin(ids, labels=ids)
        output.loss.backward()
        assert output.logits is None and output.loss == model(ids, labels=ids).loss
        assert all(weight.grad is not None for weight in twin.parameters())
    assert all(weight.grad is None for weight in model.parameters())


LOAD_WITHOUT_TORCHWELD = """
import sys, torch, transformers
sys.modules["torchweld"] = None
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
torch.save(model(torch.arange(9)[None]).logits, sys.argv[1] + "/logits")
"""


def test_a_saved_model_loads_without_torchweld(tmp_path):
    _, model = stock_and_patched("deepseek_v3")
    model.save_pretrained(tmp_path)
    subprocess.run([sys.executable, "-c", LOAD_WITHOUT_TORCHWELD, tmp_path], check=True)
    assert_close(model(torch.arange(9)[None]).logits, torch.load(tmp_path / "logits"))


def test_bad_arguments():
    with pytest.raises(TypeError, match=r"patch: model must be a torch\.nn\.Module, .* but is a str"):
        torchweld.patch("gpt2")
    (_, model), ids = stock_and_patched("llama"), token_ids(1, 4)
    packed = {"input_ids": ids, "cu_seq_lens_q": torch.tensor([0, 2, 4])}
    with pytest.raises(ValueError, match=r"cu_seq_lens_q .* cannot go with a cache"):
        model(**packed, past_key_values=transformers.DynamicCache())
    with pytest.raises(RuntimeError, match="attention_mask may pad only on the right"):
        model(**packed, attention_mask=torch.tensor([[0, 1, 1, 1]]))
    model.forward = model.forward
    with pytest.raises(RuntimeError, match="another library has wrapped model"):
        torchweld.unpatch(model)
