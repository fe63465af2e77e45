"""Where a shard loads and stays: in this process by a thread, or in a process of its own."""

import contextlib
import gc
import multiprocessing
import random
import threading
from collections import deque
from collections.abc import Generator, Mapping
from multiprocessing.connection import Connection
from typing import Any, Protocol

import numpy
import psutil
import torch
from torch._utils import ExceptionWrapper

from onward.data.batch import Batch, Lane
from onward.data.kept import Kept
from onward.data.shard import Part, Plan, Shard
from onward.data.workers import end_with_parent, stop_signals_held
from onward.errors import OnwardError
from onward.frameworks.seeds import HOST

_NEXT = "next"
_AHEAD = 2  # batches that a holding process is asked for before the loop needs them
_PATIENCE = 5.0  # seconds, for a process that has been asked to end


class Holder(Protocol):
    """It begins to load when it is made."""

    plan: Plan
    is_closed: bool

    def length(self) -> int:
        """Wait for the shard. This is called once, and first."""

    def next(self) -> Batch | Part | None: ...

    def samples_of(self, lane: Lane) -> list[Any]: ...

    def close(self) -> None:
        """Let the shard go. Its memory is free when this returns."""


class ThreadHolder:
    def __init__(self, plan: Plan, ahead: bool) -> None:
        """Unless `ahead`, the shard loads when it is needed, under its own seed."""
        self.plan, self.is_closed = plan, False
        self.drew = False  # whether loading was seen to use the global generators
        self._shard: Shard | None = None
        self._items: Generator[Batch | Part, None, None] | None = None
        self._error: BaseException | None = None
        self._thread = threading.Thread(target=self._load, name="onward-shard", daemon=True)
        if ahead:
            self._thread.start()

    def _load(self) -> None:
        try:
            self._shard = Shard(self.plan)
        except BaseException as error:
            self._error = error

    def length(self) -> int:
        if self._thread.ident is None:
            HOST.seed(self.plan.seed)
            undisturbed = _next_draws()
            self._shard = Shard.seeded(self.plan)
            self.drew = _next_draws() != undisturbed
        else:
            self._thread.join()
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
            self._thread.join()
        samples = self._shard and self._shard.weak_samples()
        self._shard = self._items = None
        if samples and samples() is not None:  # It refers to itself.
            gc.collect()
        self.is_closed = True


def _next_draws() -> tuple[float, ...]:
    return torch.rand((), dtype=torch.float64).item(), numpy.random.random(), random.random()


class ProcessHolder:
    """The process loads the shard and then forks the loader workers, which share its memory."""

    def __init__(self, plan: Plan, options: Mapping[str, Any]) -> None:
        self.plan, self.is_closed = plan, False
        context: Any = options.get("multiprocessing_context")
        if context is None or isinstance(context, str):
            context = multiprocessing.get_context(context)
        # Spawned workers would each get a copy of the shard.
        own = {"multiprocessing_context": "fork", "pin_memory": False, "persistent_workers": False}
        self._connection, theirs = context.Pipe()
        arguments = (theirs, plan, {**options, **own})
        self._process = context.Process(target=_serve, args=arguments, daemon=True)
        with theirs, stop_signals_held():
            self._process.start()
        self._early: deque[Batch | Part | None] = deque()
        self._is_drained = False
        for _ in range(_AHEAD):
            self._send(_NEXT)

    def length(self) -> int:
        return int(self._receive())

    def next(self) -> Batch | Part | None:
        item: Batch | Part | None = self._early.popleft() if self._early else self._receive()
        self._is_drained = item is None
        self._send(_NEXT)
        return item

    def samples_of(self, lane: Lane) -> list[Any]:
        self._send(lane)
        while len(self._early) < _AHEAD:
            self._early.append(self._receive())
        kept, states = self._receive()
        # The collate function goes on drawing where reading the samples has left off.
        torch.set_rng_state(torch.from_numpy(states[0]))
        numpy.random.set_state(states[1])
        random.setstate(states[2])
        return list(kept.at(range(len(lane.keys))))

    def _send(self, request: object) -> None:
        with contextlib.suppress(OSError):  # Its last answer, or the lack of one, will tell why.
            self._connection.send(request)

    def _receive(self) -> Any:
        try:
            answer = self._connection.recv()
        except (EOFError, OSError):
            self._process.join(_PATIENCE)
            raise RuntimeError(
                f"The loader worker that holds the shard {self.plan.path} has ended unexpectedly, "
                f"with exit code {self._process.exitcode}"
            ) from None
        if isinstance(answer, ExceptionWrapper):
            answer.reraise()
        if isinstance(answer, OnwardError):
            raise answer
        return answer

    def close(self) -> None:
        if self._is_drained:
            self._send(None)
            self._process.join(_PATIENCE)
        if self._process.is_alive():
            with contextlib.suppress(psutil.Error):
                process = psutil.Process(self._process.pid)
                process.suspend()  # Or it could fork a worker that is not on the list.
                for member in [process, *process.children()]:
                    with contextlib.suppress(psutil.Error):
                        member.kill()
            self._process.join()
        self._connection.close()
        self._early.clear()
        self.is_closed = True


def _serve(loop: Connection, plan: Plan, options: Mapping[str, Any]) -> None:
    """Answer first with the shard's length, and then each request in turn."""
    end_with_parent()
    multiprocessing.current_process().daemon = False  # A daemon may not start workers.
    torch.set_num_threads(1)
    try:
        shard = Shard.seeded(plan)
        loop.send(shard.length)
        with contextlib.closing(shard.read(options)) as items:
            while (request := loop.recv()) is not None:
                loop.send(next(items, None) if request == _NEXT else _again(shard, request))
    except Exception as error:
        where = f"in the loader worker for the shard {plan.path}"
        with contextlib.suppress(OSError, EOFError):
            loop.send(error if isinstance(error, OnwardError) else ExceptionWrapper(where=where))
            while loop.recv() is not None:  # Tensors already sent are fetched from this process.
                pass


def _again(shard: Shard, lane: Lane) -> tuple[Kept, tuple[Any, ...]]:
    kept = Kept(dict(enumerate(shard.samples_of(lane))))
    return kept, (torch.get_rng_state().numpy(), numpy.random.get_state(), random.getstate())
