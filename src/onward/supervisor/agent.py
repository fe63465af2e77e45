"""Starts the process that hosts the workers' `TCPStore`, as the supervisor never imports torch."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
from multiprocessing.connection import Connection, Pipe
from multiprocessing.reduction import send_handle

from onward.errors import OnwardError
from onward.protocol.status import shared_file
from onward.supervisor.reaper import OrphanReaper

# A scheduler signals every process of a job, and the agent is needed until the last save is made.
_BOOT = """
import signal
for name in ("SIGHUP", "SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2"):
    signal.signal(getattr(signal, name), signal.SIG_IGN)
import onward.tensors.distributed.rendezvous as agent
agent.main()
"""
_PATIENCE = 5  # seconds to wait for its end once it is killed
_ERROR_TAIL = 2000  # bytes of its output to show
_MOST_OUTPUT = 1 << 20


class RendezvousAgent:
    """The supervisor's handle on the process of `tensors/distributed/rendezvous.py`."""

    def __init__(self, reaper: OrphanReaper, listener: socket.socket) -> None:
        """Launch the agent. It takes over `listener`, and hosts each round's store there."""
        self._reaper, self._listener = reaper, listener
        self._output = shared_file()  # Torch logs every refused connection, with a stack.
        self._launch()

    def _launch(self) -> None:
        self._control, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _BOOT, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=self._output,
                pass_fds=[theirs.fileno(), self._listener.fileno()],
                start_new_session=True,
            )
        self._reaper.guard(self._process.pid)

    def open_round(self) -> Connection:
        """End the round before and begin a new one, which lasts until its connection is closed."""
        if (code := self._process.poll()) is not None:
            if code > 0:
                raise self.trouble()
            self._end()
            self._launch()
        elif os.fstat(self._output).st_size > _MOST_OUTPUT:
            os.ftruncate(self._output, os.lseek(self._output, 0, os.SEEK_SET))
        ours, theirs = Pipe()
        ours.send((*self._listener.getsockname(), self._listener.fileno()))
        with theirs, contextlib.suppress(OSError):  # If it has died, the round ends at once.
            send_handle(self._control, theirs.fileno(), self._process.pid)
        return ours

    def trouble(self) -> OnwardError:
        """Return the error for an agent that cannot do its work, with the end of its output."""
        start = max(os.fstat(self._output).st_size - _ERROR_TAIL, 0)
        output = os.pread(self._output, _ERROR_TAIL, start).decode(errors="replace").strip()
        return OnwardError(f"Cannot run PyTorch's rendezvous in {sys.executable}:\n{output}")

    def _end(self) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_PATIENCE)
        self._reaper.release(self._process.pid)
        self._control.close()

    def close(self) -> None:
        self._end()
        os.close(self._output)
        self._listener.close()
