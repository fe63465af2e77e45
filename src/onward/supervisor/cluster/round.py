"""One round of the rendezvous, as a supervisor sees it: who is in, and what each has posted."""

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

from onward.supervisor.agent import Agent
from onward.supervisor.cluster.messages import Card, Orders, Report

Own = TypeVar("Own", Orders, Report)
Theirs = TypeVar("Theirs", Orders, Report)

# Seconds of silence after which a machine counts as lost.
SILENCE = 10.0
_CONNECT_PATIENCE = 40.0  # Torch looks up each end's name, and a name server may never answer.
PAUSE = 0.05


class Round(Generic[Own, Theirs]):
    """A thread keeps this up to date. No method blocks on the network, and any thread may call."""

    def __init__(self, agent: Agent, notice: Own) -> None:
        self.notice: Own = notice
        self.heard: dict[str, Theirs] = {}  # by name, the newest notice
        self.members: list[Card] | None = None  # by number, once the rendezvous is complete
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

    def join(self, card: Card, nodes: tuple[int, int], last_call: float) -> None:
        """`last_call` is how long to wait for more machines once there are enough."""
        self._join = (f"machine-{card.machine}", pickle.dumps(card), *nodes, last_call)

    def speak_as(self, name: str) -> None:
        self._name, self._posted = name, None

    def listen_to(self, names: Iterable[str]) -> None:
        self._heard_at = dict.fromkeys(names, time.monotonic())

    def post(self, **changes: Any) -> None:
        with self._changing:
            if any(getattr(self.notice, name) != value for name, value in changes.items()):
                self.notice = replace(self.notice, **changes)
                self._changed.set()

    def flush(self, patience: float) -> bool:
        """Wait until the notice is in the store. Returns whether it is."""
        deadline = time.monotonic() + patience
        while self._posted is not self.notice and not self.is_lost and time.monotonic() < deadline:
            time.sleep(PAUSE)
        return self._posted is self.notice

    @property
    def is_lost(self) -> bool:
        """Whether the store is gone or out of reach."""
        return not self._thread.is_alive() or time.monotonic() > self._answer_due

    def is_silent(self, name: str) -> bool:
        # By the last answer and not by the clock: while we do not listen, nobody is silent.
        return self._answered_at - self._heard_at[name] > SILENCE

    def _exchange(self) -> None:
        with contextlib.suppress(EOFError, OSError):
            self._connection.recv()
            self._answer_due = time.monotonic() + _CONNECT_PATIENCE
            while True:
                self._changed.clear()
                name, notice, heard_at = self._name, self.notice, self._heard_at
                is_new = name and notice is not self._posted
                data = pickle.dumps(notice) if is_new else None
                self._connection.send((name, data, list(heard_at), self._join))
                news, cards, self.waiting = self._connection.recv()
                now, self._posted = time.monotonic(), notice if name else None
                self.heard = self.heard | {n: pickle.loads(new) for n, new in news.items() if new}
                heard_at.update(dict.fromkeys(news, now))
                self._answered_at, self._answer_due = now, now + SILENCE
                if cards and not self.members:
                    self.members = sorted(map(pickle.loads, cards), key=lambda card: card.machine)
                self._changed.wait(PAUSE)

    def close(self) -> None:
        end = socket.socket(fileno=os.dup(self._connection.fileno()))
        with end, contextlib.suppress(OSError):
            end.shutdown(socket.SHUT_RDWR)
        self._changed.set()
        self._thread.join()
        self._connection.close()
