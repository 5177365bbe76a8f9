from functools import partial

import torch

from tests.support.accuracy import LOGARITHM, MATRIX_OUTPUT
from tests.support.spec import OpSpec


def call(make, lengths, queries=1, heads=16, sizes=(576, 512), page_size=64, poison=True, **options):
    """Pages are shuffled. With `poison`, all that lies past a length is NaN or -1."""
    table_pages = -(-max(lengths, default=0) // page_size)
    pages = len(lengths) * table_pages + 1
    table = torch.randperm(pages, generator=make.generator)[1:].view(len(lengths), table_pages)
    cache = make.normal(pages, page_size, sizes[0])
    if poison:
        is_used = torch.arange(table_pages * page_size) < torch.tensor(lengths).view(-1, 1)
        is_used = is_used.view(len(lengths), table_pages, page_size)
        is_row_used = torch.zeros(pages, page_size, dtype=torch.bool).index_put_((table,), is_used)
        cache[~is_row_used.to(make.device)] = torch.nan
        table[~is_used[..., 0]] = -1
    return {
        "q": make.normal(len(lengths), queries, heads, sizes[0], scale=min(make.scale, 1)),
        "kv_cache": cache,
        "block_table": table.to(make.device, torch.int32),
        "cache_seqlens": make.indices(lengths),
        "scale": 0.07,
        "head_dim_v": sizes[1],
        "return_lse": True,
    } | options


def typical(make, length):
    lengths = [length, make.random.randint(0, length)]
    return call(make, lengths, queries=2, heads=7, sizes=(320, 256), page_size=16, poison=False)


def draw(make):
    random = make.random
    longest = random.choice([5, 130, 900])
    arguments = call(
        make,
        [random.randint(0, longest) for _ in range(random.randint(1, 5))],
        queries=random.choice([1, 1, 2, random.randint(3, 8)]),
        heads=random.choice([1, 16, 20, 40, 128, random.randint(2, 70)]),
        sizes=random.choice([(576, 512), (576, 512), (320, 256), (288, 256), (8 * random.randint(8, 72), 64)]),
        page_size=random.choice([1, 16, 64, 256, 8 * random.randint(1, 32), random.randint(2, 256)]),
        scale=random.choice([0.04, 0.14, -0.07]),
        causal=random.random() < 0.7,
        return_lse=random.random() < 0.7,
    )
    name = random.choice(["block_table", "cache_seqlens"])
    return arguments | {name: arguments[name].long()}


def with_rising_scores(make):
    """Each tile's scores pass those before, so the softmax keeps moving its origin."""
    arguments = call(make, [640], page_size=640, poison=False)
    arguments["q"][..., -1] = 16
    arguments["kv_cache"][..., -1] = torch.arange(640) // 64 * 6
    return arguments


def spoiled(name, value):
    def sample(make):
        arguments = call(make, [300, 130])
        arguments[name].view(-1)[1] = value
        return arguments

    return sample, name


SPEC = OpSpec(
    name="mla_decode",
    sources="mla_decode",
    has_gradients=False,
    typical=typical,
    tiny=partial(call, lengths=[3], heads=2, sizes=(4, 2), page_size=2),
    samples={
        "tile-edges": partial(call, lengths=[1, 63, 64, 65, 128, 129]),
        **{f"page-{n}": partial(call, lengths=[700, 65], page_size=n) for n in (1, 3, 8, 16, 24, 128, 256)},
        **{f"heads-{n}": partial(call, lengths=[700, 33], heads=n) for n in (1, 20, 40, 128)},
        "latent-256+64": partial(call, lengths=[1000, 70], heads=32, sizes=(320, 256)),
        "latent-256+32": partial(call, lengths=[1000, 70], queries=2, heads=40, sizes=(288, 256), page_size=16),
        "small-head": partial(call, lengths=[200], sizes=(40, 24)),
        "values-are-keys": partial(call, lengths=[200], sizes=(384, 384)),
        "eight-queries": partial(call, lengths=[1027, 5, 66], queries=8, heads=20),
        "not-causal": partial(call, lengths=[130, 1], queries=3, causal=False, return_lse=False),
        "one-long": partial(call, lengths=[2, 2500, 3], heads=3),
        "rising-scores": with_rising_scores,
        "empty-sequences": partial(call, lengths=[0, 70, 0, 0]),
        "all-empty": partial(call, lengths=[0, 0]),
        "no-batch": partial(call, lengths=[]),
        "no-queries": partial(call, lengths=[5], queries=0),
        "no-heads": partial(call, lengths=[5], heads=0),
    },
    draw=draw,
    errors=[
        (lambda call: {"q": call["q"][0]}, ValueError, "q must have 4 dimensions"),
        (lambda call: {"kv_cache": call["kv_cache"][:, :, None]}, ValueError, "kv_cache must have 3 dimensions"),
        (lambda call: {"kv_cache": call["kv_cache"][..., 1:]}, ValueError, "kv_cache must have shape"),
        (lambda call: {"kv_cache": call["kv_cache"][:, :0]}, ValueError, "kv_cache must have a page size of at least"),
        (lambda call: {"kv_cache": call["kv_cache"].half()}, TypeError, "kv_cache must be float32"),
        (lambda call: {"block_table": call["block_table"][:1]}, ValueError, "block_table must have shape"),
        (lambda call: {"cache_seqlens": call["cache_seqlens"][:1]}, ValueError, "cache_seqlens must have shape"),
        (lambda call: {"head_dim_v": 512}, ValueError, "head_dim_v must be from 1 to .* 320, but got 512"),
        (lambda call: {"head_dim_v": 0}, ValueError, "head_dim_v must be from 1"),
        (lambda call: {"scale": float("nan")}, ValueError, "scale must be finite"),
    ],
    limits={"out": MATRIX_OUTPUT, "lse": LOGARITHM},
    result_names=lambda arguments: ["out", "lse"] if arguments.get("return_lse") else ["out"],
    constants=frozenset({"q", "kv_cache", "out", "lse"}),
    bad_indices={
        "negative-page": spoiled("block_table", -1),
        "page-past-the-cache": spoiled("block_table", 11),
        "negative-length": spoiled("cache_seqlens", -1),
        "length-past-the-table": spoiled("cache_seqlens", 321),
    },
)
