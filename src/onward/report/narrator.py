"""Prints for `onward check` and `onward demo`, which make several launches and report on each."""

import contextlib
from collections.abc import Iterator

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn
from rich.text import Text

from onward.errors import printable
from onward.report.terminal import can_draw, escape_unencodable
from onward.supervisor.output import ProgressReport


class Narrator:
    def __init__(self, silent: bool) -> None:
        escape_unencodable()
        self._console = Console(quiet=silent, highlight=False, soft_wrap=True)
        self.has_unicode = can_draw()
        self._progress: Progress | None = None

    def say(self, *parts: str | tuple[str, str]) -> None:
        """Print one line. A pair is a text and its style; no text is read as markup."""
        line = Text()
        for text, style in (part if isinstance(part, tuple) else (part, "") for part in parts):
            line.append(printable(text), style)
        self._console.print(line)

    def verdict(self, good: bool, text: str) -> None:
        passed, failed = ("✓ ", "✗ ") if self.has_unicode else ("ok ", "FAILED ")
        self.say((passed, "bold green") if good else (failed, "bold red"), text)

    @contextlib.contextmanager
    def working(self, steps: int) -> Iterator[None]:
        """Show on a terminal a bar that `show` moves, and that is gone afterwards."""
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
