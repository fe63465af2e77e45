"""Holds the run folder and the snapshot store for the workers, from attempt to attempt."""

import contextlib
import os
import random
import shutil
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from onward.config.settings import Settings
from onward.errors import OnwardError, UsageError
from onward.format import Event, Fixed, RunState
from onward.protocol.messages import (
    FIRST_RUN_VARIABLE,
    Forking,
    Interruptions,
    Leak,
    ResumePoint,
    RunInfo,
    StartRequest,
)
from onward.protocol.status import WorkerStatus
from onward.protocol.status_writer import StatusWriter
from onward.protocol.store_api import Store
from onward.protocol.target import calls_start
from onward.runs.folder import RunFolder
from onward.runs.journal import read_journal
from onward.runs.launch import Launch
from onward.runs.lines import Entry
from onward.runs.paths import RunPaths
from onward.runs.record import STORED_STATES, read_record
from onward.runs.sweep import Place, Sweep, first_run
from onward.store.checkpoints import Checkpoints, Damaged, verify
from onward.store.snapshots import Poisoned, SnapshotFiles, SnapshotStore
from onward.store.writer import WriterProcess
from onward.supervisor.catching_up import close_stage

if TYPE_CHECKING:
    from onward.mirror.mirror import Mirror
    from onward.notify.notifier import Notifier


class RunView(Protocol):
    """What a worker group needs of its run.

    `OpenRun` gives it on the machine that holds the run folder, and `RemoteRun` on the others.
    """

    @property
    def store(self) -> Store:
        """The store that answers this machine's workers."""

    @property
    def settings(self) -> Settings:
        """The settings in force. They include the script's own once it has called `start`."""

    @property
    def stop_requested(self) -> bool:
        """Whether `onward stop` has been called."""

    @property
    def has_lost_lease(self) -> bool:
        """Whether another launch has taken over the run's mirror."""

    @property
    def forking(self) -> Forking:
        """How late this attempt may be forked, whatever the settings allow."""

    @property
    def moves(self) -> int:
        """How often the run folder has been found under another name."""

    @property
    def has_lent_path(self) -> bool:
        """Whether a program holds the folder's name, and would not get a new one by a restart."""

    @property
    def is_saving(self) -> bool:
        """Whether a snapshot is being checked or written, which a worker may be waiting for."""

    @property
    def latest_metrics(self) -> Mapping[str, object]:
        """The newest value of each metric, for the progress line."""

    def log(self, rank: int) -> Path:
        """Return the file for this rank's output in the current attempt."""

    def environment(self) -> dict[str, str]:
        """Return the variables that all workers of the run must be launched with."""

    def begin_attempt(self, warm: bool) -> None:
        """Journal the start of an attempt."""

    def resume_point(self) -> ResumePoint:
        """Return the state and the decisions that the current attempt goes on from."""

    def settings_with(self, keywords: Mapping[str, object]) -> Settings:
        """Return what the settings would be if the script gave these keywords to `start`."""

    def preview(self) -> RunInfo:
        """Answer a `ConfigRequest`, with what holds until the script calls `start`."""

    def run_info(self, start_request: StartRequest, ranks: int) -> RunInfo | None:
        """Answer a `StartRequest`. None means that the answer is not known yet: ask again."""

    def flush_async(self) -> None:
        """Start writing the newest snapshot to disk, unless it is there."""


