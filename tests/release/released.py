"""The code of Onward 0.1, taken from git."""

import compileall
import shutil
import subprocess
from pathlib import Path

PROJECT = Path(__file__).resolve().parents[2]
COMMIT = "d0dcbec4fe4fdded710cb0642b19f38e56d70f92"


def is_available():
    if not shutil.which("git"):
        return False
    words = ["git", "cat-file", "-e", f"{COMMIT}^{{commit}}"]
    return subprocess.run(words, cwd=PROJECT, capture_output=True).returncode == 0


def export(folder):
    """Unpack the release into `folder`, and return what goes on PYTHONPATH."""
    archive = subprocess.check_output(["git", "archive", COMMIT, "src"], cwd=PROJECT)
    subprocess.run(["tar", "-x"], input=archive, cwd=folder, check=True)
    compileall.compile_dir(folder / "src", quiet=1)  # Or each launch may compile it anew.
    return folder / "src"
