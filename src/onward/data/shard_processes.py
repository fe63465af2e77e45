"""With loader workers, each shard loads and stays in a process of its own.

    the training process
    └── two hosts, for one pass, which take the shards in turn
        └── a holder, for one shard, whose end frees all that the load has left behind
            └── loader workers, which share the shard's memory

The hosts spare the training a fork at every border, and the wait for a holder to end.
"""

import contextlib
import io
import multiprocessing
import os
import random
import sys
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from multiprocessing.connection import Connection
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy
import psutil
import torch
from torch._utils import ExceptionWrapper

from onward.data.batch import Batch, Lane
from onward.data.kept import Kept
from onward.data.shard import Part, Plan, Shard
from onward.data.shard_waiting import wait_for_load
from onward.data.workers import end_with_parent, stop_signals_held
from onward.errors import OnwardError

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
