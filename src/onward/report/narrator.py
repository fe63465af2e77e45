"""The terminal of a command that makes several launches and tells of each in its own words."""

import contextlib
import sys
from collections.abc import Iterator

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn
from rich.text import Text

from onward.report.terminal import can_draw, printable
from onward.supervisor.output import ProgressReport


class Narrator:
    def __init__(self, silent: bool) -> None:
        self._console = Console(quiet=silent, highlight=False, soft_wrap=True)
        self.has_unicode = can_draw()
        self._progress: Progress | None = None

    def say(self, *parts: str | tuple[str, str]) -> None:
        """One line. A pair is a text and its style; no text is read as markup."""
        encoding = sys.stdout.encoding or "utf-8"
        line = Text()
        for text, style in (part if isinstance(part, tuple) else (part, "") for part in parts):
            safe = printable(text).encode(encoding, "backslashreplace").decode(encoding)
            line.append(safe, style)
        self._console.print(line)

    def verdict(self, good: bool, text: str) -> None:
        marks = ("✗", "✓") if self.has_unicode else ("FAILED", "ok")
        self.say((f"{marks[good]} ", "bold green" if good else "bold red"), text)

    @contextlib.contextmanager
    def working(self, steps: int) -> Iterator[None]:
        """On a terminal, a bar that `show` moves, and that is gone afterwards."""
        self._progress = Progress(
            TextColumn(" "),
            SpinnerColumn("dots" if self.has_unicode else "line"),
            BarColumn(30),
            TextColumn("{task.description}", markup=False),
            console=self._console,
            transient=True,
            disable=not self._console.is_interactive,
            # A launch asks these whether they are a terminal.
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._progress.add_task("starting Python and torch", total=steps)
        with contextlib.nullcontext() if self._progress.disable else self._progress:
            yield

    def show(self, status: ProgressReport) -> None:
        if self._progress:
            loss = status.metrics.get("train/loss")
            text = f"step {status.step:,}" + (f", loss {loss:.3f}" if type(loss) is float else "")
            task = self._progress.task_ids[0]
            self._progress.update(task, completed=status.step, description=text)
