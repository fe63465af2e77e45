"""Which signals a launch has received: they tell why Slurm has stopped it."""

import contextlib
import os
import select
import signal
from collections.abc import Iterator


class Overheard:
    """The signals that this process receives, whoever handles them."""

    def __init__(self, pipe: int) -> None:
        self._pipe = pipe

    def take(self, patience: float = 0.0) -> frozenset[int]:
        """Those since the last call. If there are none, wait so long for one."""
        if select.select([self._pipe], [], [], patience)[0]:
            return frozenset(os.read(self._pipe, 1 << 16))
        return frozenset()


@contextlib.contextmanager
def overhearing() -> Iterator[Overheard]:
    """Also keeps Slurm's signals from killing this process between the save and the requeue."""
    reading, writing = os.pipe()
    os.set_blocking(writing, False)
    earlier_pipe = signal.set_wakeup_fd(writing)
    earlier = {n: signal.signal(n, lambda *_: None) for n in (signal.SIGTERM, signal.SIGUSR1)}
    try:
        yield Overheard(reading)
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
        signal.set_wakeup_fd(earlier_pipe)
        os.close(reading)
        os.close(writing)
