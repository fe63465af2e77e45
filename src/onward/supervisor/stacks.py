"""Asks a process of a worker's for the stacks of its threads."""

import contextlib
import ctypes
import os
import signal
import time

import psutil

from onward.protocol.messages import LAST_STACKS_SIGNAL, STACKS_SIGNAL
from onward.supervisor.worker import Worker

_PATIENCE = 1.0  # A child that is no fork of the worker writes nothing.


def main_stacks(worker: Worker, is_stopped: bool) -> str:
    """A stopped worker has to be woken to answer. It then ends, or it would train on."""
    number = LAST_STACKS_SIGNAL if is_stopped else STACKS_SIGNAL
    return "".join(_ask(worker, p, f"rank {worker.rank}", number) for p in worker.processes()[:1])


def childrens_stacks(worker: Worker) -> str:
    """Those of loader workers, mostly. The signal ends any child that is not a fork."""
    return "".join(_ask(worker, p, "its child", STACKS_SIGNAL) for p in worker.processes()[1:])


def _ask(worker: Worker, process: psutil.Process, role: str, number: int) -> str:
    worker.clear_stacks()
    with contextlib.suppress(ProcessLookupError):
        _signal_main_thread(process.pid, number)
        os.kill(process.pid, signal.SIGCONT)  # A stopped process answers first thing.
    text, deadline = "", time.monotonic() + _PATIENCE
    while time.monotonic() < deadline:
        time.sleep(0.02)
        text, before = worker.stacks(), text
        if text and text == before:
            break
    worker.clear_stacks()
    return f"Process {process.pid}, {role}:\n{text or 'no answer'}\n"


def _signal_main_thread(pid: int, number: int) -> None:
    """Of a stopped process, any thread might take the signal while the main one runs on."""
    if tgkill := getattr(ctypes.CDLL(None), "tgkill", None):
        tgkill(pid, pid, int(number))
    else:
        os.kill(pid, number)
