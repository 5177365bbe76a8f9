"""The cases of the linear losses."""

from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

import torchweld
from benchmarks import peers
from benchmarks.harness import Case, Function, compiled, random
from torchweld import reference

SHAPES = [(16384, 4096, 128256), (16384, 2048, 151936), (4096, 7168, 129280)]
SMALL_BUDGET = 2**28


def _head(tokens: int, features: int, classes: int) -> tuple[Tensor, Tensor]:
    return random(tokens, features), random(classes, features).mul_(0.02)


def _inputs(tokens: int, features: int, classes: int, ignored: float = 0.0) -> tuple[Tensor, ...]:
    target = torch.randint(classes, (tokens,), device="cuda")
    return *_head(tokens, features, classes), target.masked_fill(torch.rand(tokens, device="cuda") < ignored, -100)


def _eager_cross_entropy(hidden: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy((hidden @ weight.T).float(), target)


def _eager_logprobs(hidden: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    return -F.cross_entropy((hidden @ weight.T).float(), target, reduction="none")


def _chunked_jsd(hidden: Tensor, weight: Tensor, teacher_hidden: Tensor, teacher_weight: Tensor) -> Tensor:
    """The whole formula at once would keep a dozen float32 copies of the logits."""
    formula = partial(checkpoint, reference.linear_jsd, use_reentrant=False)
    chunks = zip(hidden.chunk(4), teacher_hidden.chunk(4), strict=True)
    return torch.stack([formula(ours, weight, theirs, teacher_weight) for ours, theirs in chunks]).mean()


def _case(shape: tuple[int, int, int], oracle: Function, contenders: dict[str, Function], ignored: float = 0) -> Case:
    product = 2 * torch.Size(shape).numel() * (1 - ignored)
    return Case(
        name="x".join(map(str, shape)) + (f", {ignored:.0%} ignored" if ignored else ""),
        make_inputs=partial(_inputs, *shape, ignored),
        contenders=contenders,
        oracle=oracle,
        flops=(product, 3 * product),
    )


def _budgeted(ours: Function) -> dict[str, Function]:
    return {"torchweld": ours, "torchweld, 256 MiB": partial(ours, memory_budget=SMALL_BUDGET)}


def linear_cross_entropy() -> Iterator[Case]:
    """Names are tokens x features x classes."""
    ours = torchweld.linear_cross_entropy
    for shape in SHAPES:
        others: dict[str, Function] = {
            "torch.compile": compiled(_eager_cross_entropy),
            "Liger": peers.liger("LigerFusedLinearCrossEntropyFunction"),
            "Liger, larger chunks": peers.liger_linear_cross_entropy,
            "quack": peers.quack_linear_cross_entropy,
        }
        yield _case(shape, _eager_cross_entropy, _budgeted(ours) | others)
    for classes in (50257, 50304):
        yield _case((16384, 2048, classes), _eager_cross_entropy, {"torchweld": ours})
    skipping: dict[str, Function] = {"torchweld": ours, "torchweld, skip_ignored": partial(ours, skip_ignored=True)}
    yield _case(SHAPES[1], _eager_cross_entropy, skipping, ignored=0.75)


def _logprobs_with_statistics(*inputs: Tensor) -> Tensor:
    return torchweld.linear_logprobs(*inputs, statistics=("entropy", "is_top1"))[0]


def linear_logprobs() -> Iterator[Case]:
    for shape in SHAPES:
        contenders = _budgeted(torchweld.linear_logprobs) | {"torchweld, statistics": _logprobs_with_statistics}
        if shape == SHAPES[0]:
            contenders["torch.compile"] = compiled(_eager_logprobs)
        yield _case(shape, _eager_logprobs, contenders)


def linear_jsd() -> Iterator[Case]:
    tokens, features, teacher_features, classes = 8192, 2048, 4096, 151936
    # The harness differentiates by every floating input, so the teacher is none.
    teacher = _head(tokens, teacher_features, classes)

    def taught(loss: Function) -> Function:
        return lambda hidden, weight: loss(hidden, weight, *(tensor.to(hidden.dtype) for tensor in teacher))

    yield Case(
        name=f"{tokens}x{features}x{classes}, teacher {teacher_features}",
        make_inputs=partial(_head, tokens, features, classes),
        contenders={
            "torchweld": taught(torchweld.linear_jsd),
            "torchweld, 640 MiB": taught(partial(torchweld.linear_jsd, memory_budget=640 << 20)),
            "Liger": taught(peers.liger("LigerFusedLinearJSDFunction")),
        },
        oracle=taught(_chunked_jsd),
        flops=(
            2 * tokens * classes * (features + teacher_features),
            2 * tokens * classes * (3 * features + teacher_features),
        ),
    )
