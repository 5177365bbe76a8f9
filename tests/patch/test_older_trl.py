"""`patch_trainer` on a release of TRL whose LM head it does not serve."""

import pytest
from packaging.version import Version

from tests.support.trainers import CASES, assert_same_training, make_trainer, trl

pytestmark = pytest.mark.skipif(Version(trl.__version__) >= Version("1.21"), reason="needs a TRL before 1.21")


@pytest.mark.parametrize("name", CASES)
def test_the_layers_are_switched_and_the_head_is_reported(name, tmp_path):
    kind, options = CASES[name]
    with pytest.warns(UserWarning, match="an LM head that torchweld does not know"):
        report, ops = assert_same_training(lambda: make_trainer(tmp_path, kind, **options))
    assert any("an LM head that torchweld does not know" in reason for reason in report.skipped.values())
    assert ops["attention"] and not ops["linear_loss"]
