"""Templates: processes that wait at some point of the script, and fork an attempt when asked.

The *early* template is the launched process itself, which stays behind in `onward.start`. A *late*
one is a copy that an attempt leaves behind on its way to the loop. The attempt goes on as the same
process, so a run that nothing disturbs never depends on that copy.
"""

import contextlib
import ctypes
import fcntl
import gc
import os
import random
import selectors
import signal
import stat
import sys
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe
from multiprocessing.reduction import recv_handle, send_handle
from typing import NoReturn

import psutil
import torch

from onward.errors import flush_output
from onward.importing import import_quickly
from onward.protocol.messages import RETIRE_SIGNAL, Greeting
from onward.runs.source_watch import IMPORTS
from onward.store.free_memory import SHORTEST_PAUSE, available_memory, pause_for
from onward.tensors.pages import Mapping
from onward.worker.fork_obstacles import (
    Holdings,
    has_child,
    has_library_threads,
    is_semaphore,
    obstacle_by_trial,
    obstacle_to_any_fork,
    open_files,
)
from onward.worker.frameworks import Framework
from onward.worker.working_set import fault_in_like

# Building an optimizer or a loader imports these, which takes longer than all else in a restart.
_PRELOADED = (
    "torch.profiler",
    "multiprocessing.popen_fork",
    "multiprocessing.queues",
    "multiprocessing.synchronize",
    "multiprocessing.resource_sharer",
)
_SET_CHILD_SUBREAPER = 36  # of `prctl`
_SEMAPHORE_SIZE = 32  # bytes
_PAUSES_OF_SPARE = (0.1, 10.0)  # seconds before it looks at the pages of the running attempt
_ROOM_FOR_SPARE = 4  # times the template's size, in free memory
# What a retired template becomes: it gives back its memory, and still reports its fork's end.
_WAITER = """\
import os, sys
from multiprocessing.connection import Connection
pid, descriptor = map(int, sys.argv[1:])
code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
try: Connection(descriptor).send(code)
except OSError: pass
"""


class Inheritance:
    """What each fork must find as the template had it, and would not by itself.

    Forks share the offsets of open files, and semaphores, which a killed one may have held.

    `torch.set_num_threads` makes a pool that a fork must renew by another such call: the exit would
    wait for its lost threads, and those of a GPU's backward pass would race to renew it. Otherwise
    that call is avoided, as it changes how MKL divides its work.
    """

    may_have_pool = False
    # The mappings that a child of the early template has too. It lives on, and goes on using them.
    left_alone: frozenset[Mapping] = frozenset()

    def __init__(self, shared: frozenset[Mapping]) -> None:
        self._offsets = _read_offsets()
        semaphores = filter(is_semaphore, shared - self.left_alone)
        self._locks = {s.start: ctypes.string_at(s.start, _SEMAPHORE_SIZE) for s in semaphores}
        self._on_sigterm = signal.getsignal(signal.SIGTERM)  # A fork is rid of Onward's.
        self._draws = random.getstate()  # Python seeds it anew in a fork.
        self._threads = torch.get_num_threads()  # LLVM's and Intel's OpenMP forget it there.

    def put_back(self) -> None:
        for number, offset in self._offsets.items():
            with contextlib.suppress(OSError):  # The template has closed one of Onward's own.
                os.lseek(number, offset, os.SEEK_SET)
        for address, value in self._locks.items():
            ctypes.memmove(address, value, _SEMAPHORE_SIZE)
        if self._on_sigterm is not None:
            signal.signal(signal.SIGTERM, self._on_sigterm)
        random.setstate(self._draws)
        if self.may_have_pool or self._threads == 1 or self._threads != torch.get_num_threads():
            torch.set_num_threads(self._threads)


def _read_offsets() -> dict[int, int]:
    offsets = {}
    for number, _ in open_files():
        with contextlib.suppress(OSError):
            is_read = fcntl.fcntl(number, fcntl.F_GETFL) & os.O_ACCMODE != os.O_WRONLY
            if number > 2 and is_read and stat.S_ISREG(os.fstat(number).st_mode):
                offsets[number] = os.lseek(number, 0, os.SEEK_CUR)
    return offsets


def prepare_early_template(framework: Framework) -> str | None:
    """Import what every attempt would, and say why this process cannot be forked, if so."""
    if sys.platform != "linux":
        return "forking is only safe on Linux"
    for name in _PRELOADED:
        import_quickly(name)
    with torch.profiler.record_function(__name__):  # Its first use has imports of its own.
        pass
    with contextlib.suppress(ImportError):  # The attempt will be the one to say so.
        import_quickly(framework.slow_import)
    obstacle = obstacle_to_any_fork() or obstacle_by_trial()
    return obstacle and f"the script {obstacle} {framework.early}"


