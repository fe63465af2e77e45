"""Finds and locks the folder in which a program of `cycle` or `splits` keeps its results.

That folder, and not Onward's own, decides which run a command belongs to.
"""

import contextlib
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path

from onward.errors import OnwardError, UsageError
from onward.format import JobOption
from onward.runs.find import all_runs, model_folder, runs_root, split_folder_name
from onward.runs.launch import Launch
from onward.runs.paths import RunPaths
from onward.runs.record import read_record


def earlier_run(launch: Launch) -> Path | None:
    """Return the run that has written to this launch's output, for the command to go on in."""
    given, output = launch.given({}), launch.command.options[JobOption.OUTPUT]
    if "dir" in given or not os.path.isdir(output):
        return None
    root = runs_root(launch.config, given.get("root"))
    for run in reversed(all_runs(model_folder(launch.script, root))):
        with contextlib.suppress(OnwardError):
            command = read_record(RunPaths(run).record).command
            if (command.kind, command.options.get(JobOption.OUTPUT)) == (
                launch.command.kind,
                output,
            ):
                name = split_folder_name(run.name)[1]
                return run if str(given.get("name", name)) == name else None
    return None


def check_writable(folder: Path, what: str) -> None:
    """Refuse a folder that could not be made or written to. `what` names it in the error."""
    nearest = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        reason = "is read-only" if nearest.is_dir() else "is not a folder"
        raise UsageError(f"Cannot write to {what} {folder}: {nearest} {reason}. Choose another.")


@contextlib.contextmanager
def holding(folder: Path) -> Iterator[None]:
    """Keep out a launch that has another run folder, and so another lock, but the same output."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(folder, os.O_RDONLY)
    except OSError as error:
        raise UsageError(f"Cannot write to {folder}: {error.strerror}.") from None
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UsageError(
                f"{folder} is in use by another launch of Onward. Wait for it, or stop it."
            ) from None
        except OSError:
            pass  # NFS cannot lock a folder. The run folder's own lock still holds.
        yield
    finally:
        os.close(descriptor)
