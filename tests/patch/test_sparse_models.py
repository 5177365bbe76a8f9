"""The layers with an indexer: those of DeepSeek-V3.2, GLM-5, DeepSeek-V4 and their relatives."""

import copy
import functools

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import torchweld
from tests.support.accuracy import rms
from tests.support.indexed_models import AT, IDS, PADDED, SPARSE, first_indexer, fresh_pair
from tests.support.models import FAMILIES, assert_close, assert_same_backward, perturb, token_ids, transformers
from tests.support.recording import _Recorder, ops_run
from torchweld._patch.layers import sparse_mla
from torchweld._patch.layers.sparse_layer import TiesGoToLowerIndex

pytestmark = pytest.mark.filterwarnings("ignore:patch:")

TOPK = 5
_INDEXER = {"index_topk": TOPK, "index_n_heads": 3, "index_head_dim": 32, "q_lora_rank": 40}
_LATENT = FAMILIES["deepseek_v2"] | _INDEXER | {"mlp_layer_types": ["dense"] * 2}
_SHARED = {"indexer_types": ["full", "shared"]}
_POOLED = {
    "num_hidden_layers": 3,
    "layer_types": ["compressed_sparse_attention", "heavily_compressed_attention", "sliding_attention"],
    "compress_rates": {"compressed_sparse_attention": 2, "heavily_compressed_attention": 7},
    "mlp_layer_types": ["moe"] * 3,
    "hc_sinkhorn_iters": 2,
}
_POOLED |= {"num_key_value_heads": 1, "head_dim": 32, "sliding_window": 4, "o_groups": 2, "o_lora_rank": 16}
MODELS = {
    "deepseek_v32": _LATENT,
    "glm_moe_dsa": _LATENT | _SHARED,
    "hy_v4": _LATENT | _SHARED,
    "axk2": _LATENT,
    "deepseek_v4": FAMILIES["deepseek_v2"] | _INDEXER | _POOLED,
}
each_family = pytest.mark.parametrize("family", MODELS)
each_kind = pytest.mark.parametrize("family", ["glm_moe_dsa", "deepseek_v4"])

LENGTHS = [[3, 16, 11], [30], [1, 29]]


def build(family, **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **copy.deepcopy(MODELS[family]) | changes)
    model = perturb(transformers.AutoModelForCausalLM.from_config(config))
    for name, parameter in model.named_parameters():
        if name.endswith("position_bias"):
            torch.nn.init.normal_(parameter)
    return model


stock_and_patched = functools.partial(fresh_pair, build)


def logits(model, ids=IDS, **batch):
    with TiesGoToLowerIndex():
        return model(ids, **{"use_cache": False} | batch).logits


def packed(rows):
    positions = torch.stack([torch.cat([torch.arange(length) for length in row]) for row in rows])
    return {"ids": IDS[: len(rows)], "position_ids": positions}


def each_alone(model, rows):
    documents = (ids[None].split(row, 1) for ids, row in zip(IDS, rows, strict=False))
    return torch.cat([torch.cat([logits(model, ids) for ids in row], 1) for row in documents])


def assert_same_step(stock, patched, expected=None, ids=IDS, **batch):
    """Gives the ops that the patched model ran."""
    expected = logits(stock, ids, **batch) if expected is None else expected
    with ops_run() as ops:
        actual = patched(ids, use_cache=False, **batch).logits
    assert_close(actual, expected)
    assert_same_backward(patched, stock, actual, expected)
    return ops


@each_family
@pytest.mark.parametrize("mask", [None, PADDED], ids=["whole", "padded"])
def test_a_step(family, mask):
    stock, patched = stock_and_patched(family)
    ops = assert_same_step(stock, patched, attention_mask=mask)
    assert ops["index_topk"] and ops["sparse_attention"] == stock.config.num_hidden_layers


@each_family
@pytest.mark.parametrize("rows", [LENGTHS[:1], LENGTHS], ids=["one row", "three rows"])
def test_packed_documents_equal_separate_calls(family, rows):
    stock, patched = stock_and_patched(family)
    assert set(assert_same_step(stock, patched, each_alone(stock, rows), **packed(rows))) >= SPARSE


