import os

import pytest
import torch

import onward
from onward.store.foreign.folders import matching


@pytest.mark.parametrize(
    "oldest_first",
    [
        ["last.ckpt", "ckpt_9.pt", "ckpt_10.pt"],
        ["net_ep9999.pth.tar", "net_ep10000.pth.tar"],
        ["epoch=9-step=900-v2.ckpt", "epoch=10-step=5.ckpt", "epoch=10-step=50.ckpt"],
        ["loss=0.91-epoch=2.ckpt", "loss=0.3-epoch=3.ckpt"],
        ["acc_0.91_2.pt", "acc_0.3_11.pt"],
        ["resnet50_9.pt", "resnet50_100.pt"],
        ["resnet50_best.pt", "resnet50_epoch3.pt", "resnet50_best_epoch4.pt"],
        ["best_ckpt_9.pt", "best_ckpt_10.pt"],
        ["checkpoint-900/model.safetensors", "checkpoint-1000/model.safetensors"],
    ],
)
def test_the_number_decides_and_not_the_date(tmp_path, oldest_first):
    for age, name in enumerate([*oldest_first, "ckpt_99999.pt.tmp"]):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
        os.utime(tmp_path / name, (0, 1000 - age))
    (tmp_path / "just-made-9999.d").mkdir()
    assert matching("**/*.*", tmp_path) == [tmp_path / name for name in reversed(oldest_first)]


def test_the_date_decides_where_names_do_not(tmp_path):
    for time, name in enumerate(["z9/last.ckpt", "a1/last-v1.ckpt", "k5/last.ckpt"]):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).touch()
        os.utime(tmp_path / name, (0, time))
    assert [path.parent.name for path in matching("*/*", tmp_path)] == ["k5", "a1", "z9"]


HOUR = 3600


@pytest.mark.parametrize(
    ("counters", "age", "newest"),
    [
        ({"epoch": 9, "global_step": 90}, HOUR, "last.ckpt"),
        ({"epoch": 4, "global_step": 40}, HOUR, "last.ckpt"),
        ({"epoch": 4, "global_step": 39}, -HOUR, "epoch=4.ckpt"),
        ({"epoch": 3}, -HOUR, "epoch=4.ckpt"),
        ({}, 1, "last.ckpt"),
        ({}, HOUR, "epoch=4.ckpt"),
    ],
)
def test_checkpoints_and_load_agree_on_a_rolling_file(tmp_path, capsys, counters, age, newest):
    for epoch in (3, 4):
        torch.save({"epoch": epoch, "global_step": 10 * epoch}, tmp_path / f"epoch={epoch}.ckpt")
    torch.save(counters, last := tmp_path / "last.ckpt")
    os.utime(last, (0, (tmp_path / "epoch=4.ckpt").stat().st_mtime - age))
    assert matching("*.ckpt", tmp_path)[0] == onward.load(tmp_path).path == tmp_path / newest
    assert ("out of date" in capsys.readouterr().err) == (newest != "last.ckpt")


@pytest.mark.parametrize(
    "newest_first",
    [["last.pt", "best.pt"], ["epoch=10-step=5.ckpt", "epoch=9-step=900.ckpt"]],
)
def test_checkpoints_and_load_agree_on_other_names(tmp_path, newest_first):
    for name in newest_first:
        torch.save({}, tmp_path / name)
    assert matching("*", tmp_path)[0] == onward.load(tmp_path).path == tmp_path / newest_first[0]


def test_a_folders_own_series_beats_a_model_that_was_saved_inside_it(tmp_path):
    (tmp_path / "checkpoint-9").mkdir()
    for name in ("checkpoint-9/pytorch_model.bin", "epoch2.pt"):
        torch.save({}, tmp_path / name)
        assert onward.load(tmp_path).path == tmp_path / name


def test_load_does_not_take_shards_for_a_series(tmp_path):
    for shard in (1, 2):
        torch.save({}, tmp_path / f"model-0000{shard}-of-00002.pt")
    with pytest.raises(onward.UsageError, match="Several files"):
        onward.load(tmp_path)
