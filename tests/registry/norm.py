"""rms_norm, layer_norm and dyt, which share their kernels, and swiglu, which shares their tests."""

from functools import partial

import torch

from tests.support.accuracy import GATE_GRADIENT, POINTWISE
from tests.support.spec import OpSpec

# Between them these reach every thread layout, aligned and not, and every scope of a row: a lane, part of a warp,
# part of a block, a block, a cluster, and the workspace.
SHAPES = {
    "width-1": (300, 1),
    "width-2": (500, 2),
    "width-3": (700, 3),
    "width-7": (300, 7),
    "width-8": (300, 8),
    "width-19": (90, 19),
    "heads": (2, 37, 3, 128),
    "width-97": (67, 97),
    "width-520": (9, 520),
    "width-300": (21, 300),
    "width-1001": (9, 1001),
    "width-1536": (5, 1536),
    "width-1345": (23, 1345),
    "width-4099": (3, 4099),
    "width-8192": (2, 8192),
    "width-9001": (3, 9001),
    "width-16392": (3, 16392),
    "width-20001": (3, 20001),
    "width-131072": (3, 131072),
    "width-270001": (2, 270001),
    "width-400008": (2, 400008),
    "one-row": (200,),
    "no-rows": (0, 24),
    "no-width": (5, 0),
}
WIDER_THAN_A_CLUSTER = 1_100_001
# A second reduction in a warp, a block, a cluster and the workspace.
SHIFTED_WIDTHS = (24, 520, 20000, 200001)
# These take clusters of 14 blocks. Under synccheck, 11 such clusters fault even in a trivial kernel, so samples have 3.
LARGE_CLUSTER_WIDTHS = (20001, 40000)


def parameters_for(make, shape, names, wide):
    return {name: make.normal(*shape, dtype=make.wide if wide else make.dtype, scale=1) for name in names}


def norm_call(make, shape, parameters, axes=1, wide=False, shift=0.0, gated=False, **options):
    row = tuple(shape[-axes:])
    # In a very short row a small eps leaves the input's gradient to cancellation alone.
    arguments = {
        "input": make.normal(*shape, shift=shift),
        "normalized_shape": row,
        "eps": 1e-6 if torch.Size(row).numel() > 3 else 0.5,
    }
    if gated:
        arguments["gate"] = make.normal(*shape)
    return arguments | parameters_for(make, row, parameters, wide) | options


rms_call = partial(norm_call, parameters=["weight"])
layer_call = partial(norm_call, parameters=["weight", "bias"])


def dyt_call(make, shape, parameters=("weight", "bias"), wide=False, alpha_shape=(1,)):
    alpha = make.uniform(*alpha_shape, low=0.3, high=1.0, dtype=make.wide if wide else make.dtype)
    return {"input": make.normal(*shape), "alpha": alpha} | parameters_for(make, shape[-1:], parameters, wide)


def alpha_terms(arguments, upstream):
    input = arguments["input"]
    return upstream["out"] * arguments["weight"] * input / (arguments["alpha"] * input).cosh().square()


def swiglu_call(make, shape):
    return {"gate": make.normal(*shape), "up": make.normal(*shape)}


def with_outliers(make, call):
    arguments = call(make, (6, 3000))
    arguments["input"][::2, 0] = 3000
    return arguments


def with_some_rows_shifted(make, width, rows=11):
    """Those rows take a second round of sums, and their neighbours do not."""
    arguments = layer_call(make, (rows, width))
    arguments["input"][::3] += 50
    return arguments


def with_gaps(make, call, width):
    arguments = call(make, (70, width))
    return arguments | {"input": make.normal(70, width + 6)[:, 3:-3]}


def sliced_heads(make):
    q, _, gate = make.normal(2, 19, 3 * 256).unflatten(-1, (3, 4, 64)).unbind(2)
    return rms_call(make, q.shape) | {"input": q, "gate": gate}


