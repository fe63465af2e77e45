"""With loader workers, each shard loads and stays in a process of its own.

    the training process
    └── two hosts, for one pass, which take the shards in turn
        └── a holder, for one shard, whose end frees all that the load has left behind
            └── loader workers, which share the shard's memory

The hosts spare the training a fork at every border, and the wait for a holder to end.
"""

import contextlib
import gc
import io
import itertools
import multiprocessing
import os
import random
import sys
import threading
from collections import deque
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import replace
from multiprocessing.connection import Connection
from multiprocessing.reduction import ForkingPickler
from typing import Any, Protocol

import numpy
import psutil
import torch

from onward.data.batch import Batch, Lane
from onward.data.collate import Kept
from onward.data.shard import Part, Plan, Shard
from onward.data.workers import end_with_parent, stop_signals_held
from onward.errors import OnwardError
from onward.tensors.seeds import HOST
from onward.tensors.torch_private import ExceptionWrapper

# Waits for a shard, and tells a load that is slow from one that is stuck.

_INTERVAL = 0.5  # seconds between two looks
_LEAST_SECONDS, _LEAST_BYTES = 0.025, 1 << 16  # of work in an interval
_LONGEST_COMPUTING = 1800  # seconds; an endless loop computes too


def wait_for_load(is_over: Callable[[float], bool], alive: Callable[[], None]) -> None:
    """`is_over(seconds)` waits that long at most. `alive` is called while the load works."""
    if is_over(_INTERVAL / 2):
        return
    for look in itertools.count():
        family = [psutil.Process(), *psutil.Process().children(recursive=True)]
        seconds, read = _work_of(family)
        if is_over(_INTERVAL):
            return
        seconds_now, read_now = _work_of(family)
        computes = seconds_now - seconds > _LEAST_SECONDS and look * _INTERVAL < _LONGEST_COMPUTING
        if computes or read_now - read > _LEAST_BYTES:
            alive()


def _work_of(processes: list[psutil.Process]) -> tuple[float, int]:
    """The CPU time that they have used, and the bytes that they have read."""
    seconds, read = 0.0, 0
    for process in processes:
        with contextlib.suppress(psutil.Error, AttributeError):  # Only Linux counts the bytes.
            seconds += sum(process.cpu_times()[:4])
            counters = process.io_counters()
            read += counters.read_chars + counters.read_bytes
    return seconds, read


# Where a shard loads and stays, and how a thread of this process does that.


class Holder(Protocol):
    """It begins to load when it is made."""

    plan: Plan
    is_closed: bool

    def length(self) -> int:
        """Wait for the shard. This is called once, and first."""

    def next(self) -> Batch | Part | None: ...

    def samples_of(self, lane: Lane) -> list[Any]: ...

    def close(self) -> None:
        """Let the shard go. Its memory is free before another loads in its place."""


class ThreadHolder:
    def __init__(self, plan: Plan, ahead: bool, alive: Callable[[], None]) -> None:
        """Unless `ahead`, the shard loads when it is needed, under its own seed."""
        self.plan, self.is_closed, self._alive = plan, False, alive
        self.drew = False  # whether loading was seen to use the global generators
        self._shard: Shard | None = None
        self._items: Generator[Batch | Part, None, None] | None = None
        self._error: BaseException | None = None
        self._thread = threading.Thread(
            target=self._load, args=[ahead], name="onward-shard", daemon=True
        )
        if ahead:
            self._thread.start()

    def _load(self, ahead: bool) -> None:
        try:
            self._shard = Shard(self.plan) if ahead else Shard.seeded(self.plan)
        except BaseException as error:
            self._error = error

    def _has_loaded(self, seconds: float) -> bool:
        self._thread.join(seconds)
        return not self._thread.is_alive()

    def length(self) -> int:
        if self._thread.ident is None:
            HOST.seed(self.plan.seed)
            undisturbed = _next_draws()
            self._thread.start()
            wait_for_load(self._has_loaded, self._alive)
            self.drew = _next_draws() != undisturbed
        else:
            wait_for_load(self._has_loaded, self._alive)
        if self._error:
            raise self._error
        assert self._shard
        self._items = self._shard.read({})
        return self._shard.length

    def next(self) -> Batch | Part | None:
        assert self._items
        return next(self._items, None)

    def samples_of(self, lane: Lane) -> list[Any]:
        assert self._shard
        return self._shard.samples_of(lane)

    def close(self) -> None:
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            wait_for_load(self._has_loaded, self._alive)
        samples = self._shard and self._shard.weak_samples()
        self._shard = self._items = None
        if samples and samples() is not None:  # It refers to itself.
            gc.collect()
        self.is_closed = True


def _next_draws() -> tuple[float, ...]:
    return torch.rand((), dtype=torch.float64).item(), numpy.random.random(), random.random()


# With loader workers, each shard loads and stays in a process of its own.
#
#     the training process
#     └── two hosts, for one pass, which take the shards in turn
#         └── a holder, for one shard, whose end frees all that the load has left behind
#             └── loader workers, which share the shard's memory
#
# The hosts spare the training a fork at every border, and the wait for a holder to end.

_NEXT = "next"
_AHEAD = 2  # batches that a holder is asked for before the loop needs them
_PATIENCE = 5.0  # seconds, for a process that has been asked to end
_LARGEST_COPIED = 1 << 18  # bytes; a larger tensor is worth a file of shared memory


