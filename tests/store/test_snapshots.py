"""Drives a real store, with real memory files and a real folder, and compares it with a model."""

import contextlib
import math
import struct
import tempfile
from pathlib import Path

import pytest
import safetensors.numpy
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    precondition,
    rule,
    run_state_machine_as_test,
)

from onward.format import JobKind, RunState
from onward.runs.folder import RunFolder
from onward.runs.launch import Launch
from onward.runs.paths import STATE_FILE, RunPaths, rank_file
from onward.runs.record import Command
from onward.store.checkpoints import Checkpoints, verify
from onward.store.layout import Spec, lay_out
from onward.store.memory_files import HAS_MEMORY_FILES
from onward.store.slots import Snapshot
from onward.store.snapshots import Poisoned, SnapshotStore
from tests.faults.harness import wait_for

pytestmark = pytest.mark.skipif(not HAS_MEMORY_FILES, reason="needs memory files")

KEEP = 2
FILES = [STATE_FILE, rank_file(1)]


def state_file(step, finite=True):
    """One weight whose values are the step. Its length varies, so that slots grow and shrink."""
    values = [step] * (1 + step % 3 * 1000) + [step if finite else math.nan]
    spec = Spec("weight", "F32", 4, (len(values),), 4 * len(values))
    return lay_out([spec], ["weight"]).header + struct.pack(f"<{len(values)}f", *values)


def assert_holds(files, step):
    assert sorted(files) == sorted(FILES)
    for path in files.values():
        assert set(safetensors.numpy.load(path.read_bytes())["weight"]) == {step}


def open_store(root):
    launch = Launch(Command(JobKind.INTERACTIVE, [], str(root)), None, {})
    flags = {"keep": KEEP, "save_every": "1h", "tensorboard": False}
    folder = RunFolder(root, launch.with_flags(flags), say=lambda text: None)
    folder.adopt({}, ranks=1, threads=1)
    return folder, SnapshotStore(folder)


def fill(claimed, contents):
    for name, content in contents.items():
        with claimed.files[name].open("r+b" if claimed.in_memory else "wb") as file:
            file.write(content)


