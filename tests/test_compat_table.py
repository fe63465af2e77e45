"""The core must work with `onward/compat` deleted."""

import shutil
from pathlib import Path

import pytest

import onward
from tests.release.stored import StoredRun

PACKAGE = Path(onward.__file__).parent
TESTS = Path(__file__).parent

IMPORT_ALL = """
import importlib, importlib.util, pkgutil, onward

assert not importlib.util.find_spec("onward.compat")
for module in pkgutil.walk_packages(onward.__path__, "onward."):
    if module.name != "onward.__main__":
        importlib.import_module(module.name)
"""
SELECTION = [
    "cli/test_config.py",
    "cli/test_submit.py",
    "debug",
    "faults/test_functions.py",
    "jobs",
    "release/test_surface.py",
]
TRAIN = """
    import onward

    def main(config):
        run = onward.start(device="cpu")
        run.track(state=(state := {}))
        for step in run.steps(6):
            state[step] = config.lr
"""


@pytest.fixture
def without_compat(lab, monkeypatch):
    """Make every launch import a copy of the package that lacks the folder."""
    shutil.copytree(PACKAGE, lab.folder / "site/onward", ignore=shutil.ignore_patterns("compat"))
    monkeypatch.setenv("PYTHONPATH", str(lab.folder / "site"))


def test_only_the_table_names_the_folder():
    files = [file for file in PACKAGE.rglob("*.py") if not file.is_relative_to(PACKAGE / "compat")]
    naming = [file.name for file in files if "onward.compat." in file.read_text()]
    assert naming == ["compat_table.py"]


@pytest.mark.usefixtures("without_compat")
def test_its_commands_and_flags_are_gone_and_its_runs_say_why(lab):
    commands = lab.onward("--help").finish()
    assert "resume" in commands and "cycle" not in commands
    options = lab.onward("run", "--help").finish()
    assert "--resume-with" in options and "--resume-exp" not in options
    assert "No such command" in lab.onward("cycle").finish(2)
    output = lab.onward("resume", StoredRun("cycle", lab).folder).finish(2)
    assert "begun by `onward cycle`, which this installation lacks" in output


@pytest.mark.system
@pytest.mark.usefixtures("without_compat")
def test_the_core_works_without_it(lab):
    lab.python("-c", IMPORT_ALL).finish()
    selection = [TESTS / name for name in SELECTION]
    lab.python("-m", "pytest", "-q", "-p", "no:cacheprovider", "--basetemp=t", *selection).finish()
    lab.write("train.py", TRAIN)
    assert lab.onward("config", "train.py:main", "--set", "lr=1").finish() == "lr: 1\n"
    assert "Resumable" in lab.onward("check", "--set", "lr=1", "train.py:main").finish()
