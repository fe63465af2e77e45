import pytest

from onward.compat.open3d.sections import section_overrides
from onward.config.layers import Layer, overridden, resolve
from onward.errors import UsageError


def test_section_flags_may_add_keys():
    arguments = ["--optimizer.lr", "-1e-3", "--optimizer.eps=1", "--data.split.val", "['08']"]
    defaults = Layer.of({"optimizer": {"lr": 0.1, "betas": [0.9, 0.99]}}, "default")
    config = resolve(overridden(defaults, section_overrides(arguments)).tree)
    assert config.optimizer == {"lr": -1e-3, "betas": [0.9, 0.99], "eps": 1}
    assert config.data.split.val == ["08"]


@pytest.mark.parametrize("arguments", [["--lr", "1"], ["a.b"], ["--a.b"], ["--a.b", "--a.c", "1"]])
def test_a_stray_section_flag_is_never_dropped(arguments):
    with pytest.raises(UsageError, match=arguments[0]):
        section_overrides(arguments)
