"""Finds the checkpoint that someone asks for, without changing anything."""

import contextlib
import os
from pathlib import Path

from onward.errors import CheckpointError, UsageError, announce, suggestion
from onward.runs.find import find_run
from onward.runs.paths import MANIFEST, STATE_FILE, RunPaths, step_of
from onward.store.checkpoints import Checkpoints
from onward.store.manifest import Damaged, Manifest, read_manifest, verify


def choose_checkpoint(
    source: str | os.PathLike[str],
    *,
    name: str | None = None,
    epoch: int | None = None,
    step: int | None = None,
) -> tuple[Path, Manifest]:
    """A checkpoint whose checksums hold. Without a choice it is the newest such one."""
    if sum(choice is not None for choice in (name, epoch, step)) > 1:
        raise UsageError("Give one of name, epoch and step, not several.")
    checkpoints, candidates = _candidates(Path(source).expanduser(), os.fspath(source))
    if name is not None and name != "latest":
        names = [path.name for path in checkpoints.named()]
        candidates = [path for path in checkpoints.named() if path.name == name]
        wanted = f"named {name!r}.{suggestion(name, names)}"
    elif step is not None or epoch is not None:
        candidates = [p for p in [*candidates, *checkpoints.named()] if _is_at(p, step, epoch)]
        wanted = f"at step {step}." if epoch is None else f"at the end of epoch {epoch}."
    else:
        wanted = "yet."
    if not candidates:
        there = ", ".join(path.name for path in [*checkpoints.by_step(), *checkpoints.named()])
        listing = f" There are: {there}." if there else ""
        raise CheckpointError(f"{checkpoints.folder} has no checkpoint {wanted}{listing}")
    for path in candidates[:-1]:
        try:
            return path, verify(path)
        except Damaged as damage:
            announce(f"checkpoint {path} is damaged: {damage}; trying the one before")
    try:
        return candidates[-1], verify(candidates[-1])
    except Damaged as damage:
        raise CheckpointError(f"Checkpoint {candidates[-1]} is damaged: {damage}.") from None


def _candidates(path: Path, spec: str) -> tuple[Checkpoints, list[Path]]:
    if path.is_file() and (path.parent / MANIFEST).exists():
        path = path.parent
    if (path / MANIFEST).exists() or (path / STATE_FILE).exists():
        return Checkpoints(path.parent), [path]
    for folder in (RunPaths(path).checkpoints, path):
        if found := Checkpoints(folder).by_step():
            return Checkpoints(folder), found
    checkpoints = Checkpoints(RunPaths(find_run(spec)).checkpoints)
    return checkpoints, checkpoints.by_step()


def _is_at(path: Path, step: int | None, epoch: int | None) -> bool:
    if step is not None and step_of(path.name) == step:
        return True
    with contextlib.suppress(Damaged):
        manifest = read_manifest(path)
        return manifest.step == step or (manifest.epoch == epoch and manifest.epoch_ended)
    return False
