import math
from functools import partial

import torch

from tests.support.accuracy import LOGARITHM, MATRIX_GRADIENT, MATRIX_OUTPUT
from tests.support.spec import OpSpec


def head(make, tokens, classes, features, deviation=1.0):
    """However the suite scales `hidden`, the logits keep their deviation: the RMS limits hold only for narrow ones."""
    weight_scale = deviation / make.scale / math.sqrt(max(features, 1))
    return make.normal(*tokens, features), make.normal(classes, features, scale=weight_scale)


def targets(make, tokens, classes, ignored, ignore_index=-100, index_dtype=torch.int64):
    target = make.integers(classes, *tokens, dtype=index_dtype)
    return target.masked_fill(make.uniform(*tokens, dtype=torch.float32) < ignored, ignore_index)


def call(
    make,
    tokens,
    classes,
    features=40,
    *,
    deviation=1.0,
    ignored=0.2,
    index_dtype=torch.int64,
    bias=None,
    weighted=False,
    tempered=False,
    **options,
):
    """Of linear_cross_entropy or linear_logprobs. `bias` is the mean of one."""
    hidden, weight = head(make, tokens, classes, features, deviation)
    target = targets(make, tokens, classes, ignored, options.get("ignore_index", -100), index_dtype)
    arguments = {"hidden": hidden, "weight": weight, "target": target}
    if bias is not None:
        arguments["bias"] = make.normal(classes, scale=1.0, shift=bias)
    if weighted:
        arguments["class_weight"] = make.uniform(classes, low=0.5, high=2.0, dtype=make.wide)
    if tempered:
        arguments["temperature"] = make.uniform(*tokens, low=0.7, high=2.0, dtype=make.wide)
    return arguments | options


def jsd_call(make, tokens, classes, features=40, *, deviation=1.0, ignored=0.2, index_dtype=torch.int64, **options):
    hidden, weight = head(make, tokens, classes, features, deviation)
    teacher_hidden, teacher_weight = head(make, tokens, classes, features + 8, deviation)
    arguments = {"hidden": hidden, "weight": weight, "teacher_hidden": teacher_hidden, "teacher_weight": teacher_weight}
    if ignored is not None:
        arguments["target"] = targets(make, tokens, classes, ignored, options.get("ignore_index", -100), index_dtype)
    return arguments | options


def with_banned_classes(make, **options):
    arguments = call(make, (9,), 3000, ignored=0.0, bias=0.0, **options)
    arguments["bias"][:2500] = -torch.inf
    arguments["target"] = arguments["target"] % 500 + 2500
    return arguments


def with_wide_bias(make, **options):
    return call(make, (30,), 100, **options) | {"bias": make.normal(100, dtype=make.wide, scale=0.5)}


def with_some_logits_kept(make, make_call, **options):
    """The budget holds 128 of the 200 rows beside a slab of 8192 classes."""
    return make_call(make, (200,), 12001, 8, memory_budget=3_300_000 * make.dtype.itemsize, **options)


