"""Hands a launch's restarts and its end to the process that calls the command of `--notify`."""

import atexit
import contextlib
import json
import os
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import asdict
from typing import Any, Self

import psutil

from onward.config.settings import Settings
from onward.errors import FAILED, FINISHED, INTERRUPTED, STOPPED, OnwardError, announce, describe
from onward.format import Event
from onward.notify.caller import IGNORED, Message
from onward.runs.folder import RunFolder
from onward.runs.launch import Launch
from onward.runs.secrets import Blanker, variable_for_notify

# Seconds for which the exit waits for the last call: enough to name one that fails at once, or,
# where the exit would take the call with it, enough for it to get through.
_GLANCE, _PATIENCE = 1.0, 10.0
_JOB_VARIABLES = (
    "SLURM_JOB_ID",
    "PBS_JOBID",
    "LSB_JOBID",
    "KUBERNETES_SERVICE_HOST",
    "SKYPILOT_TASK_ID",
    "APPTAINER_CONTAINER",
    "INVOCATION_ID",  # systemd's
)
_CONTAINER_FILES = ("/.dockerenv", "/run/.containerenv")
_WRAPPERS = 4  # such as an init, an entry script and `uv run`
_LONGEST_TEXT = 500
_EVENTS = {FINISHED: Event.FINISHED, STOPPED: Event.STOPPED, INTERRUPTED: Event.STOPPED}


class Notifier:
    """Tells the owner of one launch what becomes of it, if the settings have a command for that.

    `follow` names the open run, `restarted` reports each restart, and `end` comes once, last. None
    of them waits or raises: each writes a line to the process of `caller.py`, which is launched
    for the first, and again if it has died. Only this process's exit waits a little, in `linger`.
    """

    def __init__(self, launch: Launch, say: Callable[[str], None]) -> None:
        self._launch, self._say = launch, say
        self._settings = Settings.of(launch.given({}))
        self._folder: RunFolder | None = None
        self._words: list[str] = []
        self._caller: subprocess.Popen[bytes] | None = None
        self._listening: threading.Thread | None = None
        self._pid = os.getpid()
        self._restarts = 0
        self._ended_at: float | None = None
        self._has_named = False
        if not self._settings.notify and (variable := variable_for_notify(launch.tree)):
            say(
                "going on without --notify, whose command is not stored as it may hold a secret; "
                f"give it again, or set {variable}"
            )
        self._take_command()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        """Report an error that ends the launch before it could tell how it has ended."""
        if isinstance(error, OnwardError):
            self.end(error.exit_code, str(error))
        elif error:
            self.end(FAILED, describe(error))

    def follow(self, folder: RunFolder) -> None:
        """Report on this run from now on, with the settings that it has by now."""
        if folder is not self._folder or folder.settings != self._settings:
            self._folder, self._settings = folder, folder.settings
            self._take_command()
            self._send()

    def restarted(self, cause: str, step: int | None) -> None:
        """Report a restart. `step` is where the attempt has failed, if it was training."""
        self._restarts += 1
        where = "" if step is None else f" at step {step}"
        self._send(event=Event.RESTART, text=f"restart{where}: {cause}", cause=cause, step=step)

    def end(self, exit_code: int, summary: str, stopped_for: str | None = None) -> None:
        """Report how the launch has ended. Only the first call counts."""
        if self._ended_at is None:
            self._ended_at, self._say = time.monotonic(), announce
            event = _EVENTS.get(exit_code, Event.FAILED)
            cause = stopped_for if event == Event.STOPPED else None
            if event == Event.FAILED:
                cause = summary.removeprefix("failed: ")
                summary = f"failed: {cause}"
            self._send(event=event, text=summary, cause=cause, exit_code=exit_code)
            if self._caller and self._caller.stdin:
                self._caller.stdin.close()

    def linger(self) -> None:
        """Give the last call a moment. It is for a process that is about to exit."""
        if self._ended_at is None or not self._listening or os.getpid() != self._pid:
            return
        with contextlib.suppress(ValueError):  # The exit code is settled, whatever signal comes.
            for number in IGNORED - {signal.SIGINT}:
                signal.signal(number, signal.SIG_IGN)
        patience = _PATIENCE if exit_ends_all() else _GLANCE
        with contextlib.suppress(KeyboardInterrupt):
            self._listening.join(max(self._ended_at + patience - time.monotonic(), 0))
        if self._listening.is_alive():
            self._name("has not ended yet, and is not waited for")

    def _take_command(self) -> None:
        # A script's keyword holds until it gives another, also while its next run is being opened.
        if command := self._settings.notify:
            self._words = shlex.split(command)
            program = self._words[0]
            path = os.path.join(self._launch.command.cwd, program) if os.sep in program else program
            if not shutil.which(path):
                self._name("cannot be run (no such program)")

    def _send(self, **facts: Any) -> None:
        if not self._words:
            return
        for name in facts.keys() & {"text", "cause"}:
            facts[name] = facts[name] and self._blanked(facts[name])
        if folder := self._folder:
            record, run = folder.record, str(folder.paths.root)
            facts = {"run": run, "step": record.step, "saved_step": record.saved_step} | facts
        message = Message(
            self._words,
            self._launch.command.cwd,
            socket.gethostname(),
            mirror=self._settings.mirror,
            time=round(time.time(), 3),
            restarts=self._restarts,
            **facts,
        )
        try:
            if not self._caller or self._caller.poll() is not None:
                self._launch_caller()
            assert self._caller and self._caller.stdin
            os.write(self._caller.stdin.fileno(), json.dumps(asdict(message)).encode() + b"\n")
        except (OSError, RuntimeError) as error:  # There may be no room for a process or a thread.
            self._name(f"cannot be run ({error})")

    def _launch_caller(self) -> None:
        before = signal.pthread_sigmask(signal.SIG_BLOCK, IGNORED)  # until it ignores them
        try:
            self._caller = subprocess.Popen(
                [sys.executable, "-P", "-m", "onward.notify.caller"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,  # Whoever reads ours must not wait for it either.
                bufsize=0,
                start_new_session=True,
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)
        assert self._caller.stdin
        os.set_blocking(self._caller.stdin.fileno(), False)
        if not self._listening:
            atexit.register(self.linger)
        self._listening = threading.Thread(
            target=self._listen, args=[self._caller], name="onward-notify", daemon=True
        )
        self._listening.start()

    def _listen(self, caller: subprocess.Popen[bytes]) -> None:
        assert caller.stdout
        with caller.stdout:
            for line in caller.stdout:
                self._name(line.decode(errors="replace").strip())
        caller.wait()

    def _name(self, trouble: str) -> None:
        """Tell the user of the first trouble with the command."""
        if not self._has_named:
            self._has_named = True
            self._say(
                self._blanked(f"--notify: {self._words[0]} {trouble}") + "; the run is unharmed"
            )

    def _blanked(self, text: str) -> str:
        return Blanker(notify=self._words).text(text)[:_LONGEST_TEXT]


def exit_ends_all() -> bool:
    """Tell whether this process's children may end with it, as in a container or a batch job."""
    if 1 in (os.getpid(), os.getppid()) or any(name in os.environ for name in _JOB_VARIABLES):
        return True
    with contextlib.suppress(psutil.Error):
        # Close below process 1, this is what a container is for, and no guest in it.
        near = [parent.pid for parent in psutil.Process().parents()[:_WRAPPERS]]
        return 1 in near and any(map(os.path.exists, _CONTAINER_FILES))
    return False