class StoreAndModel(RuleBasedStateMachine):
    """Only some rules wait for the store's threads, so the others race with them."""

    def __init__(self):
        super().__init__()
        self.temporary = tempfile.TemporaryDirectory(dir=Path.cwd())
        self.paths = RunPaths(Path(self.temporary.name))
        self.folder, self.store = open_store(self.paths.root)
        self.disk = self.paths.checkpoints  # elsewhere while the disk refuses

        self.step = 0
        self.in_memory = True
        self.held = {}  # the step that a run could go on from, by the path of its slot
        self.published = set()  # every finite, unnamed step
        self.saved = 0  # the newest step that must be on disk once the store is idle
        self.named = {}  # likewise, by name
        self.refused_named = {}  # what must be on disk after a flush that reports no failure
        self.poisoned = set()  # the non-finite steps since the last restart
        self.idle = True

    @initialize(in_memory=st.sampled_from([True, True, False]))
    def begin(self, in_memory):
        self.in_memory = in_memory

    def teardown(self):
        self.close()
        self.temporary.cleanup()

    def close(self):
        self.store.close()
        self.folder.close(RunState.STOPPED)

    @property
    def refusing(self):
        return self.disk != self.paths.checkpoints

    def claim(self, wait):
        self.step += 1
        sizes = dict.fromkeys(FILES, len(state_file(self.step)))
        try:
            claimed = self.store.claim(sizes, wait, self.in_memory)
        except Poisoned as poisoned:
            assert poisoned.step in self.poisoned
            return None
        except OSError as error:
            assert self.refusing and not self.in_memory
            self.store.give_up(Snapshot(self.step, 0, 0.0), error)
            return None
        assert not (self.poisoned and self.idle), "the training went on with NaN in its weights"
        if claimed is None:
            assert not wait
            assert not (self.idle and self.in_memory)
            return None
        assert claimed.in_memory == self.in_memory
        if lost := self.held.pop(claimed.files[STATE_FILE], None):
            assert self.held, "the only snapshot to go on from was overwritten"
            assert not self.idle or lost < max(self.held.values())
        return claimed

    def publish(self, claimed, save, name=None, finite=True):
        fill(claimed, {FILES[0]: state_file(self.step), FILES[1]: state_file(self.step, finite)})
        self.store.publish(Snapshot(self.step, 0, 0.0, name=name), save)
        self.idle = False

    @rule(wait=st.booleans(), save=st.booleans())
    def take_a_snapshot(self, wait, save):
        if claimed := self.claim(wait):
            self.publish(claimed, save)
            self.published.add(self.step)
            if claimed.in_memory:
                self.held[claimed.files[STATE_FILE]] = self.step
            if (save or not claimed.in_memory) and not self.refusing:
                self.saved = self.step

    @rule(count=st.integers(2, 4), save=st.booleans())
    def train(self, count, save):
        for _ in range(count):
            self.take_a_snapshot(wait=True, save=save)

    @rule(name=st.sampled_from(["first", "second"]))
    def take_a_named_snapshot(self, name):
        if claimed := self.claim(wait=True):
            self.publish(claimed, save=True, name=name)
            self.named.pop(name, None)
            self.refused_named.pop(name, None)
            (self.refused_named if self.refusing else self.named)[name] = self.step

    @rule(save=st.booleans(), restart=st.booleans())
    def take_a_nonfinite_snapshot(self, save, restart):
        if claimed := self.claim(wait=True):
            self.publish(claimed, save, finite=False)
            self.poisoned.add(self.step)
            if restart and self.can_restart():
                self.restart()

    @rule()
    def die_in_mid_fill(self):
        if claimed := self.claim(wait=True):
            content = state_file(self.step)
            fill(claimed, {STATE_FILE: content[: len(content) // 2]})

    def can_restart(self):
        return bool(self.held) or not self.refusing

    @precondition(can_restart)
    @rule()
    def restart(self):
        newest = self.store.newest()
        self.poisoned.clear()
        if newest is None:
            assert not self.held and not self.saved
            return
        assert_holds(newest.files, newest.step)
        assert newest.in_memory == bool(self.held)
        if self.held:
            assert newest.step == max(self.held.values())
        else:
            assert newest.step in self.published and newest.step >= self.saved

    @rule()
    def flush(self):
        try:
            failure = self.store.flush()
        except Poisoned as poisoned:
            assert poisoned.step in self.poisoned
        else:
            assert not self.poisoned
            if self.held and not self.refusing:
                assert failure is None
            if failure is None:
                self.saved = max([self.saved, *self.held.values()])
                self.named |= self.refused_named
                self.refused_named.clear()
        assert not self.store.busy
        self.wait_and_check_the_disk()

    @rule()
    def flush_async(self):
        self.store.flush_async()
        if self.idle and not self.refusing:
            self.saved = max([self.saved, *self.held.values()])
        self.idle = False

    @rule()
    def wait_and_check_the_disk(self):
        wait_for(lambda: not self.store.busy)
        self.idle = True
        steps = [self.step_in(path) for path in Checkpoints(self.disk).by_step()]
        assert set(steps) <= self.published
        assert len(steps) <= KEEP
        assert max(steps, default=0) >= self.saved
        assert self.folder.record.saved_step == max(steps, default=None)
        assert {name: self.step_in(self.disk / name) for name in self.named} == self.named

    def step_in(self, checkpoint):
        manifest = verify(checkpoint)
        assert_holds({name: checkpoint / name for name in manifest.files}, manifest.step)
        return manifest.step

    @rule()
    def lose_or_regain_the_disk(self):
        """A file where the folder should be refuses every write, even root's."""
        self.wait_and_check_the_disk()
        if self.refusing:
            self.paths.checkpoints.unlink()
            self.disk = self.disk.rename(self.paths.checkpoints)
        else:
            self.disk.mkdir(exist_ok=True)
            self.disk = self.disk.rename(self.paths.root / "unmounted")
            self.paths.checkpoints.touch()

    @precondition(lambda self: not self.refusing)
    @rule(save_first=st.booleans())
    def name_a_snapshot_during_an_outage(self, save_first):
        """Chance alone seldom puts these five in a row."""
        self.take_a_snapshot(wait=True, save=save_first)
        self.lose_or_regain_the_disk()
        self.take_a_named_snapshot("first")
        self.lose_or_regain_the_disk()
        self.flush()

    @precondition(lambda self: not self.refusing)
    @rule(in_memory=st.booleans())
    def reopen(self, in_memory):
        self.close()
        self.folder, self.store = open_store(self.paths.root)
        self.in_memory = in_memory
        self.held.clear()
        self.refused_named.clear()
        assert not list(self.disk.glob(".*"))
        self.restart()
        self.wait_and_check_the_disk()


def test_the_store_agrees_with_its_model(tmp_path):
    with contextlib.chdir(tmp_path):
        run_state_machine_as_test(
            StoreAndModel, settings=settings(max_examples=20, stateful_step_count=30)
        )


def test_a_restart_forgets_a_nonfinite_draft_that_was_still_being_checked(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder, store = open_store(tmp_path)
    content = state_file(1, finite=False)
    sizes = {STATE_FILE: len(content)}
    for _ in range(10):
        fill(store.claim(sizes, wait=True, in_memory=False), {STATE_FILE: content})
        store.publish(Snapshot(1, 0, 0.0), save=True)
        assert store.newest() is None
        assert store.flush() is None
    store.close()
    folder.close(RunState.STOPPED)
