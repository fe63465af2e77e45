"""Ends a stopped script whose threads or children wait for code that comes after its loop."""

import atexit
import multiprocessing
import os
import threading
import time

from onward.config.units import format_duration
from onward.errors import announce, flush_output

_MOMENT = 2.0  # seconds in which most have ended by themselves


def limit_wait_at_exit(grace: float, code: int) -> None:
    """Have the process end within `grace` seconds, if Python would wait for one of them."""
    threading.Thread(target=_end_in_time, args=(grace, code), daemon=True).start()


def _end_in_time(grace: float, code: int) -> None:
    time.sleep(_MOMENT)
    if not (names := [*_threads(), *(child.name for child in _children())]):
        return
    announce(
        f"the run has stopped, but the script's {names[0]} goes on; it gets "
        f"{format_duration(grace)}. End it in a `finally`, or make it a daemon."
    )
    time.sleep(grace)
    for child in _children():
        child.kill()
    if _threads():  # Python runs the exit handlers only after these have ended.
        atexit._run_exitfuncs()
        flush_output()
        os._exit(code)


def _threads() -> list[str]:
    others = (thread for thread in threading.enumerate() if thread is not threading.main_thread())
    return [thread.name for thread in others if not thread.daemon]


def _children() -> list[multiprocessing.process.BaseProcess]:
    return [child for child in multiprocessing.active_children() if not child.daemon]
