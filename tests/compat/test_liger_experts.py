from types import SimpleNamespace

import pytest
import torch

from tests.registry.moe import SPEC, call
from tests.support.spec import Maker
from torchweld.compat.liger import LigerExperts

MIXTRAL = {"num_local_experts": 5, "intermediate_size": 40}
QWEN = {"num_experts": 5, "moe_intermediate_size": 40, "intermediate_size": 999}


@pytest.mark.parametrize("sizes", [MIXTRAL, QWEN], ids=["mixtral", "qwen"])
def test_experts(sizes):
    arguments = call(Maker(), 12)
    experts = LigerExperts(SimpleNamespace(hidden_size=72, hidden_act="silu", **sizes))
    experts.load_state_dict({"gate_up_proj": arguments["gate_up_weight"], "down_proj": arguments["down_weight"]})
    out = experts(arguments["hidden"].view(3, 4, 72), arguments["expert_index"], arguments["expert_weight"])
    torch.testing.assert_close(out, SPEC.reference(**arguments).view(3, 4, 72))


def test_another_activation_is_refused():
    with pytest.raises(ValueError, match=r"hidden_act must be .* but is 'gelu'"):
        LigerExperts(SimpleNamespace(hidden_size=72, hidden_act="gelu", **QWEN))
