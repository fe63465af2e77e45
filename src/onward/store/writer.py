"""Hashes and writes the state files of checkpoints, in a process that may die without harm."""

import contextlib
import ctypes
import errno
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection, Pipe
from pathlib import Path

import xxhash

from onward.format import FileEntry
from onward.runs import durable
from onward.store.slots import MappedFile, map_file

_BOOT = "import onward.store.writer as writer; writer.main()"
_SET_PARENT_DEATH_SIGNAL = 1  # of `prctl`
_CHUNK = 4 << 20
_TRIES = 3  # writers for one file
# A write is given up after so many seconds, and one more for each MiB.
_PATIENCE = 600.0


def write_file(path: Path, content: memoryview, in_place: bool = False) -> dict[str, object]:
    """Put one state file on disk, and return its entry for the manifest.

    With `in_place`, `content` maps that very file, which is only hashed and synced.
    """
    digest = xxhash.xxh3_64()

    def chunks() -> Iterator[memoryview]:
        # Hashing each chunk just before it is written reads the memory only once.
        for start in range(0, len(content), _CHUNK):
            chunk = content[start : start + _CHUNK]
            digest.update(chunk)
            yield chunk

    if in_place:
        digest.update(content)
        durable.sync(path)
    else:
        durable.write_new(path, chunks())
    return {FileEntry.SIZE: len(content), FileEntry.CHECKSUM: digest.hexdigest()}


class WriterProcess:
    """Has a child of the supervisor call `write_file` for the snapshots in its slots.

    Whatever strikes the process that writes, such as the kernel when the page cache has filled a
    container's memory, then leaves the snapshots whole. The writer is launched for the first file
    and again after each death, and the file that it died in is written anew. It commits nothing,
    and it ends with the thread that has launched it, so only one thread may call `write`.
    """

    def __init__(self, say: Callable[[str], None]) -> None:
        self._say = say
        self._process: subprocess.Popen[bytes] | None = None
        self._connection: Connection | None = None

    def write(self, path: Path, content: memoryview) -> dict[str, object]:
        """Do as `write_file` does. If no writer gets through, this process does it itself."""
        if isinstance(source := content.obj, MappedFile):
            for _ in range(_TRIES):
                if not (self._is_alive() or self._launch()):
                    break
                if entry := self._ask(source.path, path, _PATIENCE + len(content) / (1 << 20)):
                    return entry
                self._say(f"the checkpoint writer {self._end()}; writing {path.name} again")
        return write_file(path, content)

    def _is_alive(self) -> bool:
        return self._process is not None and self._process.poll() is None

    def _launch(self) -> bool:
        self.close()
        try:
            self._connection, theirs = Pipe()
            with theirs:
                self._process = subprocess.Popen(
                    [sys.executable, "-P", "-c", _BOOT, str(theirs.fileno())],
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    pass_fds=[theirs.fileno()],
                    start_new_session=True,
                )
        except OSError:
            return False
        return True

    def _ask(self, source: Path, target: Path, patience: float) -> dict[str, object] | None:
        """Have one file written, and return its entry, or None if the writer has died."""
        assert self._process and self._connection
        deadline = time.monotonic() + patience
        try:
            self._connection.send((source, target.absolute()))
            while not (has_answered := self._connection.poll(1)) and time.monotonic() < deadline:
                self._process.send_signal(signal.SIGCONT)  # in case someone has stopped it
            answer: dict[str, object] | OSError = (
                self._connection.recv()
                if has_answered
                else OSError(errno.ETIMEDOUT, "the disk does not answer")
            )
        except (EOFError, OSError):
            return None
        if not has_answered:
            self.close()
        if isinstance(answer, OSError):
            raise answer
        return answer

    def _end(self) -> str:
        """Make sure of the writer's end, and say what it was."""
        process = self._process
        self.close()
        code = process.returncode if process else None
        with contextlib.suppress(ValueError):
            return f"was killed by {signal.Signals(-(code or 0)).name}"
        return "has ended"

    def close(self) -> None:
        """Kill the writer. One that is stuck in a file system is not waited for."""
        if self._process:
            self._process.kill()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(1)
        if self._connection:
            self._connection.close()
        self._process = self._connection = None


def main() -> None:
    """Write each file that the supervisor asks for. This is the entry point of the writer."""
    ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL, 0, 0, 0)
    # A scheduler signals every process of a job, just when a save matters most.
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - {signal.SIGXFSZ})
    supervisor = Connection(int(sys.argv[1]))
    with contextlib.suppress(EOFError):
        while True:
            source, target = supervisor.recv()
            try:
                supervisor.send(write_file(target, map_file(source)))
            except OSError as error:
                supervisor.send(error)
