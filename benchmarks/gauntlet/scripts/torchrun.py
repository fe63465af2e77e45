"""What every peer gets from torchrun, besides its restarts."""

import os
import signal
from contextlib import AbstractContextManager, suppress
from pathlib import Path

import torch.distributed
from torch.distributed.elastic import timer

from benchmarks.gauntlet.course import BATCH_SIZE, HANG_TIMEOUT, SAVE_VARIABLE

RANK, RANKS = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
BATCH_SIZE_PER_RANK = BATCH_SIZE // RANKS
SAVE_EVERY = int(os.environ[SAVE_VARIABLE])  # steps


class _TimerClient(timer.FileTimerClient):
    """On SIGTERM torchrun ends its timer first. That must not fail a step that could finish."""

    def acquire(self, scope_id: str, expiration_time: float) -> None:
        with suppress(OSError):
            super().acquire(scope_id, expiration_time)

    def release(self, scope_id: str) -> None:
        with suppress(OSError):
            super().release(scope_id)


def join() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # A fork has torchrun's own handler.
    timer.configure(_TimerClient(os.environ["TORCHELASTIC_TIMER_FILE"], signal.SIGKILL))
    if RANKS > 1:  # Each tool takes over a process group that is already there.
        attempt = f"{os.environ['TORCHELASTIC_RUN_ID']}-{os.environ['TORCHELASTIC_RESTART_COUNT']}"
        meeting = Path(f"meeting-{attempt}").resolve().as_uri()
        torch.distributed.init_process_group("gloo", meeting, rank=RANK, world_size=RANKS)


def watched() -> AbstractContextManager[None]:
    """Torchrun kills a worker that stays in this block for too long, and then itself."""
    return timer.expires(after=HANG_TIMEOUT, scope="step")


def gather(value: object) -> list[object]:
    """Every rank's value."""
    values = [value] * RANKS
    if RANKS > 1:
        torch.distributed.all_gather_object(values, value)
    return values
