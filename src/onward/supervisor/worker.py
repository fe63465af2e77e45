"""Launches, talks to and kills the processes of one rank."""

import contextlib
import ctypes
import fcntl
import os
import queue
import signal
import subprocess
import threading
import time
from collections.abc import Mapping
from multiprocessing.connection import Connection, Pipe
from multiprocessing.reduction import recv_handle
from typing import NamedTuple

import psutil

from onward.errors import UsageError
from onward.protocol.messages import (
    VARIABLE,
    CleanUp,
    Crash,
    ForkOffer,
    Join,
    LateTemplate,
    ResumePoint,
    RunEnded,
    RunInfo,
    StartRequest,
)
from onward.protocol.status import WorkerStatus, shared_file
from onward.protocol.store_api import Began, OneWayRequest, Store, StoreRequest, dispatch
from onward.runs.paths import SCRATCH_VARIABLE
from onward.supervisor.channel import Channel
from onward.supervisor.output import Relay
from onward.supervisor.reaper import DeadMansSwitch, OrphanReaper
from onward.supervisor.task import Program
from onward.supervisor.template import Template

_PATIENCE = 30  # seconds, for a program that is killed between attempts
_POLL = 0.002  # seconds between looks at processes that are dying
_LAST_CHANCE = 1  # seconds, for one that has been waited for already


class Exit(NamedTuple):
    """The end of a worker's program, or of the fork that ran its attempt."""

    code: int  # negative for a signal


# A worker and its message: a `ConfigRequest`, `ForkOffer`, `StartRequest`, `Join`, `Began` or
# `Exit`. None only wakes the reader.
Events = queue.SimpleQueue[tuple["Worker", object] | None]


