"""Ends the workers if the supervisor dies, even by SIGKILL, and clears up after killed ones."""

import contextlib
import fcntl
import os
import signal
import subprocess
import tempfile
import threading
import time

import psutil

from onward.runs.paths import SCRATCH_VARIABLE

# It reads lists of process groups. When the pipe closes, it kills those of the last list,
# and whatever has left its group but still has the variable $2, as torchrun's workers do.
# Torch unlinks a batch's shared memory just after making it, so a kill in between leaves it behind.
# A folder in the scratch folder, $1, tells of a loader worker that has not ended by itself.
_SCRIPT = """
trap '' HUP INT TERM USR1 USR2
sweep() { rm -rf -- "$1" /dev/shm/torch_"${1##*/}"_*; }
while read -r line; do
    groups=$line
    for folder in "$1"/*; do
        [ -d "$folder" ] && ! kill -0 "${folder##*/}" && sweep "$folder"
    done
done
for group in $groups; do kill -s KILL -- "-$group"; done
for file in $(grep -lszxF "$2=$1" /proc/[0-9]*/environ); do
    file=${file#/proc/}; kill -s KILL "${file%/environ}"
done
for folder in "$1"/*; do [ -d "$folder" ] && sweep "$folder"; done
rm -rf -- "$1"
"""
# Seconds to wait for a search for strays. Reading the environment of a process that is stuck in a
# driver can block for good.
_PATIENCE = 5.0
_RELAUNCH_PAUSE = 0.1  # seconds between launches of the shell, at least


class OrphanReaper:
    """Keeps a small shell informed of the workers' process groups, for it to kill them.

    The shell acts when its pipe closes, which the kernel does however the supervisor ends. If the
    shell dies first, a thread launches another. If both die at once, `DeadMansSwitch` is left.
    """

    def __init__(self) -> None:
        self._groups: set[int] = set()
        self.scratch = tempfile.mkdtemp(prefix="onward-")
        self._lock = threading.Lock()
        self._is_closed = False
        self._process = self._launch()
        self._thread = threading.Thread(target=self._keep_alive, name="onward-reaper", daemon=True)
        self._thread.start()

    def _launch(self) -> subprocess.Popen[bytes]:
        process = subprocess.Popen(
            ["/bin/sh", "-c", _SCRIPT, "onward-reaper", self.scratch, SCRATCH_VARIABLE],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
            bufsize=0,
        )
        assert process.stdin
        os.set_blocking(process.stdin.fileno(), False)
        return process

    def _keep_alive(self) -> None:
        while True:
            self._process.wait()
            with self._lock, contextlib.suppress(OSError):  # With no room for a process, try again.
                if self._is_closed:
                    return
                assert self._process.stdin
                self._process.stdin.close()
                self._process = self._launch()
                self._tell()
            time.sleep(_RELAUNCH_PAUSE)

    def guard(self, group: int) -> None:
        """Have this process group killed if the supervisor dies."""
        with self._lock:
            self._groups.add(group)
            self._tell()

    def release(self, group: int) -> None:
        """Forget a process group that has ended, as its number may be used again."""
        with self._lock:
            self._groups.discard(group)
            self._tell()

    def end_strays(self) -> None:
        """Kill what the ended programs had started in sessions of their own."""
        # Listed now, so that a search that goes on late cannot meet the next attempt's processes.
        search = threading.Thread(
            target=self._kill_ours, args=[list(psutil.process_iter())], daemon=True
        )
        search.start()
        search.join(_PATIENCE)

    def _kill_ours(self, processes: list[psutil.Process]) -> None:
        for process in processes:
            with contextlib.suppress(psutil.Error):
                if process.environ().get(SCRATCH_VARIABLE) == self.scratch:
                    process.kill()

    def _tell(self) -> None:
        assert self._process.stdin
        with contextlib.suppress(OSError, ValueError):  # It has died, and the next will be told.
            if not self._process.stdin.write(f"{' '.join(map(str, self._groups))}\n".encode()):
                self._process.kill()  # It has not read for long, and its list is out of date.

    def close(self) -> None:
        """Have the shell clear up, and wait a while for that."""
        with self._lock:
            assert self._process.stdin
            self._is_closed = True
            self._process.stdin.close()
            self._process.send_signal(signal.SIGCONT)
        self._thread.join(_PATIENCE)


class DeadMansSwitch:
    """Has Linux itself kill a process group when the supervisor dies, with no process to help.

    It is a pipe whose writing end the supervisor alone holds. The reading end is set to signal its
    owner, with SIGKILL, when that end closes. It works as long as some process of the program holds
    `descriptor`, which is passed to it at its launch.
    """

    def __init__(self) -> None:
        self.descriptor, self._held = os.pipe()

    def aim_at(self, group: int) -> None:
        """Make this process group the one to be killed, in place of any earlier one."""
        if command := getattr(fcntl, "F_SETSIG", None):
            with contextlib.suppress(OSError):  # The group has ended, or a sandbox lacks this.
                fcntl.fcntl(self.descriptor, command, signal.SIGKILL)
                fcntl.fcntl(self.descriptor, fcntl.F_SETOWN, -group)
                fcntl.fcntl(self.descriptor, fcntl.F_SETFL, os.O_ASYNC)

    def close(self) -> None:
        os.close(self._held)
        os.close(self.descriptor)
