"""Shows a run's progress: a bar on a terminal, and plain lines anywhere else."""

import collections
import contextlib
import os
import threading
import time

from onward.config.units import format_duration
from onward.report.outlet import Outlet
from onward.supervisor.output import ProgressReport, is_same_file

_ERASE = b"\r\x1b[K"
_ERASING = 0.1  # seconds to wait for the terminal to take that
_BAR_WIDTH = 20
_RATE_WINDOW = 20.0  # seconds
# Plain lines come often at first, when people watch, and then ever more rarely.
_FIRST_LINE, _RAREST_LINES = 2.0, 60.0
_MOST_METRICS = 4


class ProgressDisplay:
    """Shares the terminal between the workers' output and the progress bar.

    All output passes through `write`, which erases the bar first. `show` draws it again, unless the
    output has stopped in the middle of a line.
    """

    def __init__(self) -> None:
        self._on_terminal = os.isatty(2) and os.environ.get("TERM") != "dumb"
        self._stderr = Outlet(2)
        self._stdout = self._stderr if is_same_file(1, 2) else Outlet(1)
        self._lock = threading.Lock()
        self._bar_shown = False
        self._mid_line = False  # A prompt, or the script's own bar, must not be drawn over.
        self._history: collections.deque[tuple[float, int]] = collections.deque()
        self._pause = _FIRST_LINE
        self._line_at: float | None = None
        self._drawn: ProgressReport | None = None

    def write(self, descriptor: int, data: bytes) -> None:
        with self._lock:
            self._erase()
            (self._stderr if descriptor == 2 else self._stdout).write(data)
            if descriptor == 2 or os.isatty(descriptor):
                self._mid_line = not data.endswith(b"\n")

    def wait(self, timeout: float) -> bool:
        deadline = time.monotonic() + timeout
        return self._stderr.wait(timeout) and self._stdout.wait(deadline - time.monotonic())

    def show(self, status: ProgressReport | None) -> str | None:
        """Draw the progress, or erase it for None. Return a line for the log when one is due."""
        if status is None:
            with self._lock:
                self._erase()
            if self._on_terminal:  # After Ctrl-Z, the shell's prompt comes next.
                self._stderr.wait(_ERASING)
            self._history.clear()
            return None
        now = time.monotonic()
        rate = self._rate(now, status.step)
        if self._on_terminal and self._stderr.wait(0):
            self._draw(status, rate)
        self._line_at = self._line_at or now + self._pause
        if now < self._line_at or not rate:
            return None
        self._pause = min(2 * self._pause, _RAREST_LINES)
        self._line_at = now + self._pause
        line = f"onward: {describe(status, rate)}"
        if not self._on_terminal:
            self.write(2, f"{line}\n".encode(errors="replace"))
        return line

    def _rate(self, now: float, step: int) -> float | None:
        history = self._history
        if not history or step != history[-1][1]:
            history.append((now, step))
        while len(history) > 2 and history[1][0] < now - _RATE_WINDOW:
            history.popleft()
        (first_time, first_step), (last_time, last_step) = history[0], history[-1]
        return (
            (last_step - first_step) / (last_time - first_time) if last_step > first_step else None
        )

    def _draw(self, status: ProgressReport, rate: float | None) -> None:
        text = describe(status, rate)
        if status.last_step:
            share = min(status.step / status.last_step, 1)
            filled = round(share * _BAR_WIDTH)
            text = f"{'━' * filled}{'╌' * (_BAR_WIDTH - filled)} {share:4.0%}  {text}"
        with self._lock, contextlib.suppress(OSError):
            if not self._mid_line and (status != self._drawn or not self._bar_shown):
                width = os.get_terminal_size(2).columns or 80
                self._stderr.write(_ERASE + text[: width - 1].encode(errors="replace"))
                self._bar_shown, self._drawn = True, status

    def _erase(self) -> None:
        if self._bar_shown:
            self._stderr.write(_ERASE)
            self._bar_shown = False


def describe(status: ProgressReport, rate: float | None) -> str:
    parts = [f"step {status.step:,}" + (f"/{status.last_step:,}" if status.last_step else "")]
    if status.epoch:
        parts.append(f"epoch {status.epoch}")
    if rate:
        parts.append(f"{rate:,.1f} steps/s" if rate >= 1 else f"{format_duration(1 / rate)}/step")
        if status.last_step and status.last_step > status.step:
            parts.append(f"{format_duration((status.last_step - status.step) / rate)} left")
    numbers = [(name, value) for name, value in status.metrics.items() if isinstance(value, float)]
    numbers.sort(key=lambda metric: (not metric[0].endswith("loss"), "/lr" in metric[0]))
    parts += [f"{name} {value:.4g}" for name, value in numbers[:_MOST_METRICS]]
    return "".join(c if c.isprintable() else "?" for c in ", ".join(parts))
