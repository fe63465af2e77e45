"""What `onward cycle` checks and decides before any launch."""

from pathlib import Path

import pytest

from onward.compat.dcm_net.job import CycleOptions, CyclePlan
from onward.errors import UsageError


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, "-c CONFIG.json"),
        ({"config": "absent.json"}, "absent.json"),
        ({"config": "bare.json"}, "lacks trainer.save_dir and id"),
        ({"config": "bare.json", "oom_code": 92}, "code of its own"),
        ({"config": "bare.json", "train": "sh {checkpoint}"}, "--resume-with"),
    ],
)
def test_cycle_refuses_wrong_options(tmp_path, options, expected):
    (tmp_path / "run.py").touch()
    (tmp_path / "bare.json").write_text('{"name": "a"}')
    with pytest.raises(UsageError, match=expected):
        CyclePlan(CycleOptions(**options), tmp_path)


def test_dcm_nets_own_configs_name_their_folder(tmp_path):
    config = Path(__file__).parents[4] / "shared/configs/dcm-net/leaky_relu.json"
    if not config.exists():
        pytest.skip("dcm-net's configs are not here")
    (tmp_path / "run.py").touch()
    plan = CyclePlan(CycleOptions(str(config)), tmp_path)
    assert plan.current == tmp_path / "saved/leaky_relu/1/checkpoint-curr.pth"
