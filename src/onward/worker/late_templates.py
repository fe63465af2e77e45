"""Decides where in the script's set-up an attempt leaves a template behind; see `fork.py`."""

import contextlib
import functools
import os
import resource
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from multiprocessing.connection import Pipe
from multiprocessing.reduction import send_handle

import torch

from onward.config.settings import Settings
from onward.introspect.frames import has_handlers
from onward.loop.attempt import SetUp
from onward.loop.core import Core
from onward.protocol.messages import PROBE_VARIABLE, CleanUp, Forking, Join, LateTemplate, RankInfo
from onward.tensors import openmp, torch_private
from onward.tensors.devices import make_current
from onward.tensors.distributed.deferred import DeferredGroup
from onward.tensors.distributed.group import Group
from onward.tensors.first_use import FirstUse
from onward.worker import fork
from onward.worker.connection import SupervisorConnection
from onward.worker.fork_obstacles import (
    Holdings,
    obstacle_in_libraries,
    obstacle_in_set_up,
    obstacle_to_any_fork,
    open_files,
    threads,
)
from onward.worker.frameworks import Framework, needs_group
from onward.worker.trials import current_trials

_WORTH_KEEPING = 0.5  # seconds of set-up since the last template


class LateTemplates(SetUp):
    """Follows one attempt from its fork to its first loop, and offers templates on the way.

    The last moment is the entry into the loop or, if that comes first, the first use of the device
    or the process group. A template is also left at Onward's calls before that, once enough work
    has been done, in case something comes in the way later. Each replaces the one before.

    A script with a library's trainer has no run yet, so its forks just go on from there. Any other
    fork joins the supervisor, and takes up the state and the decisions that are the newest by then.
    """

    def __init__(self, supervisor: SupervisorConnection) -> None:
        self._supervisor = supervisor
        self._device_use, self._group_use = FirstUse(self.before_device), FirstUse(self.before_use)
        self._core: Core | None = None
        self._rank_info = RankInfo()  # Each attempt's ranks meet at another address.
        self._awaits_use = False  # of the device or of the process group
        self._device: torch.device | None = None  # that is still to be made current
        self._actions: list[Callable[[], None]] = []  # that wait for it
        self._connect: Callable[[], None] = lambda: None  # joins the other ranks, once
        self._has_template = self._is_hindered = False  # by any offer, and at the last one
        self._before: Holdings | None = None  # None while no template may be offered
        self._offered_at = time.monotonic()
        self._lock = threading.RLock()

    @property
    def is_wanted(self) -> bool:
        """Whether this attempt may leave templates. A probe keeps what it knows in its process."""
        is_allowed = self._supervisor.status.forking == Forking.WARM
        is_probed = PROBE_VARIABLE in os.environ or bool(self._core and self._core.probe)
        return is_allowed and not is_probed and not any(t.is_stored for t in current_trials())

    def put_off_set_up(
        self, framework: Framework, settings: Settings, rank_info: RankInfo
    ) -> tuple[torch.device, Group]:
        """Stand in for `Framework.set_up`, but start the device and the group at first use."""
        self._rank_info, device = rank_info, framework.find_device(settings, rank_info)
        has_group = needs_group(settings, rank_info)
        if device.type == "cpu" and not has_group:
            return device, Group()
        group = DeferredGroup(rank_info.rank, rank_info.size, self.before_use)
        self._awaits_use, self._device = True, device
        self._connect = lambda: group.connect(
            lambda: framework.join_ranks(settings, self._rank_info, device, True)
        )
        if device.type != "cpu":
            torch_private.make_current_on_start(device)
            self._device_use.watch_device(torch.get_device_module(device))
        if has_group:
            self._group_use.watch_group((group.rank, group.size))
        return device, group if has_group else Group()

    def watch_libraries(self) -> None:
        """Begin, in a script whose libraries will start the device and the group by themselves."""
        self._awaits_use = True
        for _, module in torch_private.device_modules():
            self._device_use.watch_device(module)
        self._group_use.watch_group()
        self.begin(None)

    def begin(self, core: Core | None) -> None:
        """Hear that the script's set-up begins. What Onward holds by now is in nobody's way."""
        fork.Inheritance.may_have_pool |= core is not None  # `start` has set the threads.
        self._core, self._before, self._offered_at = core, Holdings.now(), time.monotonic()

    def close(self) -> None:
        """Offer nothing more, and start whatever is still put off."""
        self._before = None
        self.before_use()

    # What the run tells

    def progress(self) -> None:
        if time.monotonic() - self._offered_at > _WORTH_KEEPING:
            self._offer("in its set-up")

    def with_device(self, action: Callable[[], None]) -> None:
        if self._device and self._device.type != "cpu":
            self._actions.append(action)
        else:
            action()

    def before_device(self) -> None:
        """Start the device, but wait for no rank: one may hold a lock that the others want."""
        if not self._supervisor.is_this_process:  # A loader worker goes on being told its rank.
            return
        with self._lock:
            self._device_use.close()
            if self._awaits_use:
                self._awaits_use = False
                self._offer("before it uses the device or the process group")
                if self._is_hindered:  # That obstacle is the one to name, and not the device.
                    self._before = None
            if device := self._device:
                # Each thread has a current device of its own, so the main one starts it again.
                self._device = None if _is_main_thread() else device
                make_current(device)
            while self._actions:
                self._actions.pop(0)()

    def before_use(self) -> None:
        if self._supervisor.is_this_process:
            with self._lock:
                self.before_device()
                self._group_use.close()
                self._connect()

    def at_loop(self) -> None:
        if not self._awaits_use:
            self._offer("before its loop")
        self.before_use()
        self._before = None
        if self._has_template and self._supervisor.is_this_process and has_handlers():
            self._supervisor.connection.send(CleanUp())

    # Leaving a template

    def _offer(self, where: str) -> None:
        if self._before and self._supervisor.is_this_process and self.is_wanted:
            self._leave_template(self._before, where)
            self._offered_at = time.monotonic()
            if resource.getrlimit(resource.RLIMIT_DATA)[0] >= 0:
                openmp.start_threads()

    def _leave_template(self, before: Holdings, where: str) -> None:
        supervisor, core = self._supervisor, self._core
        if core:
            core.snapshots.close()  # It opens its memory again when it needs that.
        with self._group_use.unwatched():
            obstacle = obstacle_to_any_fork()
        now = before if obstacle else Holdings.now()
        if obstacle := obstacle or obstacle_in_set_up(before, now):
            self._name_obstacle(obstacle, where)
            return
        self._has_template, self._is_hindered = True, False
        status = supervisor.status.copy()
        inheritance = fork.Inheritance(now.mappings)
        let_go = core.state.forget_files if core else lambda: None
        ours, its = Pipe()
        with ours, its, contextlib.suppress(BlockingIOError, MemoryError):  # no room for a process
            if fork.leave_late_template(supervisor.connection, its, inheritance, let_go):
                self._go_on_in_fork(status, before, now)
            elif obstacle := obstacle_in_libraries(before):
                self._name_obstacle(obstacle, where)
            else:
                supervisor.connection.send(LateTemplate(None))
                send_handle(supervisor.connection, ours.fileno(), 0)

    def _name_obstacle(self, obstacle: str, where: str) -> None:
        self._is_hindered = True
        if _is_main_thread():  # No other may use the connection.
            self._supervisor.connection.send(LateTemplate(f"the script {obstacle} {where}"))

    def _go_on_in_fork(self, status: bytes, before: Holdings, at_fork: Holdings) -> None:
        supervisor = self._supervisor
        supervisor.note_fork()
        supervisor.status.put_back(status)
        if self._core:
            point = supervisor.ask(Join(os.getpid()))
            os.setpgid(0, 0)
            self._core.go_on_in_fork(point)
            self._rank_info = point.rank_info
        own = frozenset(open_files()) - at_fork.files
        self._before = replace(before, files=before.files | own, threads=frozenset(threads()))


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


@functools.cache
def late_templates(supervisor: SupervisorConnection) -> LateTemplates:
    """Return the one of this process."""
    return LateTemplates(supervisor)
