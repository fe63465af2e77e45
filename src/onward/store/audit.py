"""Checks checkpoints from outside, while their run may be pruning and replacing them."""

from dataclasses import dataclass
from pathlib import Path

from onward.errors import OnwardError
from onward.format import FileEntry
from onward.runs import durable
from onward.runs.paths import DAMAGED, MANIFEST, STATE_FILE, RunPaths, step_of
from onward.runs.record import read_record
from onward.store.checkpoints import Checkpoints, Damaged, Manifest, verify


class Moved(Exception):
    """The run pruned or replaced a checkpoint while it was being read."""


@dataclass(frozen=True)
class Finding:
    """Holds the result for one checkpoint. With no `damage`, it is sound."""

    name: str
    damage: str | None = None
    step: int | None = None
    files: int = 0
    bytes: int = 0


def identity(folder: Path) -> tuple[int, int] | None:
    """Return a value that changes when the folder is renamed, or another takes its name."""
    try:
        status = folder.stat()
    except FileNotFoundError:
        return None
    return status.st_ino, status.st_ctime_ns


def verify_in_place(folder: Path) -> Manifest:
    """Verify a checkpoint, and raise `Moved` if it only looks damaged because it has moved."""
    before = identity(folder)
    try:
        return verify(folder)
    except Damaged:
        if before is None or identity(folder) != before:
            raise Moved from None
        raise


def audit(location: Path) -> list[Finding]:
    """Check a run, a `checkpoints` folder or one checkpoint."""
    paths = RunPaths(location)
    if paths.record.exists() or paths.checkpoints.is_dir():
        return _audit_run(paths)
    if _has_own_files(location):
        finding = _audit_checkpoint(location)
        return [finding] if finding else []
    return _audit_folder(location)


def _has_own_files(folder: Path) -> bool:
    return any((folder / file).exists() for file in (MANIFEST, STATE_FILE))


def _audit_checkpoint(folder: Path) -> Finding | None:
    """Check one checkpoint. Return None if it has been pruned meanwhile."""
    while folder.exists():
        try:
            manifest = verify_in_place(folder)
        except Moved:
            continue
        except Damaged as damage:
            return Finding(folder.name, str(damage), step_of(folder.name))
        size = sum(file[FileEntry.SIZE] for file in manifest.files.values())
        return Finding(folder.name, None, manifest.step, len(manifest.files), size)
    return None


def _audit_folder(folder: Path) -> list[Finding]:
    """Check every checkpoint in a `checkpoints` folder, apart from drafts and those set aside."""
    return [finding for path in _listed(folder) if (finding := _audit_checkpoint(path))]


def _listed(folder: Path) -> list[Path]:
    by_step = Checkpoints(folder).by_step()
    # Not `Checkpoints.named`, which would pass over one that has lost its manifest.
    named = [
        path
        for path in sorted(folder.glob("*/"))
        if step_of(path.name) is None
        and not path.name.startswith((".", DAMAGED))
        and _has_own_files(path)
        and not durable.is_arriving(path)
    ]
    return [*by_step, *named]


def _audit_run(paths: RunPaths) -> list[Finding]:
    """Check a run's checkpoints, and that the newest one in its record is still there."""
    try:
        # Read first: a step is recorded only once it is on disk.
        saved_step = read_record(paths.record).saved_step
    except OnwardError as error:
        return [Finding(paths.record.name, str(error)), *_audit_folder(paths.checkpoints)]
    findings = _audit_folder(paths.checkpoints)
    # Listed again: those that were checked may have made way for newer ones meanwhile.
    there: list[Finding | Path] = [*findings, *Checkpoints(paths.checkpoints).by_step()]
    steps = [step for checkpoint in there if (step := step_of(checkpoint.name)) is not None]
    if saved_step is not None and max(steps, default=-1) < saved_step:
        damage = f"the run was saved at step {saved_step}, but that checkpoint is gone"
        findings.append(Finding(paths.checkpoints.name, damage, saved_step))
    return findings


def set_aside(run: Path) -> list[str]:
    """List the damaged checkpoints that a resume has already found and passed over."""
    return sorted(path.name for path in RunPaths(run).checkpoints.glob(f"{DAMAGED}*"))
