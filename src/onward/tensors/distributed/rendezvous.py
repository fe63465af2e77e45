"""The agent: the process that speaks to PyTorch's elastic rendezvous for a supervisor.

It imports torch once and forks for each round. A call to a store can block for good when the
network is cut, and killing the fork is the one sure way out. It also gives each round a fresh
store, without which workers would find the addresses of an earlier attempt.

Over a round's connection, the supervisor sends `(host, port, listener)`, the last being the
descriptor of a listening socket if this agent is to host the store. After that each request is
answered in turn: see `_Round.exchange`.
"""

import contextlib
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from datetime import timedelta
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle

import torch
from torch.distributed import TCPStore  # type: ignore[attr-defined]
from torch.distributed.elastic.rendezvous.c10d_rendezvous_backend import C10dRendezvousBackend
from torch.distributed.elastic.rendezvous.dynamic_rendezvous import (
    DynamicRendezvousHandler,
    RendezvousTimeout,
)

_RUN = "onward"  # A store serves one round of one run, so any name will do.
_STORE_TIMEOUT = timedelta(seconds=20)
_JOIN_TIMEOUT = timedelta(days=365)  # A wait for machines ends when the user says so.
_LOOK_EVERY = 0.25
_LIBUV_TAKES_A_SOCKET = torch.__version__ >= "2.8"

# This machine's name and `NodeInfo`, the least and most machines, and the seconds to wait for more.
JoinRequest = tuple[str, bytes, int, int, float]


def main() -> None:
    """Begin a round for each socket that the supervisor sends, and end the one before."""
    # Or rank 0 would start a second store, on every interface.
    os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
    supervisor, fork = Connection(int(sys.argv[1])), 0
    with contextlib.suppress(EOFError, OSError):
        while True:
            descriptor = recv_handle(supervisor)
            if fork:
                os.kill(fork, signal.SIGKILL)
                os.waitpid(fork, 0)
            if not (fork := os.fork()):
                _exit_after(lambda: _serve(Connection(descriptor)))  # noqa: B023
            os.close(descriptor)


def _exit_after(work: Callable[[], None]) -> None:
    """Do the work, then end the round's process, after which the supervisor begins another."""
    try:
        work()
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(0)


def _serve(supervisor: Connection) -> None:
    """Answer the supervisor's requests for one round."""
    host, port, listener = supervisor.recv()
    supervisor.send(None)  # Torch is loaded, so from now on silence is the network's.
    round_ = _Round(host, port, listener)
    while True:
        supervisor.send(round_.exchange(*supervisor.recv()))


class _Round:
    """One round's `TCPStore`, with the machines' states and heartbeats and their rendezvous."""

    def __init__(self, host: str, port: int, listener: int | None) -> None:
        self._host, self._port = host, port
        self._store = self._connect(listener)
        self._heartbeat = self._version = 0
        self._heartbeats: dict[str, list[bytes]] = {}
        self._has_joined = False
        self._node_infos: list[bytes] | None = None
        self._waiting = 0

    def _connect(self, listener: int | None = None) -> TCPStore:
        return TCPStore(
            self._host,
            self._port,
            is_master=listener is not None,
            timeout=_STORE_TIMEOUT,
            wait_for_workers=False,
            master_listen_fd=listener,
            use_libuv=_LIBUV_TAKES_A_SOCKET,
        )

    def exchange(
        self, name: str | None, state: bytes | None, others: list[str], join: JoinRequest | None
    ) -> tuple[dict[str, bytes | None], list[bytes] | None, int]:
        """Send a heartbeat under `name`, post `state` if there is a new one, and read the others.

        Returns those with a new heartbeat, each with its state if that is new too; every member's
        pickled `NodeInfo`, once the rendezvous is complete; and how many machines wait to join.
        """
        if join and not self._has_joined:
            self._has_joined = True
            threading.Thread(target=_exit_after, args=(lambda: self._join(*join),)).start()
        if state is not None:
            self._store.set(f"{_RUN}/state/{name}", state)  # type: ignore[arg-type]
            self._version += 1
        if name:
            self._heartbeat += 1
            self._store.set(f"{_RUN}/heartbeat/{name}", f"{self._version} {self._heartbeat}")
        news: dict[str, bytes | None] = {}
        for other in others:
            key, before = f"{_RUN}/heartbeat/{other}", self._heartbeats.get(other)
            if not (before or self._store.check([key])):
                continue
            if (heartbeat := self._store.get(key).split()) != before:
                is_new = not before or heartbeat[0] != before[0]
                news[other] = self._store.get(f"{_RUN}/state/{other}") if is_new else None
                self._heartbeats[other] = heartbeat
        return news, self._node_infos, self._waiting

    def _join(self, name: str, node_info: bytes, least: int, most: int, last_call: float) -> None:
        """Meet the other machines, then keep count of those that come later. Runs on a thread."""
        store = self._connect()  # A client that waits for a key can do nothing else.
        timeout = RendezvousTimeout(join=_JOIN_TIMEOUT, last_call=timedelta(seconds=last_call))
        handler = DynamicRendezvousHandler.from_backend(
            _RUN, store, C10dRendezvousBackend(store, _RUN), least, most, name, timeout
        )
        met = handler.next_rendezvous()
        met.store.set(f"node/{met.rank}", node_info)
        self._node_infos = [met.store.get(f"node/{rank}") for rank in range(met.world_size)]
        while True:
            self._waiting = handler.num_nodes_waiting()
            time.sleep(_LOOK_EVERY)
