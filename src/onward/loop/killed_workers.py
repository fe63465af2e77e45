"""Keeps a script from taking the kill of a loader worker for an error of its own."""

import signal
import threading
from types import FrameType

from onward.data.workers import is_kill_of_worker
from onward.loop.attempt import Attempt
from onward.tensors import torch_private


def end_attempt_if_worker_is_killed(attempt: Attempt) -> None:
    """Have such a kill end a supervised attempt, even if the script catches the exception.

    Torch raises that from a signal handler, at whatever line is running. A script that skips bad
    batches would skip a good one, and the next snapshot would keep that. And one that catches it
    around a pass would be blamed for a bug.
    """
    if not attempt.supervised or threading.current_thread() is not threading.main_thread():
        return
    torch_private.watch_for_dead_workers()
    if not callable(raise_if_dead := signal.getsignal(signal.SIGCHLD)):
        return

    def handle(number: int, frame: FrameType | None) -> None:
        try:
            raise_if_dead(number, frame)
        except RuntimeError as error:
            if is_kill_of_worker(error):
                attempt.ended_by = attempt.ended_by or error
            raise

    signal.signal(signal.SIGCHLD, handle)
