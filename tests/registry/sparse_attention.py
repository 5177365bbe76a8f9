from functools import partial

import torch

from tests.registry.attention import score_terms, sink_terms
from tests.support.accuracy import GATE_GRADIENT, LOGARITHM, MATRIX_GRADIENT, MATRIX_OUTPUT
from tests.support.spec import OpSpec
from torchweld import reference


def call(
    make,
    queries,
    keys=90,
    slots=24,
    batch=2,
    heads=(4, 1),
    sizes=(48, 32),
    empty=0.2,
    by_head=False,
    has_values=False,
    sink=None,
    **options,
):
    """`empty` is the share of slots that hold -1. Where there are more slots than keys, the rest do too."""
    lists = (batch, queries, *heads[1:] * by_head)
    indices = make.uniform(*lists, max(keys, slots), dtype=torch.float32).argsort()[..., :slots].int()
    is_empty = (indices >= keys) | (make.uniform(*indices.shape, dtype=torch.float32) < empty)
    arguments = {
        "q": make.normal(batch, queries, heads[0], sizes[0], scale=1),
        "kv": make.normal(batch, keys, heads[1], sizes[0]),
        "indices": indices.masked_fill(is_empty, -1),
        "scale": sizes[0] ** -0.5,
        "return_lse": True,
    }
    arguments |= {"v": make.normal(batch, keys, heads[1], sizes[1])} if has_values else {"head_dim_v": sizes[1]}
    if sink is not None:
        arguments["sink"] = make.normal(heads[0], dtype=make.wide, scale=1, shift=sink)
    return arguments | options


def latent(make, queries, heads=4, size=576, **options):
    """A call for the gather kernels."""
    return call(make, queries, **{"keys": 300, "slots": 200, "heads": (heads, 1), "sizes": (size, 512)} | options)


def with_rising_scores(make):
    """Each tile's scores pass those before, so the softmax keeps moving its origin."""
    arguments = latent(make, 3, keys=330, slots=330, empty=0.0)
    arguments["q"][..., -1] = 16
    arguments["kv"][:, :, 0, -1] = torch.arange(330) // 64 * 8
    return arguments


def with_keyless_queries(make, **options):
    arguments = call(make, 20, **options)
    arguments["indices"][:, ::3] = -1
    return arguments


def draw_latent(make):
    random = make.random
    return latent(
        make,
        random.choice([1, random.randint(2, 90)]),
        heads=random.choice([random.randint(1, 8), random.randint(9, 70)]),
        size=random.choice([512, 576]),
        keys=random.choice([random.randint(2, 9), random.randint(60, 200)]),
        slots=random.choice([random.randint(2, 9), random.randint(60, 300)]),
        batch=random.randint(1, 2),
        empty=random.choice([0.0, 0.5]),
        by_head=random.random() < 0.5,
        sink=random.choice([None, 0.0, 3.0]),
        scale=random.choice([0.04, 0.07, -0.04]),
        deterministic=random.random() < 0.5,
        return_lse=random.random() < 0.5,
    )


def draw(make):
    random = make.random
    if random.random() < 0.4:
        return draw_latent(make)
    key_heads, size = random.randint(1, 3), 8 * random.randint(1, 16)
    return call(
        make,
        random.choice([1, random.randint(2, 70)]),
        keys=random.choice([random.randint(2, 9), random.randint(30, 200)]),
        slots=random.choice([random.randint(2, 9), random.randint(30, 70)]),
        batch=random.randint(1, 3),
        heads=(key_heads * random.randint(1, 4), key_heads),
        sizes=(size, random.randint(1, size)),
        empty=random.choice([0.0, 0.5]),
        by_head=random.random() < 0.5,
        has_values=random.random() < 0.5,
        sink=random.choice([None, 0.0, 3.0]),
        deterministic=random.random() < 0.5,
        return_lse=random.random() < 0.5,
    )


def spoiled(*values):
    def sample(make):
        arguments = call(make, 20)
        arguments["indices"][1, 7, : len(values)] = make.indices(values)
        return arguments

    return sample, "indices"


def is_gathered(arguments):
    key_heads, size = arguments["kv"].shape[2:]
    value_size = arguments.get("head_dim_v") or size
    return key_heads == 1 and "v" not in arguments and size in (512, 576) and value_size == 512


def takes(backend, arguments):
    if arguments["q"].shape[3] <= 256:
        return arguments["kv"].shape[1] > 0
    return backend == "sm90" and is_gathered(arguments)


def like_attention(return_max_logit, **arguments):
    return reference.sparse_attention(**arguments)


