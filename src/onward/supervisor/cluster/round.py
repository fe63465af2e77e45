"""Shows a supervisor one round of the rendezvous: who is in, and what each has posted."""

import contextlib
import socket
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, Generic, TypeVar

import psutil

from onward.errors import UsageError
from onward.supervisor.cluster.authentication import Channel, Credentials, SecretUnreadable
from onward.supervisor.cluster.encoding import decode, encode
from onward.supervisor.cluster.messages import (
    CoordinatorState,
    MemberState,
    NodeInfo,
    Reply,
    Request,
)
from onward.supervisor.ranks import resolve

Own = TypeVar("Own", CoordinatorState, MemberState)
Theirs = TypeVar("Theirs", CoordinatorState, MemberState)

# Seconds of silence after which a machine counts as lost.
SILENCE = 10.0
_CONNECT_PATIENCE = 20.0
_CONNECT_PAUSE = 0.2
POLL_INTERVAL = 0.05


class Round(Generic[Own, Theirs]):
    """A local copy of the round, which a thread keeps up to date through machine 0's gate.

    The thread sends a heartbeat and `own_state`, and fills `received`, `members` and `waiting`. So
    no method blocks on the network, and any thread may call.
    """

    def __init__(
        self,
        host: str,
        port: int,
        credentials: Credentials,
        own_state: Own,
        workers: Callable[[], list[psutil.Process]] = list,
    ) -> None:
        """`workers` lists the attempt's processes. A late template's are no descendants of ours."""
        self._workers = workers
        self.own_state: Own = own_state
        self.received: dict[str, Theirs] = {}  # by key, the newest state
        self.members: list[NodeInfo] | None = None  # by number, once the rendezvous is complete
        self.waiting = 0  # machines that could be let in
        self.refusal: SecretUnreadable | None = None  # set if the round is lost for that
        self._host, self._port, self._credentials = host, port, credentials
        self._name: str | None = None
        self._posted: Own | None = None
        self._heard_at: dict[str, float] = {}
        self._answered_at, self._answer_due = 0.0, time.monotonic() + _CONNECT_PATIENCE
        self._node: NodeInfo | None = None
        self._changing, self._changed = threading.Lock(), threading.Event()
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run, name="onward-round", daemon=True)
        self._thread.start()

    def join(self, node: NodeInfo) -> None:
        """Enter the rendezvous."""
        self._node = node

    def post_as(self, name: str) -> None:
        """Begin to post this machine's state and heartbeat, under this key."""
        self._name, self._posted = name, None

    def subscribe(self, names: Iterable[str]) -> None:
        """Follow what is posted under these keys, and no others."""
        self._heard_at = dict.fromkeys(names, time.monotonic())

    def post(self, **changes: Any) -> None:
        """Change fields of this machine's state. The thread sends it on."""
        with self._changing:
            if any(getattr(self.own_state, name) != value for name, value in changes.items()):
                self.own_state = replace(self.own_state, **changes)
                self._changed.set()

    def flush(self, patience: float) -> bool:
        """Wait up to `patience` seconds for the state to reach machine 0. Return if it has."""
        deadline = time.monotonic() + patience
        while (
            self._posted is not self.own_state and not self.is_lost and time.monotonic() < deadline
        ):
            time.sleep(POLL_INTERVAL)
        return self._posted is self.own_state

    @property
    def is_lost(self) -> bool:
        """Whether the round has ended, or machine 0 is out of reach."""
        return not self._thread.is_alive() or time.monotonic() > self._answer_due

    def is_silent(self, name: str) -> bool:
        """Tell whether the machine that posts under this key has sent no heartbeat for too long."""
        # By the last answer and not by the clock: while we do not listen, nobody is silent.
        return self._answered_at - self._heard_at[name] > SILENCE

    def _run(self) -> None:
        """Try to connect until that succeeds, and then exchange news until the round ends."""
        while not self._closed.is_set() and not self._answered_at:
            try:
                # Looked up each time, as a machine may come back with another address.
                address = resolve(self._host)[1], self._port
                with socket.create_connection(address, SILENCE) as connection:
                    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
                    self._exchange(Channel(connection, self._credentials))
            except SecretUnreadable as refusal:
                self.refusal = refusal
                return
            except (OSError, UsageError):
                if not self._answered_at:
                    self._closed.wait(_CONNECT_PAUSE)

    def _exchange(self, channel: Channel) -> None:
        own_ports: dict[int, bool] = {}
        while not self._closed.is_set():
            self._changed.clear()
            name, own_state, heard_at = self._name, self.own_state, self._heard_at
            state = encode(own_state) if name and own_state is not self._posted else None
            node = None if self.members else self._node
            request = Request(name, state, list(heard_at), node, own_ports)
            reply: Reply = decode(channel.ask(encode(request).encode()))
            now, self._posted = time.monotonic(), own_state if name else None
            self.received = self.received | {n: decode(new) for n, new in reply.news.items() if new}
            heard_at.update(dict.fromkeys(reply.news, now))
            self._answered_at, self._answer_due = now, now + SILENCE
            self.members, self.waiting = self.members or reply.members, reply.waiting
            found = _ports_of(self._workers(), self._port) if reply.unknown_ports else set()
            own_ports = {port: port in found for port in reply.unknown_ports}
            if not any(own_ports.values()):  # A worker that waits is answered for at once.
                self._changed.wait(POLL_INTERVAL)

    def close(self) -> None:
        """Have the thread end. It is not waited for, as the network may be holding it."""
        self._closed.set()
        self._changed.set()


def _ports_of(workers: list[psutil.Process], port: int) -> set[int]:
    """Return the local ports of the connections that these, or our descendants, have to `port`."""
    found: set[int] = set()
    for process in {*workers, *psutil.Process().children(recursive=True)}:
        with contextlib.suppress(psutil.Error):
            connections = process.net_connections("tcp")
            found.update(each.laddr[1] for each in connections if each.raddr[1:] == (port,))
    return found
