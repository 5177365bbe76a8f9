from functools import partial

import torch

from tests.support.accuracy import LOGARITHM, POINTWISE
from tests.support.spec import OpSpec


def call(make, tokens, classes, weighted=False, ignored=0.2, shift=0.0, index_dtype=torch.int64, **options):
    target = make.integers(classes, *tokens, dtype=index_dtype)
    target[make.uniform(*tokens, dtype=torch.float32) < ignored] = options.get("ignore_index", -100)
    arguments = {"input": make.normal(*tokens, classes, shift=shift), "target": target}
    if weighted:
        arguments["weight"] = make.uniform(classes, low=0.5, high=2.0, dtype=make.wide)
    return arguments | options


def with_banned_classes(make):
    arguments = call(make, (9,), 3000, ignored=0.0, reduction="none")
    arguments["input"][:, :2500] = -torch.inf
    arguments["target"] = arguments["target"] % 500 + 2500
    return arguments


def draw(make):
    random = make.random
    return call(
        make,
        [random.randint(2, 7) for _ in range(random.randint(1, 3))],
        random.choice([random.randint(2, 40), random.randint(200, 3000), random.randint(30000, 70000)]),
        weighted=random.random() < 0.5,
        index_dtype=random.choice([torch.int32, torch.int64]),
        ignore_index=random.choice([-100, 1]),
        reduction=random.choice(["mean", "sum", "none"]),
        label_smoothing=random.choice([0.0, 0.1]),
        z_loss=random.choice([0.0, 0.01]),
        softcap=random.choice([None, 2.0, 30.0]),
    )


EVERY_OPTION = {"weighted": True, "label_smoothing": 0.2, "z_loss": 0.01, "softcap": 5.0}


def spoiled(value):
    return lambda make: call(make, (3,), 10) | {"target": make.indices([1, value, 2], torch.int64)}, "target"


SPEC = OpSpec(
    name="cross_entropy",
    sources="cross_entropy",
    typical=lambda make, length: call(make, (2, length), 1003, reduction="none", **EVERY_OPTION),
    tiny=partial(call, tokens=(2, 3), classes=5, **EVERY_OPTION),
    samples={
        **{f"classes-{n}": partial(call, tokens=(11,), classes=n) for n in (1, 2, 7, 8, 9, 256, 32769, 50257)},
        **{
            f"every-option-{reduction}": partial(
                call, tokens=(3, 5), classes=40001, reduction=reduction, **EVERY_OPTION
            )
            for reduction in ("mean", "sum", "none")
        },
        "weighted": partial(call, tokens=(30,), classes=100, weighted=True, index_dtype=torch.int32),
        "one-token": partial(call, tokens=(), classes=100, ignored=0.0, reduction="none"),
        "many-tokens": partial(call, tokens=(20500,), classes=17),
        "ignoring-a-class": partial(call, tokens=(40,), classes=5, ignore_index=2),
        "all-smoothing": partial(call, tokens=(9,), classes=100, label_smoothing=1.0),
        "shifted": partial(call, tokens=(9,), classes=3000, shift=3000.0, label_smoothing=0.1),
        "banned-classes": with_banned_classes,
        "all-ignored": partial(call, tokens=(9,), classes=100, ignored=1.0, **EVERY_OPTION),
        "no-tokens": partial(call, tokens=(2, 0), classes=100),
    },
    draw=draw,
    errors=[
        (lambda call: {"input": call["input"].sum()}, ValueError, "input must have shape"),
        (lambda call: {"input": call["input"][..., :0]}, ValueError, "input must have at least one class"),
        (lambda call: {"target": call["target"][0]}, ValueError, r"target must have shape .*\[2, 70\]"),
        (lambda call: {"weight": call["weight"][1:]}, ValueError, "weight must have shape"),
        (lambda call: {"reduction": "max"}, ValueError, 'reduction must be .* but got "max"'),
        (lambda call: {"label_smoothing": 1.5}, ValueError, "label_smoothing must be in"),
        (lambda call: {"z_loss": -1.0}, ValueError, "z_loss must be"),
        (lambda call: {"softcap": -1.0}, ValueError, "softcap must be positive"),
        (
            lambda call: {"input": call["input"][:1].expand(2, -1, -1), "inplace_backward": True},
            ValueError,
            "inplace_backward cannot overwrite",
        ),
    ],
    limits={"out": LOGARITHM, "dinput": POINTWISE},
    constants=frozenset({"weight"}),
    huge={"past-2^32": (33000, lambda make, batch: call(make, (batch,), 131073, ignored=0.0, reduction="none"))},
    bad_indices={"too-large": spoiled(10), "negative": spoiled(-1), "wraps-to-valid": spoiled(2**32 + 1)},
)
