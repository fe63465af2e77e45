import gc
import sys

import pytest

from onward.importing import import_quickly


@pytest.fixture
def module(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    yield tmp_path / "slow_library.py"
    sys.modules.pop("slow_library", None)
    gc.enable()


@pytest.mark.parametrize("enabled", [True, False])
def test_the_collector_is_paused_and_then_left_as_it_was(module, enabled):
    module.write_text("import gc; collecting = gc.isenabled()")
    gc.enable() if enabled else gc.disable()

    assert not import_quickly("slow_library").collecting
    assert gc.isenabled() == enabled


def test_a_failed_import_leaves_the_collector_on_and_nothing_frozen(module):
    module.write_text("raise ImportError")
    frozen = gc.get_freeze_count()

    with pytest.raises(ImportError):
        import_quickly("slow_library")

    assert gc.isenabled() and gc.get_freeze_count() == frozen