def become_early_template(supervisor: Connection) -> None:
    """Fork whenever the supervisor asks. This returns only in a fork, connected as an attempt."""
    flush_output()
    IMPORTS.files()  # A fork would copy a page for each module that it looks at.
    gc.freeze()  # Or each fork's first collection would copy every page that holds an object.
    Inheritance.may_have_pool = has_library_threads([str(os.getpid())])
    shared = Holdings.now().mappings
    Inheritance.left_alone = shared if has_child() else frozenset()
    inheritance, handler = Inheritance(shared), signal.getsignal(signal.SIGCHLD)
    # Late templates become its children, and so stay among the supervisor's descendants.
    ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    with contextlib.suppress(EOFError, OSError):
        while True:
            signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # Orphans leave no zombies.
            descriptor = recv_handle(supervisor)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            if not (pid := os.fork()):
                signal.signal(signal.SIGCHLD, handler or signal.SIG_DFL)
                return _become_attempt(supervisor, descriptor, inheritance)
            os.close(descriptor)
            supervisor.send(_wait(pid))
    os._exit(0)


def leave_late_template(
    supervisor: Connection, own: Connection, inheritance: Inheritance, let_go: Callable[[], None]
) -> bool:
    """Leave a copy of this process behind as a template. Returns True in each of its forks.

    The copy talks to the supervisor over `own`, and first calls `let_go` to free what it has no
    use for. It is no child of this process, so the script does not see it. It joins the early
    template's process group, so as to outlive the attempt and to end with the program.
    """
    flush_output()
    # It takes none: the script's handlers are for the attempt.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        if pid := os.fork():
            with contextlib.suppress(ChildProcessError):
                os.waitpid(pid, 0)
            return False
        try:
            os.setpgid(0, os.getsid(0))
            if os.fork():
                os._exit(0)
            _take_over(supervisor, os.dup(own.fileno()))
            own.close()
            let_go()
            supervisor.send(Greeting(os.getpid()))
            _become_attempt(supervisor, _fork_late_attempts(supervisor), inheritance)
        except BaseException:
            os._exit(1)  # It must never go on with the script.
        return True
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _take_over(supervisor: Connection, descriptor: int) -> None:
    """Put another socket behind a connection, for all who hold that object."""
    os.dup2(descriptor, supervisor.fileno(), inheritable=False)
    os.close(descriptor)


def _become_attempt(supervisor: Connection, descriptor: int, inheritance: Inheritance) -> None:
    _take_over(supervisor, descriptor)
    inheritance.put_back()


def _wait(pid: int) -> int:
    """Return a child's exit code once it has ended. Any other that ends meanwhile is reaped."""
    while (ended := os.wait())[0] != pid:
        pass
    return os.waitstatus_to_exitcode(ended[1])


class _Spare:
    """A fork that is made ahead of need, as forking takes a while for a large process."""

    def __init__(self) -> None:
        templates, own = Pipe()
        self.pid = os.fork()  # 0 in the spare itself
        self._connection, other = (templates, own) if self.pid else (own, templates)
        other.close()

    def wait(self, running: int) -> int:
        """In the spare: return the socket of its attempt. Raises `EOFError` if it is not needed."""
        with self._connection, selectors.PollSelector() as asked:
            asked.register(self._connection, selectors.EVENT_READ)
            for pause in _PAUSES_OF_SPARE:
                if not asked.select(pause):
                    any(asked.select(0) for _ in fault_in_like(running))
            return recv_handle(self._connection)

    def start(self, descriptor: int) -> bool:
        """Make it an attempt, unless it has died."""
        try:
            send_handle(self._connection, descriptor, self.pid)
        except OSError:
            self.close()
            return False
        self._connection.close()
        return True

    def close(self) -> None:
        self._connection.close()
        os.kill(self.pid, signal.SIGKILL)
        os.waitpid(self.pid, 0)


def _fork_late_attempts(supervisor: Connection) -> int:
    """Fork whenever the supervisor asks. This returns only in a fork, with its attempt's socket."""
    spare: _Spare | None = None
    while True:
        descriptor = recv_handle(supervisor)
        if not (pid := spare.pid if spare and spare.start(descriptor) else os.fork()):
            return descriptor
        os.close(descriptor)
        spare, pause = None, SHORTEST_PAUSE
        while not os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            heard = signal.sigtimedwait({signal.SIGCHLD, RETIRE_SIGNAL}, pause)
            if heard and heard.si_signo == RETIRE_SIGNAL:
                _retire(pid, supervisor.fileno())
            # A spare would hide from the supervisor how much memory this template holds.
            free = available_memory()
            has_room = free > _ROOM_FOR_SPARE * psutil.Process().memory_info().rss
            pause = SHORTEST_PAUSE if heard else pause_for(free)
            if spare and not has_room:
                spare.close()
                spare = None
            elif has_room and not (spare or heard) and not (spare := _Spare()).pid:
                return spare.wait(pid)
        supervisor.send(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))


def _retire(pid: int, descriptor: int) -> NoReturn:
    os.set_inheritable(descriptor, True)
    os.execv(sys.executable, [sys.executable, "-I", "-S", "-c", _WAITER, str(pid), str(descriptor)])
