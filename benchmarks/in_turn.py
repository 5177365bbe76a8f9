"""Times torchweld and one peer in turn, one step of each, so that both run at the same clock rate.

That matters where a step is a few milliseconds of GEMMs, which take the card to its power limit.
"""

import argparse
import contextlib
from functools import partial

import torch

from benchmarks.cases import GROUPS, parse_with_groups
from benchmarks.harness import Case, Step, as_leaves, clock_in_turn, clock_once, run_step, upstream_for

ROUNDS = 11


def median_times(case: Case, peer: str) -> dict[str, float]:
    """Milliseconds for torchweld, and for the peer if the case has it and it is installed."""
    torch.manual_seed(0)
    given = case.make_inputs()
    steps: dict[str, Step] = {}
    for name, function in case.contenders.items():
        if name in ("torchweld", peer):
            with contextlib.suppress(ImportError):
                inputs = as_leaves(case, given)
                steps[name] = partial(run_step, function, inputs, upstream_for(function(*inputs)))
    for step in steps.values():
        clock_once(step)  # This is the warm-up.
    return dict(zip(steps, clock_in_turn(list(steps.values()), clock_once, ROUNDS), strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.in_turn", description=__doc__)
    parser.add_argument("--peer", required=True, help="as the results name it, such as SonicMoE")
    options = parse_with_groups(parser)
    print(torch.cuda.get_device_name())
    for group in options.groups or GROUPS:
        for case in GROUPS[group]():
            if options.peer in case.contenders:
                times = median_times(case, options.peer)
                print(group, case.name, *(f"{name} {ms:.3f} ms" for name, ms in times.items()), sep=" | ", flush=True)


if __name__ == "__main__":
    main()