class Host:
    def __init__(self, plans: Sequence[Plan], options: Mapping[str, Any]) -> None:
        self.plans = plans
        context: Any = options.get("multiprocessing_context")
        if context is None or isinstance(context, str):
            context = multiprocessing.get_context(context)
        self.connection, theirs = context.Pipe()
        arguments = (theirs, plans, _holders_options(options))
        self._process = context.Process(target=_host, args=arguments, daemon=True)
        with theirs, stop_signals_held():
            self._process.start()

    def send(self, request: object) -> None:
        with contextlib.suppress(OSError):  # Its last answer, or the lack of one, will tell why.
            self.connection.send(request)

    def exit_code(self) -> object:
        self._process.join(_PATIENCE)
        return self._process.exitcode

    def kill(self) -> None:
        if self._process.is_alive():
            _kill_family(psutil.Process(self._process.pid))
            self._process.join()

    def close(self) -> None:
        self.send(None)
        self._process.join(_PATIENCE)
        self.kill()
        self.connection.close()


def _holders_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """A holder is itself as good as one worker, unless an option needs torch's own."""
    needs_torch = any(map(options.get, ("worker_init_fn", "timeout", "prefetch_factor")))
    if options["num_workers"] == 1 and not needs_torch:
        return {}
    # Spawned workers would each get a copy of the shard.
    own = {"multiprocessing_context": "fork", "pin_memory": False, "persistent_workers": False}
    return {**options, **own}


def _kill_family(process: psutil.Process) -> None:
    with contextlib.suppress(psutil.Error):
        process.suspend()  # Or it could fork a child that is not on the list.
        for child in process.children():
            _kill_family(child)
        process.kill()


class ProcessHolder:
    def __init__(self, host: Host, number: int, start: int, alive: Callable[[], None]) -> None:
        """For the host's plan of that number, with `start` samples before it."""
        self.plan, self.is_closed = replace(host.plans[number], start=start), False
        self._host, self._alive = host, alive
        self._early: deque[Batch | Part | None] = deque()
        self._is_drained = False
        for request in [(number, start), *[_NEXT] * _AHEAD]:
            host.send(request)

    def length(self) -> int:
        while True:  # The holder before has answered its last requests with None.
            wait_for_load(self._host.connection.poll, self._alive)
            if (length := self._receive()) is not None:
                return int(length)

    def next(self) -> Batch | Part | None:
        item: Batch | Part | None = self._early.popleft() if self._early else self._receive()
        self._is_drained = item is None
        self._host.send(_NEXT)
        return item

    def samples_of(self, lane: Lane) -> list[Any]:
        self._host.send(lane)
        while len(self._early) < _AHEAD:
            self._early.append(self._receive())
        kept, states = self._receive()
        # The collate function goes on drawing where reading the samples has left off.
        torch.set_rng_state(torch.from_numpy(states[0]))
        numpy.random.set_state(states[1])
        random.setstate(states[2])
        return list(kept.at(range(len(lane.keys))))

    def _receive(self) -> Any:
        try:
            answer = self._host.connection.recv()
        except (EOFError, OSError):
            raise RuntimeError(
                f"The loader worker that holds the shard {self.plan.path} has ended unexpectedly, "
                f"with exit code {self._host.exit_code()}"
            ) from None
        if isinstance(answer, ExceptionWrapper):
            answer.reraise()
        if isinstance(answer, OnwardError):
            raise answer
        return answer

    def close(self) -> None:
        if self._is_drained:
            self._host.send(None)
        else:
            self._host.kill()
        self._early.clear()
        self.is_closed = True


def _host(loop: Connection, plans: Sequence[Plan], options: Mapping[str, Any]) -> None:
    """Lend the connection to one holder after the other, and end as one that fails does."""
    end_with_parent()
    multiprocessing.current_process().daemon = False  # A daemon may not start processes.
    torch.set_num_threads(1)
    with contextlib.suppress(OSError, EOFError):
        for number, start in iter(loop.recv, None):
            arguments = (loop, replace(plans[number], start=start), options)
            holder = multiprocessing.get_context("fork").Process(target=_hold, args=arguments)
            holder.start()
            holder.join()
            if code := holder.exitcode:
                if code < 0:
                    os.kill(os.getpid(), -code)
                sys.exit(code)


def _hold(loop: Connection, plan: Plan, options: Mapping[str, Any]) -> None:
    """Answer first with the shard's length, and then each request in turn."""
    end_with_parent()
    try:
        shard = Shard.seeded(plan)
        loop.send(shard.length)
        with contextlib.closing(shard.read(options)) as items:
            while (request := loop.recv()) is not None:
                answer = next(items, None) if request == _NEXT else _again(shard, request)
                _Sender(file := io.BytesIO()).dump(answer)
                loop.send_bytes(file.getbuffer())
    except Exception as error:
        where = f"in the loader worker for the shard {plan.path}"
        with contextlib.suppress(OSError, EOFError):
            loop.send(error if isinstance(error, OnwardError) else ExceptionWrapper(where=where))
            while loop.recv() is not None:  # Tensors already sent are fetched from this process.
                pass


def _again(shard: Shard, lane: Lane) -> tuple[Kept, tuple[Any, ...]]:
    kept = Kept(dict(enumerate(shard.samples_of(lane))))
    return kept, (torch.get_rng_state().numpy(), numpy.random.get_state(), random.getstate())


class _Sender(ForkingPickler):
    """Copies small tensors into the message. That is quicker than handing over a shared file."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is torch.Tensor:
            with contextlib.suppress(TypeError, RuntimeError):  # what NumPy cannot show
                if value.is_contiguous() and value.nbytes <= _LARGEST_COPIED:
                    return _tensor, (value.numpy(),)
        return NotImplemented


def _tensor(array: Any) -> torch.Tensor:
    """In torch's own memory, as a sum may depend on how its terms are aligned."""
    return torch.from_numpy(array).clone()
