import pytest
import torch

from tests.registry.attention import MLA_SPEC, SPEC, as_mla, dense, packed
from tests.support.accuracy import rms
from tests.support.spec import Maker, on_targets

FP8 = torch.float8_e4m3fn


def quantized(make, arguments, sequences):
    """The call in FP8 with random descales, and the same values in float64."""
    low, wide = dict(arguments), dict(arguments)
    for name in "qkv":
        low[name] = arguments[name].to(FP8)
        factors = low[f"{name}_descale"] = make.uniform(sequences, 2, low=0.3, high=1.5, dtype=torch.float32)
        factors = factors.repeat_interleave(low[name].shape[-2] // 2, 1)
        bounds = arguments.get("cu_seqlens_q" if name == "q" else "cu_seqlens_k")
        factors = factors[:, None] if bounds is None else factors.repeat_interleave(bounds.diff(), 0)
        wide[name] = low[name].double() * factors[..., None]
    return low, wide


def assert_near(actual, truth):
    assert actual[0].dtype == torch.bfloat16
    assert all(rms(x - y) < 0.04 * rms(y) for x, y in zip(actual, truth, strict=True))


@on_targets(SPEC)
@pytest.mark.parametrize("keys", [127, 128, 129])
@pytest.mark.parametrize("sizes", [(128, 128), (192, 128)], ids=str)
def test_descaled_operands(target, keys, sizes):
    make = target.maker()
    low, wide = quantized(make, dense(make, 70, keys, heads=(4, 2), sizes=sizes, causal=True), 2)
    with torch.autocast(target.device, torch.float16):
        actual = SPEC.function(**low, backend=target.backend)
    assert_near(actual, SPEC.reference(**wide))


@on_targets(SPEC)
def test_each_packed_sequence_has_its_own_descales(target):
    make = target.maker()
    low, wide = quantized(make, packed(make, [0, 30, 30, 90], [0, 50, 60, 200], heads=(4, 2)), 3)
    assert_near(SPEC.function(**low, backend=target.backend), SPEC.reference(**wide))


@on_targets(MLA_SPEC)
def test_mla(target):
    make = target.maker()
    arguments = dense(make, 70, heads=(2, 2))
    arguments["k"][:, :, 1, 128:] = arguments["k"][:, :, 0, 128:]
    low, wide = quantized(make, arguments, 2)
    assert_near(MLA_SPEC.function(**as_mla(lambda: low)(), backend=target.backend), SPEC.reference(**wide))


@pytest.mark.parametrize(
    ("spoil", "exception", "pattern"),
    [
        (lambda call: {"k": call["k"].requires_grad_()}, ValueError, "k requires a gradient"),
        (lambda call: {"v": call["v"].bfloat16()}, TypeError, "v must be float8_e4m3fn"),
        (lambda call: {name: call[name].float() for name in "qkv"}, TypeError, "q must be float8_e4m3fn.*descale"),
        (lambda call: {"k_descale": call["k_descale"][:1]}, ValueError, "k_descale must have shape"),
        (lambda call: {"v_descale": call["v_descale"].half()}, TypeError, "v_descale must be float32"),
    ],
)
def test_bad_argument(spoil, exception, pattern):
    low, _ = quantized(Maker(), dense(Maker(), 5, heads=(2, 2)), 2)
    with pytest.raises(exception, match=pattern):
        SPEC.function(**low | spoil(low))
