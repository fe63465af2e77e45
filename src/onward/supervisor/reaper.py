"""Ends the workers if the supervisor dies, even by SIGKILL, and clears up after killed ones."""

import contextlib
import subprocess
import tempfile

import psutil

from onward.runs.paths import SCRATCH_VARIABLE

# It reads lists of process groups. When the pipe closes, it kills those of the last list,
# and whatever has left its group but still has the variable $2, as torchrun's workers do.
# Torch unlinks a batch's shared memory just after making it, so a kill in between leaves it behind.
# A folder in the scratch folder, $1, tells of a loader worker that has not ended by itself.
_SCRIPT = """
trap '' HUP INT TERM USR1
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


class OrphanReaper:
    """Keeps a small shell informed of the workers' process groups, for it to kill them.

    The shell acts when its pipe closes, which the kernel does however the supervisor ends.
    """

    def __init__(self) -> None:
        self._groups: set[int] = set()
        self.scratch = tempfile.mkdtemp(prefix="onward-")
        self._process = subprocess.Popen(
            ["/bin/sh", "-c", _SCRIPT, "onward-reaper", self.scratch, SCRATCH_VARIABLE],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
            bufsize=0,
        )

    def guard(self, group: int) -> None:
        """Have this process group killed if the supervisor dies."""
        self._groups.add(group)
        self._tell()

    def release(self, group: int) -> None:
        """Forget a process group that has ended, as its number may be used again."""
        self._groups.discard(group)
        self._tell()

    def end_strays(self) -> None:
        """Kill what the ended programs had started in sessions of their own."""
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get(SCRATCH_VARIABLE) == self.scratch:
                    process.kill()

    def _tell(self) -> None:
        assert self._process.stdin
        with contextlib.suppress(OSError):
            self._process.stdin.write(f"{' '.join(map(str, self._groups))}\n".encode())

    def close(self) -> None:
        self._process.communicate()
