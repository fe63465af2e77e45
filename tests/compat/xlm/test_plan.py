"""What `onward splits` checks and decides before any launch."""

import shutil
import sys
from pathlib import Path

import pytest

from onward.compat.xlm.job import SplitsPlan, needless_folders
from onward.errors import UsageError
from onward.runs.record import Command
from tests.faults.stand_ins.files import save


@pytest.fixture
def plan(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("train.py", "data/valid", *(f"data/split{n}/train" for n in range(3))):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).touch()

    def make(*more, **options):
        words = [sys.executable, "train.py", "--data_path", "data", *more]
        return SplitsPlan(Command("splits", words, str(tmp_path), options))

    return make


@pytest.mark.parametrize(
    ("spoil", "expected"),
    [
        (lambda: shutil.rmtree("data/split1"), "has split2 but no split1"),
        (lambda: shutil.rmtree("data"), "Cannot read the data"),
        (lambda: shutil.copytree("data/split1", "data/split01"), "another split1"),
        (lambda: Path("data/split2/train").unlink(), "split2 is empty"),
        (lambda: Path("data/split2/more").touch(), "split0 lacks more"),
        (lambda: Path("data/train").touch(), "train is both in"),
        (lambda: Path("data/test").symlink_to("gone"), "link to nothing"),
        (lambda: Path("train.py").unlink(), "train.py does not exist"),
        (lambda: Path("dumped").touch(), "is not a folder"),
    ],
)
def test_a_fault_in_the_layout_is_found_beforehand(plan, spoil, expected):
    spoil()
    with pytest.raises(UsageError, match=expected):
        plan()


def test_wrong_options_are_refused(plan):
    with pytest.raises(UsageError, match="among the data"):
        plan("--dump_path", "data/split1/out")
    with pytest.raises(UsageError, match="has no --corpus"):
        plan(data_flag="--corpus")
    with pytest.raises(UsageError, match="takes a file that holds the command"):
        plan(command_file="python train.py")


def test_runs_are_numbered_through_the_passes(plan):
    turns = plan(n_reps=2).turns(seed=0)
    assert [(turn.folder.name, turn.shard) for turn in turns] == [
        (f"run{number}", f"split{number % 3}") for number in range(6)
    ]


def test_an_encoder_and_decoder_get_the_path_twice(plan, tmp_path):
    save({"encoder": {}, "decoder": {}}, path := tmp_path / "checkpoint.pth")
    made = plan()
    assert made.command_for(made.turns(0)[1], tmp_path, path).words[-1] == f"{path},{path}"


def test_pruning_spares_the_checkpoint_and_what_it_links_to(tmp_path):
    for name in ("exp/a", "exp/m/hypotheses", "exp/z", "other"):
        (tmp_path / name).mkdir(parents=True)
    (tmp_path / "exp/z/real.pth").touch()
    (checkpoint := tmp_path / "exp/m/checkpoint.pth").symlink_to("../z/real.pth")
    assert needless_folders(tmp_path, checkpoint) == [tmp_path / "exp/a", tmp_path / "other"]
