import os

import pytest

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
