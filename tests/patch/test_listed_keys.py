"""The layers that build their mask from an indexer's list: those of Qwen4, GLM-5.3-Flash and their relatives."""

import copy
import functools

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import torchweld
from tests.support.accuracy import rms
from tests.support.indexed_models import IDS, PADDED, SPARSE, first_indexer, fresh_pair
from tests.support.models import FAMILIES, assert_close, assert_same_backward, perturb, token_ids, transformers
from tests.support.recording import ops_run
from torchweld._patch.layers.sparse_layer import TiesGoToLowerIndex

pytestmark = [
    pytest.mark.filterwarnings("ignore:patch:"),
    pytest.mark.skipif(
        not hasattr(transformers.masking_utils, "build_attention_mask_from_topk"), reason="needs a later transformers"
    ),
]

_PLAIN = {"vocab_size": 264, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "pad_token_id": None}
_LATENT = {name: value for name, value in FAMILIES["deepseek_v2"].items() if name != "head_dim"}
_LATENT |= {"index_topk": 6, "index_n_heads": 3, "index_head_dim": 32, "mlp_layer_types": ["dense"] * 2}
_INDEXED, _SHARED = {"layer_types": ["indexed_attention"] * 2}, {"indexer_types": ["full", "shared"]}
_GROUPED = _PLAIN | {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
_QWEN = {"indexer_n_heads": 3, "indexer_head_dim": 16, "indexer_budget": 8, "hc_lowrank": 8}
MODELS = {
    "qwen4_text": _GROUPED | _QWEN | {"layer_types": ["linear_attention", "indexed_attention"]},
    "glm5_next_text": _LATENT | _INDEXED | _SHARED | {"q_lora_rank": 16, "qk_rope_head_dim": 0, "index_kpool": 3},
    "dots3_note_text": _LATENT | {"q_lora_rank": 16, "layer_types": ["indexed_attention", "sliding_attention"]},
    "mistral_large4_text": _LATENT | _SHARED,
}
each_family = pytest.mark.parametrize("family", MODELS)

LENGTHS = [3, 16, 1, 10]
POSITIONS = torch.cat([torch.arange(length) for length in LENGTHS])[None]


def build(family, **changes):
    torch.manual_seed(0)
    sizes = copy.deepcopy(MODELS.get(family, {})) | changes
    return perturb(transformers.AutoModel.from_config(transformers.AutoConfig.for_model(family, **sizes)))


stock_and_patched = functools.partial(fresh_pair, build)


def states(model, ids=IDS, **batch):
    with TiesGoToLowerIndex():
        return model(ids, **{"use_cache": False} | batch).last_hidden_state


def assert_same_step(stock, patched, expected=None, **batch):
    """Gives the ops that the patched model ran."""
    expected = states(stock, **batch) if expected is None else expected
    with ops_run() as ops:
        actual = states(patched, **batch)
    assert_close(actual, expected)
    assert_same_backward(patched, stock, actual, expected)
    return set(ops)


def each_alone(model):
    return torch.cat([states(model, ids) for ids in IDS[:1].split(LENGTHS, 1)], 1)


@each_family
@pytest.mark.parametrize("mask", [None, PADDED], ids=["whole", "padded"])
def test_a_step(family, mask):
    assert assert_same_step(*stock_and_patched(family), attention_mask=mask) >= SPARSE


@each_family
@pytest.mark.parametrize("use_reentrant", [None, False, True], ids=["plain", "checkpointed", "reentrant"])
def test_packed_documents_equal_separate_calls(family, use_reentrant):
    stock, patched = stock_and_patched(family)
    if use_reentrant and family == "mistral_large4_text":
        pytest.skip("the stock model fails under reentrant checkpointing")
    if use_reentrant is not None:
        patched.gradient_checkpointing_enable({"use_reentrant": use_reentrant})
    assert assert_same_step(stock, patched, each_alone(stock), ids=IDS[:1], position_ids=POSITIONS) >= SPARSE


def test_several_packed_rows_are_refused():
    with pytest.raises(RuntimeError, match="would mix packed documents"):
        states(stock_and_patched("mistral_large4_text")[1], position_ids=POSITIONS.expand(3, -1))


@each_family
@pytest.mark.parametrize("given", ["nothing", "attention_mask", "position_ids"])
def test_no_tensor_holds_all_pairs(family, given):
    sizes, at = [], torch.arange(1201)[None]

    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            out = op(*args, **(kwargs or {}))
            sizes.extend(x.shape for x in tree_leaves(out) if isinstance(x, torch.Tensor))
            return out

    batch = {"nothing": {}, "attention_mask": {given: at > 9}, "position_ids": {given: at % 800}}[given]
    model = stock_and_patched(family)[1]
    with ops_run() as ops, Sizes():
        model(token_ids(1, 1201), use_cache=False, **batch).last_hidden_state.sum().backward()
    assert set(ops) >= SPARSE
    groups = {1201 // ratio + spare for ratio in (1, 3, 4) for spare in range(3)}
    assert not [shape for shape in sizes if 1201 in shape[:-1] and shape[-1] in groups]


@each_family
def test_a_cache_continues_as_in_the_original(family):
    def continued(model):
        cache = model.eval()(IDS[:, :20], use_cache=True).past_key_values
        return model(IDS[:, 20:21], past_key_values=cache, use_cache=True).last_hidden_state

    with TiesGoToLowerIndex(), ops_run() as ops:
        expected, actual = map(continued, stock_and_patched(family))
    assert_close(actual, expected)
    assert ops["norm"] and not ops["index_topk"]


def test_a_hook_on_the_indexer_may_list_a_key_twice():
    stock, patched = stock_and_patched("qwen4_text")
    for model in (stock, patched):
        first_indexer(model).register_forward_hook(lambda module, args, indices: indices[:, :, [0, 0, 1]].clamp(min=0))
    assert "sparse_attention" not in assert_same_step(stock, patched)


def test_scores_that_index_topk_does_not_compute_stay_with_the_indexer():
    stock, patched = stock_and_patched("mistral_large4_text")
    for model in (stock, patched):
        first_indexer(model).softmax_scale *= -1
    assert assert_same_step(stock, patched) & SPARSE == {"sparse_attention"}


def test_an_indexer_that_masks_its_own_scores_is_reported():
    sizes = _GROUPED | _INDEXED | {"index_layers": [0], "kv_source_layers": [0, 1], "index_num_heads": 2}
    stock = build("kolibri1_1", **sizes, index_topk=4, index_num_local_tokens=2, index_num_sink_tokens=1)
    patched = copy.deepcopy(stock)
    assert torchweld.patch(patched).skipped["layers.0.self_attn"] == "its indexer is left"
    assert assert_same_step(stock, patched) & SPARSE == {"sparse_attention"}


def test_dropout_and_attention_weights_keep_the_mask():
    stock, patched = stock_and_patched("qwen4_text", attn_implementation="eager", attention_dropout=1e-9)
    assert "sparse_attention" not in assert_same_step(stock, patched)
    assert assert_same_step(stock.eval(), patched.eval()) >= SPARSE
    with TiesGoToLowerIndex():
        expected, actual = (model(IDS, use_cache=False, output_attentions=True) for model in (stock, patched))
    assert_close(actual.attentions[-1], expected.attentions[-1])


@pytest.mark.parametrize("family", ["qwen4_text", "mistral_large4_text"])
def test_one_graph(family):
    torch.compiler.reset()
    (stock, model), graphs = stock_and_patched(family), []
    model.compile(backend=lambda graph, inputs: graphs.append(graph.code) or graph)
    assert_close(model(IDS, use_cache=False).last_hidden_state, states(stock))
    assert len(graphs) == 1 and all(f"torchweld.{op}" in graphs[0] for op in SPARSE)


@pytest.mark.gpu
@each_family
def test_bfloat16_is_as_accurate_as_the_stock_code(family):
    stock, patched = (model.cuda().bfloat16() for model in stock_and_patched(family))
    ids, at = token_ids(2, 700).cuda(), torch.arange(700, device="cuda")
    mask = torch.stack([at >= 0, (at >= 9) & (at < 600)])
    with ops_run() as ops:
        ours = states(patched, ids, attention_mask=mask).float()
    theirs, exact = (states(x, ids, attention_mask=mask).float() for x in (stock, copy.deepcopy(stock).float()))
    assert set(ops) >= SPARSE and rms(ours - exact) <= 2 * rms(theirs - exact)
