"""Ends the workers if the supervisor dies, even by SIGKILL."""

import contextlib
import subprocess

# It reads lists of process groups. When the pipe closes, it kills those of the last list.
_SCRIPT = """
trap '' HUP INT TERM USR1
while read -r line; do groups=$line; done
for group in $groups; do kill -s KILL -- "-$group"; done
"""


class Guardian:
    def __init__(self) -> None:
        self._groups: set[int] = set()
        self._process = subprocess.Popen(
            ["/bin/sh", "-c", _SCRIPT, "onward-guardian"],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
            bufsize=0,
        )

    def guard(self, group: int) -> None:
        self._groups.add(group)
        self._tell()

    def release(self, group: int) -> None:
        self._groups.discard(group)
        self._tell()

    def _tell(self) -> None:
        assert self._process.stdin
        with contextlib.suppress(OSError):
            self._process.stdin.write(f"{' '.join(map(str, self._groups))}\n".encode())

    def close(self) -> None:
        self._process.communicate()
