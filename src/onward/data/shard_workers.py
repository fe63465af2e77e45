"""Holders: where a shard loads and stays while a pass reads it.

Without loader workers, a thread of the training process loads it. With them, each shard has a
process of its own:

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
from onward.data.kept import KeptSamples
from onward.data.shard import PartialBatch, Shard, ShardSpec
from onward.data.workers import end_with_parent, stop_signals_held
from onward.errors import OnwardError
from onward.tensors.seeds import HOST
from onward.tensors.torch_private import ExceptionWrapper

_INTERVAL = 0.5  # seconds between two looks
_LEAST_SECONDS, _LEAST_BYTES = 0.025, 1 << 16  # of work in an interval
_LONGEST_COMPUTING = 1800  # seconds; an endless loop computes too

_NEXT = "next"
_AHEAD = 2  # batches that a holder is asked for before the loop needs them
_PATIENCE = 5.0  # seconds, for a process that has been asked to end
_LARGEST_COPIED = 1 << 18  # bytes; a larger tensor is worth a file of shared memory


def wait_for_load(is_over: Callable[[float], bool], alive: Callable[[], None]) -> None:
    """Wait for a load, and call `alive` while it computes or reads: slow is not stuck.

    `is_over(seconds)` must wait that long at most.
    """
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
    """Return the CPU time that the processes have used, and the bytes that they have read."""
    seconds, read = 0.0, 0
    for process in processes:
        with contextlib.suppress(psutil.Error, AttributeError):  # Only Linux counts the bytes.
            seconds += sum(process.cpu_times()[:4])
            counters = process.io_counters()
            read += counters.read_chars + counters.read_bytes
    return seconds, read


class Holder(Protocol):
    """Loads one shard and hands out its batches. Call `length`, then `next`, then `close`."""

    spec: ShardSpec
    is_closed: bool

    def length(self) -> int:
        """Wait for the shard, and count its samples. This is called once, and first."""

    def next(self) -> Batch | PartialBatch | None:
        """Return the next batch or part of one, or None after the last."""

    def samples_of(self, lane: Lane) -> list[Any]: ...

    def close(self) -> None:
        """Let the shard go. Its memory is free before the next one loads."""


class ThreadHolder:
    """Holds a shard in this process, and loads it in a thread."""

    def __init__(self, spec: ShardSpec, ahead: bool, alive: Callable[[], None]) -> None:
        """Begin to load if `ahead`. Else the shard loads when needed, under its own seed."""
        self.spec, self.is_closed, self._alive = spec, False, alive
        self.drew = False  # whether loading was seen to use the global generators
        self._shard: Shard | None = None
        self._items: Generator[Batch | PartialBatch, None, None] | None = None
        self._error: BaseException | None = None
        self._thread = threading.Thread(
            target=self._load, args=[ahead], name="onward-shard", daemon=True
        )
        if ahead:
            self._thread.start()

    def _load(self, ahead: bool) -> None:
        try:
            self._shard = Shard(self.spec) if ahead else Shard.seeded(self.spec)
        except BaseException as error:
            self._error = error

    def _has_loaded(self, seconds: float) -> bool:
        self._thread.join(seconds)
        return not self._thread.is_alive()

    def length(self) -> int:
        if self._thread.ident is None:
            HOST.seed(self.spec.seed)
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

    def next(self) -> Batch | PartialBatch | None:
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


class Host:
    """Starts and ends the process that forks a holder for every second shard of a pass."""

    def __init__(self, specs: Sequence[ShardSpec], options: Mapping[str, Any]) -> None:
        self.specs = specs
        context: Any = options.get("multiprocessing_context")
        if context is None or isinstance(context, str):
            context = multiprocessing.get_context(context)
        self.connection, theirs = context.Pipe()
        arguments = (theirs, specs, _holders_options(options))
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
    """Return the options for a holder's own workers: none if it can do the work of the one."""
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
    """Talks to the process that holds a shard, and keeps `_AHEAD` requests under way."""

    def __init__(self, host: Host, number: int, start: int, alive: Callable[[], None]) -> None:
        """Have the host load its shard of that number, which has `start` samples before it."""
        self.spec, self.is_closed = replace(host.specs[number], start=start), False
        self._host, self._alive = host, alive
        self._early: deque[Batch | PartialBatch | None] = deque()
        self._is_drained = False
        for request in [(number, start), *[_NEXT] * _AHEAD]:
            host.send(request)

    def length(self) -> int:
        while True:  # The holder before has answered its last requests with None.
            wait_for_load(self._host.connection.poll, self._alive)
            if (length := self._receive()) is not None:
                return int(length)

    def next(self) -> Batch | PartialBatch | None:
        item: Batch | PartialBatch | None = (
            self._early.popleft() if self._early else self._receive()
        )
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
                f"The loader worker that holds the shard {self.spec.path} has ended unexpectedly, "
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


def _host(loop: Connection, specs: Sequence[ShardSpec], options: Mapping[str, Any]) -> None:
    """Lend the connection to one holder after the other, and end as one that fails does."""
    end_with_parent()
    multiprocessing.current_process().daemon = False  # A daemon may not start processes.
    torch.set_num_threads(1)
    with contextlib.suppress(OSError, EOFError):
        for number, start in iter(loop.recv, None):
            arguments = (loop, replace(specs[number], start=start), options)
            holder = multiprocessing.get_context("fork").Process(target=_hold, args=arguments)
            holder.start()
            holder.join()
            if code := holder.exitcode:
                if code < 0:
                    os.kill(os.getpid(), -code)
                sys.exit(code)


def _hold(loop: Connection, spec: ShardSpec, options: Mapping[str, Any]) -> None:
    """Answer first with the shard's length, and then each request in turn."""
    end_with_parent()
    try:
        shard = Shard.seeded(spec)
        loop.send(shard.length)
        with contextlib.closing(shard.read(options)) as items:
            while (request := loop.recv()) is not None:
                answer = next(items, None) if request == _NEXT else _read_again(shard, request)
                file = io.BytesIO()
                _Sender(file).dump(answer)
                loop.send_bytes(file.getbuffer())
    except Exception as error:
        where = f"in the loader worker for the shard {spec.path}"
        with contextlib.suppress(OSError, EOFError):
            loop.send(error if isinstance(error, OnwardError) else ExceptionWrapper(where=where))
            while loop.recv() is not None:  # Tensors already sent are fetched from this process.
                pass


def _read_again(shard: Shard, lane: Lane) -> tuple[KeptSamples, tuple[Any, ...]]:
    kept = KeptSamples(dict(enumerate(shard.samples_of(lane))))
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
    """Copy an array into torch's own memory, as a sum may depend on how its terms are aligned."""
    return torch.from_numpy(array).clone()
