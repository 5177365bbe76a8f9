"""The layers with a gate for each key channel: those of Kimi Linear, GLM-5.3-Flash and Ling 3.0."""

import copy
import functools
import pickle
import sys
import types

import pytest
import torch

import torchweld
from tests.support.models import FAMILIES, assert_close, assert_same_backward, perturb, token_ids, transformers
from tests.support.recording import _Recorder, ops_run
from torchweld._patch.code import undecorated
from torchweld.compat import fla

pytestmark = pytest.mark.filterwarnings("ignore:patch:")

_SIZES = {
    name: value for name, value in FAMILIES["deepseek_v2"].items() if name not in ("head_dim", "n_routed_experts")
}
_SIZES |= {"mlp_layer_types": ["dense"] * 2, "layer_types": ["linear_attention", "full_attention"]}
_HEADS = {"linear_num_heads": 2, "linear_head_dim": 16}
_GLM = _SIZES | _HEADS | {"layer_types": ["linear_attention"] * 2, "q_lora_rank": 16, "qk_rope_head_dim": 0}
MODELS = {  # the model type, its configuration, and the gate's lower bound
    "kimi": ("kimi_linear", _SIZES | _HEADS, None),
    "glm": ("glm5_next_text", _GLM | {"linear_lower_bound": -3.0}, -3.0),
    "ling": ("bailing_hybrid", _SIZES | {"head_dim": 16}, -5.0),
    "ling-unbounded": ("bailing_hybrid", _SIZES | {"head_dim": 16, "kda_safe_gate": False}, None),
}
each_model = pytest.mark.parametrize("name", MODELS)

IDS, LENGTHS = token_ids(1, 30), [2, 11, 17]
POSITIONS = torch.cat([torch.arange(length) for length in LENGTHS])[None]


def build(name):
    family, sizes, _ = MODELS[name]
    if family not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {family}")
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **copy.deepcopy(sizes))
    return perturb(getattr(transformers, type(config).__name__.replace("Config", "Model"))(config))


@functools.cache
def _pickled_pair(name):
    stock = build(name)
    patched = copy.deepcopy(stock)
    assert "layers.0.self_attn" in torchweld.patch(patched).switched
    return pickle.dumps((stock, patched))


def stock_and_patched(name):
    return pickle.loads(_pickled_pair(name))


def whole(model, ids=IDS, **batch):
    return model(ids, **{"use_cache": False} | batch).last_hidden_state


def each_alone(model):
    return torch.cat([whole(model, ids) for ids in IDS.split(LENGTHS, 1)], 1)


def assert_same_step(stock, patched, expected, run):
    """Gives the arguments of the delta rule's calls, by name."""
    with _Recorder() as recorder:
        actual = run(patched)
    assert_close(actual, expected)
    assert_same_backward(patched, stock, actual, expected)
    op = torch.ops.torchweld._gated_delta_rule_fwd.default
    names = [argument.name for argument in op._schema.arguments]
    return [dict(zip(names, args, strict=True)) for called, args in recorder.calls if called is op]


@each_model
def test_a_padded_step_activates_the_gate_in_the_op(name):
    stock, patched = stock_and_patched(name)
    mask = (torch.arange(70) < torch.tensor([[70], [50]])).long()
    run = functools.partial(whole, ids=token_ids(2, 70), attention_mask=mask)
    call, *_ = assert_same_step(
        stock, patched, run(stock) * mask[..., None], lambda model: run(model) * mask[..., None]
    )
    assert call["g"].dim() == 4 and call["a_log"] is not None and call["gate_lower_bound"] == MODELS[name][2]


@each_model
@pytest.mark.parametrize("given", ["position_ids", "cu_seq_lens_q"])
def test_packed_documents_equal_separate_calls(name, given):
    stock, patched = stock_and_patched(name)
    packing = {"position_ids": POSITIONS}
    if given == "cu_seq_lens_q":
        packing[given] = torch.tensor([0, 2, 13, 30])
    assert assert_same_step(stock, patched, each_alone(stock), functools.partial(whole, **packing))


@pytest.mark.parametrize("name", ["kimi", "ling"])  # a cache needs an attention layer, which this GLM lacks
def test_decoding_continues_a_prefill(name):
    def decode(model):
        first = model.eval()(IDS[:, :28], use_cache=True)
        cache = next(value for value in first.values() if isinstance(value, transformers.Cache))
        keyword = "cache" if "cache" in first else "past_key_values"
        later = [whole(model, ids, use_cache=True, **{keyword: cache}) for ids in IDS[:, 28:].split(1, 1)]
        return torch.cat([first.last_hidden_state, *later], 1)

    stock, patched = stock_and_patched(name)
    with torch.no_grad(), ops_run() as ops:
        assert_close(decode(patched), decode(stock))
    assert ops["gated_delta_rule"] >= 3


