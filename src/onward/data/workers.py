"""Loader workers: torch's `DataLoader`, fed with requests and shielded from stop signals.

Besides torch, a worker patches multiprocessing's temporary folder and `sys.excepthook`.
"""

import contextlib
import multiprocessing
import multiprocessing.connection
import multiprocessing.util
import os
import shutil
import signal
import sys
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from multiprocessing.process import BaseProcess
from typing import Any

import torch
from torch.utils.data import DataLoader, get_worker_info

from onward.data.batch import Batch
from onward.runs.paths import SCRATCH_VARIABLE
from onward.tensors import torch_private
from onward.tensors.devices import can_pin_memory

# The options of `DataLoader` that concern how batches are read, and not which.
OPTIONS = (
    "num_workers",
    "pin_memory",
    "timeout",
    "worker_init_fn",
    "multiprocessing_context",
    "prefetch_factor",
    "persistent_workers",
)

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGINT)
_DYING = 1.0  # seconds; a killed worker's connections break a moment before it counts as dead


class Workers:
    """Has a fetcher answer requests in loader workers, and yields the answers in order."""

    def __init__(self, fetcher: Any, options: Mapping[str, Any]) -> None:
        """Take a fetcher: `fetcher[request]` is a batch, and `.dataset` is the script's own."""
        self._fetcher, self._options = fetcher, options
        self._idle: list[tuple[_RequestSampler, DataLoader[Any]]] = [self._new_loader()]
        self._generation = 0  # rises whenever the workers' copies of the data set are out of date

    def _new_loader(self) -> tuple["_RequestSampler", DataLoader[Any]]:
        sampler = _RequestSampler()
        options = {
            **self._options,
            "worker_init_fn": _WorkerInit(self._options.get("worker_init_fn")),
        }
        # With no generator of its own, starting a pass would draw from the global one.
        generator = torch.Generator()
        return sampler, DataLoader(
            self._fetcher, None, sampler=sampler, collate_fn=_same, generator=generator, **options
        )

    def read(self, requests: Iterable[Any]) -> Generator[Batch, None, None]:
        # Two passes at once must not share persistent workers.
        sampler, loader = self._idle.pop() if self._idle else self._new_loader()
        sampler.current, generation = requests, self._generation
        with _deaths_named(torch_private.persistent_iterator(loader)), stop_signals_held():
            batches = iter(loader)
        try:
            with _deaths_named(batches):
                yield from batches
        finally:
            if not loader.persistent_workers or generation != self._generation:
                torch_private.shut_down_workers(batches)
            if generation == self._generation:
                self._idle.append((sampler, loader))

    def close(self) -> None:
        """End the persistent workers. A later pass starts new ones."""
        self._generation += 1
        for _, loader in self._idle:
            torch_private.shut_down_workers(torch_private.persistent_iterator(loader))
        self._idle.clear()


def pinned(batch: Batch, options: Mapping[str, Any]) -> Batch:
    """Pin a batch that does not come straight from `Workers`, if the options ask for it."""
    return batch.pin_memory() if options.get("pin_memory") and can_pin_memory() else batch


def is_death_of_worker(error: BaseException) -> bool:
    """Tell whether this is torch's report of a dead worker.

    Torch raises it from a signal handler, and so also inside another loader's data set.
    """
    return isinstance(error, RuntimeError) and str(error).startswith("DataLoader worker (pid")


def is_kill_of_worker(error: BaseException) -> bool:
    """Tell whether this reports a loader worker that got SIGKILL, or went for no known cause."""
    text = str(error).strip()
    if is_death_of_worker(error):
        return "by signal: Killed" in text or text.endswith("exited unexpectedly")
    is_of_shard = text.startswith("The loader worker that holds the shard")
    return is_of_shard and text.endswith(f"exit code {-signal.SIGKILL}")


class _RequestSampler:
    current: Iterable[Any] = ()

    def __iter__(self) -> Iterator[Any]:
        return iter(self.current)


def _same(batch: Any) -> Any:
    return batch


@contextlib.contextmanager
def _deaths_named(batches: object) -> Iterator[None]:
    """Report a lost connection as the death of a worker, if one has died.

    A batch's tensors are fetched from its worker, so a kill may first show as a lost socket.
    """
    try:
        yield
    except (OSError, EOFError) as error:
        workers: dict[Any, BaseProcess] = {
            worker.sentinel: worker for worker in torch_private.worker_processes(batches)
        }
        if not (workers and (ended := multiprocessing.connection.wait(list(workers), _DYING))):
            raise
        dead = workers[ended[0]]
        dead.join(_DYING)
        how = f"exited unexpectedly with exit code {dead.exitcode}"
        if dead.exitcode and dead.exitcode < 0:  # in the words of torch, which may notice first
            how = f"is killed by signal: {signal.strsignal(-dead.exitcode)}."
        raise RuntimeError(f"DataLoader worker (pid {dead.pid}) {how}") from error


@contextlib.contextmanager
def stop_signals_held() -> Iterator[None]:
    """Block the stop signals, so that none ends a new worker before it has set itself up."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


class _WorkerInit:
    """Sets a new worker up, and then calls the script's `worker_init_fn`."""

    def __init__(self, then: Callable[[int], None] | None) -> None:
        self._then = then

    def __call__(self, number: int) -> None:
        end_with_parent()
        info: Any = get_worker_info()
        torch_private.patch_worker_info("dataset", info.dataset.dataset)
        if self._then:
            self._then(number)


def end_with_parent() -> None:
    """End with the process that started this one, and only with it.

    A scheduler signals every process of a job, and the step in hand still needs its batches.
    """
    redirect_leftovers()
    if hasattr(signal, "sigtimedwait"):
        signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
        threading.Thread(target=_follow_parent, args=(os.getppid(),), daemon=True).start()
    else:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])


def redirect_leftovers() -> None:
    """Keep a killed run from leaving temporary files and its workers' tracebacks behind."""
    with contextlib.suppress(KeyError, OSError):
        folder = os.path.join(os.environ[SCRATCH_VARIABLE], str(os.getpid()))
        os.makedirs(folder, exist_ok=True)
        process: Any = multiprocessing.current_process()
        process._config["tempdir"] = folder
        multiprocessing.util.Finalize(None, shutil.rmtree, (folder, True), exitpriority=-100)
    report = sys.excepthook

    def report_own_errors(kind: type[BaseException], *rest: Any) -> None:
        # The thread that hands over tensors gets these when the training process is killed.
        if not issubclass(kind, ConnectionError | EOFError):
            report(kind, *rest)

    sys.excepthook = report_own_errors


def _follow_parent(parent: int) -> None:
    trainer = getattr(multiprocessing.parent_process(), "pid", parent)
    while os.getppid() == parent:
        received = signal.sigtimedwait([signal.SIGTERM], 0.2)
        if received and received.si_pid == trainer:
            break
    os._exit(0)
