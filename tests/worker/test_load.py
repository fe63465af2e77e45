import shutil

import pytest
import torch
from torch import nn

import onward
from onward.weights import sources


@pytest.fixture
def trained(start):
    """Three epochs of two steps. The bias counts the steps, and the second epoch is the best."""
    run = start(dir="runs/net/000_first", keep="all", best="score:max")
    model = run.prepare(nn.Linear(1, 1))
    run.track(model=model, optimizer=torch.optim.SGD(model.parameters(), lr=0.1))
    for epoch in run.epochs(3):
        for _ in run.steps(2):
            model.bias.data.fill_(run.step + 1)
        run.state["seen"] = epoch
        run.log(score=[1, 3, 2][epoch])
    return run.dir


def test_each_way_to_choose(trained):
    def bias(*args, **choice):
        return onward.load(*args, **choice)["model"]["bias"].item()

    assert bias(trained) == bias(0) == bias("first") == bias("latest", name="latest") == 6
    assert bias(trained / "checkpoints") == 6
    assert bias(trained, name="best") == bias("0:best") == 4
    assert bias(trained, epoch=1) == bias("first:epoch-1") == 2
    assert bias(trained, step=4) == bias(f"{trained}:step-4") == 4
    folder = trained / "checkpoints" / "step-000000002"
    assert bias(folder) == bias(folder / "state.safetensors") == bias(folder, step=2) == 2
    loaded = onward.load(folder)
    assert (loaded.step, loaded.epoch, loaded.state, loaded.path) == (2, 1, {"seen": 0}, folder)


def test_fields(trained):
    assert list(onward.load(trained)) == ["model", "optimizer"]
    assert list(onward.load(trained, fields="optimizer")) == ["optimizer"]
    assert list(onward.load(trained, ignore_fields=["optimizer", "settings"])) == ["model"]
    assert onward.load(trained, fields=["model"], ignore_fields=["model"]) == {}


def test_what_is_not_there_is_explained(trained, tmp_path):
    (tmp_path / "empty").mkdir()
    for source, keywords, message in [
        (trained, {"fields": ["modle"]}, "Did you mean 'model'"),
        (trained, {"fields": 3}, "a list of names"),
        (trained, {"name": "bets"}, "Did you mean 'best'"),
        (trained, {"epoch": 9}, r"epoch 9. There are: step-000000006 \(epoch 3\)"),
        (trained, {"epoch": "1"}, "whole number"),
        (trained, {"epoch": 1, "step": 2}, "not several"),
        (trained / "checkpoints" / "best", {"step": 2}, "no checkpoint at step 2"),
        ("0:best", {"step": 2}, "says which checkpoint already"),
        ("absent.pth", {}, "There is no file"),
        ("empty", {}, "holds no checkpoint"),
        (None, {}, "expected a run"),
    ]:
        with pytest.raises(onward.OnwardError, match=message):
            onward.load(source, **keywords)


def test_only_the_newest_falls_back_on_damage(trained, capsys):
    (trained / "checkpoints/step-000000006/state.safetensors").write_bytes(b"cut")
    assert onward.load(trained).step == 4
    assert "step-000000006 is damaged" in capsys.readouterr().err
    with pytest.raises(onward.CheckpointError, match="damaged"):
        onward.load(trained, step=6)


def test_a_checkpoint_that_is_pruned_meanwhile_is_chosen_again(trained, monkeypatch):
    def pruning(folder, select, read=sources.read_checkpoint):
        shutil.rmtree(trained / "checkpoints/step-000000006", ignore_errors=True)
        return read(folder, select)

    monkeypatch.setattr(sources, "read_checkpoint", pruning)
    assert onward.load(trained).step == 4


@pytest.mark.parametrize(
    ("names", "newest", "seventh"),
    [
        ("Net_ep0007.pth.tar Net_ep9999.pth.tar Net_ep10000.pth.tar", 2, 0),
        ("checkpoint-epoch10.pth checkpoint-epoch7.pth checkpoint-curr.pth", 0, 1),
        ("checkpoint/ckpt_00007.pth checkpoint/ckpt_00020.pth", 1, 0),
        ("checkpoints/007.pth checkpoints/last_checkpoint.pth", 1, 0),
        ("checkpoint.pth periodic-7.pth best-valid_ppl.pth", 0, 1),
    ],
)
def test_other_tools_folders(tmp_path, names, newest, seventh):
    for number, name in enumerate(names.split()):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        torch.save({"number": number}, tmp_path / name)
    assert onward.load(tmp_path)["number"] == newest
    assert onward.load(tmp_path, epoch=7)["number"] == seventh
    with pytest.raises(onward.CheckpointError, match=r"of epoch 8\. There are"):
        onward.load(tmp_path, epoch=8)


def test_other_tools_names_and_damage(tmp_path, capsys):
    for name in ("best-bleu", "best-ppl", "periodic-1", "periodic-2"):
        torch.save({"name": name}, tmp_path / f"{name}.pth")
    assert onward.load(tmp_path, name="best-p")["name"] == "best-ppl"
    with pytest.raises(onward.UsageError, match=r"best-bleu\.pth, best-ppl\.pth"):
        onward.load(tmp_path, name="best")
    (tmp_path / "periodic-2.pth").write_bytes(b"")
    assert onward.load(tmp_path).epoch == 1
    assert "periodic-2.pth: it is empty" in capsys.readouterr().err


def test_the_run_of_an_unchanged_program(start):
    run = start(dir="runs/ritm/000")
    (run.dir / "checkpoints").mkdir(exist_ok=True)
    torch.save({"state_dict": {}}, run.dir / "checkpoints/last_checkpoint.pth")
    assert list(onward.load("ritm/0")) == ["state_dict"]
