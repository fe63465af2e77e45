"""Installs Onward's signal handlers, and keeps the one for SIGTERM from the script's children.

SIGTERM is how a script ends a child, as at the end of `with Pool()`. So a fork gets the script's
own handler back, and the signal is held until it has. The other stop signals come to every process
of a job, and the step in hand may still need the child: there Onward's handlers do nothing.
"""

import os
import signal
import threading
from collections.abc import Callable
from typing import Any

_scripts_own: dict[int, Any] = {}
_forking = threading.local()


def install(number: int, handler: Callable[[int, Any], None]) -> Any:
    """Install one of Onward's handlers, and return the one before."""
    if not is_onwards(earlier := signal.signal(number, handler)):
        _scripts_own[number] = earlier
    return earlier


def is_onwards(handler: object) -> bool:
    return str(getattr(handler, "__module__", "")).startswith("onward.")


def _hold() -> None:
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])


def _release() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _hand_back() -> None:
    if signal.SIGTERM in _scripts_own and is_onwards(signal.getsignal(signal.SIGTERM)):
        signal.signal(signal.SIGTERM, _scripts_own[signal.SIGTERM] or signal.SIG_DFL)
    _release()


os.register_at_fork(before=_hold, after_in_parent=_release, after_in_child=_hand_back)
