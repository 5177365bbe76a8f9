import pytest
import torch

from benchmarks import cpu
from tests.registry import SPECS

TINY = cpu.Size(tokens=64, width=128, classes=96)


@pytest.mark.parametrize("op", [spec.name for spec in SPECS if spec.name != "mla_attention"])
def test_each_op_is_timed_on_the_cpu(op):
    assert cpu.speedup(*cpu.steps(op, *cpu.calls(TINY, torch.float32)[op]()), budget_seconds=0) > 0


def test_a_wrong_result_is_not_timed():
    with pytest.raises(AssertionError, match="differs"):
        cpu.speedup(lambda: [torch.ones(3)], lambda: [torch.full((3,), 1.1)])
