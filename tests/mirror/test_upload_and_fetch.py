"""What goes to a mirror and what comes back, with real folders and stores but no training."""

import itertools
import os
import shutil
from dataclasses import replace

import pytest

from onward.errors import CheckpointError, UsageError
from onward.format import PIECE_SIZE
from onward.mirror import lease
from onward.mirror.bucket import Unreachable
from onward.mirror.connect import open_bucket
from onward.mirror.copy import copy_run
from onward.mirror.index import checksum, parse_index
from onward.mirror.lease import LeaseLost
from onward.mirror.mirror import Mirror
from onward.mirror.transfer import fill, go_on, reserve
from onward.mirror.upload import Overtaken
from onward.runs.folder import RunFolder
from onward.runs.launch import Launch
from onward.runs.record import Command
from onward.runs.remote import Extent
from onward.store.checkpoints import Checkpoints, CheckpointWriter, Damaged, verify
from onward.store.select import Choice, choose_checkpoint
from onward.store.slots import Snapshot
from tests.faults.harness import events, read_lines, wait_for


class Machine:
    """A launch in a folder of its own. It uploads only when a test says so."""

    def __init__(self, home, url, pattern=None, **settings):
        home.mkdir(exist_ok=True)
        self.home, self.said = home, []
        command = Command(
            "program", ["true"], str(home), {"checkpoints": pattern} if pattern else {}
        )
        settings = {"dir": str(home / "run"), "keep": 2, "tensorboard": False, **settings}
        launch = Launch(command, None, {}).with_flags(settings)
        self.mirror = Mirror(url, self.said.append, go_on)
        self.mirror.open()
        try:
            self.root, _ = self.mirror.make_folder(launch, {})
        except BaseException:
            self.mirror.close()
            raise
        self.folder = RunFolder(self.root, launch, self.said.append)
        self.bucket = self.mirror._bucket
        self.uploader = self.mirror._uploader_for(self.folder)

    def save(self, step, name=None, size=100):
        if not name:
            self.folder.metrics.append([{"step": step, "loss": 1 / step}])
        state = memoryview(bytes([step]) * size)
        snapshot = Snapshot(step=step, epoch=0, time=step, name=name)
        assert CheckpointWriter(self.folder).save(snapshot, {"state.safetensors": state})

    def upload(self):
        while self.uploader.upload():
            pass

    def train(self, *steps):
        for step in steps:
            self.save(step)
            self.upload()

    def end(self):
        if not self.folder.is_closed:
            self.folder.close("stopped")
            self.mirror.close()

    @property
    def steps(self):
        return [verify(path).step for path in Checkpoints(self.root / "checkpoints").by_step()]

    @property
    def mirrored(self):
        return [step for step, _ in self.uploader.index.by_step()]

    def during(self, call, what, key=""):
        """Have `what` happen just before the bucket's next such call."""
        real, waiting = getattr(self.bucket, call), [what]

        def wrapped(first, *rest):
            if key in str(first) and waiting:
                waiting.pop()()
            return real(first, *rest)

        setattr(self.bucket, call, wrapped)


@pytest.fixture
def machine(tmp_path, url, monkeypatch):
    """Launches on the machine of that name. A launch before it counts as dead at once."""
    monkeypatch.setattr(lease, "LASTS", 0)
    monkeypatch.setattr("onward.runs.folder.record_launch", lambda *arguments: [])
    launched = []

    def launch(name, at=url, **settings):
        launched.append(Machine(tmp_path / name, at, **settings))
        return launched[-1]

    yield launch
    for each in launched:
        each.end()


def keys(url, word=""):
    return sorted(key for key in open_bucket(url).sizes("files") if word in key)


def spoil(url, word, which=-1):
    found = sorted(keys(url, word), key=lambda key: int(key.rpartition("-")[2]))
    open_bucket(url).put(found[which], b"spoilt")


