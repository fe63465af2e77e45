"""Copies a run's state as of one step into another folder, for `onward fork` and `onward replay`.

The run is only read, and not locked. So it may be live, and prune what is being copied. Links would
be cheaper than copies, but a script could write through them.
"""

import contextlib
import json
import os
import re
import shutil
from dataclasses import replace
from pathlib import Path

from onward.errors import announce
from onward.format import FileEntry
from onward.runs import durable
from onward.runs.lines import LineWriter
from onward.runs.paths import MANIFEST, STARTING_WEIGHTS, RunPaths, step_of
from onward.runs.vis import drop_images_after
from onward.store.checkpoints import (
    Checkpoints,
    Damaged,
    Manifest,
    file_checksum,
    read_manifest,
    verify,
)
from onward.store.layout import TREE, read_header
from onward.store.slots import map_file

_CHUNK = 1 << 20


def copy_state(run: RunPaths, copy: RunPaths, step: int | None) -> Manifest | None:
    """Copy the last sound checkpoint up to a step, or else the newest, and return its manifest.

    With it go the named checkpoints and the ends of loops that are no later, and the script's own
    files, which it may read. Raises an `OSError` if the disk refuses.
    """
    copy.checkpoints.mkdir(parents=True)
    start = _copy_start(run, copy, step)
    ends = sorted(run.loops.glob("[0-9]*")) if start else []
    for folder in [*Checkpoints(run.checkpoints).named(), *ends]:
        target = copy.root / folder.relative_to(run.root)
        if _is_there_by(folder, start):
            _copy_checkpoint(folder, target)
        elif not any(folder.glob("*")) and folder in ends:  # That loop has changed nothing.
            target.mkdir(parents=True)
    for path in [*run.own_entries(), *run.source.glob("*.py")]:
        target = copy.root / path.relative_to(run.root)
        target.parent.mkdir(exist_ok=True)
        _copy(path, target)
    return start


def copy_curves(run: RunPaths, copy: RunPaths, step: int) -> None:
    """Copy the metrics and the logged images, up to and with a step."""
    _copy(run.metrics, copy.metrics)
    rows = LineWriter(copy.metrics)
    rows.cut(step + 1)
    rows.append([], wait=True)
    _copy(run.vis, copy.vis)
    drop_images_after(copy, step)


def _copy_start(run: RunPaths, copy: RunPaths, step: int | None) -> Manifest | None:
    tried: set[Path] = set()
    while True:  # Listed anew each time, as a live run prunes only what it has replaced.
        untried = (path for path in Checkpoints(run.checkpoints).by_step() if path not in tried)
        path = next((p for p in untried if step is None or (step_of(p.name) or 0) <= step), None)
        if path is None:
            return None
        if manifest := _copy_checkpoint(path, copy.checkpoints / path.name):
            return manifest
        tried.add(path)


def _is_there_by(folder: Path, start: Manifest | None) -> bool:
    """Tell whether the run had this checkpoint when it saved `start`."""
    with contextlib.suppress(Damaged):
        saved = read_manifest(folder)
        is_earlier = start and (saved.step, saved.time) <= (start.step, start.time)
        return bool(is_earlier) or folder.name == STARTING_WEIGHTS
    return False


def _copy_checkpoint(source: Path, target: Path) -> Manifest | None:
    """Copy a checkpoint and verify the copy. Its files are opened first, to outlast a pruning."""
    try:
        with contextlib.ExitStack() as stack:
            names = [MANIFEST, *read_manifest(source).files]
            files = {name: stack.enter_context((source / name).open("rb")) for name in names}
            target.mkdir(parents=True)
            for name, file in files.items():
                with (target / name).open("wb") as written:
                    shutil.copyfileobj(file, written, _CHUNK)
                durable.sync(target / name)
        durable.sync(target)
        return verify(target)
    except (Damaged, FileNotFoundError) as error:
        if source.exists():
            damage = error if isinstance(error, Damaged) else "a file is missing"
            announce(f"checkpoint {source.name} is damaged: {damage}; going on without it")
        shutil.rmtree(target, ignore_errors=True)
        return None


def _copy(source: Path, target: Path) -> None:
    """Copy a file or a folder, but no socket or pipe, nor what a live run has just removed."""
    try:
        if source.is_symlink() and source.is_dir():
            target.symlink_to(source.readlink() if _stays_inside(source) else source.resolve())
        elif source.is_dir():
            target.mkdir()
            for path in list(source.iterdir()):
                _copy(path, target / path.name)
        elif source.is_file():
            shutil.copyfile(source, target)
            with contextlib.suppress(OSError):  # Not every file system has modes.
                target.chmod(source.stat().st_mode & 0o777 | 0o200)
    except FileNotFoundError:
        pass


def _stays_inside(link: Path) -> bool:
    return not link.readlink().is_absolute() and ".." not in link.readlink().parts


def redirect_paths(copy: RunPaths, old: Path, new: Path) -> None:
    """Have the paths into `old` that the copied state holds lead into `new`.

    A script may remember the last file that it has written, in order to delete it after the next.
    """
    checkpoints = Checkpoints(copy.checkpoints)
    for folder in [*checkpoints.by_step(), *checkpoints.named(), *copy.loops.glob(f"*/{MANIFEST}")]:
        folder = folder.parent if folder.name == MANIFEST else folder
        manifest = read_manifest(folder)
        files = {
            name: entry | {FileEntry.CHECKSUM: file_checksum(folder / name)}
            for name, entry in manifest.files.items()
            if _redirect(folder / name, old, new)
        }
        if files:
            changed = replace(manifest, files=manifest.files | files)
            durable.replace_file(folder / MANIFEST, changed.render())


def _redirect(path: Path, old: Path, new: Path) -> bool:
    """Rewrite a state file's tree within its spare room, and tell whether it has changed."""
    content = map_file(path)
    entries, header_size = read_header(content)
    if TREE not in entries:
        return False
    start, end = (header_size + offset for offset in entries[TREE]["data_offsets"])
    spellings = b"|".join(re.escape(_in_json(each)) for each in {old, old.resolve()})
    inside = re.compile(rb'(?<=")(?:%b)(?=[/"])' % spellings)
    text, count = inside.subn(lambda match: _in_json(new), bytes(content[start:end]).rstrip())
    if not count:
        return False
    if len(text) > end - start:
        announce(f"the script's variables hold paths in {old}, and it may still write there")
        return False
    with path.open("r+b") as file:
        file.seek(start)
        file.write(text.ljust(end - start))
    durable.sync(path)
    return True


def _in_json(path: Path) -> bytes:
    return json.dumps(os.fspath(path))[1:-1].encode()
