from functools import partial

import torch

from tests.support.accuracy import MATRIX_GRADIENT
from tests.support.spec import OpSpec
from torchweld import reference


def call(make, shape, wide=False, spread=1.0, **options):
    """`spread` is the deviation of the scores."""
    width, dtype = shape[-1], make.wide if wide else make.dtype
    return {
        "values": make.normal(*shape),
        "query": make.normal(width, dtype=dtype, scale=spread * max(width, 1) ** -0.5),
        "norm_weight": make.normal(width, dtype=dtype, scale=1),
    } | options


def draw(make):
    random = make.random
    width = random.choice([random.randint(8, 70), 8 * random.randint(1, 300), random.randint(500, 8192)])
    shape = (random.randint(2, 9), random.randint(1, 3), random.randint(4, max(5, 20_000 // width)), width)
    return call(make, shape, wide=random.random() < 0.5, spread=random.choice([0.1, 1.0]))


def parameter_terms(name, arguments, upstream):
    """Each token and layer adds two terms, those of `dS = P * (dP - delta)`. They cancel where layers are alike."""
    values, query, weight = (arguments[name] for name in ("values", "query", "norm_weight"))
    normalized = reference.rms_norm(values, values.shape[-1], None, arguments.get("eps", 1e-6))
    probs = (normalized * weight * query).sum(-1, keepdim=True).softmax(0)
    through_probs = probs * (values * upstream["out"]).sum(-1, keepdim=True)
    terms = torch.stack([through_probs, -probs * through_probs.sum(0)]) * normalized
    return (terms * (weight if name == "query" else query)).movedim(-1, 0)


SHAPES = {
    **{f"width-{width}": (3, 300, width) for width in (4, 5, 7, 8, 11, 12, 16, 17, 21, 24)},
    "width-97": (5, 2, 19, 97),
    "width-520": (4, 9, 520),
    **{f"width-{width}": (3, 23, width) for width in (897, 1663, 2113, 4609)},
    "width-4099": (3, 7, 4099),
    "width-8192": (9, 5, 8192),
    "one-token": (6, 200),
    "one-layer": (1, 9, 40),
    "most-layers": (128, 5, 40),
    "no-tokens": (3, 0, 24),
    "no-width": (3, 5, 0),
}

SPEC = OpSpec(
    name="attention_residual",
    sources="attention_residual",
    typical=lambda make, length: call(make, (5, 2, length, 72)),
    tiny=partial(call, shape=(3, 2, 4)),
    samples={
        **{name: partial(call, shape=shape) for name, shape in SHAPES.items()},
        **{f"width-{width}": partial(call, shape=(3, 300, width), eps=0.5) for width in (1, 2, 3)},
        "narrow-no-eps": partial(call, shape=(4, 9, 9), eps=0.0),
        "float32-parameters": partial(call, shape=(4, 9, 40), wide=True, eps=0.0),
        "even-weights": partial(call, shape=(4, 9, 40), spread=0.0),
        "peaked": partial(call, shape=(4, 200, 256), spread=4.0),
    },
    draw=draw,
    errors=[
        (lambda call: {"values": call["values"][:, 0, 0, 0]}, ValueError, r"values must be \[layers, \.\.\., width\]"),
        (lambda call: {"values": call["values"][:0]}, ValueError, "values must hold at least one layer"),
        (lambda call: {"values": []}, ValueError, "values must hold at least one tensor"),
        (lambda call: {"values": [call["values"], call["values"][0]]}, ValueError, r"values\[1\] must have shape"),
        (lambda call: {"values": [call["values"], call["values"].half()]}, TypeError, r"values\[1\] must be float32"),
        (lambda call: {"query": call["query"][1:]}, ValueError, r"query must have shape \[width\] = \[72\]"),
        (lambda call: {"norm_weight": call["norm_weight"][None]}, ValueError, "norm_weight must have shape"),
        (lambda call: {"eps": -1.0}, ValueError, "eps must be"),
    ],
    limits=dict.fromkeys(["out", "dvalues", "dquery", "dnorm_weight"], MATRIX_GRADIENT),
    terms={f"d{name}": partial(parameter_terms, name) for name in ("query", "norm_weight")},
)
