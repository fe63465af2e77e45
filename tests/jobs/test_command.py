import sys

import pytest

from onward.errors import UsageError
from onward.jobs.command import ShellCommand, fill


@pytest.mark.parametrize("launcher", ["", "-u", "-m torch.distributed.launch --nnodes 1"])
def test_a_missing_script_is_found_behind_a_launcher(tmp_path, launcher):
    ShellCommand([sys.executable, "-m", "tool", "new.py"]).check(tmp_path)
    with pytest.raises(UsageError, match=r"trian\.py does not exist"):
        ShellCommand([sys.executable, *launcher.split(), "trian.py"]).check(tmp_path)


def test_a_value_stays_one_word_and_other_braces_stay():
    assert fill(["-r={path}", "{a: 1}", "{b}"], path="x {b} y") == ["-r=x {b} y", "{a: 1}", "{b}"]
