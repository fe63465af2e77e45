"""Starts the process that imports torch in the supervisor's stead, for the rendezvous."""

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
for name in ("SIGHUP", "SIGINT", "SIGTERM", "SIGUSR1"):
    signal.signal(getattr(signal, name), signal.SIG_IGN)
import onward.tensors.distributed.rendezvous as agent
agent.main()
"""
_LAST_WORDS = 2000  # bytes
_MOST_OUTPUT = 1 << 20


class Agent:
    def __init__(
        self, reaper: OrphanReaper, host: str, port: int, listener: socket.socket | None
    ) -> None:
        """With a `listener`, which this takes over, the agent hosts each round's store."""
        self.host, self.port = host, port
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
                pass_fds=[end.fileno() for end in (theirs, self._listener) if end],
                start_new_session=True,
            )
        self._reaper.guard(self._process.pid)

    def open_round(self) -> Connection:
        """This ends the round before. The new one lasts until its connection is closed."""
        if (code := self._process.poll()) is not None:
            if code > 0:
                raise self.trouble()
            self._end()
            self._launch()
        elif os.fstat(self._output).st_size > _MOST_OUTPUT:
            os.ftruncate(self._output, os.lseek(self._output, 0, os.SEEK_SET))
        ours, theirs = Pipe()
        ours.send((self.host, self.port, self._listener and self._listener.fileno()))
        with theirs, contextlib.suppress(OSError):  # If it has died, the round ends at once.
            send_handle(self._control, theirs.fileno(), self._process.pid)
        return ours

    def trouble(self) -> OnwardError:
        """For an agent that cannot do its work: its last words."""
        start = max(os.fstat(self._output).st_size - _LAST_WORDS, 0)
        output = os.pread(self._output, _LAST_WORDS, start).decode(errors="replace").strip()
        return OnwardError(f"Cannot run PyTorch's rendezvous in {sys.executable}:\n{output}")

    def _end(self) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self._reaper.release(self._process.pid)
        self._control.close()

    def close(self) -> None:
        self._end()
        os.close(self._output)
        if self._listener:
            self._listener.close()
