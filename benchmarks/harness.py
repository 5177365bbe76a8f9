"""Checks and times the contenders of one case."""

import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

Function = Callable[..., Tensor]
Step = Callable[[], list[Tensor]]

ROUNDS_IN_TURN = 11


@dataclass(frozen=True)
class Case:
    name: str
    make_inputs: Callable[[], tuple[Tensor, ...]]
    contenders: Mapping[str, Function]
    """By name. Ours start with "torchweld". One that raises ImportError is not installed."""
    oracle: Function
    """An independent float32 computation of the same function."""
    flops: tuple[float, float] = (0, 0)
    bytes: tuple[float, float] = (0, 0)
    """The least work of a forward and of a whole step."""
    shrink: Callable[[Tensor], Tensor] = field(default=lambda tensor: tensor)
    """Cuts inputs and results alike to an independent part that the oracle can afford."""
    has_backward: bool = True
    """If not, a step is the forward alone."""
    error_limit: float = 0.03
    """The relative error above which a result of ours counts as wrong. The tests hold it to tighter ones."""
    peer_in_turn: str | None = None
    """A peer whose steps alternate with ours when they are timed. `clock_in_turn` says why."""


@dataclass(frozen=True)
class Ceilings:
    flops_per_ms: float
    bytes_per_ms: float