def in_each_shape(call, suffix="", **options):
    return {name + suffix: partial(call, shape=shape, **options) for name, shape in SHAPES.items()}


def draw_shape(random):
    width = random.choice([random.randint(4, 70), 8 * random.randint(1, 300), random.randint(500, 30000)])
    rows = random.randint(1, max(3, 100_000 // width))
    return random.choice([(rows, width), (2, rows // 2 + 1, width), (2, rows // 6 + 1, 3, width)])


def draw_rms(make):
    random = make.random
    return norm_call(
        make,
        draw_shape(random),
        random.choice([[], ["weight"]]),
        axes=random.choice([1, 1, 2]),
        wide=random.random() < 0.5,
        gated=random.random() < 0.5,
        weight_offset=random.choice([0.0, 1.0]),
        gate_activation=random.choice(["silu", "sigmoid"]),
    )


def draw_layer(make):
    random = make.random
    return norm_call(
        make,
        draw_shape(random),
        random.choice([[], ["weight"], ["bias"], ["weight", "bias"]]),
        axes=random.choice([1, 1, 2]),
        wide=random.random() < 0.5,
        shift=random.choice([0.0, 20.0]),
    )


def draw_dyt(make):
    random = make.random
    return dyt_call(make, draw_shape(random), random.choice([["weight"], ["weight", "bias"]]), random.random() < 0.5)


def huge_batches(call):
    return {
        "many-rows": (2**25 + 5, lambda make, batch: call(make, (batch, 128))),
        "wide-rows": (2**18 + 3, lambda make, batch: call(make, (batch, 16385))),
    }


NORM_ERRORS = [
    (lambda call: {"normalized_shape": (70,)}, ValueError, r"normalized_shape must be .* \[2, 70, 72\], but is \[70\]"),
    (lambda call: {"normalized_shape": ()}, ValueError, "normalized_shape must be the last one or more sizes"),
    (lambda call: {"normalized_shape": (1, 2, 70, 72)}, ValueError, "normalized_shape must be"),
    (lambda call: {"weight": call["weight"][1:]}, ValueError, r"weight must have shape normalized_shape = \[72\]"),
    (lambda call: {"weight": call["weight"].double()}, TypeError, "weight must be float32"),
    (lambda call: {"eps": -1.0}, ValueError, "eps must be"),
]
LIMITS = dict.fromkeys(["out", "dinput", "dweight", "dbias", "dgate", "dup"], POINTWISE) | {"dalpha": GATE_GRADIENT}

RMS_SPEC = OpSpec(
    name="rms_norm",
    sources="norm",
    typical=lambda make, length: rms_call(make, (2, length, 72), gated=True),
    tiny=partial(rms_call, shape=(2, 3, 4), axes=2, gated=True, weight_offset=1.0),
    samples={
        **in_each_shape(rms_call),
        **in_each_shape(rms_call, "-gated", gated=True),
        "sigmoid": partial(rms_call, shape=(9, 40), gated=True, gate_activation="sigmoid"),
        "offset": partial(rms_call, shape=(9, 40), weight_offset=1.0, wide=True),
        "no-weight": partial(rms_call, shape=(9, 40), parameters=[], eps=0.0),
        "no-eps": partial(rms_call, shape=(9, 40), eps=0.0),
        "two-axes": partial(rms_call, shape=(3, 9, 40), axes=2),
        "sliced-heads": sliced_heads,
        **{f"gaps-{width}": partial(with_gaps, call=rms_call, width=width) for width in (5, 9, 17, 25, 41, 43, 64)},
        "in-workspace": partial(rms_call, shape=(2, WIDER_THAN_A_CLUSTER)),
        "outliers": partial(with_outliers, call=rms_call),
    },
    draw=draw_rms,
    errors=[
        *NORM_ERRORS,
        (lambda call: {"gate": call["gate"][0]}, ValueError, "gate must have shape input.shape"),
        (lambda call: {"gate": call["gate"].half()}, TypeError, "gate must be float32"),
        (lambda call: {"gate_activation": "relu"}, ValueError, 'gate_activation must be .* but got "relu"'),
        (lambda call: {"weight_offset": torch.nan}, ValueError, "weight_offset must be finite"),
    ],
    limits=LIMITS,
    huge=huge_batches(partial(norm_call, parameters=[])),
)

LAYER_SPEC = OpSpec(
    name="layer_norm",
    sources="norm",
    typical=lambda make, length: layer_call(make, (2, length, 72)),
    tiny=partial(layer_call, shape=(2, 3, 4), axes=2),
    samples={
        **in_each_shape(layer_call),
        "no-parameters": partial(layer_call, shape=(9, 40), parameters=[]),
        "float32-parameters": partial(layer_call, shape=(9, 40), wide=True, eps=0.0),
        "in-workspace": partial(layer_call, shape=(2, WIDER_THAN_A_CLUSTER), shift=20.0),
        "shifted": partial(layer_call, shape=(9, 1000), shift=1000.0),
        **{f"some-shifted-{width}": partial(with_some_rows_shifted, width=width) for width in SHIFTED_WIDTHS},
        **{f"some-shifted-{n}": partial(with_some_rows_shifted, width=n, rows=3) for n in LARGE_CLUSTER_WIDTHS},
        "outliers": partial(with_outliers, call=layer_call),
    },
    draw=draw_layer,
    errors=[*NORM_ERRORS, (lambda call: {"bias": call["bias"][None]}, ValueError, "bias must have shape")],
    limits=LIMITS,
)

DYT_SPEC = OpSpec(
    name="dyt",
    sources="norm",
    typical=lambda make, length: dyt_call(make, (2, length, 72)),
    tiny=partial(dyt_call, shape=(3, 4)),
    samples={
        **in_each_shape(dyt_call),
        "no-bias": partial(dyt_call, shape=(9, 40), parameters=["weight"], wide=True),
        "scalar-alpha": partial(dyt_call, shape=(9, 40), alpha_shape=()),
    },
    draw=draw_dyt,
    errors=[
        (lambda call: {"input": call["input"][0, 0, 0]}, ValueError, r"input must have shape \[\.\.\., width\]"),
        (lambda call: {"alpha": call["weight"]}, ValueError, r"alpha must have shape \[1\], but has shape \[72\]"),
        (lambda call: {"weight": call["weight"][1:]}, ValueError, r"weight must have shape \[width\] = \[72\]"),
    ],
    limits=LIMITS,
    terms={"dalpha": alpha_terms},
)

SWIGLU_SPEC = OpSpec(
    name="swiglu",
    sources="gated_activation",
    typical=lambda make, length: swiglu_call(make, (2, length, 72)),
    tiny=partial(swiglu_call, shape=(3, 4)),
    samples={
        **in_each_shape(swiglu_call),
        "halves": lambda make: dict(zip(["gate", "up"], make.normal(2, 9, 400).chunk(2, -1), strict=True)),
        **{f"vision-mlp-{rows}": partial(swiglu_call, shape=(rows, 3420)) for rows in (1, 12)},
        "odd-halves": lambda make: dict(zip(["gate", "up"], make.normal(16, 74).chunk(2, -1), strict=True)),
        "scalar": partial(swiglu_call, shape=()),
    },
    draw=lambda make: swiglu_call(make, draw_shape(make.random)),
    errors=[
        (lambda call: {"gate": call["gate"][..., :1]}, ValueError, "gate must have shape up.shape"),
        (lambda call: {"gate": call["gate"].half()}, TypeError, "gate must be float32 for this up, but is float16"),
    ],
    limits=LIMITS,
)

SPECS = [RMS_SPEC, LAYER_SPEC, DYT_SPEC, SWIGLU_SPEC]
