"""Keeps one round of the rendezvous on machine 0: who has joined, and what each has posted.

PyTorch's elastic rendezvous is not used, as it unpickles whatever is in its store.
"""

import math
from dataclasses import dataclass, field

from onward.supervisor.cluster.messages import NodeInfo, Reply, Request

_PRESENT = 3.0  # A machine that has been silent for longer is not counted among those that wait.


@dataclass(frozen=True, eq=False)
class _Post:
    """One heartbeat, with the state that was current at it."""

    state: str


@dataclass(eq=False)
class Participant:
    """What the round knows of one machine's connection."""

    heard_at: float = -math.inf
    seen: dict[str, _Post] = field(default_factory=dict)  # by key: what it was last told


class Rendezvous:
    """Answers the machines' requests. It is *open* at first, and then *complete*.

    It completes when the most machines are there, or `last_call` seconds after there were enough,
    machine 0 among them. Those are its members for good; later ones wait for the next round.
    """

    def __init__(self, nodes: tuple[int, int], last_call: float) -> None:
        (self._least, self._most), self._last_call = nodes, last_call
        self._posts: dict[str, _Post] = {}
        self._joined: dict[Participant, NodeInfo] = {}
        self._members: dict[Participant, NodeInfo] = {}
        self._deadline = math.inf

    def answer(self, participant: Participant, request: Request, now: float) -> Reply:
        """Take in a machine's heartbeat and state, and tell it what is new."""
        participant.heard_at = now
        if request.name and request.state is not None:
            self._posts[request.name] = _Post(request.state)
        elif request.name in self._posts:
            self._posts[request.name] = _Post(self._posts[request.name].state)
        if request.node:
            self._joined[participant] = request.node
        present = [each for each in self._joined if now - each.heard_at < _PRESENT]
        if not self._members:
            self._complete_if_due(present, now)
        has_room = 0 < len(self._members) < self._most
        is_let_in = request.node and participant in self._members
        return Reply(
            news=self._news(participant, request.follows),
            members=list(self._members.values()) if is_let_in else None,
            waiting=sum(each not in self._members for each in present) if has_room else 0,
        )

    def leave(self, participant: Participant) -> None:
        """Forget a machine whose connection has closed. What it has posted stays."""
        self._joined.pop(participant, None)

    def _complete_if_due(self, present: list[Participant], now: float) -> None:
        present = sorted(present, key=lambda each: self._joined[each].machine)[: self._most]
        if len(present) < self._least or self._joined[present[0]].machine:
            self._deadline = math.inf
            return
        self._deadline = min(self._deadline, now + self._last_call)
        if len(present) == self._most or now >= self._deadline:
            self._members = {each: self._joined[each] for each in present}

    def _news(self, participant: Participant, keys: list[str]) -> dict[str, str | None]:
        news = {}
        for key in keys:
            post, before = self._posts.get(key), participant.seen.get(key)
            if post and post is not before:
                participant.seen[key] = post
                news[key] = None if before and before.state == post.state else post.state
        return news