@each_kind
def test_documents_given_by_their_bounds(family):
    (stock, patched), rows = stock_and_patched(family), LENGTHS[:1]
    bounds = dict.fromkeys(["cu_seq_lens_q", "cu_seq_lens_k"], torch.tensor([0, 3, 3, 19, 30]))
    assert set(assert_same_step(stock, patched, each_alone(stock, rows), **packed(rows), **bounds)) >= SPARSE


@each_family
@pytest.mark.parametrize("batch", ["padded", "packed"])
def test_short_documents_need_no_indexer(family, batch):
    stock, patched = stock_and_patched(family)
    if batch == "packed":
        rows = [[TOPK, 1, 4] * 3]
        # Alone, these documents are too short to reach a compressor, which then has no gradient in some releases.
        for name, parameter in (*stock.named_parameters(), *patched.named_parameters()):
            parameter.requires_grad_("1.self_attn.compressor" not in name)
        ops = assert_same_step(stock, patched, each_alone(stock, rows), **packed(rows))
    else:
        ops = assert_same_step(stock, patched, ids=IDS[:, :TOPK], attention_mask=PADDED[:, 1 : TOPK + 1])
    assert not ops["index_topk"] and ops["sparse_attention" if family == "deepseek_v4" else "attention"]


def key_heads_in(recorder):
    return [args[1].shape[2] for op, args in recorder.calls if op is torch.ops.torchweld._sparse_attention_fwd.default]


def key_heads(model):
    with _Recorder() as recorder:
        model(IDS, use_cache=False)
    return key_heads_in(recorder)


@pytest.mark.parametrize("family", ["glm_moe_dsa", "hy_v4"])
def test_long_documents_gather_the_latent(family, monkeypatch):
    stock, patched = stock_and_patched(family, kv_lora_rank=512)
    assert key_heads(patched) == [4, 4]
    monkeypatch.setattr(sparse_mla, "_GATHER_COST", 0)
    assert key_heads(patched) == [1, 1]
    assert set(assert_same_step(stock, patched, attention_mask=PADDED)) >= SPARSE
    calls = []
    patched.model.layers[0].self_attn.kv_b_proj.register_forward_hook(lambda *call: calls.append(call))
    assert key_heads(patched) == [4, 1] and calls


@pytest.mark.parametrize(("length", "expected"), [(8192, 64), (65536, 1)])
def test_glm_5_chooses_its_form_by_the_length(length, expected):
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(
            transformers.AutoConfig.for_model("glm_moe_dsa", num_hidden_layers=1)
        )
    torchweld.patch(model)
    with _Recorder() as recorder:
        model(inputs_embeds=torch.empty(1, length, 6144, device="meta"), use_cache=False)
    assert key_heads_in(recorder) == [expected]


@each_kind
@pytest.mark.parametrize("given", ["nothing", "attention_mask", "position_ids"])
def test_no_tensor_holds_all_pairs(family, given):
    sizes, at = [], torch.arange(601)[None]

    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            out = op(*args, **(kwargs or {}))
            sizes.extend(x.shape for x in tree_leaves(out) if isinstance(x, torch.Tensor))
            return out

    model, ids = stock_and_patched(family)[1], token_ids(1, 601)
    batch = {"nothing": {}, "attention_mask": {given: at > 9}, "position_ids": {given: at % 400}}[given]
    with ops_run() as ops, Sizes():
        model(ids, labels=ids, **batch).loss.backward()
    assert set(ops) >= SPARSE and not [shape for shape in sizes if sum(size >= 601 for size in shape) > 1]


