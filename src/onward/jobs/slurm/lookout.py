"""Watches the job from beside a supervisor, and stops the run before Slurm does."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Iterator

from onward.jobs.slurm.commands import JobStatus, SlurmError, job_status
from onward.jobs.slurm.decisions import cause_to_stop
from onward.jobs.slurm.notes import Notes
from onward.supervisor.home import Home
from onward.supervisor.supervisor import Supervisor

# A time limit can be changed, and a batch script gets no signal when its grace time begins.
_ASK_EVERY = 30.0
_TICK = 0.2


class Lookout:
    def __init__(self, job: str, status: JobStatus, notes: Notes) -> None:
        self._job, self._notes = job, notes
        self.status = status
        self.cause: str | None = None  # once it has stopped the run
        self.home: Home | None = None
        self._ended = threading.Event()

    @contextlib.contextmanager
    def watching(self, supervisor: Supervisor) -> Iterator[None]:
        self.home = supervisor.home
        self._note_folder(supervisor.home)
        watcher = threading.Thread(target=self._watch, args=[supervisor], daemon=True)
        watcher.start()
        threading.Thread(target=self._ask, daemon=True).start()
        try:
            yield
        finally:
            self._ended.set()
            watcher.join()
            self._note_folder(supervisor.home)

    def _ask(self) -> None:
        """In a thread of its own, as a controller that is down must not delay the save."""
        while not self._ended.wait(_ASK_EVERY):
            with contextlib.suppress(SlurmError):
                self.status = job_status(self._job)

    def _watch(self, supervisor: Supervisor) -> None:
        while not self._ended.wait(_TICK):
            self._note_folder(supervisor.home)
            grace = supervisor.home.folder.settings.grace
            if not self.cause and (cause := cause_to_stop(self.status, grace, time.time())):
                self.cause = cause
                supervisor.say(f"Slurm job {self._job}: saving ahead of {cause}")
                os.kill(os.getpid(), signal.SIGTERM)

    def _note_folder(self, home: Home) -> None:
        """It changes if the script gives `start` a name or a folder."""
        if (folder := str(home.folder.paths.root)) != self._notes.own.folder:
            self._notes.update(folder=folder)