def random(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.randn(shape, device="cuda", dtype=dtype)


def randoms(*shapes: tuple[int, ...], dtype: torch.dtype = torch.bfloat16) -> tuple[Tensor, ...]:
    return tuple(random(*shape, dtype=dtype) for shape in shapes)


def compiled(function: Function) -> Function:
    torch._dynamo.config.recompile_limit = 64
    return torch.compile(function, dynamic=False)


def clock_once(function: Callable[[], object], head_start: int = 8_000_000) -> float:
    """Milliseconds by CUDA events, with L2 flushed. The GPU first sleeps for `head_start` clocks."""
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch.cuda._sleep(head_start)  # lets the host run ahead, so that launch time is not counted
    torch.zeros(2**28, dtype=torch.uint8, device="cuda")
    start.record()
    function()
    end.record()
    torch.cuda.synchronize()
    return start.elapsed_time(end)


def median_and_spread(times: Sequence[float]) -> tuple[float, float]:
    """The spread is the interquartile range as a share of the median."""
    low, median, high = statistics.quantiles(times, n=4)
    return median, (high - low) / median


def clock(function: Callable[[], object], budget_ms: float = 150) -> tuple[float, float]:
    """Median milliseconds, and their spread."""
    function()
    function()
    times: list[float] = []
    while len(times) < 5 or (sum(times) < budget_ms and len(times) < 25):
        times.append(clock_once(function))
    return median_and_spread(times)


def clock_in_turn(
    steps: Sequence[Callable[[], object]], timer: Callable[[Callable[[], object]], float], rounds: int
) -> list[tuple[float, ...]]:
    """The times of each step. They take turns, because the card's clock drifts under a long load."""
    times = [[timer(step) for step in steps] for _ in range(rounds)]
    return list(zip(*times, strict=True))


def peak_mib(function: Callable[[], object]) -> int:
    """The most memory that it adds to what is held already."""
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    function()
    return (torch.cuda.max_memory_allocated() - before) >> 20


def measure_ceilings() -> Ceilings:
    a, b = random(8192, 8192), random(8192, 8192)
    source = random(2**30)
    copy = torch.empty_like(source)
    return Ceilings(2 * 8192**3 / clock(lambda: a @ b)[0], 2 * source.nbytes / clock(lambda: copy.copy_(source))[0])


def run_step(function: Function, inputs: tuple[Any, ...], upstream: Tensor) -> list[Tensor]:
    out = function(*inputs)
    leaves = [x for x in inputs if isinstance(x, Tensor) and x.requires_grad]
    return [out.detach(), *(torch.autograd.grad(out, leaves, upstream.to(out.dtype)) if leaves else ())]


def as_leaves(case: Case, inputs: tuple[Tensor, ...], dtype: torch.dtype | None = None) -> tuple[Tensor, ...]:
    return tuple(
        x.detach().to(dtype, copy=True).requires_grad_(case.has_backward) if x.is_floating_point() else x
        for x in inputs
    )


def upstream_for(out: Tensor) -> Tensor:
    """Gives an upstream gradient for `out`. That of an integer result is float32, and no step reads it."""
    dtype = out.dtype if out.is_floating_point() else torch.float32
    return torch.randn_like(out, dtype=dtype) if out.dim() else torch.ones_like(out)


def random_step(function: Function, *shapes: tuple[int, ...], constants: int = 0) -> Step:
    """Its inputs are bfloat16, on the default device. The last `constants` of them get no gradient."""
    inputs = tuple(torch.randn(shape, dtype=torch.bfloat16) for shape in shapes)
    for tensor in inputs[: len(inputs) - constants]:
        tensor.requires_grad_()
    return partial(run_step, function, inputs, upstream_for(function(*inputs)))


def relative_error(actual: Tensor, expected: Tensor) -> float:
    return ((actual.float() - expected).norm() / expected.float().norm()).nan_to_num(torch.inf).item()


def _measure(
    case: Case, function: Function, inputs: tuple[Tensor, ...], upstream: Tensor, truth: list[Tensor]
) -> dict[str, Any]:
    inputs = as_leaves(case, inputs)  # a peer may overwrite them
    upstream = torch.empty_like(function(*as_leaves(case, inputs))).copy_(upstream)  # laid out as this contender likes
    error = max(
        relative_error(case.shrink(x), y) for x, y in zip(run_step(function, inputs, upstream), truth, strict=True)
    )
    forward_ms, spread = clock(lambda: function(*inputs))
    step_ms, spread = clock(lambda: run_step(function, inputs, upstream)) if case.has_backward else (forward_ms, spread)
    return {
        "forward_ms": round(forward_ms, 4),
        "step_ms": round(step_ms, 4),
        "spread": round(spread, 3),
        "peak_mib": peak_mib(lambda: run_step(function, inputs, upstream)),
        "error": round(error, 4),
    }


def _measure_in_turn(
    case: Case, names: Sequence[str], inputs: tuple[Tensor, ...], upstream: Tensor
) -> Iterator[dict[str, float]]:
    steps = [partial(run_step, case.contenders[name], as_leaves(case, inputs), upstream) for name in names]
    for times in clock_in_turn(steps, clock_once, 1 + ROUNDS_IN_TURN):
        step_ms, spread = median_and_spread(times[1:])  # The first round allocates.
        yield {"step_ms": round(step_ms, 4), "spread": round(spread, 3)}


def run_case(case: Case, ceilings: Ceilings, wanted: Callable[[str], bool]) -> Iterator[dict[str, Any]]:
    """One row for the floor, then one for each contender. A wrong result of ours raises."""
    floors = [
        max(f / ceilings.flops_per_ms, b / ceilings.bytes_per_ms) for f, b in zip(case.flops, case.bytes, strict=True)
    ]
    yield {"case": case.name, "contender": "floor", "forward_ms": round(floors[0], 4), "step_ms": round(floors[1], 4)}

    torch.manual_seed(0)
    inputs = case.make_inputs()
    upstream = upstream_for(case.contenders["torchweld"](*inputs))
    truth = run_step(
        case.oracle, as_leaves(case, tuple(map(case.shrink, inputs)), torch.float32), case.shrink(upstream)
    )
    rows: dict[str, dict[str, Any]] = {}
    for name, function in case.contenders.items():
        if not wanted(name):
            continue
        ours = name.startswith("torchweld")
        try:
            row = _measure(case, function, inputs, upstream, truth)
        except ImportError:
            continue
        except Exception as failure:
            if ours:
                raise
            row = {"failure": f"{type(failure).__name__}: {failure}"[:200]}
        if ours and row["error"] > case.error_limit:
            raise AssertionError(f"{case.name}: {name} has relative error {row['error']}")
        rows[name] = {"case": case.name, "contender": name} | row
    pair = [name for name, row in rows.items() if name in ("torchweld", case.peer_in_turn) and "step_ms" in row]
    if len(pair) == 2:
        for name, times in zip(pair, _measure_in_turn(case, pair, inputs, upstream), strict=True):
            rows[name] |= times
    yield from rows.values()