@each_family
def test_generation(family):
    options = {"max_new_tokens": 3, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    with TiesGoToLowerIndex(), ops_run() as ops:
        expected, actual = (
            torch.stack(model.eval().generate(IDS[:2, :20], attention_mask=PADDED[:2, :20].long(), **options).logits)
            for model in stock_and_patched(family)
        )
    assert_close(actual, expected)
    assert ops["norm"] and not ops["index_topk"]


@each_kind
@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing(family, use_reentrant):
    stock, patched = stock_and_patched(family)
    patched.gradient_checkpointing_enable({"use_reentrant": use_reentrant})
    assert set(assert_same_step(stock, patched, each_alone(stock, LENGTHS), **packed(LENGTHS))) >= SPARSE


@each_kind
def test_autocast(family):
    """Few keys are left out, so that rounding hardly changes the choice."""
    stock, patched = stock_and_patched(family, index_topk=29 if family == "glm_moe_dsa" else 14)
    with torch.autocast("cpu", torch.bfloat16), ops_run() as ops:
        loss = patched(IDS, labels=IDS).loss
    loss.backward()
    assert set(ops) >= SPARSE
    assert_close(loss, stock(IDS, labels=IDS).loss, 1e-2)


@pytest.mark.parametrize("left", [0, 1])
def test_shared_indices_pass_between_our_code_and_the_layers_own(left):
    stock, patched = stock_and_patched("glm_moe_dsa")
    for model in (stock, patched):
        model.model.layers[left].self_attn.scaling *= 2
    with TiesGoToLowerIndex():
        ops = assert_same_step(stock, patched, attention_mask=PADDED)
    assert ops["sparse_attention"] == 1 and ops["index_topk"] == left


@each_kind
def test_a_hook_on_the_indexer_keeps_its_effect(family):
    stock, patched = stock_and_patched(family)
    for model in (stock, patched):
        first_indexer(model).register_forward_hook(lambda module, args, indices: indices[:, :, :2])
    with TiesGoToLowerIndex():
        ops = assert_same_step(stock, patched)
    assert ops["sparse_attention"] == stock.config.num_hidden_layers - 1 and not ops["index_topk"]


@each_kind
@pytest.mark.parametrize("rows", [LENGTHS[:1], LENGTHS], ids=["one row", "three rows"])
def test_the_layers_own_code_never_mixes_documents(family, rows):
    stock, patched = stock_and_patched(family)
    first_indexer(patched).register_forward_hook(lambda *call: None)
    try:
        actual = logits(patched, **packed(rows))
    except RuntimeError as refusal:
        assert "mixes packed documents" in str(refusal) and (family == "deepseek_v4" or len(rows) > 1)
    else:
        assert_close(actual, each_alone(stock, rows))


@each_kind
def test_calls_that_only_the_layers_own_code_serves(family):
    stock, patched = stock_and_patched(family, attn_implementation="eager", attention_dropout=1e-9)
    with TiesGoToLowerIndex():
        assert not set(assert_same_step(stock, patched)) & SPARSE
        assert set(assert_same_step(stock.eval(), patched.eval())) >= SPARSE
        assert not set(assert_same_step(stock, patched, attention_mask=(AT != 9).expand(3, -1))) & SPARSE
        expected, actual = (model(IDS, use_cache=False, output_attentions=True) for model in (stock, patched))
    assert_close(actual.attentions[0], expected.attentions[0])


def test_positions_that_do_not_count_from_zero_leave_pooling_to_the_layer():
    stock, patched = stock_and_patched("deepseek_v4")
    with TiesGoToLowerIndex():
        assert assert_same_step(stock, patched, position_ids=AT[None] + 3)["sparse_attention"] == 1


@each_kind
def test_offloaded_parameters_are_gathered(family):
    stock, patched = stock_and_patched(family)
    pytest.importorskip("accelerate").cpu_offload(patched, torch.device("cpu"))
    with torch.no_grad(), ops_run() as ops:
        assert_close(logits(patched, attention_mask=PADDED), logits(stock, attention_mask=PADDED))
    assert set(ops) >= SPARSE


@pytest.mark.filterwarnings("ignore:target_parameters")
@pytest.mark.parametrize("is_patched_first", [False, True])
def test_an_adapter_on_the_latents_projection_keeps_it_expanded(is_patched_first, monkeypatch):
    peft = pytest.importorskip("peft")
    monkeypatch.setattr(sparse_mla, "_GATHER_COST", 0)

    def adapted(model):
        torch.manual_seed(0)
        return peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False))

    stock, patched = stock_and_patched("glm_moe_dsa", kv_lora_rank=512)
    patched, stock = adapted(patched if is_patched_first else copy.deepcopy(stock)), adapted(stock)
    if not is_patched_first:
        torchweld.patch(patched)
    assert set(assert_same_step(stock, patched)) >= SPARSE and key_heads(patched) == [4, 4]


def test_an_indexer_that_computes_something_else_keeps_its_own_code():
    stock = build("deepseek_v32")
    stock.model.layers[0].self_attn.indexer.softmax_scale *= -1
    report = torchweld.patch(patched := copy.deepcopy(stock))
    with TiesGoToLowerIndex():
        ops = assert_same_step(stock, patched)
    assert ops["index_topk"] == 1 and "model.layers.1.self_attn" in report.switched
    assert ops["sparse_attention"] == 2 or "indexer" in report.skipped["model.layers.0.self_attn"]


