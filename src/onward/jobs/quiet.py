"""A display for launches that a command makes for its own ends, and reports on in its own words."""

from collections import deque
from collections.abc import Callable

from onward.supervisor.display import Status

_KEPT_WRITES, _KEPT_LINES = 200, 30


class QuietDisplay:
    """Holds the output back, in case the launch fails, and passes the progress on."""

    def __init__(self, on_status: Callable[[Status], None]) -> None:
        self._on_status = on_status
        self._output: deque[bytes] = deque(maxlen=_KEPT_WRITES)

    def write(self, descriptor: int, data: bytes) -> None:
        self._output.append(data)

    def show(self, status: Status | None) -> None:
        if status:
            self._on_status(status)

    def last_output(self) -> str:
        lines = b"".join(self._output).decode(errors="replace").splitlines()
        return "\n".join(lines[-_KEPT_LINES:])
