"""The weights of runs whose program saves in a folder of its own."""

import json
from pathlib import Path

import pytest
import torch

import onward
from onward.runs.record import Command, Record
from tests.cli.test_export import export
from tests.faults.stand_ins.files import truncate


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def make_run(kind, output, **options):
    options["output"] = str(Path(output).absolute())
    record = Record(Command(kind, ["python", "run.py"], str(Path.cwd()), options), 0.0)
    Path("runs/net/000").mkdir(parents=True)
    Path("runs/net/000/run.json").write_bytes(record.render())


def save(path, value):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    torch.save({"state_dict": {"w": torch.tensor(value)}}, path)


def value(source, **choice):
    return onward.load(source, **choice)["state_dict"]["w"].item()


@pytest.mark.parametrize(
    ("name", "options"),
    [("checkpoint-epoch{}.pth", {}), ("net_{}.weights", {"checkpoints": "out*/net_*"})],
)
def test_a_cycle_gives_its_last_sound_epoch(name, options):
    make_run("cycle", "out [1]", **options)
    for epoch in (10, 2, 9):
        save(f"out [1]/{name.format(epoch)}", epoch)
        Path("out [1]", name.format(epoch)).with_suffix(".txt").write_text("scores")
    save("out [1]/checkpoint-curr.pth", -1)
    assert (value("latest"), value("0:epoch-2"), value(0, name="curr")) == (10, 2, -1)
    truncate(f"out [1]/{name.format(10)}")
    export("0", "a.pt")
    assert torch.load("a.pt") == {"w": 9}


def test_splits_give_their_last_finished_shard():
    make_run("splits", "dumped")
    for shard in range(12):
        save(f"dumped/run{shard}/mlm/x/checkpoint.pth", shard)
    for shard in range(11):
        receipt = {"shard": "split0", "checkpoint": "mlm/x/checkpoint.pth"}
        Path(f"dumped/run{shard}/.onward-finished.json").write_text(json.dumps(receipt))
    save("dumped/run10/mlm/x/best-valid_ppl.pth", -1)
    assert (value("latest"), value("0:best")) == (10, -1)