def in_small_chunks(make, make_call, tokens, classes=300, features=72, **options):
    """The budget holds the smallest chunk in which a mean makes its gradients in forward: 512 tokens, or 256 of a JSD.

    From five chunks, a bfloat16 sum for the weight has a residual.
    """
    bytes_per_logit = make.dtype.itemsize + (2 * make.wide.itemsize if make_call is jsd_call else 0)
    budget = (256 if make_call is jsd_call else 512) * -(-classes // 64) * 64 * bytes_per_logit
    return make_call(make, (tokens,), classes, features, memory_budget=budget, **options)


def chunked_samples(make_call):
    sample = partial(in_small_chunks, make_call=make_call)
    return {
        "few-chunks": partial(sample, tokens=600),
        "many-chunks": partial(sample, tokens=2100),
        "many-chunks-of-wide-rows": partial(sample, tokens=2049, classes=75, features=328, reduction="sum"),
        "many-chunks-of-odd-features": partial(sample, tokens=2100, classes=75, features=13),
    }


def shared_samples(make_call, **options):
    """Each strategy and the edges of its tiles."""
    sample = partial(make_call, **options)
    return {
        **{f"classes-{n}": partial(sample, tokens=(11,), classes=n, deviation=0.5) for n in (7, 8, 9, 257, 50257)},
        "one-class": partial(sample, tokens=(11,), classes=1),
        "long-rows": partial(sample, tokens=(3,), classes=131075, features=8),
        "odd-features": partial(sample, tokens=(33,), classes=300, features=13),
        "one-token": partial(sample, tokens=(), classes=100, ignored=0.0, deviation=0.5),
        "small-budget": partial(sample, tokens=(3, 15), classes=1003, memory_budget=40_000),
        "least-budget": partial(sample, tokens=(5,), classes=43, memory_budget=1, deviation=0.5),
        "some-logits-kept": partial(with_some_logits_kept, make_call=make_call, **options),
        "skipping": partial(sample, tokens=(3, 15), classes=300, ignored=0.7, skip_ignored=True),
        "skipping-all": partial(sample, tokens=(9,), classes=100, ignored=1.0, skip_ignored=True),
        "ignoring-a-class": partial(sample, tokens=(40,), classes=50, ignore_index=2, index_dtype=torch.int32),
        "all-ignored": partial(sample, tokens=(9,), classes=100, ignored=1.0),
        "no-tokens": partial(sample, tokens=(2, 0), classes=100),
    }


def drawn(make, make_call, **choices):
    random = make.random
    choices |= {
        "index_dtype": [torch.int32, torch.int64],
        "ignore_index": [-100, 1],
        "memory_budget": [None, None, 200_000, 2**30],
        "skip_ignored": [False, True],
    }
    return make_call(
        make,
        [random.randint(3, 7) for _ in range(random.randint(1, 3))],
        random.choice([random.randint(50, 300), random.randint(300, 3000), random.randint(3000, 12000)]),
        random.choice([8, 21, 64]),
        **{name: random.choice(values) for name, values in choices.items()},
    )


def log_sum_sq_probs_terms(arguments, upstream):
    """A few large logits can decide this statistic, and each is rounded to the inputs' dtype, as in PyTorch."""
    logits = torch.nn.functional.linear(arguments["hidden"], arguments["weight"], arguments.get("bias"))
    if softcap := arguments.get("softcap"):
        logits = softcap * torch.tanh(logits / softcap)
    logits = logits / torch.as_tensor(arguments.get("temperature", 1.0), dtype=logits.dtype).to(logits)[..., None]
    p, q = logits.softmax(-1), (2 * logits).softmax(-1)
    terms = torch.stack([(2 * (q - p) * logits).nan_to_num(0), 2 * p.xlogy(p) - q.xlogy(q)], -1)
    return terms * (arguments["target"] != arguments.get("ignore_index", -100))[..., None, None]


def spoiled(value):
    return lambda make: call(make, (3,), 10) | {"target": make.indices([1, value, 2], torch.int64)}, "target"


# The cap is tight so that a row of the logits' gradient does not sum to nearly 0. With an expanded weight, that sum
# is the gradient of hidden.
EVERY_OPTION = {"bias": 0.0, "weighted": True, "label_smoothing": 0.2, "z_loss": 0.01, "softcap": 1.5}
EVERY_LOGPROBS_OPTION = {"bias": 0.0, "temperature": 0.8, "softcap": 1.5, "return_entropy": True}
REDUCTIONS = ["mean", "sum", "none"]

LIMITS = {"out": LOGARITHM, "entropy": LOGARITHM} | dict.fromkeys(["dhidden", "dweight", "dbias"], MATRIX_GRADIENT)
# Rounded logits may have another argmax than the truth's, so tests/ops checks that and "is_top1" on exact ones.
STATISTICS = ("entropy", "log_sum_sq_probs", "logsumexp", "max_logits", "mean_logits")
STATISTIC_LIMITS = {f"statistic_{name}": MATRIX_OUTPUT if name.endswith("logits") else LOGARITHM for name in STATISTICS}
SHARED_ERRORS = [
    (lambda call: {"hidden": call["hidden"].sum()}, ValueError, "hidden must have shape"),
    (lambda call: {"weight": call["weight"][0]}, ValueError, "weight must have 2 dimensions"),
    (lambda call: {"weight": call["weight"].T}, ValueError, r"weight must have shape .* has shape \[40, 1003\]"),
    (lambda call: {"weight": call["weight"][:0]}, ValueError, "weight must have at least one class"),
    (lambda call: {"weight": call["weight"].half()}, TypeError, "weight must be float32 .* but is float16"),
    (lambda call: {"target": call["target"][0]}, ValueError, r"target must have shape .*\[2, 70\]"),
    (lambda call: {"memory_budget": 0}, ValueError, "memory_budget must be a positive number of bytes"),
]
SOFTMAX_ERRORS = [
    *SHARED_ERRORS,
    (lambda call: {"bias": call["bias"][1:]}, ValueError, "bias must have shape"),
    (lambda call: {"softcap": -1.0}, ValueError, "softcap must be positive"),
]
BAD_REDUCTION = (lambda call: {"reduction": "max"}, ValueError, 'reduction must be .* but got "max"')
BAD_TEMPERATURE = (lambda call: {"temperature": 0.0}, ValueError, "temperature must be positive")

SPEC = OpSpec(
    name="linear_cross_entropy",
    sources="linear_loss",
    typical=lambda make, length: call(make, (2, length), 1003, reduction="none", **EVERY_OPTION),
    tiny=partial(call, tokens=(2, 3), classes=5, features=4, **EVERY_OPTION),
    samples={
        **shared_samples(call),
        **chunked_samples(call),
        "many-chunks-with-every-option": partial(in_small_chunks, make_call=call, tokens=2100, **EVERY_OPTION),
        **{
            f"every-option-{reduction}-{budget}": partial(
                call, tokens=(3, 15), classes=4001, reduction=reduction, memory_budget=budget, **EVERY_OPTION
            )
            for reduction in REDUCTIONS
            for budget in (None, 200_000)
        },
        "no-features": partial(call, tokens=(9,), classes=100, features=0, bias=0.0),
        "all-smoothing": partial(call, tokens=(9,), classes=100, label_smoothing=1.0),
        "large-bias": partial(call, tokens=(9,), classes=3000, bias=60.0, label_smoothing=0.1, z_loss=1e-4),
        "wide-bias": with_wide_bias,
        "banned-classes": with_banned_classes,
        "all-ignored-with-options": partial(call, tokens=(9,), classes=100, ignored=1.0, **EVERY_OPTION),
    },
    draw=partial(
        drawn,
        make_call=call,
        bias=[None, 0.0],
        weighted=[False, True],
        reduction=REDUCTIONS,
        label_smoothing=[0.0, 0.1],
        z_loss=[0.0, 0.01],
        softcap=[None, 2.0, 30.0],
    ),
    errors=[
        *SOFTMAX_ERRORS,
        BAD_REDUCTION,
        (lambda call: {"class_weight": call["class_weight"][1:]}, ValueError, "class_weight must have shape"),
        (lambda call: {"label_smoothing": 1.5}, ValueError, "label_smoothing must be in"),
        (lambda call: {"z_loss": -1.0}, ValueError, "z_loss must be"),
    ],
    limits=LIMITS,
    constants=frozenset({"class_weight"}),
    bad_indices={"too-large": spoiled(10), "wraps-to-valid": spoiled(2**32 + 1)},
)

LOGPROBS_SPEC = OpSpec(
    name="linear_logprobs",
    sources="linear_loss",
    typical=lambda make, length: call(make, (2, length), 1003, **EVERY_LOGPROBS_OPTION),
    tiny=partial(call, tokens=(2, 3), classes=5, features=4, tempered=True, bias=0.0, return_entropy=True),
    samples={
        **shared_samples(call, return_entropy=True),
        "plain": partial(call, tokens=(3, 15), classes=4001),
        "token-temperatures": partial(call, tokens=(3, 15), classes=4001, tempered=True),
        "every-option": partial(call, tokens=(3, 15), classes=4001, memory_budget=200_000, **EVERY_LOGPROBS_OPTION),
        "banned-classes": partial(with_banned_classes, return_entropy=True, statistics=STATISTICS),
        "scalar-temperature": lambda make: call(make, (3, 15), 301)
        | {"temperature": make.uniform(low=0.7, high=2.0, dtype=make.wide)},
        **{
            f"statistics-{name}": sample
            for name, sample in shared_samples(call, statistics=STATISTICS).items()
            if name in ("classes-257", "small-budget", "skipping", "skipping-all", "all-ignored", "no-tokens")
        },
        "statistics-of-a-plain-scan": partial(
            call, tokens=(3, 15), classes=4001, tempered=True, statistics=("max_logits", "logsumexp")
        ),
        "statistics-with-every-option": partial(
            call, tokens=(3, 15), classes=4001, statistics=STATISTICS, **EVERY_LOGPROBS_OPTION
        ),
    },
    draw=partial(
        drawn,
        make_call=call,
        bias=[None, 0.0],
        tempered=[False, True],
        softcap=[None, 2.0, 30.0],
        return_entropy=[False, True],
        statistics=[(), STATISTICS[:2]],
    ),
    errors=[
        *SOFTMAX_ERRORS,
        BAD_TEMPERATURE,
        (lambda call: {"temperature": torch.ones(70)}, ValueError, "temperature must have shape"),
        (lambda call: {"temperature": call["target"]}, TypeError, "temperature must be .* but is int64"),
        (lambda call: {"statistics": ["top1"]}, ValueError, 'statistics may hold "entropy", .* but has "top1"'),
        (lambda call: {"statistics": "entropy"}, TypeError, "statistics must be a sequence of names"),
        (lambda call: {"statistics": None}, TypeError, "statistics must be a sequence of names"),
        (lambda call: {"statistics": iter(["entropy"])}, TypeError, "statistics must be a sequence of names"),
    ],
    limits=LIMITS | STATISTIC_LIMITS,
    terms={"statistic_log_sum_sq_probs": log_sum_sq_probs_terms},
    result_names=lambda arguments: [
        "out",
        *["entropy"] * arguments.get("return_entropy", False),
        *(f"statistic_{name}" for name in arguments.get("statistics", ())),
    ],
    constants=frozenset({"temperature", *STATISTIC_LIMITS}),
    bad_indices={"negative": spoiled(-1)},
)

JSD_SPEC = OpSpec(
    name="linear_jsd",
    sources="linear_loss",
    typical=lambda make, length: jsd_call(make, (2, length), 1003, beta=0.3, temperature=1.5, reduction="none"),
    tiny=partial(jsd_call, tokens=(2, 3), classes=5, features=4, beta=0.3, temperature=1.5),
    samples={
        **shared_samples(jsd_call),
        **chunked_samples(jsd_call),
        "several-scans-in-a-chunk": lambda make: jsd_call(
            make, (1100,), 300, memory_budget=256 * 320 * 2 * (make.dtype.itemsize + make.wide.itemsize)
        ),
        **{
            f"beta-{beta}-{budget}": partial(
                jsd_call, tokens=(3, 15), classes=1003, beta=beta, deviation=3.0, memory_budget=budget
            )
            for beta in (0.0, 0.01, 0.1, 1.0)
            for budget in (None, 200_000)
        },
        # Where there are clusters, 1 to 8 blocks hold all but the last of these rows.
        **{
            f"slices-of-{classes}": partial(jsd_call, tokens=(4,), classes=classes, features=8, beta=beta)
            for classes, beta in [
                (16385, 0.5),
                (22529, 0.0),
                (45059, 1.0),
                (76806, 0.99),
                (128256, 0.5),
                (180224, 0.3),
                (180225, 0.5),
            ]
        },
        "many-rows-for-a-cluster": partial(
            jsd_call, tokens=(280,), classes=22531, features=8, ignored=0.4, reduction="none"
        ),
        "token-temperatures": lambda make: jsd_call(make, (3, 15), 301)
        | {"temperature": make.uniform(3, 15, low=0.7, high=2.0, dtype=make.wide)},
        "no-target": partial(jsd_call, tokens=(9,), classes=100, ignored=None, reduction="sum", skip_ignored=True),
    },
    draw=partial(
        drawn, make_call=jsd_call, beta=[0.0, 0.02, 0.5, 0.9, 1.0], temperature=[1.0, 2.0], reduction=REDUCTIONS
    ),
    errors=[
        *SHARED_ERRORS,
        BAD_REDUCTION,
        BAD_TEMPERATURE,
        (lambda call: {"beta": 1.5}, ValueError, "beta must be in"),
        (lambda call: {"teacher_hidden": call["teacher_hidden"][0]}, ValueError, "teacher_hidden must have 3 dim"),
        (lambda call: {"teacher_hidden": call["teacher_hidden"][:1]}, ValueError, "teacher_hidden must have shape"),
        (lambda call: {"teacher_weight": call["weight"]}, ValueError, "teacher_weight must have shape"),
    ],
    limits=LIMITS,
    constants=frozenset({"teacher_hidden", "teacher_weight", "temperature"}),
)
