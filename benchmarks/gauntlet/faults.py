"""The faults. A strike comes from outside, while the worker that gave the cue waits for it."""

import contextlib
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from benchmarks.gauntlet import course, family
from benchmarks.gauntlet.course import Cue
from benchmarks.gauntlet.job import PATIENCE, Job

_PART_OF_A_FILE = 100_001  # bytes; less than the weights, more than any log
_SEEN = "seen-half-written"


class Missed(Exception):
    """The fault could not be brought about, so there is no outcome."""


@dataclass(frozen=True)
class Fault:
    title: str
    strikes: Mapping[Cue, Callable[[Job, psutil.Process], None]] = field(default_factory=dict)
    ranks: int = 1
    # What is done if the first launch ends early, before the same command is given once more.
    before_relaunch: Callable[[Job], None] | None = None
    confirm: Callable[[Job], None] | None = None  # raises `Missed`
    small_disk: bool = False
    changes_training: bool = False  # so that no tool could end with the same weights


def nothing(*_: object) -> None:
    pass


def kill_worker(job: Job, worker: psutil.Process) -> None:
    worker.kill()


def terminate_job(job: Job, worker: psutil.Process) -> None:
    job.processes()[0].terminate()


def die_in_next_save(job: Job, worker: psutil.Process) -> None:
    """No watcher is sure to catch a write half done. The kernel is, with a limit on file sizes:
    it ends the writer with SIGXFSZ, which runs no more clean-up than SIGKILL does."""
    writer = worker
    if not job.tool.under_torchrun:
        (writer,) = family.helpers(job.processes()[0], family.WRITER)
    writer.rlimit(psutil.RLIMIT_CORE, (0, 0))
    writer.rlimit(psutil.RLIMIT_FSIZE, (_PART_OF_A_FILE, _PART_OF_A_FILE))


def look_for_half_written(folder: Path) -> None:
    """Before the next attempt removes or overwrites it."""
    with contextlib.suppress(FileNotFoundError):
        if any(map(_is_half_written, _files(folder))):
            (folder / _SEEN).touch()


def _is_half_written(file: Path) -> bool:
    # Safetensors sizes its temporary file before it writes, and so meets the limit at once.
    return file.stat().st_size == (0 if file.name.startswith(".tmp") else _PART_OF_A_FILE)


def confirm_half_written(job: Job) -> None:
    look_for_half_written(job.folder)
    # Onward writes the file again at once, and so only its own line is left to tell.
    is_told = b"writer was killed by SIGXFSZ" in (job.folder / "output").read_bytes()
    if not (is_told or (job.folder / _SEEN).exists()):
        raise Missed("no file was left half written")


def truncate(job: Job, worker: psutil.Process) -> None:
    file, _ = _kill_job_and_find_weights(job)
    os.truncate(file, file.stat().st_size // 2)


def flip_bit(job: Job, worker: psutil.Process) -> None:
    file, at = _kill_job_and_find_weights(job)
    data = bytearray(file.read_bytes())
    data[at + 2] ^= 0x40  # the highest bit of one weight's mantissa
    file.write_bytes(data)


def _kill_job_and_find_weights(job: Job) -> tuple[Path, int]:
    """The file and offset of the newest saved weights, known by their bytes in every format."""
    saved = course.MID_EPOCH.updates // job.tool.save_every * job.tool.save_every
    update = course.read_trail(job.folder, "update")[saved - 1]
    weights = bytes.fromhex(update["weights"])

    def holders() -> list[Path]:
        with contextlib.suppress(FileNotFoundError):  # A save is under way.
            done = (f for f in _files(job.folder) if not f.parent.name.startswith("."))
            return [file for file in done if weights in file.read_bytes()]
        return []

    family.wait_for(holders, PATIENCE)
    job.kill()
    if len(found := holders()) != 1:
        raise Missed(f"{len(found)} files hold the newest saved weights")
    return found[0], found[0].read_bytes().index(weights)


def _files(folder: Path) -> list[Path]:
    paths = (folder / course.DISK).rglob("*")
    return [path for path in paths if path.is_file() and not path.is_symlink()]


def fill_disk(job: Job, worker: psutil.Process) -> None:
    with contextlib.suppress(OSError), (job.disk / "filler").open("wb", buffering=0) as filler:
        while True:
            filler.write(bytes(1 << 16))


def make_room(job: Job, worker: psutil.Process | None = None) -> None:
    (job.disk / "filler").unlink(missing_ok=True)


# Each tool's weights are compared with its own, from one of these.
UNDISTURBED = {1: "undisturbed", 2: "undisturbed-on-two"}

FAULTS = {
    UNDISTURBED[1]: Fault("None"),
    UNDISTURBED[2]: Fault("None, on two ranks", ranks=2),
    "kill": Fault("A kill in mid-epoch", {course.MID_EPOCH: kill_worker}),
    "kill-at-end": Fault("A kill at an epoch's end", {course.EPOCH_END: kill_worker}),
    "kill-in-save": Fault(
        "A kill in mid-save",
        {course.MID_EPOCH: die_in_next_save},
        before_relaunch=confirm_half_written,
        confirm=confirm_half_written,
    ),
    "truncated": Fault("A truncated checkpoint", {course.MID_EPOCH: truncate}, 1, nothing),
    "flipped": Fault("A flipped bit", {course.MID_EPOCH: flip_bit}, 1, nothing),
    "full-disk": Fault(
        "A full disk",
        {course.AN_EPOCH_EARLIER: fill_disk, course.MID_EPOCH: make_room},
        before_relaunch=make_room,
        small_disk=True,
    ),
    "oversized": Fault("An oversized batch", changes_training=True),
    "nan-loss": Fault("A NaN in the loss", changes_training=True),
    "nan-input": Fault("A NaN in a sample", changes_training=True),
    # An expired timer ends torchrun along with its worker.
    "hang": Fault("A hang", {course.MID_EPOCH: nothing}, before_relaunch=nothing),
    "sigterm": Fault("SIGTERM", {course.MID_EPOCH: terminate_job}, before_relaunch=nothing),
    "kill-a-rank": Fault("One of two ranks killed", {course.MID_EPOCH_ON_RANK_1: kill_worker}, 2),
}
