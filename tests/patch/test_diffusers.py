import contextlib
import copy
import importlib
import inspect
from unittest import mock

import pytest
import torch

import torchweld
from tests.support.models import assert_close, perturb
from tests.support.recording import ops_run
from torchweld._patch.layers import upsampling

pytestmark = pytest.mark.filterwarnings("ignore:patch:")
diffusers = pytest.importorskip("diffusers")

SMALL = {"block_out_channels": (16, 32), "layers_per_block": 1, "norm_num_groups": 4}


def unet(**options):
    blocks = {
        "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D"),
        "up_block_types": ("CrossAttnUpBlock2D", "UpBlock2D"),
    }
    return diffusers.UNet2DConditionModel(**SMALL, **blocks, cross_attention_dim=8, **options)


def autoencoder():
    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 2, "up_block_types": ("UpDecoderBlock2D",) * 2}
    return diffusers.AutoencoderKL(in_channels=4, **SMALL, **blocks)


MODELS = {
    "unet": (unet, set()),
    "scale-shift": (
        lambda: unet(resnet_time_scale_shift="scale_shift"),
        {"it scales and shifts between its norm and SiLU"},
    ),
    "autoencoder": (autoencoder, set()),
}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_results_and_gradients(name, layout):
    torch.manual_seed(0)
    build, reasons = MODELS[name]
    stock = build().double()
    patched = copy.deepcopy(stock).to(memory_format=layout)
    report = torchweld.patch(patched)
    norms = {name for name, module in patched.named_modules() if isinstance(module, torch.nn.GroupNorm)}
    assert norms < set(report.switched)
    assert {why for name, why in report.skipped.items() if "resnets" in name} == reasons

    images = torch.randn(2, 4, 16, 16).double()
    conditions = () if name == "autoencoder" else (torch.tensor([3, 500]), torch.randn(2, 5, 8).double())
    with ops_run() as ops:
        expected, actual = (
            stock(images, *conditions).sample,
            patched(images.to(memory_format=layout), *conditions).sample,
        )
    assert set(ops) >= {"group_norm", "attention"}
    assert_close(actual, expected, 1e-6)
    torch.autograd.backward([actual.square().sum(), expected.square().sum()])
    for ours, theirs in zip(patched.parameters(), stock.parameters(), strict=True):
        assert_close(ours.grad, theirs.grad, 1e-6)


@pytest.mark.parametrize("hooked", ["norm1", "nonlinearity"])
def test_a_hook_between_a_norm_and_its_silu_keeps_its_effect(hooked):
    stock = importlib.import_module("diffusers.models.resnet").ResnetBlock2D(
        in_channels=8, temb_channels=None, groups=2
    )
    patched, x = copy.deepcopy(stock), torch.randn(2, 8, 4, 4)
    assert "" in torchweld.patch(patched).switched
    for block in (stock, patched):
        getattr(block, hooked).register_forward_hook(lambda module, inputs, output: output - 1)
    with ops_run() as ops:
        assert_close(patched(x, None), stock(x, None))
    assert "group_norm" in ops


def upsampler(channels, **options):
    return importlib.import_module("diffusers.models.upsampling").Upsample2D(channels, use_conv=True, **options)


def run_counting_convolutions(layer, *args, **kwargs):
    """Gives the result, and how many transposed convolutions made it."""
    with mock.patch("torch.nn.functional.conv_transpose2d", wraps=torch.conv_transpose2d) as spy:
        return layer(*args, **kwargs), spy.call_count


