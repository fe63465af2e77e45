"""Everything here is judged by TensorBoard's own readers."""

import errno
import math
import shutil
import subprocess
import sys

import pytest
from tensorboard.backend.event_processing import event_accumulator, plugin_event_accumulator
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

from onward.runs import durable, event_files, tensorboard
from onward.runs.metrics import MetricsFile
from onward.runs.paths import RunPaths
from onward.runs.record import Command, Record
from tests.faults.harness import wait_for


@pytest.fixture
def paths(tmp_path, monkeypatch):
    monkeypatch.setattr(tensorboard, "_PAUSE", 0.01)
    return RunPaths(tmp_path)


def rows(steps, value):
    return [{"step": step, "train/loss": value} for step in steps]


def launch(paths, first_step, logged):
    metrics = MetricsFile(paths)
    metrics.roll_back(first_step)
    metrics.append(logged)
    metrics.close()


def curve(folder, tag="loss"):
    """Every point in the files, with no purging by the reader."""
    events = (
        e for f in sorted(folder.glob("events*")) for e in LegacyEventFileLoader(str(f)).Load()
    )
    return [(e.step, v.simple_value) for e in events for v in e.summary.value if v.tag == tag]


def wait_until_written(paths, next_step):
    bookmark = paths.tensorboard / ".next-step"
    wait_for(lambda: bookmark.exists() and bookmark.read_text() == str(next_step))


def test_each_loader_has_a_folder_with_the_same_tags(paths):
    row = {"step": 3, "train/loss": 1.0, "train/lr": 0.5, "val/loss": 2, "val/iou": [0.25, 0.75]}
    launch(paths, 0, [row | {"scale": math.inf, "../up": 1.0, "big": 10**400, "\udc80": 1e300}])
    assert curve(paths.tensorboard / "train") == [(3, 1)]
    assert curve(paths.tensorboard / "train", "lr") == [(3, 0.5)]
    assert curve(paths.tensorboard / "val") == [(3, 2)]
    assert curve(paths.tensorboard / "val", "iou/1") == [(3, 0.75)]
    assert math.isnan(curve(paths.tensorboard / "script", "scale")[0][1])
    assert not list(paths.root.glob("events*"))


@pytest.mark.parametrize("back_to", [0, 4])
def test_a_rollback_reaches_the_files_and_a_reader_that_is_open(paths, back_to):
    metrics = MetricsFile(paths)
    metrics.append(rows(range(10), 1.0))
    wait_until_written(paths, 10)
    folder = str(paths.tensorboard / "train")
    plain = event_accumulator.EventAccumulator(folder).Reload()
    served = plugin_event_accumulator.EventAccumulator(folder).Reload()
    assert len(plain.Scalars("loss")) == 10

    metrics.roll_back(back_to)
    metrics.append(rows(range(back_to, 7), 2.0))
    metrics.close()

    expected = [(step, 1 if step < back_to else 2) for step in range(7)]
    assert curve(paths.tensorboard / "train") == expected
    assert [(point.step, point.value) for point in plain.Reload().Scalars("loss")] == expected
    assert [point.step for point in served.Reload().Tensors("loss")] == list(range(7))


def test_many_rows_at_once(paths):
    launch(paths, 0, [{"step": step, "train/loss": step / 2} for step in range(300)])
    assert curve(paths.tensorboard / "train") == [(step, step / 2) for step in range(300)]


def test_a_later_launch_cuts_across_files(paths, monkeypatch):
    monkeypatch.setattr(event_files, "_FILE_SIZE", 300)
    monkeypatch.setattr(tensorboard, "_CHUNK", 100)
    launch(paths, 0, rows(range(60), 1.0))
    assert len(list((paths.tensorboard / "train").iterdir())) > 3
    launch(paths, 13, rows(range(13, 20), 2.0))
    assert curve(paths.tensorboard / "train") == [(s, 1 + (s >= 13)) for s in range(20)]


def test_what_a_kill_tore_or_left_unwritten_is_made_good(paths):
    launch(paths, 0, rows(range(5), 1.0))
    (file,) = (paths.tensorboard / "train").iterdir()
    file.write_bytes(file.read_bytes() + file.read_bytes()[:20])
    with paths.metrics.open("a") as lines:
        lines.write('{"step": 5, "train/loss": 1.0}\n{"step": 6, "tr')
    launch(paths, 6, rows([6], 1.0))
    assert curve(paths.tensorboard / "train") == [(step, 1) for step in range(7)]

    shutil.rmtree(paths.tensorboard)
    launch(paths, 7, [])
    assert curve(paths.tensorboard / "train") == [(step, 1) for step in range(7)]


def test_a_full_disk_only_delays_the_curves(paths, monkeypatch):
    refused, append = [], durable.append

    def refuse_val(path, content, *, wait):
        if path.parent.name == "val" and len(refused) < 3:
            refused.append(path)
            raise OSError(errno.ENOSPC, "No space left on device")
        append(path, content, wait=wait)

    monkeypatch.setattr(durable, "append", refuse_val)
    metrics = MetricsFile(paths)
    metrics.append([{"step": step, "train/loss": 1.0, "val/loss": 1.0} for step in range(3)])
    wait_until_written(paths, 3)
    metrics.close()
    assert len(refused) == 3
    for loader in ("train", "val"):
        assert curve(paths.tensorboard / loader) == [(0, 1), (1, 1), (2, 1)]


def test_a_rollback_while_it_was_off_is_not_forgotten(paths):
    launch(paths, 0, rows(range(5), 1.0))
    off = MetricsFile(paths)
    off.feeds_tensorboard = False
    off.roll_back(2)
    off.append(rows(range(2, 6), 2.0))
    off.close()
    assert len(curve(paths.tensorboard / "train")) == 5
    launch(paths, 6, [])
    assert curve(paths.tensorboard / "train") == [(s, 1 + (s >= 2)) for s in range(6)]


def test_the_launch_is_described_once_and_survives_a_rollback(paths):
    (paths.root / "train.py").write_text('"""Learns <b>digits</b>."""')
    paths.record.write_bytes(Record(Command("script", ["train.py"], str(paths.root)), 0).render())
    metrics = MetricsFile(paths)
    for step in (0, 5, 0):
        metrics.roll_back(step)
        metrics.describe(step, ["onward", "run", "a b.py"], {"lr": 0.1})
    metrics.close()
    reader = event_accumulator.EventAccumulator(str(paths.tensorboard)).Reload()
    texts = {
        tag: [event.tensor_proto.string_val[0].decode().strip() for event in reader.Tensors(tag)]
        for tag in reader.PluginTagToContent("text")
    }
    assert texts == {
        "command": ["onward run 'a b.py'"],
        "config": ["lr: 0.1"],
        "description": ["Learns <b>digits</b>."],
    }


def test_nothing_heavy_is_imported(tmp_path):
    program = """
import pathlib, sys
from onward.runs.metrics import MetricsFile, RunPaths
metrics = MetricsFile(RunPaths(pathlib.Path()))
metrics.roll_back(0)
metrics.append([{"step": 0, "loss": 1.0}])
assert "tensorboard" not in sys.modules
metrics.close()
assert not {"torch", "tensorflow", "keras"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
    assert curve(tmp_path / "tensorboard" / "script") == [(0, 1)]