def test_a_shared_prefix_is_computed_once():
    stock, patched = stock_and_patched("kimi")
    torchweld.patch(patched, share_prefixes=True)
    ids = torch.cat([token_ids(1, 70).expand(3, -1), token_ids(3, 9).flip(1)], 1)
    calls = assert_same_step(stock, patched, whole(stock, ids), functools.partial(whole, ids=ids))
    assert 0 < sum(call["g"].shape[:2].numel() for call in calls) < ids.numel() / 2


def test_kimi_linears_latent_attention_joins_no_keys():
    stock, patched = stock_and_patched("kimi")
    with _Recorder() as recorder:
        assert_close(whole(patched), whole(stock))
    (call,) = [args for op, args in recorder.calls if "attention" in op.__name__]
    assert "mla_attention" in [value for value in call if isinstance(value, str)]


@pytest.mark.parametrize("change", ["a hook on the gate", "another bound", "a hook on the norm"])
def test_what_is_changed_after_patch_keeps_its_effect(change):
    stock, patched = stock_and_patched("glm")
    for layer in (model.layers[0].self_attn for model in (stock, patched)):
        if change == "a hook on the gate":
            layer.forget_gate.register_forward_hook(lambda module, args, g: g / 4)
        elif change == "another bound":
            layer.forget_gate.safe_gate_lower_bound = None
        else:
            layer.o_norm.register_forward_hook(lambda module, args, out: out * torch.tensor([[1.0], [3.0]]))
    assert assert_same_step(stock, patched, each_alone(stock), functools.partial(whole, position_ids=POSITIONS))


def test_an_unknown_gate_is_called():
    stock = build("kimi")
    gate = stock.layers[0].self_attn.forget_gate

    class HalvedGate(type(gate)):
        def forward(self, hidden_states):
            return super().forward(hidden_states) / 2

    gate.__class__ = HalvedGate
    torchweld.patch(patched := copy.deepcopy(stock))
    (call,) = assert_same_step(stock, patched, whole(stock), whole)
    assert call["a_log"] is None


def test_a_packed_batch_compiles_as_one_graph():
    torch.compiler.reset()
    stock, patched = stock_and_patched("kimi")
    compiled = torch.compile(patched, fullgraph=True, backend="eager")
    assert_close(whole(compiled, position_ids=POSITIONS, cu_seq_lens_q=torch.tensor([0, 2, 13, 30])), each_alone(stock))


@pytest.mark.parametrize("has_kernel", [True, False], ids=["bfloat16", "float32"])
def test_a_gpu_takes_the_portable_backend_only_to_keep_documents_apart(route_as, has_kernel):
    stock, patched = stock_and_patched("kimi")
    route_as((9, 0))
    for batch, expected in [({}, whole(stock)), ({"position_ids": POSITIONS}, each_alone(stock))]:
        with ops_run() as ops, torch.autocast("cpu", torch.bfloat16, enabled=has_kernel):
            assert_close(whole(patched, **batch), expected, 0.05)
        assert ("gated_delta_rule" in ops) == (has_kernel or bool(batch))


def test_without_a_kernel_a_gpu_keeps_flas_and_tells_it_of_documents(route_as, monkeypatch):
    calls = []

    def chunk_kda(q, k, v, g, beta, use_qk_l2norm_in_kernel=False, cu_seqlens=None):
        calls.append(None if cu_seqlens is None else cu_seqlens.tolist())
        return fla.chunk_kda(q, k, v, g, beta, use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel, cu_seqlens=cu_seqlens)

    stock = build("kimi")
    expected, file = [whole(stock), each_alone(stock)], sys.modules[type(stock).__module__]
    chunk_kda.__module__ = "fla.ops.kda.chunk"
    for name in ("fla", "fla.ops", "fla.ops.kda"):
        monkeypatch.setitem(sys.modules, name, types.ModuleType(name))
    sys.modules["fla.ops.kda"].chunk_kda = chunk_kda
    monkeypatch.setattr(transformers.integrations.hub_kernels, "_PACKAGE_SUPPORTED_DEVICES", {}, raising=False)
    find_kernel = file.use_kernel_func_from_hub_with_fallback("chunk_kda", "fla")
    monkeypatch.setattr(file, "chunk_kimi_delta_attention", find_kernel(undecorated(file.chunk_kimi_delta_attention)))
    torchweld.patch(stock)
    assert not calls

    route_as((9, 0))
    assert_close(whole(stock), expected[0])
    assert_close(whole(stock, position_ids=POSITIONS), expected[1])
    assert calls == [None, [0, 2, 13, 30]]


@pytest.mark.gpu
@each_model
def test_packed_documents_stay_apart_on_the_gpu(name):
    stock, patched = stock_and_patched(name)
    with torch.autocast("cuda", torch.bfloat16):
        actual = whole(patched.cuda(), IDS.cuda(), position_ids=POSITIONS.cuda())
    assert_close(actual.cpu(), each_alone(stock), 0.05)
