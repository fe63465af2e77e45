"""Finds the checkpoint that someone asks for, without changing anything."""

import contextlib
import operator
import os
import re
from dataclasses import dataclass
from pathlib import Path

from onward.errors import CheckpointError, UsageError, announce, suggestion
from onward.runs.find import LATEST, find_run
from onward.runs.paths import BEST, MANIFEST, STATE_FILE, RunPaths, step_of
from onward.runs.remote import Extent, is_url, local_copy
from onward.store.audit import Moved, verify_in_place
from onward.store.checkpoints import Checkpoints, Damaged, Manifest, read_manifest
from onward.store.foreign import folders as other_tools
from onward.store.foreign.outputs import saved_by_program
from onward.store.foreign.pretrained import INDEX_SUFFIX

Source = str | int | os.PathLike[str]


@dataclass(frozen=True)
class Choice:
    """Says which of a source's checkpoints is wanted. With nothing given, it is the newest."""

    name: str | None = None
    epoch: int | None = None
    step: int | None = None

    def __post_init__(self) -> None:
        if sum(value is not None for value in vars(self).values()) > 1:
            raise UsageError("Give one of name, epoch and step, not several.")
        if not isinstance(self.name, str | None):
            raise UsageError(f"name is {self.name!r}; expected text. For a number, give epoch.")
        for key, value in (("epoch", self.epoch), ("step", self.step)):
            if value is not None and (not hasattr(value, "__index__") or operator.index(value) < 0):
                raise UsageError(f"{key} is {value!r}; expected a whole number from 0 up.")


def split_source(source: Source, choice: Choice) -> tuple[str, Choice]:
    """Take a choice out of a source such as `7:best`, `7:epoch-3` or `7:step-1200`."""
    if not isinstance(source, str | int | os.PathLike) or source == "":
        raise UsageError(f"The source is {source!r}; expected a run, a folder or a file's path.")
    spec = os.path.expanduser(str(source) if isinstance(source, int) else source)
    location, _, word = spec.rpartition(":")
    if not location or not word or os.sep in word or os.path.exists(spec):
        return spec, choice
    if choice != Choice():
        raise UsageError(f"{spec!r} says which checkpoint already. Give no name, epoch or step.")
    if number := re.fullmatch(r"(epoch|step)-([0-9]+)", word):
        value = int(number[2])
        return location, Choice(epoch=value) if number[1] == "epoch" else Choice(step=value)
    return location, Choice(name=word)


def locate(spec: str, root: Path | None = None, choice: Choice | None = None) -> Path:
    """Find the file or folder that holds the checkpoints. A path beats a run's number or name.

    A mirror's URL gives a temporary copy. With a `choice`, only that checkpoint is downloaded.
    """
    if is_url(spec):
        extent = Extent.CHECKPOINT if choice else Extent.WHOLE
        return local_copy(spec, extent, vars(choice or Choice()))
    path = Path(os.path.abspath(spec))
    if os.path.isfile(path):
        is_part = path.name in (MANIFEST, STATE_FILE) and is_checkpoint(path.parent)
        return path.parent if is_part else path
    if os.path.isdir(path) and (_is_onwards(path) or other_tools.files_in(path)):
        return path
    try:
        return find_run(spec, root)
    except UsageError:
        if os.path.isdir(path):
            raise CheckpointError(f"{path} holds no checkpoint and no file of weights.") from None
        if path.name.endswith((*other_tools.SUFFIXES, ".bin", INDEX_SUFFIX)):
            hint = suggestion(path.name, [f.name for f in other_tools.files_in(path.parent)])
            raise UsageError(f"There is no file {path}.{hint}") from None
        raise


def is_checkpoint(path: Path) -> bool:
    """Tell whether a folder is one checkpoint of Onward's, sound or not."""
    # Other tools write a manifest.json too, and a damaged checkpoint may lack either file.
    has_manifest = (path / MANIFEST).exists()
    return (path / STATE_FILE).exists() or (has_manifest and not other_tools.files_in(path))


def _is_onwards(path: Path) -> bool:
    """Tell whether this is a run, its `checkpoints` folder, or one checkpoint."""
    checkpoints = _checkpoints_of(path)
    return is_checkpoint(path) or RunPaths(path).record.exists() or bool(checkpoints.by_step())


def holds_other_files(path: Path) -> bool:
    """Tell whether the checkpoints here are another tool's, as in a plain program's run."""
    checkpoints = _checkpoints_of(path)
    has_own = is_checkpoint(path) or checkpoints.by_step() or checkpoints.named()
    return not has_own and bool(other_tools.files_in(path) or saved_by_program(path))


def _checkpoints_of(path: Path) -> Checkpoints:
    if is_checkpoint(path):
        return Checkpoints(path.parent)
    paths = RunPaths(path)
    is_run = paths.record.exists() or paths.checkpoints.is_dir()
    return Checkpoints(paths.checkpoints if is_run else path)


def choose_checkpoint(
    source: Source, *, name: str | None = None, epoch: int | None = None, step: int | None = None
) -> tuple[Path, Manifest]:
    """Return a checkpoint of Onward's whose checksums hold: by default, the newest such one."""
    spec, choice = split_source(source, Choice(name, epoch, step))
    location = locate(spec, choice=choice)
    while True:
        with contextlib.suppress(Moved):  # The run goes on, so there is a newer one to look at.
            return _first_sound(candidates(location, choice))


def candidates(location: Path, choice: Choice) -> list[Path]:
    """List the checkpoints that fit a choice, the best fit first, from their manifests alone."""
    checkpoints = _checkpoints_of(location)
    single = is_checkpoint(location)
    by_step = [location] if single else checkpoints.by_step()
    every = by_step if single else [*by_step, *checkpoints.named()]
    names = [path.name for path in every]
    if choice.name not in (None, LATEST):
        found = [path for path in every if path.name == choice.name]
        wanted = f"named {choice.name!r}.{suggestion(str(choice.name), names)}"
        if choice.name == BEST:
            wanted += " Only a run with --best keeps one."
    elif choice.step is not None:
        found = [path for path in every if _is_at(path, choice)]
        wanted = f"at step {choice.step}."
    elif choice.epoch is not None:
        found = [path for path in every if _is_at(path, choice)]
        wanted = f"at the end of epoch {choice.epoch}."
        if not found:
            names = [_with_epoch(path) for path in every]
    else:
        found, wanted = by_step, "yet."
    if not found:
        listing = f" There are: {', '.join(names)}." if names else ""
        raise CheckpointError(f"{location} has no checkpoint {wanted}{listing}")
    return found


def _with_epoch(path: Path) -> str:
    with contextlib.suppress(Damaged):
        if (manifest := read_manifest(path)).epoch_ended:
            return f"{path.name} (epoch {manifest.epoch})"
    return path.name


def _is_at(path: Path, choice: Choice) -> bool:
    if choice.step is not None and step_of(path.name) == choice.step:
        return True
    with contextlib.suppress(Damaged):
        manifest = read_manifest(path)
        at_epoch = manifest.epoch == choice.epoch and manifest.epoch_ended
        return manifest.step == choice.step or at_epoch
    return False


def _first_sound(paths: list[Path]) -> tuple[Path, Manifest]:
    for path in paths[:-1]:
        try:
            return path, verify_in_place(path)
        except Damaged as damage:
            announce(f"checkpoint {path} is damaged: {damage}; trying the one before")
    try:
        return paths[-1], verify_in_place(paths[-1])
    except Damaged as damage:
        raise CheckpointError(f"Checkpoint {paths[-1]} is damaged: {damage}.") from None