@pytest.fixture
def no_minimum_size(monkeypatch):
    monkeypatch.setattr(upsampling, "FEWEST_PIXELS", 1)
    monkeypatch.setattr(upsampling, "FEWEST_ELEMENTS", 1)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize(
    ("device", "dtype", "limit"),
    [("cpu", torch.float32, 1e-4), pytest.param("cuda", torch.bfloat16, 5e-3, marks=pytest.mark.gpu)],
)
def test_a_large_image_is_upsampled_by_a_transposed_convolution(device, dtype, limit, layout):
    patched = upsampler(16, out_channels=8).to(device, dtype, memory_format=layout)
    stock = copy.deepcopy(patched).double()
    assert torchweld.patch(patched).switched == [""]
    x = torch.randn(2, 16, 367, 358).to(device, dtype, memory_format=layout).requires_grad_()
    assert run_counting_convolutions(patched, x[:, :, :64])[1] == 0
    (actual, calls), expected = run_counting_convolutions(patched, x), stock(x.double())
    assert calls == 1 and actual.is_contiguous(memory_format=layout)
    upstream = torch.randn_like(actual)
    ours = actual, *torch.autograd.grad(actual, [x, *patched.parameters()], upstream)
    theirs = expected, *torch.autograd.grad(expected, [x, *stock.parameters()], upstream.double())
    for one, other in zip(ours, theirs, strict=True):
        assert (one - other).norm() < limit * other.norm()


UPSAMPLER_CHANGES = {
    "circular": lambda layer: setattr(layer.conv, "padding_mode", "circular"),
    "hook": lambda layer: layer.conv.register_forward_hook(lambda module, inputs, output: output - 1),
    "pre-hook": lambda layer: layer.conv.register_forward_pre_hook(lambda module, inputs: inputs[0].relu()),
    "method": lambda layer: setattr(layer.conv, "_conv_forward", lambda x, weight, bias: x),
    "wrapped": lambda layer: setattr(layer, "conv", torch.nn.Sequential(layer.conv, torch.nn.Tanh())),
    "parametrized": lambda layer: torch.nn.utils.parametrizations.weight_norm(layer.conv),
    "no interpolation": lambda layer: setattr(layer, "interpolate", False),
    "norm": lambda layer: setattr(layer, "norm", torch.nn.LayerNorm(4)),
}


@pytest.mark.usefixtures("no_minimum_size")
@pytest.mark.parametrize("change", UPSAMPLER_CHANGES)
@pytest.mark.parametrize("when", ["before", "after"])
def test_a_changed_upsampler_keeps_its_effect(change, when):
    stock, x = upsampler(4), torch.randn(2, 4, 3, 5)
    patched = copy.deepcopy(stock)
    if when == "after":
        torchweld.patch(patched)
        assert run_counting_convolutions(patched, x)[1] == 1
    for layer in (stock, patched):
        UPSAMPLER_CHANGES[change](layer)
    if when == "before":
        torchweld.patch(patched)
    actual, calls = run_counting_convolutions(patched, x)
    assert_close(actual, stock(x))
    assert calls == 0


@pytest.mark.usefixtures("no_minimum_size")
@pytest.mark.parametrize("size", [None, (5, 9)], ids=str)
def test_an_upsampler_under_compile_and_with_an_output_size(size):
    stock, x = upsampler(4, bias=False), torch.randn(2, 4, 3, 5)
    patched, graphs = copy.deepcopy(stock), []
    torchweld.patch(patched)
    compiled = torch.compile(patched, fullgraph=True, backend=lambda graph, _: graphs.append(graph.code) or graph)
    assert_close(compiled(x, size), stock(x, size))
    assert ("conv_transpose2d" in graphs[0]) == (size is None)


def test_the_group_norm_of_a_transposed_input_can_be_viewed():
    norm, x = torch.nn.GroupNorm(2, 8), torch.randn(2, 5, 8).transpose(1, 2)
    expected = norm(x).view(2, -1)
    torchweld.patch(norm)
    with ops_run() as ops:
        assert_close(norm(x).view(2, -1), expected)
    assert set(ops) == {"group_norm"}


def flux():
    sizes = {"num_layers": 1, "num_single_layers": 1, "attention_head_dim": 16, "num_attention_heads": 2}
    model = diffusers.FluxTransformer2DModel(
        in_channels=4, joint_attention_dim=8, pooled_projection_dim=8, axes_dims_rope=(4, 6, 6), **sizes
    )
    ids = {"img_ids": torch.rand(12, 3), "txt_ids": torch.zeros(5, 3), "pooled_projections": torch.randn(2, 8)}
    return model, {"hidden_states": torch.randn(2, 12, 4), **ids}