@each_kind
def test_without_a_kernel_only_documents_that_would_mix_reach_the_ops(family, route_as):
    stock, patched = stock_and_patched(family)
    route_as((9, 0))  # where float32 has no kernel
    with TiesGoToLowerIndex():
        assert not set(assert_same_step(stock, patched)) & SPARSE
        ops = assert_same_step(stock, patched, each_alone(stock, LENGTHS), **packed(LENGTHS))
    assert family != "deepseek_v4" or set(ops) >= SPARSE


@each_kind
@pytest.mark.parametrize("batch", [{"ids": IDS}, packed(LENGTHS)], ids=["whole", "packed"])
def test_one_graph(family, batch):
    torch.compiler.reset()
    (_, model), graphs, batch = stock_and_patched(family), [], dict(batch)
    ids = batch.pop("ids")
    expected = model(ids, labels=ids, **batch).loss
    model.compile(backend=lambda graph, inputs: graphs.append(graph.code) or graph)
    assert_close(model(ids, labels=ids, **batch).loss, expected)
    assert len(graphs) == 1 and all(f"torchweld.{op}" in graphs[0] for op in SPARSE)


def test_the_registered_attention_follows_the_indexer():
    torchweld.register_with_transformers()
    stock, ours = build("deepseek_v32"), build("deepseek_v32", attn_implementation="torchweld")
    with TiesGoToLowerIndex():
        assert_same_step(stock, ours)
    with pytest.raises(NotImplementedError, match="pooled keys"):
        logits(build("deepseek_v4", attn_implementation="torchweld"))


_REAL_INDEXER = {"index_topk": 128, "index_n_heads": 32, "index_head_dim": 128, "qk_rope_head_dim": 64}
_REAL_LATENT = _REAL_INDEXER | {"kv_lora_rank": 512, "qk_nope_head_dim": 192, "v_head_dim": 256}


@pytest.mark.gpu
@pytest.mark.parametrize("form", ["expanded", "absorbed", "pooled"])
@pytest.mark.parametrize("given", ["attention_mask", "position_ids"])
def test_real_head_sizes_are_as_accurate_as_the_stock_code(form, given, monkeypatch):
    monkeypatch.setattr(sparse_mla, "_GATHER_COST", 0 if form == "absorbed" else 100)
    family, sizes = "glm_moe_dsa", _REAL_LATENT
    if form == "pooled":  # with every expert chosen, so that rounding cannot change the routing
        family, sizes = "deepseek_v4", _REAL_INDEXER | {"head_dim": 512, "num_experts_per_tok": 4}
    stock, patched = (model.cuda().bfloat16() for model in stock_and_patched(family, **sizes))
    ids, at = token_ids(2, 700).cuda(), torch.arange(700, device="cuda")
    mask, upstream = torch.stack([at >= 0, (at >= 9) & (at < 600)]), torch.randn(2, 700, 264, device="cuda")

    def results(model):
        if model is patched:  # outside a function mode, which would keep it from absorbing its projection
            out = model(ids, use_cache=False, **{given: mask if given == "attention_mask" else at[None] % 501}).logits
        elif given == "attention_mask":
            out = logits(model, ids, attention_mask=mask)
        else:
            out = torch.cat([logits(model, part) for part in ids.split(501, 1)], 1)
        out.float().backward(upstream)
        attention = model.model.layers[0].self_attn.parameters()
        return out.float(), torch.cat([x.grad.float().flatten() for x in attention if x.grad is not None])

    exact = results(copy.deepcopy(stock).float())
    with _Recorder() as recorder:
        actual = results(patched)
    assert set(key_heads_in(recorder)) == {4 if form == "expanded" else 1}
    for ours, theirs, expected in zip(actual, results(stock), exact, strict=True):
        assert rms(ours - expected) <= 2 * rms(theirs - expected)


def test_the_registered_function_refuses_blocks_of_keys_that_it_would_ignore():
    torchweld.register_with_transformers()
    attend, x = transformers.AttentionInterface()["torchweld"], torch.randn(1, 2, 8, 8)
    with pytest.raises(NotImplementedError, match="chooses blocks of keys"):
        attend(torch.nn.Identity(), x, x, x, None, block_indices=torch.zeros(1, 2, 8, 1, dtype=torch.long))