def test_an_empty_machine_gets_all_that_the_run_needs_and_no_secret(machine, url):
    first = machine("a")
    first.save(1, size=PIECE_SIZE + 5)
    first.save(1, "best")
    shutil.copytree(first.root / "checkpoints/step-000000001", first.root / "loops/0")
    (first.root / "loops/1").mkdir()
    (first.root / "résumé #1?.txt").write_text("the script's own")
    (first.root / "empty").touch()
    (first.root / ".secret").write_text("of the cluster")
    first.train(2)
    first.end()

    second = machine("b")

    assert second.steps == [2]
    assert (
        verify(second.root / "checkpoints/best").step == verify(second.root / "loops/0").step == 1
    )
    assert not os.listdir(second.root / "loops/1")
    for name in ("metrics.jsonl", "résumé #1?.txt", "empty"):
        assert (second.root / name).read_bytes() == (first.root / name).read_bytes()
    assert second.folder.record.launches == 2
    assert not keys(url, "secret") + keys(url, "lock") + keys(url, "holder")


def test_pruning_follows_keep_across_machines_and_spares_the_best(machine, url):
    first = machine("a")
    first.save(1, "best")
    first.train(1, 2, 3, 4)
    first.end()
    second = machine("b")
    second.train(5)

    assert second.mirrored == [5, 4, 1]
    folders = {key.split("/")[2] for key in keys(url, "checkpoints/")}
    assert folders == {"best", "step-000000001", "step-000000004", "step-000000005"}
    assert len(open_bucket(url).sizes("indexes")) == 2


def test_on_a_slow_network_the_newest_goes_next_and_pruning_spoils_no_upload(machine):
    first = machine("a", keep=1)
    first.save(1, size=PIECE_SIZE + 1)
    first.during("put", lambda: [first.save(step) for step in (2, 3, 4)], "state")

    first.uploader.upload()
    assert (first.steps, first.mirrored) == ([4], [1])
    second = machine("b")
    assert second.steps == [1] and second.folder.record.saved_step == 1


def test_older_checkpoints_follow_the_newest_and_a_stop_does_not_wait_for_them(machine):
    first = machine("a", keep="all")
    for step in (1, 2, 3):
        first.save(step)

    assert not first.uploader.upload(with_older=False)
    assert first.mirrored == [3]
    first.upload()
    assert first.mirrored == [3, 2, 1]


def test_at_the_end_an_upload_gives_way_to_the_last_checkpoint(machine, monkeypatch):
    monkeypatch.setattr("onward.mirror.transfer._AT_ONCE", 1)
    first = machine("a")
    first.save(1)
    first.uploader.is_ending = True
    first.during("put", lambda: first.save(2), "state")

    with pytest.raises(Overtaken):
        first.uploader.upload()
    first.uploader.upload(with_older=False)

    assert first.mirrored == [2]


def test_a_file_that_grows_is_sent_only_from_where_it_has_changed(machine, url):
    first = machine("a")
    log = first.root / "logs/attempt-001.log"
    log.write_bytes(b"x" * (PIECE_SIZE + 1))
    first.upload()
    with log.open("ab") as file:
        file.write(b"y")
    first.upload()

    assert len(keys(url, "attempt-001")) == 3


def test_a_kill_at_any_request_leaves_one_whole_upload_or_the_next(machine, url, monkeypatch):
    monkeypatch.setattr("onward.mirror.transfer._AT_ONCE", 1)
    found = []
    for point in itertools.count():
        at = f"{url}-{point}"
        first, requests = machine(f"a{point}", at, keep=1), itertools.count()
        first.train(1)
        first.save(2)
        first.save(2, "best")

        def mortal(call, requests=requests, point=point):
            def wrapped(*arguments):
                if next(requests) >= point:
                    raise Unreachable("killed")
                return call(*arguments)

            return wrapped

        for name in ("put", "swap", "delete"):
            setattr(first.bucket, name, mortal(getattr(first.bucket, name)))
        try:
            first.upload()
            break
        except Unreachable:
            second = machine(f"b{point}", at, keep=1)
        (step,) = second.steps
        found.append(step)
        assert second.folder.record.saved_step == step
        assert read_lines(second.root / "metrics.jsonl")[-1]["step"] == step
        assert events(second.root, "checkpoint")[-1]["step"] == step
        assert (second.root / "checkpoints/best").exists() == (step == 2)
        second.train(3)
        assert len(keys(at, "checkpoints/step")) == (4 if step == 2 else 2), "leftovers stay"

    assert found.count(1) >= 8 and found[-1] == 2


def test_a_holder_that_comes_back_late_changes_nothing(machine, url):
    late = machine("a", keep=1)
    late.train(1)
    late.save(9)
    successor = []

    def take_over():
        successor.append(machine("b", keep=1))
        successor[0].train(2)

    late.during("put", take_over, "indexes")
    with pytest.raises(LeaseLost):
        late.upload()
    successor[0].end()

    assert machine("c").steps == [2]


