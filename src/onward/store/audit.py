"""Checks checkpoints from outside, while their run may be pruning and replacing them."""

import contextlib
from dataclasses import dataclass
from pathlib import Path

from onward.errors import OnwardError
from onward.runs.paths import DAMAGED, MANIFEST, STATE_FILE, RunPaths, step_of
from onward.runs.record import read_record
from onward.store.checkpoints import Checkpoints
from onward.store.manifest import Damaged, Manifest, verify


class Moved(Exception):
    """The run pruned or replaced a checkpoint while it was being read."""


@dataclass(frozen=True)
class Finding:
    name: str
    damage: str | None = None
    step: int | None = None
    files: int = 0
    bytes: int = 0


def identity(folder: Path) -> tuple[int, int] | None:
    """Changes when the folder is renamed, or another takes its name."""
    try:
        status = folder.stat()
    except FileNotFoundError:
        return None
    return status.st_ino, status.st_ctime_ns


def verify_in_place(folder: Path) -> Manifest:
    """Like `verify`, but what only looks like damage, as the folder has moved, raises `Moved`."""
    before = identity(folder)
    try:
        return verify(folder)
    except Damaged:
        if before is None or identity(folder) != before:
            raise Moved from None
        raise


def audit_checkpoint(folder: Path) -> Finding | None:
    """None if the checkpoint has been pruned."""
    while folder.exists():
        try:
            manifest = verify_in_place(folder)
        except Moved:
            continue
        except Damaged as damage:
            return Finding(folder.name, str(damage), step_of(folder.name))
        size = sum(file["bytes"] for file in manifest.files.values())
        return Finding(folder.name, None, manifest.step, len(manifest.files), size)
    return None


def audit_folder(folder: Path) -> list[Finding]:
    """Every checkpoint in a `checkpoints` folder, apart from drafts and those set aside."""
    while True:
        listed = _listed(folder)
        findings = [finding for path in listed if (finding := audit_checkpoint(path))]
        # All that were listed may have made way for newer ones meanwhile.
        if len(findings) == len(listed) or any(step_of(f.name) is not None for f in findings):
            return findings


def _listed(folder: Path) -> list[Path]:
    by_step = Checkpoints(folder).by_step()
    # Not `Checkpoints.named`, which would pass over one that has lost its manifest.
    named = [
        path
        for path in sorted(folder.glob("*/"))
        if step_of(path.name) is None
        and not path.name.startswith((".", DAMAGED))
        and any((path / file).exists() for file in (MANIFEST, STATE_FILE))
    ]
    return [*reversed(by_step), *named]


def audit_run(paths: RunPaths) -> list[Finding]:
    """The checkpoints, and whether the newest that the record knows of is still there."""
    try:
        # Read first: a step is recorded only once it is on disk.
        saved_step = read_record(paths.record).saved_step
    except OnwardError as error:
        return [Finding(paths.record.name, str(error)), *audit_folder(paths.checkpoints)]
    findings = audit_folder(paths.checkpoints)
    steps = [step for finding in findings if (step := step_of(finding.name)) is not None]
    if saved_step is not None and max(steps, default=-1) < saved_step:
        damage = f"the run was saved at step {saved_step}, but that checkpoint is gone"
        findings.append(Finding(paths.checkpoints.name, damage, saved_step))
    return findings


def set_aside(folder: Path) -> list[str]:
    """The damaged checkpoints that a resume has already found and passed over."""
    with contextlib.suppress(OSError):
        return sorted(path.name for path in folder.glob(f"{DAMAGED}*"))
    return []
