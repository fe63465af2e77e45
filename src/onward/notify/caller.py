"""Calls the command of `--notify`, in a process of its own that `Notifier` launches and feeds.

It outlives the launch, so the last call need not hold up the exit, and a launch that is killed is
reported too. It reads one `Message` a line, and writes one line for each call that goes wrong.
"""

import contextlib
import json
import math
import os
import queue
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from onward.config.units import counted, format_duration, format_size
from onward.errors import OnwardError
from onward.format import NOTIFICATION, Event
from onward.runs.paths import RunPaths
from onward.runs.record import read_record

# A scheduler sends these to every process of a job, just when there is news.
IGNORED = {signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2}
_MOST_OUTPUT, _KEPT_OUTPUT = 1 << 20, 4096  # bytes
_POLL = 0.02


@dataclass(frozen=True)
class Timing:
    """Holds the seconds that the calls go by."""

    quiet: float = 10.0  # without a restart, after which a burst is over
    longest_burst: float = 300.0
    apart: float = 60.0  # between two calls for restarts, at least
    in_turn: float = 3.0  # for which a call waits for the one before
    limit: float = 60.0  # after which a call is killed

    def due(self, first: float, last: float, called: float) -> float:
        """Return when to call for a burst, from its first and last restart and the call before."""
        return max(min(last + self.quiet, first + self.longest_burst), called + self.apart)


@dataclass(frozen=True)
class Message:
    """Says what to call, and with which facts. `format.NOTIFICATION` gives the command's share."""

    words: list[str]
    cwd: str
    host: str
    event: str | None = None  # None only tells which run is open.
    text: str = ""
    run: str | None = None
    mirror: str | None = None
    time: float = 0.0
    step: int | None = None
    saved_step: int | None = None
    cause: str | None = None
    exit_code: int | None = None
    count: int = 1  # of the events that one call stands for
    restarts: int = 0  # in the launch so far

    def render(self) -> bytes:
        """Return what the command reads, with a `text` that can be shown by itself."""
        name = "/".join(Path(self.run).parts[-2:]) if self.run else "A launch"
        burst = f"{counted(self.count, 'restart')}; the last " if self.count > 1 else ""
        text = f"{name} on {self.host}: {burst}{self.text}"
        return json.dumps(NOTIFICATION.dump(self, text=text)).encode() + b"\n"


def calls(inbox: "queue.Queue[Message | None]", timing: Timing) -> Iterator[Message]:
    """Yield each message when its call is due, a burst of restarts as one, up to the launch's end.

    None in the inbox means that the launch is gone.
    """
    latest: Message | None = None
    burst: Message | None = None
    first = last = called = -math.inf
    while True:
        wait = timing.due(first, last, called) - time.monotonic() if burst else None
        try:
            message = inbox.get(timeout=None if wait is None else max(wait, 0))
        except queue.Empty:
            assert burst
            yield burst
            burst, called = None, time.monotonic()
            continue
        if not message or message.event not in (None, Event.RESTART):
            yield from filter(None, [burst, message or (latest and _death_after(latest))])
            return
        latest = message
        if message.event:
            last = time.monotonic()
            first = first if burst else last
            burst = replace(message, count=burst.count + 1 if burst else 1)


def _death_after(message: Message) -> Message:
    """Return the failure of a launch that has ended without a word."""
    with contextlib.suppress(OnwardError):
        if message.run:
            record = read_record(RunPaths(Path(message.run)).record)
            message = replace(message, step=record.step, saved_step=record.saved_step)
    cause = "the launch itself has died"
    return replace(
        message,
        event=Event.FAILED,
        text=f"failed: {cause}",
        cause=cause,
        time=round(time.time(), 3),
    )


def call(message: Message, limit: float) -> str | None:
    """Run the command for one message. If that goes wrong, return how."""
    try:
        process = subprocess.Popen(
            message.words,
            cwd=message.cwd,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            bufsize=0,
            start_new_session=True,
        )
    except OSError as error:
        return f"cannot be run ({error.strerror})"
    with process:
        assert process.stdin and process.stdout
        for pipe in (process.stdin, process.stdout):
            os.set_blocking(pipe.fileno(), False)
        with process.stdin, contextlib.suppress(OSError):  # It need not read.
            process.stdin.write(message.render())
        output, size, deadline = b"", 0, time.monotonic() + limit
        while time.monotonic() < deadline and size <= _MOST_OUTPUT:
            # Not until the output ends: the command may leave a process behind that holds it.
            code = process.poll()
            if more := process.stdout.read(1 << 16):
                output, size = (output + more)[-_KEPT_OUTPUT:], size + len(more)
            elif code is None:
                time.sleep(_POLL)
            else:
                return _failure(code, output, is_whole=size == len(output))
        with contextlib.suppress(OSError):
            os.killpg(process.pid, signal.SIGKILL)
    if size > _MOST_OUTPUT:
        return f"was killed for writing over {format_size(_MOST_OUTPUT)}"
    return f"was killed, as it had not ended after {format_duration(limit)}"


def _failure(code: int, output: bytes, is_whole: bool) -> str | None:
    if not code:
        return None
    # A line that has lost its start could hold the rest of a secret, which nothing would blank.
    lines = output.decode(errors="replace").strip().splitlines()[0 if is_whole else 1 :]
    how = f"exited with {code}" if code > 0 else f"was killed by signal {-code}"
    return f"{how} ({lines[-1].strip()})" if lines else how


def main() -> None:
    """Make the calls for the messages on standard input, and end when the last is through."""
    for number in IGNORED:
        signal.signal(number, signal.SIG_IGN)  # The command inherits that.
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    timing = Timing()
    inbox: queue.Queue[Message | None] = queue.Queue()

    def read() -> None:
        # Not `sys.stdin`, whose lock Python wants at its exit, when this may still be reading.
        with contextlib.suppress(ValueError), open(0, "rb", closefd=False) as lines:
            for line in lines:
                inbox.put(Message(**json.loads(line)))
        inbox.put(None)

    def call_and_report(message: Message) -> None:
        if trouble := call(message, timing.limit):
            with contextlib.suppress(OSError):  # The launch has exited.
                os.write(sys.stdout.fileno(), f"{trouble}\n".encode(errors="replace"))

    threading.Thread(target=read, daemon=True).start()
    for message in calls(inbox, timing):
        calling = threading.Thread(target=call_and_report, args=[message])
        calling.start()
        calling.join(timing.in_turn)


if __name__ == "__main__":
    main()