class Worker:
    """One rank as the supervisor sees it: its processes, connections and status page.

    A script that can fork stays behind in `onward.start` as the early template, and each attempt is
    a child of that, or of a late `Template` that an attempt has left. Any other program is itself
    the attempt. A worker is in one of four states:

    - Idle: no process. `launch` starts the program.
    - Launched: the program runs, with a control channel. A script sends its `StartRequest` there,
      and `open_attempt` then hands it a second channel. Other programs stay in this state.
    - Joined: the attempt's process has sent `Join`, so `pid` is set. A thread serves its calls
      of the store.
    - Warm: `end_attempt` has killed the fork, and the template waits for the next `open_attempt`.
      Without a template, `end_attempt` leads to idle, as `end_program` always does.

    A script with a library's trainer *starts late*: each fork sends its own `StartRequest`, if
    it comes to a trainer. One that has not is ended with its template, like any other program.

    No call waits without a bound. A process that is stuck in a driver outlives SIGKILL, and is left
    behind; it will never run code of its own again.

    `status` and `crash` stay readable after an attempt, for its diagnosis, until the next begins.
    """

    def __init__(self, rank: int, events: Events, relay: Relay, reaper: OrphanReaper) -> None:
        self.rank, self.relay = rank, relay
        self._events, self._reaper = events, reaper
        self._status_file = shared_file(ctypes.sizeof(WorkerStatus))
        self._stack_file = shared_file()
        fcntl.fcntl(self._stack_file, fcntl.F_SETFL, os.O_APPEND)
        self.status = WorkerStatus.open(self._status_file)
        self._process: subprocess.Popen[bytes] | None = None
        self._control: Channel | None = None  # the launched program's
        self._channel: Channel | None = None  # the current attempt's
        self._fork_ended = threading.Event()
        self._exit_code = 0  # of the last fork
        self._templates: list[Template] = []  # late ones; all but the last are retired
        self.obstacle: str | None = None  # why there is no later template
        self._program_switch, self._fork_switch = DeadMansSwitch(), DeadMansSwitch()
        self.can_fork = self.starts_late = self.may_fit = self._uses_onward = False
        self.was_forked = False  # whether this attempt has been spared a launch
        self._forget_attempt()

    def _forget_attempt(self) -> None:
        self.pid: int | None = None  # of the process that has joined
        self.joined_at = 0.0
        self.crash: Crash | None = None
        self.run_state: str | None = None  # as in `RunEnded`
        self._has_clean_up = False  # as in `CleanUp`
        self._asks_in_attempt = False  # whether its `StartRequest` came over the attempt's socket
        self.status.clear()
        self.clear_stacks()

    @property
    def is_warm(self) -> bool:
        """Whether a template is alive that can fork the next attempt."""
        has_template = self.can_fork and self.has_started
        return has_template and self._process is not None and self._process.poll() is None

    @property
    def has_started(self) -> bool:
        """Whether the attempt has come to `onward.start`, or is a fork that is about to."""
        return self.pid is not None or (self.can_fork and not self.starts_late)

    @property
    def began(self) -> bool:
        """Whether this attempt has loaded its state and come to its training."""
        return bool(self.status.began and not self.status.is_passing)

    @property
    def will_join(self) -> bool:
        """Whether this is a script that uses Onward, as against a program that does not."""
        return self.pid is not None or self._uses_onward

    def launch(self, program: Program, environment: Mapping[str, str]) -> None:
        """Start the program anew, in place of any that runs."""
        self.end_program()
        self._forget_attempt()
        self._uses_onward, self.starts_late, self.was_forked = program.uses_onward, False, False
        self.may_fit = program.may_fit
        ours, theirs = Pipe()
        descriptors = (theirs.fileno(), self._status_file, self._stack_file)
        switches = (self._program_switch.descriptor, self._fork_switch.descriptor)
        variables = {"PYTHONUNBUFFERED": "1", **os.environ, **environment, **program.environment}
        variables[SCRATCH_VARIABLE] = self._reaper.scratch
        try:
            # In a session of its own it gets no signal from the terminal, but may still read it.
            self._process = process = subprocess.Popen(
                program.words,
                cwd=program.cwd,
                env={**variables, VARIABLE: ",".join(map(str, descriptors))},
                stdin=subprocess.DEVNULL if self.rank else None,
                stdout=self.relay.stdout,
                stderr=self.relay.stderr,
                pass_fds=descriptors + switches,
                start_new_session=True,
            )
        except OSError as error:
            raise UsageError(
                f"Cannot launch {program.words[0]} in {program.cwd}: {error.strerror}."
            ) from None
        finally:
            theirs.close()
        self._program_switch.aim_at(process.pid)
        self._reaper.guard(process.pid)
        self._control = Channel(ours, self._on_control)
        self._waiter = threading.Thread(target=self._wait_for, args=(process,), daemon=True)
        self._waiter.start()

    def _wait_for(self, process: subprocess.Popen[bytes]) -> None:
        code = process.wait()
        if process is self._process:  # and not one that was left behind
            self._events.put((self, Exit(code)))
            self._fork_ended.set()

    def _on_control(self, message: object) -> None:
        """Take a message of the launched program. A number is the exit code of its fork."""
        if isinstance(message, Crash):
            self.crash = message
        elif isinstance(message, int):
            self._on_fork_ended(message)
        else:
            self._events.put((self, message))

    def _on_fork_ended(self, code: int) -> None:
        self._exit_code = code
        self._events.put((self, Exit(code)))
        self._fork_ended.set()

    def answer_control(self, answer: object) -> None:
        """Answer a `ConfigRequest`."""
        assert self._control
        self._control.send(answer)

    def accept_offer(self, offer: ForkOffer, store: Store) -> None:
        """Answer a `ForkOffer` with the first attempt."""
        self.can_fork, self.starts_late = offer.cold is None, offer.starts_late
        self.may_fit |= offer.starts_late
        self.open_attempt(store)

    def answer_start(self, run_info: RunInfo, store: Store) -> None:
        """Answer a `StartRequest`. Unless that came from an attempt, a `ForkOffer` follows."""
        if self._asks_in_attempt:
            assert self._channel
            self._asks_in_attempt, self._store = False, store
            self.status.clear()
            self.status.is_passing = run_info.finished is not None
            self._channel.send(run_info)
        else:
            self.answer_control(run_info)

    def restart(self, store: Store) -> None:
        """Fork the next attempt."""
        self.was_forked = True
        self.open_attempt(store)

    def open_attempt(self, store: Store) -> None:
        """Hand the socket of a new attempt to the latest template, or to a script that has none."""
        assert self._control
        if self._channel:  # A shell script has run a second Python script.
            self._channel.close()
        self._forget_attempt()
        self._fork_ended.clear()
        ours, theirs = Pipe()
        self._store = store
        self._channel = Channel(ours, lambda message: self._on_attempt(message, ours))
        if template := self.template:
            template.fork(theirs)
        else:
            self.obstacle = None
            self._control.hand_over(theirs)

    @property
    def template(self) -> Template | None:
        """The late template that the next attempt can be forked from."""
        return next((each for each in self._templates[-1:] if each.is_usable), None)

    def _take_template(self, offer: LateTemplate, connection: Connection) -> None:
        self.obstacle = offer.obstacle
        if not offer.obstacle:
            own = Connection(recv_handle(connection))
            self.retire_template()
            self._templates.append(Template(own, self._on_fork_ended))

    def retire_template(self, why: str | None = None) -> None:
        """Free the late template, so that the next attempt is forked from the early one."""
        if template := self.template:
            template.retire()
            self.obstacle = why or self.obstacle

    def is_set_up_intact(self, is_alone: bool) -> bool:
        """Tell whether the attempt has ended without running code that may undo its set-up.

        Such code, which may remove a temporary folder, lies after the loop, in exit handlers, and
        in a `with` or `finally` around the loop. Ranks run the last when they lose one another.
        A script that has come to no loop may train in its own way, from a checkpoint that its
        set-up has to read again.
        """
        status = self.status
        if not (self.template and status.loop_at) or (status.began and not status.in_loop):
            return False
        if self._has_clean_up and (self.crash or not is_alone):
            return False
        return bool(self.crash) or self._exit_code < 0

    def _on_attempt(self, message: object, connection: Connection) -> None:
        """Take a message of the attempt. This runs on the channel's thread, so it may block."""
        if isinstance(message, Crash):
            self.crash = message
        elif isinstance(message, Join):
            self.pid, self.joined_at = message.pid, time.monotonic()
            self._events.put((self, message))
        elif isinstance(message, LateTemplate):
            self._take_template(message, connection)
        elif isinstance(message, CleanUp):
            self._has_clean_up = True
        elif isinstance(message, RunEnded):
            self.run_state = message.state
        elif isinstance(message, StartRequest):
            self._asks_in_attempt = True
            self._events.put((self, message))
        elif isinstance(message, StoreRequest):
            answer: object
            try:
                answer = dispatch(message, self._store)
            except Exception as error:
                answer = error
            if isinstance(message, Began):
                self._events.put((self, message))
            if not isinstance(message, OneWayRequest):
                with contextlib.suppress(OSError):
                    connection.send(answer)

    def answer_join(self, resume_point: ResumePoint) -> None:
        """Tell the attempt's process what to go on from."""
        assert self._channel and self.pid
        if self.can_fork:
            self._fork_switch.aim_at(self.pid)
            self._reaper.guard(self.pid)
        self._channel.send(resume_point)

    def processes(self) -> list[psutil.Process]:
        """Return the attempt's main process, then all that it has started."""
        with contextlib.suppress(psutil.Error):
            if pid := self.pid or (self._process and self._process.pid):
                main = psutil.Process(pid)
                return [main, *main.children(recursive=True)]
        return []

    def signal(self, number: int) -> None:
        """Send a signal to the process groups of the program and of its fork."""
        for group in (self._process and self._process.pid, self.can_fork and self.pid):
            if group:
                _signal_group(group, number)

    def stacks(self) -> str:
        """Return what `faulthandler` has written: on a fatal signal, or when asked."""
        size = os.fstat(self._stack_file).st_size
        return os.pread(self._stack_file, size, 0).decode(errors="replace")

    def clear_stacks(self) -> None:
        os.ftruncate(self._stack_file, 0)

    def kill_attempt(self) -> None:
        """Send SIGKILL to the fork and its children, or else to the program, without waiting."""
        if not self.is_warm:
            self.signal(signal.SIGKILL)
        elif self.pid and self._channel:
            if not self._fork_ended.is_set():  # It may not have a group of its own yet.
                with contextlib.suppress(ProcessLookupError):
                    os.kill(self.pid, signal.SIGKILL)
            _signal_group(self.pid, signal.SIGKILL)

    def wait_for_death(self, timeout: float) -> bool:
        """Wait for what `kill_attempt` has killed, and return whether it is gone.

        Loader workers count too: a GPU's memory is freed only once the last of them has ended.
        """
        deadline = time.monotonic() + timeout
        if not self._wait_for_main_process(timeout):
            return False
        group = self.pid if self.can_fork else self._process and self._process.pid
        while group and _has_live_process(group):
            if time.monotonic() > deadline:
                return False
            time.sleep(_POLL)
        return True

    def _wait_for_main_process(self, timeout: float) -> bool:
        if not self._process:
            return True
        if not self.is_warm:
            self._waiter.join(timeout)
            return not self._waiter.is_alive()
        if not self._channel:
            return True
        self._channel.hang_up()  # A fork that has not joined yet ends at that.
        return self._fork_ended.wait(timeout)

    def end_attempt(self) -> None:
        """Take in all that a killed attempt has sent. If it is not gone, give up its program."""
        is_gone = self.wait_for_death(0)
        if not (is_gone and self.is_warm):
            self.end_program(_PATIENCE if is_gone else _LAST_CHANCE)
        elif self._channel:
            self._close_channel()
            self._close_templates(keep=self.template)
            self._reaper.release(self.pid or 0)
        self.relay.flush()

    def end_program(self, patience: float = _PATIENCE) -> None:
        """Kill the program and its fork, and wait so many seconds for their end."""
        if self._process and self._control:
            self.signal(signal.SIGKILL)
            self._waiter.join(patience)
            self._control.close()
            self._reaper.release(self._process.pid)
            self._reaper.release(self.pid or 0)
        self._close_channel()
        self._close_templates(keep=None)
        self._process, self._control, self.can_fork = None, None, False

    def _close_templates(self, keep: Template | None) -> None:
        for template in self._templates:
            if template is not keep:
                template.close()
        self._templates = [keep] if keep else []

    def _close_channel(self) -> None:
        if self._channel:
            self._channel.close()
            self._channel = None

    def close(self) -> None:
        self.end_program()
        self._program_switch.close()
        self._fork_switch.close()
        os.close(self._status_file)
        os.close(self._stack_file)


def _has_live_process(group: int) -> bool:
    """Tell whether a process of this group may still hold a file, as a zombie does not."""
    try:
        os.killpg(group, 0)
    except (ProcessLookupError, PermissionError):
        return False
    for pid in psutil.pids():
        with contextlib.suppress(OSError, psutil.Error):
            if os.getpgid(pid) == group:
                process = psutil.Process(pid)
                if process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1:
                    return True
    return False


def _signal_group(group: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(group, number)
