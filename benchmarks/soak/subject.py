"""One run under the soak: launching it, and seeing from outside where it stands."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import psutil

from benchmarks.gauntlet import family

PATIENCE = 120  # seconds; only a broken run takes this long over anything
_SCRIPT = Path(__file__).with_name("train.py")
_ENDLESS = 10**6


class Failed(Exception):
    """The run has broken a promise."""


@dataclass(frozen=True)
class Setup:
    ranks: int
    lanes: int
    save_every: str
    workers: int
    persistent: bool

    def __str__(self) -> str:
        workers = f"{self.workers} {'persistent ' * self.persistent}loader worker(s)"
        return (
            f"{self.ranks} rank(s), {self.lanes} lane(s), {workers}, saved every {self.save_every}"
        )


@dataclass(frozen=True)
class Place:
    """Where a rank last said that it was."""

    pid: int
    step: int
    epoch: int


class Subject:
    def __init__(self, folder: Path, setup: Setup, hang_timeout: float) -> None:
        self.folder, self.setup, self.hang_timeout = folder, setup, hang_timeout
        self.run = folder / "run"
        self.epochs = _ENDLESS
        self.places: dict[int, Place] = {}  # by rank
        self.furthest = Place(0, -1, 0)
        self.lost_at = -1  # the furthest step of the attempts before the present one
        self.weights: dict[int, str] = {}
        self.pids: set[int] = set()  # of every worker and loader worker so far
        self.held: dict[int, Place] = {}  # by rank: where it waits to be killed
        self.vacated: list[Path] = []  # the names that the run's folder has had
        self.stalled_for = 0  # faults, until the output is read again
        self.script = folder / "code" / _SCRIPT.name
        self._read_to = 0
        (folder / "tmp").mkdir(parents=True)
        (folder / "trail").touch()
        self.script.parent.mkdir()
        shutil.copy(_SCRIPT, self.script)
        os.mkfifo(folder / "pipe")  # A launch's output goes through it.
        self._pipe = os.open(folder / "pipe", os.O_RDWR | os.O_NONBLOCK)

    def onward(self, *words: object, into: str = "output") -> subprocess.Popen[bytes]:
        with (self.folder / into).open("ab") as output:
            return subprocess.Popen(
                [sys.executable, "-m", "onward", *map(str, words)],
                cwd=self.folder,
                env=family.environment(self.folder / "tmp"),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
                preexec_fn=family.die_with_parent,  # The run has no end of its own.
            )

    def launch(self) -> None:
        setup = self.setup
        config = {"epochs": self.epochs, "workers": setup.workers, "persistent": setup.persistent}
        self.launched = self.onward(
            *("run", "--dir", self.run, "--nproc", setup.ranks, "--lanes", setup.lanes),
            *("--save-every", setup.save_every, "--hang-timeout", f"{self.hang_timeout}s"),
            *(f"--set=+{key}={json.dumps(value)}" for key, value in config.items()),
            self.script,
            into="pipe",
        )
        self.supervisor = psutil.Process(self.launched.pid)

    def expect_exit(self, code: int, patience: float = PATIENCE) -> None:
        """Wait for the launch to end with this code, and for all its processes to follow."""

        def has_ended() -> bool:
            self.read_trail()
            return self.launched.poll() is not None

        if not family.wait_for(has_ended, patience):
            raise Failed(f"the launch did not end; expected exit code {code}")
        if self.launched.returncode != code:
            raise Failed(f"exit code {self.launched.returncode}; expected {code}")
        self.expect_no_orphans()
        self.read_trail()

    def expect_no_orphans(self) -> None:
        if not family.wait_for(lambda: not family.orphans(self.launched.pid), PATIENCE):
            raise Failed(f"processes are left over: {family.orphans(self.launched.pid)}")

    def wait_until(self, condition: Callable[[], object], what: str) -> None:
        def is_met() -> object:
            if self.launched.poll() is not None:
                raise Failed(f"exit code {self.launched.returncode} while waiting for {what}")
            self.read_trail()
            return condition()

        if not family.wait_for(is_met, PATIENCE):
            raise Failed(f"waited {PATIENCE} s for {what}")

    def stall(self, faults: int) -> None:
        """Fill the pipe of the output, and leave it unread until so many faults are past."""
        self.stalled_for = faults
        with contextlib.suppress(BlockingIOError):
            while True:
                os.write(self._pipe, bytes(1 << 12))

    def _read_output(self) -> None:
        with contextlib.suppress(BlockingIOError):
            data = os.read(self._pipe, 1 << 20).replace(b"\0", b"")
            with (self.folder / "output").open("ab") as output:
                output.write(data)

    def read_trail(self) -> None:
        if not self.stalled_for:
            self._read_output()
        with (self.folder / "trail").open("rb") as trail:
            trail.seek(self._read_to)
            text = trail.read()
        text = text[: text.rfind(b"\n") + 1]
        self._read_to += len(text)
        for pid, kind, *words in map(str.split, text.decode().splitlines()):
            is_new = int(pid) not in self.pids
            self.pids.add(int(pid))
            if kind == "weights":
                self.weights[int(words[0])] = words[1]
            elif kind == "held":
                rank, step = map(int, words)
                self.held[rank] = Place(int(pid), step, self.places[rank].epoch)
            elif kind == "step":
                rank, step, epoch = map(int, words)
                self.places[rank] = Place(int(pid), step, epoch)
                self.lost_at = self.furthest.step if is_new else self.lost_at
                self.furthest = max(self.furthest, self.places[rank], key=lambda place: place.step)

    def workers(self) -> list[psutil.Process]:
        pids = {place.pid for place in self.places.values()}
        return [p for p in family.children(self.supervisor, recursive=True) if p.pid in pids]

    def templates(self) -> list[psutil.Process]:
        """The processes that the workers are forks of."""
        with contextlib.suppress(psutil.NoSuchProcess):
            return [parent for worker in self.workers() if (parent := worker.parent())]
        return []

    def loader_workers(self) -> list[psutil.Process]:
        return [child for worker in self.workers() for child in family.children(worker)]

    def reapers(self) -> list[psutil.Process]:
        return family.helpers(self.supervisor, family.REAPER)

    def writers(self) -> list[psutil.Process]:
        return family.helpers(self.supervisor, family.WRITER)

    def checkpoints(self) -> list[Path]:
        return sorted(self.run.glob("checkpoints/step-*"))

    def events(self, name: str) -> list[dict]:
        lines = (self.run / "journal.jsonl").read_text().splitlines(keepends=True)
        return [json.loads(line) for line in lines if f'"{name}"' in line and line.endswith("\n")]
