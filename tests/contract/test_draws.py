"""Seeded random calls, with random strides, against the reference."""

import random

import pytest

from tests.registry import SPECS
from tests.support.accuracy import Oracle
from tests.support.layouts import LAYOUTS
from tests.support.running import evaluate, tensor_names
from tests.support.spec import main_targets, targets


def each_op_and_group(choose, every_dtype):
    """Groups the targets by device and dtype. The reference takes most of the time, and one run serves a group."""
    cases = []
    for spec in SPECS:
        groups = {}
        for target in choose(spec, every_dtype):
            groups.setdefault((target.device, str(target.dtype).removeprefix("torch.")), []).append(target)
        for (device, dtype), group in groups.items():
            marks = [pytest.mark.gpu] if device == "cuda" else []
            cases.append(pytest.param(spec, group, id=f"{spec}-{device}-{dtype}", marks=marks))
    return pytest.mark.parametrize(("spec", "group"), cases)


def with_random_strides(arguments, seed):
    chooser, keep_the_values = random.Random(seed), list(LAYOUTS.values())[:-1]
    names = [name for name in tensor_names(arguments) if chooser.random() < 0.3]
    return arguments | {name: chooser.choice(keep_the_values)(arguments[name]) for name in names}


def objections_to_draw(spec, group, seed):
    """Each target takes the seed's first call that it implements."""
    make, waiting = group[0].maker(seed=seed), [target for target in group if not target.obstacle(spec)]
    while waiting:
        arguments = spec.draw(make)
        if not (takers := [target for target in waiting if spec.is_taken(target, arguments)]):
            continue
        waiting = [target for target in waiting if target not in takers]
        arguments = with_random_strides(arguments, seed)
        results = {target: evaluate(spec, spec.function, arguments | {"backend": target.backend}) for target in takers}
        oracle = Oracle(spec, arguments, results, {})
        for target in takers:
            yield from (f"seed {seed} on {target}: {line}" for line in oracle.objections(target))


def check_draws(spec, group, seeds):
    if all(obstacles := [target.obstacle(spec) for target in group]):
        pytest.skip(obstacles[0])
    objections = [line for seed in seeds for line in objections_to_draw(spec, group, seed)]
    assert not objections, "\n".join(objections)


@each_op_and_group(targets, every_dtype=True)
def test_random_calls(spec, group):
    check_draws(spec, group, range(10))


@pytest.mark.full
@pytest.mark.draws
@each_op_and_group(main_targets, every_dtype=False)
def test_more_random_calls(spec, group, further_seeds):
    check_draws(spec, group, further_seeds)
