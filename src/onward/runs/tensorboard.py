"""Copies `metrics.jsonl` to `tensorboard/`, in a thread of its own, a few seconds behind.

Nothing waits in memory: whatever a kill or a full disk kept from being written is read again from
`metrics.jsonl`. That thread imports `event_files` when it first wakes, so that no launch and no
command waits for TensorBoard's modules.
"""

import bisect
import contextlib
import queue
import threading
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from onward.errors import logger
from onward.runs import durable
from onward.runs.lines import Entry, lines_from_end, parse_line
from onward.runs.paths import RunPaths
from onward.runs.vis import folder_name

if TYPE_CHECKING:
    from onward.runs.event_files import EventFolder

_log = logger(__name__)

_PAUSE = 5.0  # seconds
_CHUNK = 1 << 16  # bytes of rows at a time
# Holds the first step that has not been written yet.
_BOOKMARK = ".next-step"


class TensorBoard:
    """Follows the metrics, so that each step is in the event files exactly once.

    The bookmark file holds the first step that has not been written yet. At the start, and after a
    rollback or a failed write, the thread cuts every event file back to that step and copies the
    rows from there. No method but `close` waits for it.
    """

    def __init__(self, paths: RunPaths) -> None:
        self._paths = paths
        self._thread: threading.Thread | None = None
        self._closing = threading.Event()
        self._rollbacks: queue.SimpleQueue[int] = queue.SimpleQueue()
        self._arrivals: list[tuple[int, float]] = []  # when the rows up to each step came
        self._launch: tuple[int, Sequence[str], Mapping[Any, Any]] | None = None
        # The rest belongs to the thread.
        self._launch_written: object = None
        self._folders: dict[str, EventFolder] = {}
        self._next_step = 0
        self._offset: int | None = None  # in `metrics.jsonl`; None while it has to be found anew

    def describe(self, step: int, command: Sequence[str], config: Mapping[Any, Any]) -> None:
        """Note the command and config that are in force from this step on."""
        if not self._launch or self._launch[1:] != (command, config):
            self._launch = (step, command, config)

    def rows_arrived(self, last_step: int) -> None:
        """Note that `metrics.jsonl` has just grown up to this step."""
        self._arrivals.append((last_step, time.time()))
        self._start()

    def rolled_back(self, step: int) -> None:
        """Note that `metrics.jsonl` has just lost this step and all later ones."""
        self._arrivals = [arrival for arrival in self._arrivals if arrival[0] < step]
        self._rollbacks.put(step)
        self._start()

    def remember_rollback(self, step: int) -> None:
        """Move the bookmark back while TensorBoard is off, so that a later launch rewrites."""
        if step < self._read_bookmark():
            with contextlib.suppress(OSError):
                self._write_bookmark(step)

    def close(self) -> None:
        """Write what is left, and end the thread."""
        self._closing.set()
        if self._thread:
            self._thread.join()

    def _start(self) -> None:
        if not self._thread:
            thread = threading.Thread(target=self._follow, name="onward-tensorboard", daemon=True)
            with contextlib.suppress(RuntimeError):  # No thread starts once Python is exiting.
                thread.start()
                self._thread = thread

    def _follow(self) -> None:
        self._next_step = self._read_bookmark()
        is_last = False
        while not is_last:
            is_last = self._closing.wait(_PAUSE)
            try:
                self._catch_up()
            except OSError:
                self._offset = None  # Some folders may have got rows that others have not.
            except Exception as error:  # such as a protobuf that does not suit TensorBoard
                _log.warning("TensorBoard gets no more curves in this launch: %r", error)
                return

    def _catch_up(self) -> None:
        while True:
            while not self._rollbacks.empty():
                if (step := self._rollbacks.get()) < self._next_step:
                    self._next_step, self._offset = step, None
            if self._offset is None:
                self._offset = self._rewind()
            if not self._copy_rows(self._offset) and self._rollbacks.empty():
                break
        self._write_launch()
        arrivals = self._arrivals
        del arrivals[: bisect.bisect_left(arrivals, (self._next_step,))]

    def _rewind(self) -> int:
        """Cut every folder back to the next step, and find that step's row."""
        self._folders.clear()
        self._paths.tensorboard.mkdir(exist_ok=True)
        for path in self._paths.tensorboard.iterdir():
            if path.is_dir():
                self._folder(path.name).cut(self._next_step)
        self._write_bookmark(self._next_step)
        if not self._next_step:
            return 0
        for offset, line in lines_from_end(self._paths.metrics):
            if (row := _row(line)) and row["step"] < self._next_step:
                return offset + len(line)
        return 0

    def _copy_rows(self, offset: int) -> bool:
        """Copy the next chunk of rows, and tell whether there was one."""
        from onward.runs.event_files import row_events

        if not self._paths.metrics.exists():
            return False
        with self._paths.metrics.open("rb") as file:
            file.seek(offset)
            lines = [line for line in file.readlines(_CHUNK) if line.endswith(b"\n")]
        rows = list(filter(None, map(_row, lines)))
        events = defaultdict(list)
        for row in rows:
            for loader, event in row_events(self._paths, row, self._time_of(row["step"])).items():
                events[loader].append(event)
        for loader, batch in events.items():
            self._folder(folder_name(loader)).append(batch)
        self._offset = offset + sum(map(len, lines))
        if rows:
            self._next_step = rows[-1]["step"] + 1
            self._write_bookmark(self._next_step)
        return bool(lines)

    def _time_of(self, step: int) -> float:
        arrivals = self._arrivals
        index = bisect.bisect_left(arrivals, (step,))
        return arrivals[index][1] if index < len(arrivals) else time.time()

    def _write_launch(self) -> None:
        """Write the launch's texts to the top folder, which no rollback touches."""
        from onward.runs.event_files import launch_event

        if (launch := self._launch) and launch is not self._launch_written:
            self._folder("").cut(launch[0])
            self._folder("").append([launch_event(self._paths, *launch, time.time())])
            self._launch_written = launch

    def _folder(self, name: str) -> "EventFolder":
        from onward.runs.event_files import EventFolder

        if name not in self._folders:
            self._folders[name] = EventFolder(self._paths.tensorboard / name)
        return self._folders[name]

    def _read_bookmark(self) -> int:
        try:
            return int((self._paths.tensorboard / _BOOKMARK).read_bytes())
        except (OSError, ValueError):
            return 0

    def _write_bookmark(self, step: int) -> None:
        # Not durably: without it, the next launch only has more to write again.
        draft = self._paths.tensorboard / f"{_BOOKMARK}.draft"
        draft.write_text(str(step))
        durable.rename(draft, self._paths.tensorboard / _BOOKMARK, wait=False)


def _row(line: bytes) -> Entry | None:
    row = parse_line(line)
    return row if row and type(row.get("step")) is int and 0 <= row["step"] < 1 << 63 else None
