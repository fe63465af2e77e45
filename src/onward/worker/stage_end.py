"""Ends a fork's workers where its config changes. `runs/stages.py` says why."""

import os
from typing import NoReturn

from onward.errors import flush_output
from onward.loop.core import Core, Probe
from onward.protocol.status import Phase, WorkerStatus
from onward.worker.open_files import write_out_open_files


class StageEnd(Probe):
    """Saves and ends the script at the first point from a step on that a run can go on from."""

    def __init__(self, core: Core, step: int) -> None:
        self._core, self._step = core, step

    def before_step(self) -> None:
        core = self._core
        is_due = core.position.step >= self._step
        if is_due and all(core.attempt.group.exchange(core.snapshots.can_take(), "a safe point")):
            core.snapshots.save_if_stale()
            self._end()

    def after_loop(self) -> None:
        if self._core.position.step >= self._step:
            self._end()

    def _end(self) -> NoReturn:
        self._core.snapshots.retry_final_save(retake=True)
        write_out_open_files()
        end_script(self._core.attempt.status)


def end_script(status: WorkerStatus) -> NoReturn:
    """Exit, but not by an exception: the script might catch it, and export half-trained weights."""
    flush_output()
    status.alive(Phase.DONE)
    os._exit(0)