def output_terms(arguments, upstream):
    """Each key adds its weight times its value. With the identity for values, the output is those weights."""
    kv, heads = arguments["kv"], arguments["q"].shape[2]
    values = arguments["v"] if "v" in arguments else kv[..., : arguments.get("head_dim_v")]
    identity = torch.eye(kv.shape[1]).to(kv)[:, None].expand(*kv.shape[:3], -1)
    weights = reference.sparse_attention(**arguments | {"v": identity, "head_dim_v": None, "return_lse": False})
    return weights[..., None, :] * values.repeat_interleave(heads // kv.shape[2], 2).permute(0, 2, 3, 1)[:, None]


LATENT = {"heads": (8, 1), "sizes": (576, 512)}

SPEC = OpSpec(
    name="sparse_attention",
    sources="sparse_attention",
    typical=partial(call, heads=(4, 2), by_head=True, has_values=True, sink=0.0),
    tiny=partial(call, queries=4, keys=5, slots=3, sizes=(4, 3), sink=0.0),
    samples={
        "absorbed": partial(call, queries=33, heads=(16, 1), sizes=(576, 512)),
        "values-are-keys": partial(call, queries=20, sizes=(512, 512), head_dim_v=None, sink=0.0),
        **{
            f"latent-heads-{n}": partial(latent, queries=3, heads=n, batch=1, keys=70, slots=70, empty=0.0, sink=0.0)
            for n in (32, 64, 80, 128)
        },
        **{f"latent-slots-{n}": partial(latent, queries=3, slots=n, empty=0.0) for n in (0, 64, 65)},
        "latent-512": partial(latent, queries=7, size=512, sink=0.0),
        "latent-deterministic": partial(latent, queries=4, heads=65, keys=30, deterministic=True),
        "latent-512-deterministic": partial(latent, queries=5, size=512, deterministic=True),
        "latent-many-queries": partial(latent, queries=150, heads=1, keys=100, slots=80),
        "latent-long-lists": partial(latent, queries=2, heads=1, batch=1, keys=2500, slots=2401, empty=0.0),
        "latent-keys-past-l2": partial(latent, queries=4, heads=1, batch=1, keys=10300, slots=150),
        "latent-negative-scale": partial(latent, queries=3, scale=-0.04),
        "latent-rising-scores": with_rising_scores,
        "latent-keyless-queries": partial(with_keyless_queries, **LATENT),
        "latent-keyless-queries-with-sinks": partial(with_keyless_queries, sink=0.0, **LATENT),
        "latent-closed-sinks": partial(with_keyless_queries, sink=-torch.inf, **LATENT),
        "latent-no-keys": partial(latent, queries=3, keys=0),
        "one-list-for-two-key-heads": partial(call, queries=20, heads=(6, 2), has_values=True, sizes=(192, 128)),
        "a-list-for-each-key-head": partial(call, queries=20, heads=(3, 3), by_head=True, return_lse=False),
        "heads-of-256": partial(call, queries=140, keys=300, heads=(2, 2), has_values=True, sizes=(256, 256)),
        "long-lists": partial(call, queries=5, keys=2100, slots=2051, empty=0.0),
        "more-slots-than-keys": partial(call, queries=20, keys=7),
        "one-slot": partial(call, queries=20, slots=1),
        "keyless-queries": with_keyless_queries,
        "keyless-queries-with-sinks": partial(with_keyless_queries, sink=0.0),
        "closed-sinks": partial(with_keyless_queries, sink=-torch.inf),
        "no-slots": partial(call, queries=5, slots=0, sink=0.0),
        "no-keys": partial(call, queries=5, keys=0, has_values=True),
        "no-batch": partial(call, queries=5, batch=0),
        "no-queries": partial(call, queries=0, sink=0.0),
        "no-heads": partial(call, queries=5, heads=(0, 0)),
    },
    draw=draw,
    errors=[
        (lambda call: {"q": call["q"][0]}, ValueError, "q must have 4 dimensions"),
        (lambda call: {"kv": call["kv"][:, :, 0]}, ValueError, "kv must have 4 dimensions"),
        (lambda call: {"kv": call["kv"][..., 1:]}, ValueError, "kv must have shape"),
        (lambda call: {"kv": call["kv"].half()}, TypeError, "kv must be float32"),
        (lambda call: {"q": call["q"][:, :, :3]}, ValueError, "heads of q must be a multiple of the 2 heads of kv"),
        (lambda call: {"v": call["v"][:, 1:]}, ValueError, "v must have shape"),
        (lambda call: {"head_dim_v": 32}, ValueError, "head_dim_v .* cannot go with v"),
        (lambda call: {"v": None, "head_dim_v": 49}, ValueError, "head_dim_v must be from 1 to .* 48, but got 49"),
        (lambda call: {"indices": call["indices"][:, :, :1]}, ValueError, "indices must have shape"),
        (lambda call: {"indices": call["indices"][:, 1:, 0]}, ValueError, "indices must have shape"),
        (lambda call: {"indices": call["indices"][0, 0]}, ValueError, "indices must have 3 dimensions"),
        (lambda call: {"sink": call["sink"][1:]}, ValueError, "sink must have shape"),
    ],
    limits={
        "out": MATRIX_OUTPUT,
        "lse": LOGARITHM,
        "dsink": GATE_GRADIENT,
        **dict.fromkeys(["dq", "dkv", "dv"], MATRIX_GRADIENT),
    },
    result_names=lambda arguments: ["out", "lse"] if arguments.get("return_lse") else ["out"],
    terms={
        "out": output_terms,
        "dsink": partial(sink_terms, like_attention),
        **{f"d{name}": partial(score_terms, like_attention, name) for name in ("q", "kv")},
    },
    deterministic={"deterministic": True},
    takes=takes,
    bad_indices={"below-empty": spoiled(-2), "past-the-keys": spoiled(90), "repeated": spoiled(3, -1, 3)},
)
