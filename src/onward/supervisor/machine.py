"""Carries out attempts when this machine is the only one. `cluster` does so for several."""

import contextlib
import os
import shutil
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from onward.config.settings import Settings
from onward.protocol.board import shared_file
from onward.supervisor.agent import Agent
from onward.supervisor.crew import Crew
from onward.supervisor.home import Home
from onward.supervisor.network import LOOPBACK, listen
from onward.supervisor.outcome import Outcome
from onward.supervisor.peers import Peers
from onward.supervisor.roster import Roster, process_count
from onward.supervisor.task import Program


class Machine:
    def __init__(self, crew: Crew) -> None:
        self._crew = crew
        self._agent: Agent | None = None

    def attempt(
        self,
        home: Home,
        program: Program,
        accepted: frozenset[int],
        cold: bool,
        on_began: Callable[[], None],
    ) -> Outcome:
        with contextlib.ExitStack() as stack:
            roster = self._roster(self._crew.settings(home), program, stack)
            return self._crew.attempt(home, program, accepted, roster, cold, Peers(), on_began)

    def _roster(self, settings: Settings, program: Program, stack: contextlib.ExitStack) -> Roster:
        """Each attempt gets a fresh place to meet, which lasts as long as the stack."""
        size, meeting = process_count(settings), shared_file()
        stack.callback(os.close, meeting)
        roster = Roster(size, size, address=f"file:///proc/{os.getpid()}/fd/{meeting}")
        if size == 1:
            return roster
        if self._agent or _can_use_our_store(program):
            if not self._agent:
                listener = listen(LOOPBACK, settings.port)
                port = listener.getsockname()[1]
                self._agent = Agent(self._crew.guardian, LOOPBACK, port, listener)
            stack.enter_context(self._agent.open_round())
            roster = replace(roster, port=self._agent.port, has_store=True)
        else:
            with listen(LOOPBACK, settings.port) as probe:
                roster = replace(roster, port=probe.getsockname()[1])
        if sys.platform != "linux":
            return replace(roster, address=f"tcp://{LOOPBACK}:{roster.port}")
        return roster

    def close(self) -> None:
        if self._agent:
            self._agent.close()
            self._agent = None


def _can_use_our_store(program: Program) -> bool:
    """Left to itself, its rank 0 would open one on every interface.

    Another Python may have another torch, which need not understand our store.
    """
    found = shutil.which(program.words[0], path=program.environment.get("PATH"))
    is_ours = bool(found and Path(found).absolute().parent == Path(sys.executable).parent)
    return is_ours and not program.uses_onward
