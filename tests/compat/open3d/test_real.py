"""Open3D-ML itself, which `make test-system` installs into a folder of its own."""

import os
import sys
from pathlib import Path

import pytest

OPEN3D = Path(sys.prefix) / "open3d"


@pytest.mark.system
@pytest.mark.skipif(not OPEN3D.exists(), reason="needs Open3D; `make test-system` installs it")
def test_the_cases_that_need_open3d_in_their_process(lab):
    cases = Path(__file__).with_name("real_cases.py")
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(OPEN3D)]))
    words = ["-m", "pytest", "-q", "-p", "no:cacheprovider", "--basetemp=cases", cases]
    lab.python(*words, PYTHONPATH=path).finish()