def sd3():
    sizes = {"num_layers": 2, "attention_head_dim": 8, "num_attention_heads": 2, "caption_projection_dim": 16}
    model = diffusers.SD3Transformer2DModel(
        8, in_channels=4, joint_attention_dim=8, pooled_projection_dim=8, qk_norm="rms_norm", **sizes
    )
    return model, {"hidden_states": torch.randn(2, 4, 8, 8), "pooled_projections": torch.randn(2, 8)}


def wan():
    sizes = {"num_layers": 1, "attention_head_dim": 12, "num_attention_heads": 2, "ffn_dim": 32, "freq_dim": 8}
    model = diffusers.WanTransformer3DModel(in_channels=4, out_channels=4, text_dim=8, rope_max_seq_len=8, **sizes)
    return model, {"hidden_states": torch.randn(2, 4, 2, 4, 4)}


def qwen_image():
    sizes = {"num_layers": 2, "attention_head_dim": 16, "num_attention_heads": 2, "axes_dims_rope": (4, 6, 6)}
    model = diffusers.QwenImageTransformer2DModel(in_channels=16, out_channels=4, joint_attention_dim=8, **sizes)
    inputs = {"hidden_states": torch.randn(2, 12, 16), "img_shapes": [[(1, 3, 4)]] * 2}
    if "txt_seq_lens" in inspect.signature(model.forward).parameters:  # diffusers 0.36 requires it
        inputs["txt_seq_lens"] = [5, 5]
    return model, inputs


def sdxl():
    return unet(use_linear_projection=True, attention_head_dim=2), {"sample": torch.randn(2, 4, 8, 8)}


def pair_and_inputs(build):
    torch.manual_seed(0)
    stock, inputs = build()
    inputs |= {"timestep": torch.tensor([0.3, 0.9]), "encoder_hidden_states": torch.randn(2, 5, 8)}
    return perturb(stock), copy.deepcopy(stock), inputs


def assert_same_step(stock, patched, inputs):
    """Returns the ops that ran."""
    expected = stock(**inputs).sample
    with ops_run() as ops:
        actual = patched(**inputs).sample
    assert_close(actual, expected)
    torch.autograd.backward([actual.square().sum(), expected.square().sum()])
    for ours, theirs in zip(patched.parameters(), stock.parameters(), strict=True):
        if theirs.grad is not None:  # that of a key's bias is zero but for rounding
            torch.testing.assert_close(ours.grad, theirs.grad, rtol=1e-3, atol=1e-4 * (1 + theirs.grad.abs().max()))
    return ops


@pytest.mark.parametrize("build", [sdxl, flux, sd3, wan, qwen_image])
def test_every_attention_layer_norm_and_geglu_is_switched(build):
    stock, patched, inputs = pair_and_inputs(build)
    report = torchweld.patch(patched, strict=True)
    kinds = ("GEGLU", "LayerNorm", "RMSNorm", "FP32LayerNorm")
    assert {name for name, part in patched.named_modules() if type(part).__name__ in kinds} < set(report.switched)
    assert not report.skipped
    for model in (stock, patched):
        model.enable_gradient_checkpointing()
    ops = assert_same_step(stock, patched, inputs)
    assert ops["attention"] == len(patched.attn_processors) and "norm" in ops


def test_the_attention_of_a_video_autoencoder():
    stock = perturb(importlib.import_module("diffusers.models.autoencoders.autoencoder_kl_wan").WanAttentionBlock(16))
    patched, x = copy.deepcopy(stock), torch.randn(1, 16, 2, 3, 3)
    torchweld.patch(patched, strict=True)
    with ops_run() as ops:
        assert_close(patched(x), stock(x))
    assert "attention" in ops


