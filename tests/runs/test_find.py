import os

import pytest

from onward.errors import UsageError
from onward.runs.find import find_run, runs_root

# Oldest first.
RUNS = [
    "seg/unet/1000_last",
    "seg/unet/999",
    "seg/unet/007_wide",
    "seg/unet/008_wider",
    "spot",
    "gpt/008",
    "gpt/012_warmup",
]


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("EXPS_PATH", raising=False)
    for second, run in enumerate(RUNS):
        record = tmp_path / "runs" / run / "run.json"
        record.parent.mkdir(parents=True)
        record.touch()
        os.utime(record, (second, second))
    (tmp_path / "runs/gpt/007_not_a_run").mkdir()
    (tmp_path / "runs/gpt/favourite").symlink_to("012_warmup")
    return tmp_path / "runs"


@pytest.mark.parametrize(
    ("spec", "run"),
    [
        ("runs/gpt/008/", "gpt/008"),
        ("7", "seg/unet/007_wide"),
        ("12", "gpt/012_warmup"),
        ("01", "gpt/012_warmup"),
        ("008_w", "seg/unet/008_wider"),
        ("wide", "seg/unet/007_wide"),
        ("warm", "gpt/012_warmup"),
        ("spot", "spot"),
        ("gpt/8", "gpt/008"),
        ("seg/008", "seg/unet/008_wider"),
        ("seg/unet/999", "seg/unet/999"),
        ("runs/seg/unet/8", "seg/unet/008_wider"),
        ("latest", "gpt/012_warmup"),
        ("unet/latest", "seg/unet/1000_last"),
    ],
)
def test_ways_to_name_a_run(root, spec, run):
    assert find_run(spec) == root / run


def test_an_ambiguous_name_lists_the_matches(root):
    with pytest.raises(UsageError, match=r"matches 2 runs.*\n  gpt/008\n  seg/unet/008_wider$"):
        find_run("8")


@pytest.mark.parametrize("spec", ["99", "gpt/7", "net/7", "elsewhere/spot", ""])
def test_a_near_miss_finds_nothing(root, spec):
    with pytest.raises(UsageError, match="No run in"):
        find_run(spec)


def test_a_misspelt_name_suggests_the_nearest(root):
    with pytest.raises(UsageError, match="Did you mean 'warmup'"):
        find_run("wramup")


def test_the_working_folders_config_moves_the_root(root, tmp_path):
    root.rename(tmp_path / "experiments")
    with pytest.raises(UsageError, match="there are no runs in"):
        find_run("latest")
    (tmp_path / "config.yml").write_text("EXPS_PATH: ./experiments")
    assert find_run("7") == tmp_path / "experiments/seg/unet/007_wide"


def test_which_root_wins(root, tmp_path, monkeypatch):
    config = {"EXPS_PATH": "key", "onward": {"root": "section"}}
    assert runs_root({"onward": None}) == root
    monkeypatch.setenv("EXPS_PATH", "variable")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert runs_root({}) == tmp_path / "variable"
    assert runs_root({"EXPS_PATH": "key"}) == tmp_path / "key"
    assert runs_root(config) == tmp_path / "section"
    assert runs_root(config, "~/flag") == tmp_path / "flag"
    with pytest.raises(UsageError, match="not a path"):
        runs_root({"EXPS_PATH": ["a"]})
