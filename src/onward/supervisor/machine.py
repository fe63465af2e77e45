"""Carries out attempts when this machine is the only one. `cluster` does so for several."""

import contextlib
import os
import shutil
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from onward.config.settings import Settings
from onward.protocol.status import shared_file
from onward.supervisor.agent import Agent
from onward.supervisor.failures import Outcome
from onward.supervisor.group import WorkerGroup
from onward.supervisor.network import LOOPBACK, listen
from onward.supervisor.open_run import OpenRun
from onward.supervisor.peers import Peers
from onward.supervisor.ranks import RankLayout, process_count
from onward.supervisor.task import Program


class Machine:
    def __init__(self, worker_group: WorkerGroup) -> None:
        self._worker_group = worker_group
        self._agent: Agent | None = None

    def attempt(
        self,
        open_run: OpenRun,
        program: Program,
        accepted: frozenset[int],
        cold: bool,
        on_began: Callable[[], None],
    ) -> Outcome:
        with contextlib.ExitStack() as stack:
            rank_layout = self._rank_layout(self._worker_group.settings(open_run), program, stack)
            return self._worker_group.attempt(
                open_run, program, accepted, rank_layout, cold, Peers(), on_began
            )

    def _rank_layout(
        self, settings: Settings, program: Program, stack: contextlib.ExitStack
    ) -> RankLayout:
        """Each attempt gets a fresh place to meet, which lasts as long as the stack."""
        size, meeting = process_count(settings), shared_file()
        stack.callback(os.close, meeting)
        rank_layout = RankLayout(size, size, address=f"file:///proc/{os.getpid()}/fd/{meeting}")
        if size == 1:
            return rank_layout
        if self._agent or _can_use_our_store(program):
            if not self._agent:
                listener = listen(LOOPBACK, settings.port)
                port = listener.getsockname()[1]
                self._agent = Agent(self._worker_group.reaper, LOOPBACK, port, listener)
            stack.enter_context(self._agent.open_round())
            rank_layout = replace(rank_layout, port=self._agent.port, has_store=True)
        else:
            with listen(LOOPBACK, settings.port) as probe:
                rank_layout = replace(rank_layout, port=probe.getsockname()[1])
        if sys.platform != "linux":
            return replace(rank_layout, address=f"tcp://{LOOPBACK}:{rank_layout.port}")
        return rank_layout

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
