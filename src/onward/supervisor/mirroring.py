"""Opens a launch's mirror, and says how the launch waits for it at its end."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

from onward.config.settings import Settings
from onward.errors import FAILED, FINISHED, STOPPED, OnwardError, UsageError
from onward.format import JobKind
from onward.runs.launch import Launch
from onward.supervisor.group import WorkerGroup
from onward.supervisor.open_run import OpenRun

if TYPE_CHECKING:
    from onward.mirror.mirror import Mirror


class StoppedEarly(OnwardError):
    """A signal has ended the launch before it opened its folder."""

    def __init__(self, exit_code: int) -> None:
        super().__init__("stopped before the run was fetched from its mirror")
        self.exit_code = exit_code


@contextlib.contextmanager
def mirror_of(launch: Launch, worker_group: WorkerGroup) -> Iterator["Mirror | None"]:
    """Hold the lease of the launch's mirror, if it has one."""
    if not (url := Settings.of(launch.given({})).mirror):
        yield None
        return
    if launch.command.kind in (JobKind.CYCLE, JobKind.SPLITS):
        raise UsageError(
            f"`onward {launch.command.kind}` cannot keep a mirror of its program's checkpoints. "
            "Take `mirror` out of its config."
        )
    from onward.mirror.mirror import Mirror  # A launch without one imports nothing of it.

    def check() -> None:
        if stop := worker_group.stopper.signalled():
            raise StoppedEarly(stop.code)

    with contextlib.closing(Mirror(url, worker_group.say, check)) as mirror:
        mirror.open()
        yield mirror


def wait_for_mirror(
    open_run: OpenRun, worker_group: WorkerGroup, code: int
) -> tuple[int, str] | None:
    """Wait until the mirror has all that is saved. If it does not, return the exit code and why.

    A finished run waits out any outage, unless it is asked to stop. Any other waits for `--grace`.
    """
    mirror, stopper = open_run.mirror, worker_group.stopper
    # A script that has not got to `start` may have been about to name another folder.
    if not mirror or not (mirror.is_following or code == FINISHED):
        return None
    mirror.follow(open_run.folder)

    def gives_up(outage: float) -> bool:
        is_ending = code != FINISHED or stopper.is_asked(open_run)
        return stopper.is_urgent or (is_ending and outage > open_run.settings.grace)

    if not (cause := mirror.flush(code == FINISHED, gives_up)):
        return None
    if mirror.lost:
        return FAILED, f"{cause}, so this launch has ended. Its own state is only on this machine."
    advice = "Launch it again on this machine to finish the upload."
    return code or STOPPED, f"The mirror {mirror.url} lacks the run's last state: {cause}. {advice}"