class HalvingProcessor(importlib.import_module("diffusers.models.attention_processor").AttnProcessor2_0):
    def __call__(self, attn, hidden_states, **options):
        return super().__call__(attn, hidden_states, **options) / 2


@pytest.mark.parametrize("when", ["before", "after"])
def test_a_custom_processor_keeps_its_effect(when):
    stock, patched, inputs = pair_and_inputs(sdxl)
    if when == "after":
        torchweld.patch(patched)
    for model in (stock, patched):
        model.set_attn_processor(HalvingProcessor())
    if when == "before":
        with pytest.warns(UserWarning, match="it has a custom processor"):
            torchweld.patch(patched)
    assert "attention" not in assert_same_step(stock, patched, inputs)


def test_a_mask_keeps_its_effect():
    stock, patched, inputs = pair_and_inputs(sdxl)
    torchweld.patch(patched)
    inputs["encoder_attention_mask"] = (torch.arange(5) < torch.tensor([[5], [2]])).float()
    assert assert_same_step(stock, patched, inputs)["attention"] == len(patched.attn_processors) // 2


@pytest.mark.parametrize("how", ["model", "context", "sdpa_kernel", "parallel", "replaced", "mode"])
def test_a_chosen_backend_or_parallelism_runs(how, monkeypatch):
    _, patched, inputs = pair_and_inputs(flux)
    torchweld.patch(patched)
    context, sdpa = contextlib.nullcontext(), torch.nn.functional.scaled_dot_product_attention
    if how == "model":
        for processor in patched.attn_processors.values():
            processor._attention_backend = "native"
    elif how == "context":
        context = diffusers.attention_backend("_native_math")
    elif how == "sdpa_kernel":
        context = torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH)
    elif how == "parallel":
        exchange = lambda *operands, **_: sdpa(*(x.transpose(1, 2) for x in operands[:3])).transpose(1, 2)  # noqa: E731
        monkeypatch.setattr("diffusers.models.attention_dispatch._templated_context_parallel_attention", exchange)
        for processor in patched.attn_processors.values():
            processor._parallel_config = object()
    elif how == "replaced":
        monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", lambda **call: sdpa(**call))
    else:
        context = torch.overrides.BaseTorchFunctionMode()
    with context, ops_run() as ops:
        patched(**inputs)
    assert set(ops) == {"norm"}


@pytest.mark.parametrize("how", ["sdpa_kernel", "mode"])
def test_a_checkpointed_backward_may_run_after_the_choice_of_a_kernel_has_ended(how):
    stock, patched, inputs = pair_and_inputs(sd3)
    torchweld.patch(patched)
    for model in (stock, patched):
        model.enable_gradient_checkpointing()
        choice = torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.FLASH_ATTENTION)
        with choice if how == "sdpa_kernel" else torch.overrides.BaseTorchFunctionMode():
            out = model(**inputs).sample
        out.square().sum().backward()
    assert "attention" in assert_same_step(stock, patched, inputs)  # which compares the sums of both steps


@pytest.mark.parametrize("build", [flux, sd3])
def test_attention_compiles_to_one_graph(build):
    torch.compiler.reset()
    stock, patched, inputs = pair_and_inputs(build)
    torchweld.patch(patched)
    graphs = []
    compiled = torch.compile(patched, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    for _ in range(2):
        assert_close(compiled(**inputs).sample, stock(**inputs).sample)
    assert len(graphs) == 1 and graphs[0].code.count("torchweld.attention.") == 2


@pytest.mark.gpu
@pytest.mark.parametrize("build", [sdxl, flux])
def test_attention_on_the_kernels(build):
    stock, patched, inputs = pair_and_inputs(build)
    torchweld.patch(patched.cuda())
    inputs = {name: value.cuda() for name, value in inputs.items()}
    with torch.autocast("cuda", torch.bfloat16), ops_run() as ops:
        assert_close(patched(**inputs).sample, stock.cuda()(**inputs).sample, 0.05)
    assert ops["attention"] == len(patched.attn_processors) * (torch.cuda.get_device_capability() == (9, 0))
