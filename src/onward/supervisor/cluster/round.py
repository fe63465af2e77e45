"""Shows a supervisor one round of the rendezvous: who is in, and what each has posted."""

import contextlib
import math
import os
import pickle
import socket
import threading
import time
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, Generic, TypeVar

from onward.supervisor.agent import RendezvousAgent
from onward.supervisor.cluster.messages import CoordinatorState, MemberState, NodeInfo

Own = TypeVar("Own", CoordinatorState, MemberState)
Theirs = TypeVar("Theirs", CoordinatorState, MemberState)

# Seconds of silence after which a machine counts as lost.
SILENCE = 10.0
_CONNECT_PATIENCE = 40.0  # Torch looks up each end's name, and a name server may never answer.
POLL_INTERVAL = 0.05


class Round(Generic[Own, Theirs]):
    """A local copy of the round's store, which a thread keeps up to date through the agent.

    The thread sends a heartbeat and `own_state`, and fills `received`, `members` and `waiting`. So
    no method blocks on the network, and any thread may call.
    """

    def __init__(self, agent: RendezvousAgent, own_state: Own) -> None:
        self.own_state: Own = own_state
        self.received: dict[str, Theirs] = {}  # by key, the newest state
        self.members: list[NodeInfo] | None = None  # by number, once the rendezvous is complete
        self.waiting = 0  # machines that could be let in
        self._name: str | None = None
        self._posted: Own | None = None
        self._heard_at: dict[str, float] = {}
        self._answered_at, self._answer_due = 0.0, math.inf
        self._join: tuple[str, bytes, int, int, float] | None = None
        self._changing, self._changed = threading.Lock(), threading.Event()
        self._connection = agent.open_round()
        self._thread = threading.Thread(target=self._exchange, name="onward-round", daemon=True)
        self._thread.start()

    def join(self, node: NodeInfo, nodes: tuple[int, int], last_call: float) -> None:
        """Enter the rendezvous. Once there are enough machines, it waits `last_call` for more."""
        self._join = (f"machine-{node.machine}", pickle.dumps(node), *nodes, last_call)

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
        """Wait up to `patience` seconds for the state to reach the store. Return if it has."""
        deadline = time.monotonic() + patience
        while (
            self._posted is not self.own_state and not self.is_lost and time.monotonic() < deadline
        ):
            time.sleep(POLL_INTERVAL)
        return self._posted is self.own_state

    @property
    def is_lost(self) -> bool:
        """Whether the store is gone or out of reach."""
        return not self._thread.is_alive() or time.monotonic() > self._answer_due

    def is_silent(self, name: str) -> bool:
        """Tell whether the machine that posts under this key has sent no heartbeat for too long."""
        # By the last answer and not by the clock: while we do not listen, nobody is silent.
        return self._answered_at - self._heard_at[name] > SILENCE

    def _exchange(self) -> None:
        with contextlib.suppress(EOFError, OSError):
            self._connection.recv()
            self._answer_due = time.monotonic() + _CONNECT_PATIENCE
            while True:
                self._changed.clear()
                name, own_state, heard_at = self._name, self.own_state, self._heard_at
                is_new = name and own_state is not self._posted
                data = pickle.dumps(own_state) if is_new else None
                self._connection.send((name, data, list(heard_at), self._join))
                news, node_infos, self.waiting = self._connection.recv()
                now, self._posted = time.monotonic(), own_state if name else None
                self.received = self.received | {
                    n: pickle.loads(new) for n, new in news.items() if new
                }
                heard_at.update(dict.fromkeys(news, now))
                self._answered_at, self._answer_due = now, now + SILENCE
                if node_infos and not self.members:
                    self.members = sorted(
                        map(pickle.loads, node_infos), key=lambda node: node.machine
                    )
                self._changed.wait(POLL_INTERVAL)

    def close(self) -> None:
        end = socket.socket(fileno=os.dup(self._connection.fileno()))
        with end, contextlib.suppress(OSError):
            end.shutdown(socket.SHUT_RDWR)
        self._changed.set()
        self._thread.join()
        self._connection.close()
