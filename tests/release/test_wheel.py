"""What a stranger gets from `pip install`, with nothing of this checkout or its environment."""

import importlib.metadata
import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

PROJECT = Path(__file__).parents[2]

pytestmark = [pytest.mark.system, pytest.mark.timeout(1800)]


def call(*words, cwd):
    environment = {key: value for key, value in os.environ.items() if not key.startswith("PYTHON")}
    done = subprocess.run(words, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from a copy, so that no earlier build's files get in and none is left behind."""
    copy = tmp_path_factory.mktemp("project")
    leftovers = shutil.ignore_patterns("__pycache__", "*.egg-info")
    shutil.copytree(PROJECT / "src", copy / "src", ignore=leftovers)
    for file in filter(Path.is_file, PROJECT.iterdir()):
        shutil.copy(file, copy)
    call(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", "dist", ".", cwd=copy)
    (built,) = (copy / "dist").iterdir()
    return built


def test_the_wheel_holds_every_file_of_the_package_and_no_other(wheel):
    source = wheel.parents[1] / "src"
    files = {str(path.relative_to(source)) for path in source.glob("onward/**/*") if path.is_file()}

    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == files


def test_the_wheel_runs_the_demo_in_a_fresh_environment(wheel, tmp_path):
    programs, elsewhere = tmp_path / "environment/bin", tmp_path / "else where"
    elsewhere.mkdir()
    call(sys.executable, "-m", "venv", programs.parent, cwd=tmp_path)
    try:
        # Torch goes first, in the version that is tested, or pip would take the newest CUDA build.
        torch = "torch==" + importlib.metadata.version("torch").partition("+")[0]
        for package in (torch, wheel):
            call(programs / "pip", "install", "--no-compile", package, cwd=tmp_path)

        output = call(programs / "onward", "demo", "--functions", "120", cwd=elsewhere)

        undisturbed, killed = re.findall(r"weights +([0-9a-f]{64})", output)
        assert undisturbed == killed
        assert "killed by SIGKILL" in (elsewhere / "runs/demo/report.html").read_text()
        # The help imports every command, so it fails on a dependency that is not declared.
        assert "resume" in call(programs / "onward", "--help", cwd=elsewhere)
        assert wheel.name.split("-")[1] in call(programs / "onward", "--version", cwd=elsewhere)
    finally:
        shutil.rmtree(programs.parent)  # Pytest would keep its gigabyte for three more sessions.