class OpenRun:
    """The part of a run that outlives its workers: locked folder, snapshot store, status writer.

    It is the `RunView` of the machine that holds the folder. It opens before the script runs, so
    its settings are provisional at first: the script may give more to `onward.start`. The first
    `run_info` settles them, and moves to another folder if the script has named one. So read
    `folder` and `store` anew each time.

    A script may make several runs. One is open at a time, and a `run_info` for another closes it.
    After a restart the script starts its earlier runs again. It gets the finished ones only to
    read, so that the open one stays open, with its snapshots in memory.

    `close` records how the launch has ended and frees the
    lock.
    """

    def __init__(
        self,
        launch: Launch,
        status: WorkerStatus,
        say: Callable[[str], None],
        mirror: "Mirror | None" = None,
        notifier: "Notifier | None" = None,
    ) -> None:
        self.notifier = notifier
        self._launch, self._status, self._say, self.mirror = launch, status, say, mirror
        self._hash_seed = os.environ.get("PYTHONHASHSEED") or "0"
        if self._hash_seed == "random":
            self._hash_seed = str(random.randrange(1 << 32))
        self._is_settled = False  # whether the script has had its say on the folder
        self.has_lent_path = False  # whether a program has been told the folder before that
        self.suspect_until = 0  # as in `ResumePoint`
        self.save_at: int | None = None  # as in `ResumePoint`
        self.leak: Leak | None = None  # as in `ResumePoint`
        self.interruptions = Interruptions()
        self.spread: SnapshotFiles | None = None  # as in `SnapshotStore.newest`
        self.safe_forking = Forking.WARM  # as far as the failures tell
        self.full_size = 0  # the ranks of all machines, with those that are away
        self.settled_run_info: RunInfo | None = None  # once the script has called `start`
        self._announced: Path | None = None
        self._sweep = Sweep(say)
        self.place = Place()  # of the open run
        self.has_moved_on = False  # from the script's first run
        self.states: dict[Place, str] = {}  # in which this launch has left the other runs
        self._finished: dict[Place, tuple[RunInfo, list[Entry]]] = {}  # with their decisions
        self._is_scripts = False  # whether this attempt's script has started the open run
        self._open(first_run(self._make_folder({})))
        # Nothing is uploaded from a folder that the script may yet give up for another.
        if mirror and (
            "dir" in launch.given({})
            or launch.origin
            or not (launch.script and calls_start(launch.script))
        ):
            mirror.follow(self.folder)

    def _make_folder(self, keywords: Mapping[str, object]) -> Path:
        """Return the folder that the settings ask for, with all that the mirror has of the run."""
        if self.mirror:
            root, self._is_new = self.mirror.make_folder(self._launch, keywords)
        else:
            root, self._is_new = self._launch.make_folder(keywords), True
        if self._launch.origin:
            self._launch.origin(root, self._say)
        return root

    def _open(self, root: Path) -> None:
        self.folder = RunFolder(root, self._launch, self._say)
        self._open_store()

    def _open_store(self) -> None:
        self.store = SnapshotStore(self.folder, WriterProcess(self._say))
        self.status_writer = StatusWriter(self.folder, self.store, self._status, supervised=True)
        self._hash_seed = self.folder.record.fixed.get(Fixed.HASH_SEED, self._hash_seed)
        self._resume_point: ResumePoint | None = None
        if self.notifier:
            self.notifier.follow(self.folder)

    def begin_stage(self) -> None:
        """Give a fork the config of the step that it goes on from."""
        if self.folder.record.parent:
            point = self.refresh_resume_point()
            self.folder.enter_stage(point.saved.step if point.saved else 0)
            self._resume_point = replace(point, stage_end=self.folder.stage_end)

    def next_stage(self) -> bool:
        """Go on after workers that have ended well. Return False if that was the run's end."""
        if not self.folder.stage or not close_stage(self.folder, self.store.flush()):
            return False
        # As in a resume, the state is to come from disk. A restart expects an unchanged script.
        self.status_writer.close()
        self.store.close()
        was_asked_to_stop = self.stop_requested
        self._open_store()
        self.status_writer.stop_requested = was_asked_to_stop
        self.begin_stage()
        return True

    @property
    def settings(self) -> Settings:
        return self.folder.settings

    @property
    def stop_requested(self) -> bool:
        return self.status_writer.stop_requested

    @property
    def has_lost_lease(self) -> bool:
        return bool(self.mirror and self.mirror.lost)

    @property
    def forking(self) -> Forking:
        # A late template is in the midst of the script's first run.
        return min(self.safe_forking, Forking.EARLY if self.has_moved_on else Forking.WARM)

    @property
    def moves(self) -> int:
        return self.folder.moves

    @property
    def is_saving(self) -> bool:
        return self.store.busy

    def flush_async(self) -> None:
        self.store.flush_async()

    @property
    def latest_metrics(self) -> Mapping[str, object]:
        return self.folder.metrics.latest

    def log(self, rank: int) -> Path:
        return self.folder.pinned.log(self.folder.journal.attempts, rank)

    def environment(self) -> dict[str, str]:
        # Asking whether there is a GPU would otherwise start CUDA, and so rule out warm restarts.
        check = os.environ.get("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
        # A spawned loader worker reads the stored config, on any machine.
        secrets = self.folder.references.used
        return {
            **secrets,
            "PYTHONHASHSEED": self._hash_seed,
            "PYTORCH_NVML_BASED_CUDA_CHECK": check,
            FIRST_RUN_VARIABLE: str(self._sweep.first or self.folder.paths.root),
        }

    def begin_attempt(self, warm: bool) -> None:
        self._is_scripts = not self.has_moved_on and warm
        self.folder.journal.write(Event.ATTEMPT, warm=warm)
        self.folder.sources.look()

    def resume_point(self) -> ResumePoint:
        """Return what the attempt goes on from. It stays the same until it is refreshed."""
        if not self._resume_point:
            decisions = list(self.folder.journal.decisions)
            self._resume_point = ResumePoint(
                self.store.newest(self.spread),
                decisions,
                self.suspect_until,
                save_at=self.save_at,
                leak=self.leak,
                has_moved_on=self.has_moved_on,
                stage_end=self.folder.stage_end,
                forking=self.forking,
                interruptions=self.interruptions,
            )
        return self._resume_point

    def refresh_resume_point(self) -> ResumePoint:
        """Take the newest sound state and the decisions so far as the next attempt's start."""
        self._resume_point = None
        return self.resume_point()

    def settings_with(self, keywords: Mapping[str, object]) -> Settings:
        """Return what the settings will be, once the script's own are adopted."""
        return Settings.of(self._launch.given(keywords))

    def preview(self) -> RunInfo:
        """Return what holds until the script calls `start`, and keep the folder from moving."""
        self.has_lent_path = True
        return self.current_run_info()

    def current_run_info(self) -> RunInfo:
        """Return the folder, settings and config as they stand, settled or not."""
        folder, config = self.folder, self.folder.launch_in_force.config
        first_format = folder.record.first_format
        root, link = folder.paths.root, folder.handle.link
        return RunInfo(root, folder.settings, config, 0, first_format, link)

    def run_info(self, start_request: StartRequest, ranks: int) -> RunInfo:
        """Settle the settings, now that the script's own are known."""
        if self.settings_with({}).nodes != self.settings_with(start_request.keywords).nodes:
            raise UsageError(
                "onward.start was given nodes, but machines meet before their script starts. "
                "Give --nodes, --node-rank, --host and --port as options, or in a config file."
            )
        if self.settings_with({}).mirror != self.settings_with(start_request.keywords).mirror:
            raise UsageError(
                "onward.start was given mirror, but a run is fetched before its script starts. "
                "Give --mirror as an option, or in a config file."
            )
        place = start_request.place
        if not self._is_settled:
            self._is_settled = True
            self._move_if_asked(start_request)
            self._enter_first(start_request)
        elif place != self.place:
            if start_request.previous and self._is_scripts:
                self.states[self.place] = start_request.previous
            self._is_scripts = False
            if finished := self._finished_run(place):
                return finished
            self._move_on(start_request)
        self._is_scripts = True
        folder, ranks = self.folder, max(ranks, self.full_size)
        folder.adopt(
            start_request.keywords, ranks, start_request.threads, hash_seed=self._hash_seed
        )
        if self.notifier:
            self.notifier.follow(folder)
        self.settled_run_info = replace(
            self.current_run_info(),
            threads=folder.record.fixed[Fixed.THREADS],
            seeds=start_request.seeds,
        )
        return self.settled_run_info

    def _enter_first(self, start_request: StartRequest) -> None:
        """Settle on the open folder for the script's first run, unless it is another trial's."""
        is_flag = "dir" in self._launch.given({})
        if not self._sweep.is_free(self.folder.paths.root, start_request.place, is_flag):
            self._refuse_if_mirrored()
            events = (entry["event"] for entry in read_journal(self.folder.pinned.journal))
            ends = [event for event in events if event in STORED_STATES]
            self.close(ends[-1] if ends else RunState.STOPPED)
            self._open(self._launch.make_numbered_folder(start_request.keywords))
            self.begin_attempt(warm=False)
        self._enter(start_request)
        if self.mirror:
            self.mirror.follow(self.folder)

    def _refuse_if_mirrored(self) -> None:
        if self.mirror:
            raise UsageError(
                f"The mirror {self.mirror.url} holds one run, and the script starts another. "
                "Launch each run by itself, with a URL of its own."
            )

    def _enter(self, start_request: StartRequest) -> None:
        self.place = start_request.place
        self.store.try_saving()
        self.announce_folder()
        self._sweep.enter(self.place, self.folder, start_request.keywords)

    def _move_on(self, start_request: StartRequest) -> None:
        """Put the open run on disk and close it, and open the one that the script starts."""
        self._refuse_if_mirrored()
        root = self._sweep.folder_for(start_request.place, self._launch, start_request.keywords)
        state, left = self.states.setdefault(self.place, RunState.STOPPED), self.settled_run_info
        with contextlib.suppress(Poisoned):
            self.store.flush()
        if state == RunState.FINISHED and left:
            left = replace(left, dir=self.folder.paths.root, link=None)
            self._finished[self.place] = left, list(self.folder.journal.decisions)
        self.close(state)
        self.states.pop(start_request.place, None)
        self.has_moved_on, self.suspect_until, self.save_at, self.leak = True, 0, None, None
        self._open(root)
        self.begin_attempt(warm=False)
        self._enter(start_request)

    def _finished_run(self, place: Place) -> RunInfo | None:
        """Return a run that this launch has finished, with its last checkpoint, if sound."""
        if place not in self._finished:
            return None
        run_info, decisions = self._finished[place]
        paths, saved = RunPaths(run_info.dir), None
        try:
            if read_record(paths.record).saved_step is not None:
                newest = Checkpoints(paths.checkpoints).by_step()[0]
                manifest = verify(newest)
                files = {name: newest / name for name in manifest.files}
                saved = SnapshotFiles(files, False, manifest.step, manifest.time)
        except (OnwardError, Damaged, IndexError):
            return None  # Opening it will tell what is wrong.
        return replace(run_info, finished=ResumePoint(saved, decisions))

    def announce_folder(self) -> None:
        """Print the run's folder, unless that has been done."""
        if self._announced != self.folder.paths.root:
            self._announced = self.folder.paths.root
            self._say(f"run folder {self._announced}")

    def _move_if_asked(self, start_request: StartRequest) -> None:
        """Give up the folder that was numbered before the script could say `start(dir=...)`."""
        before, now = self._launch.given({}), self._launch.given(start_request.keywords)
        if self._launch.origin:  # The folder that the script names is the parent's.
            return
        if "dir" in before or all(
            before.get(key) == now.get(key) for key in ("dir", "name", "root")
        ):
            return
        if self.has_lent_path:
            raise UsageError(
                "onward.start was given dir, name or root, but the function already has its folder "
                "as config.EXP_PATH. Give them as options, or under `onward:` in a config file."
            )
        unused = self.folder.paths
        output = unused.log(1).read_bytes() if unused.log(1).exists() else b""
        if self.mirror:
            self.mirror.unfollow()
        self.close(RunState.STOPPED)
        if self._is_new:
            shutil.rmtree(unused.root)
            with contextlib.suppress(OSError):
                for parent in unused.root.parents:
                    if parent.samefile(self._launch.command.cwd):
                        break
                    parent.rmdir()
        self._open(self._make_folder(start_request.keywords))
        self.begin_attempt(warm=False)
        with contextlib.suppress(OSError):
            self.folder.pinned.log(self.folder.journal.attempts).write_bytes(output)

    def close(self, state: str, **facts: object) -> None:
        """Wait for the store's writes, record the launch's end as `state`, and free the folder."""
        self.status_writer.close()
        self.store.close()
        self.folder.close(state, **facts)