@pytest.mark.parametrize("word", ["step-000000002/state", "metrics.jsonl", "journal.jsonl"])
def test_a_damaged_upload_gives_way_to_the_one_before(machine, url, word):
    first = machine("a")
    first.train(1, 2)
    spoil(url, word)

    second = machine("b")

    assert second.steps == [1]
    assert "does not match its checksum" in second.said[0]
    assert events(second.root, "damaged_checkpoint")
    second.train(2)
    assert machine("c").steps == [2]


def test_a_piece_that_is_lost_or_too_long_leaves_a_hole_and_spares_the_next(machine, url, tmp_path):
    first = machine("a")
    first.save(1, size=2 * PIECE_SIZE + 5)
    first.upload()
    stored = first.uploader.index.checkpoints["checkpoints/step-000000001"]["state.safetensors"]
    first.bucket.put(stored.key(0), b"x" * (PIECE_SIZE + 9))
    first.bucket.delete([stored.key(2)])
    reserve(path := tmp_path / "state", stored)

    found = [fill(first.bucket, path, stored, number) for number in (2, 1, 0)]

    assert found == ["is missing", None, "does not match its checksum"]
    assert checksum(path.read_bytes()) == checksum(
        bytes(PIECE_SIZE) + b"\1" * PIECE_SIZE + bytes(5)
    )


def test_a_damaged_index_gives_way_to_the_one_before(machine, url):
    first = machine("a")
    first.train(1, 2)
    first.bucket.delete([f"indexes/index.json@{first.mirror._lease.head.indexes[0].label}"])

    assert machine("b").steps == [1]


def test_with_no_sound_checkpoint_the_run_does_not_begin_again(machine, url):
    machine("a").train(1)
    open_bucket(url).delete(keys(url, "state"))

    with pytest.raises(CheckpointError, match="No checkpoint in the mirror"):
        machine("b")


def test_a_checkpoint_that_is_damaged_locally_replaces_none(machine):
    first = machine("a", keep=1)
    first.train(1)
    first.save(2)
    (first.root / "checkpoints/step-000000002/state.safetensors").write_bytes(b"x" * 100)
    first.upload()

    assert first.mirrored == [1]
    assert "does not match its checksum" in first.uploader.damage


def test_a_folder_that_is_ahead_is_kept_and_one_that_has_lost_its_state_gets_it_back(machine):
    first = machine("a")
    first.train(1)
    first.save(2)
    first.end()

    again = machine("a")
    assert again.steps == [2, 1] and not events(again.root, "fetched")
    again.upload()
    again.end()
    shutil.rmtree(again.root / "checkpoints")
    assert machine("a").steps == [2]


def test_a_folder_that_is_behind_catches_up_and_keeps_its_own_course_aside(machine):
    first = machine("a")
    first.train(1)
    first.save(9)
    first.save(9, "best")
    first.end()
    second = machine("b")
    second.train(2)
    second.end()

    again = machine("a")

    assert again.steps == [2, 1]
    assert [row["step"] for row in read_lines(again.root / "metrics.jsonl")] == [1, 2]
    aside = again.root / "superseded-1"
    assert verify(aside / "checkpoints/step-000000009").step == 9
    assert (aside / "checkpoints/best").exists() and events(aside, "stopped")


def test_a_numbered_run_is_found_again_by_its_mirror(machine, tmp_path):
    (tmp_path / "runs/interactive/004").mkdir(parents=True)
    first = machine("a", dir=None, root=tmp_path / "runs")
    first.train(1)
    first.end()

    assert machine("a", dir=None, root=tmp_path / "runs").root == first.root
    elsewhere = machine("b", dir=None, root=tmp_path / "other")
    assert (elsewhere.root.name, elsewhere.steps) == ("000", [1])


def test_another_runs_mirror_is_refused(machine, url):
    machine("other", f"{url}-other").end()
    machine("a").train(1)

    with pytest.raises(UsageError, match="holds another run than"):
        machine("other")


def test_a_mirror_that_is_emptied_under_a_live_run_is_filled_again(machine, url):
    first = machine("a")
    first.train(1)
    first.bucket.delete(["head", *keys(url)])

    first.mirror._lease.renew()
    assert first.uploader.has_news
    first.upload()

    assert machine("b").steps == [1]


