"""Runs the tests in `tests/device`, whose accelerator must stay out of this process."""

import subprocess
import sys

import pytest

from tests import device


@pytest.mark.slow
def test_on_the_simulated_accelerator(tmp_path):
    command = [sys.executable, "-m", "pytest", "-q", f"--basetemp={tmp_path}", "--sim"]
    done = subprocess.run([*command, device.FOLDER], capture_output=True, text=True, timeout=550)
    assert done.returncode == 0, done.stdout + done.stderr
