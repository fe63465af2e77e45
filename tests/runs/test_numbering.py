import subprocess
import sys
from pathlib import Path

import pytest

from onward.errors import UsageError
from onward.runs.find import model_folder, new_run_folder

ROOT = Path("runs")


@pytest.mark.parametrize(
    ("script", "source", "expected"),
    [
        ("train.py", "", "train"),
        ("models/net.py", "raise SystemExit\nMODEL_NAME = 'hrnet'", "hrnet"),
        ("models/a/b/net.py", "MODEL_NAME: str = 'hrnet'", "a/b/hrnet"),
        ("models/old/models/a/net.py", "def f():\n    MODEL_NAME = 'local'", "a/net"),
        ("train.py", "MODEL_NAME = 'owner/bert'", "owner-bert"),
        ("train.py", "MODEL_NAME = '..'", "train"),
        ("train.py", "def broken(:", "train"),
    ],
)
def test_family_and_model(tmp_path, script, source, expected):
    path = tmp_path / script
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(source)
    assert model_folder(path, ROOT) == ROOT / expected


def test_a_computed_model_name_is_reported(tmp_path, caplog):
    (tmp_path / "net.py").write_text("size = 3\nMODEL_NAME = f'net{size}'")
    assert model_folder(tmp_path / "net.py", ROOT) == ROOT / "net"
    assert "net.py:2: MODEL_NAME is not a plain string" in caplog.text


def test_no_script_is_interactive():
    assert model_folder(None, ROOT) == ROOT / "interactive"


def test_numbers_rise_from_zero_and_past_999(tmp_path):
    parent = tmp_path / "family" / "net"
    assert new_run_folder(parent, None) == parent / "000"
    assert new_run_folder(parent, "größer 2") == parent / "001_größer 2"
    (parent / "998_old").mkdir()
    assert [new_run_folder(parent, "").name for _ in range(3)] == ["999", "1000", "1001"]


def test_strays_do_not_set_the_count(tmp_path):
    for folder in "004_run", "notes", "7", "100x", "²³¹", "20240131_plots/loss":
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "005").touch()
    (tmp_path / "500_notes.txt").touch()
    assert new_run_folder(tmp_path, "next").name == "006_next"


LAUNCH_SIXTEEN = """
import os, pathlib, sys
from onward.runs.find import new_run_folder
gate, opener = os.pipe()
for launch in range(16):
    if os.fork() == 0:
        os.close(opener)
        os.read(gate, 1)
        for turn in range(5):
            new_run_folder(pathlib.Path(sys.argv[1]), f"{launch}-{turn}" if launch else None)
        os._exit(0)
os.close(opener)
sys.exit(any([os.wait()[1] for _ in range(16)]))
"""


def test_sixteen_launches_at_once_get_distinct_numbers(tmp_path):
    subprocess.run([sys.executable, "-c", LAUNCH_SIXTEEN, tmp_path / "net"], check=True)
    numbers = sorted(int(folder.name[:3]) for folder in (tmp_path / "net").iterdir())
    assert len(numbers) == len(set(numbers)) == 80


@pytest.mark.parametrize("name", ["a/b", "../up", "a\\b", "..", " ", "a\nb", "é" * 101])
def test_a_bad_name_is_refused_before_anything_is_made(tmp_path, name):
    with pytest.raises(UsageError, match="run name"):
        new_run_folder(tmp_path / "net", name)
    assert not (tmp_path / "net").exists()


def test_a_root_that_cannot_be_made_is_explained(tmp_path):
    (tmp_path / "runs").touch()
    with pytest.raises(UsageError, match="--root"):
        new_run_folder(tmp_path / "runs" / "net", None)