@pytest.mark.parametrize("url", ["folder_url"], indirect=True)
def test_an_outage_that_ends_with_the_launch_is_over_in_the_mirror_too(
    machine, url, tmp_path, monkeypatch
):
    monkeypatch.setattr(lease, "RENEW_EVERY", 0.01)
    first, disk, away = machine("a"), tmp_path / "disk", tmp_path / "away"
    first.mirror.follow(first.folder)
    first.mirror.flush(True, lambda outage: False)
    # The next renewal fails, and no other is due before the end.
    first.during("swap", lambda: (setattr(lease, "RENEW_EVERY", 3600), disk.rename(away)))
    wait_for(lambda: first.said)
    away.rename(disk)
    first.save(1)

    assert first.mirror.flush(True, lambda outage: False) is None
    first.end()

    assert [line[:13] for line in first.said] == ["cannot update", "the mirror wo"]
    assert events(machine("b").root, "mirror_restored")


def test_a_programs_checkpoints_come_back_whole_with_their_dates(machine, url):
    first = machine("a", pattern="out/*")
    out = first.home / "out"
    (out / "checkpoint-1").mkdir(parents=True)
    (out / "checkpoint-1/state.json").write_text("{}")
    os.utime(out / "checkpoint-1/state.json", (5, 5))
    (out / "best.json").write_text("[1]")
    first.upload()
    (out / "best.json").write_text("[2")
    (out / "checkpoint-2").mkdir()
    (out / "checkpoint-2/state.json").write_text("{}")
    first.upload()
    assert sorted(first.uploader.index.program) == ["out/best.json", "out/checkpoint-1"]

    second = machine("b", pattern="out/*")

    assert (second.home / "out/best.json").read_text() == "[1]"
    assert (second.home / "out/checkpoint-1/state.json").stat().st_mtime == 5
    with pytest.raises(UsageError, match="does not match"):
        machine("c", pattern="elsewhere/*")


def test_a_trainers_best_checkpoints_go_with_the_state_and_no_other_file_is_written(
    machine, url, tmp_path
):
    first, out = machine("a", keep=1), tmp_path / "out"
    names = ["checkpoint-1/model.bin", "checkpoint-2/model.bin", "checkpoint-9/model.bin", "x.py"]
    for name in names:
        (out / name).parent.mkdir(exist_ok=True, parents=True)
        (out / name).write_text(name)
    for step, loop, best in [
        (1, 0, "checkpoint-1"),
        (2, 0, "checkpoint-2"),
        (3, 1, "checkpoint-9"),
    ]:
        first.folder.journal.write("own_checkpoints", loop=loop, paths=[str(out / best)])
        first.save(step)
        first.uploader.upload(with_older=False)
    index = first.uploader.index
    planted = {str(out / "x.py"): {".": index.files["run.json"]}}
    first.uploader._commit(replace(index, program=index.program | planted))
    shutil.rmtree(out)

    machine("b")

    assert sorted(file.read_text() for file in out.rglob("*.*")) == names[1:3]


def test_an_index_cannot_lead_out_of_the_run_folder(machine):
    first = machine("a")
    first.upload()
    index = first.uploader.index

    with pytest.raises(Damaged):
        parse_index(replace(index, files={"../x": index.files["run.json"]}).render())


def test_a_reader_gets_only_the_checkpoint_that_it_asks_for(machine, url, tmp_path):
    first = machine("a", keep="all")
    first.train(1, 2, 3)
    spoil(url, "step-000000003/state")

    def sound(extent, **choice):
        copy_run(url, tmp_path / "copy", extent, Choice(**choice))
        files = (tmp_path / "copy").glob("checkpoints/*/state.safetensors")
        return sorted(filter(None, (file.read_bytes()[0] for file in files)))

    assert sound(Extent.CHECKPOINT, step=1) == sound(Extent.STATE, step=1) == [1]
    assert sound(Extent.WHOLE) == [1, 2]
    assert sound(Extent.CHECKPOINT) == [2]
    assert choose_checkpoint(tmp_path / "copy")[1].step == 2
    with pytest.raises(UsageError, match="There is no run at"):
        copy_run(f"{url}-none", tmp_path / "none", Extent.OUTLINE, Choice())
