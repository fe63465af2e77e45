"""The `checkpoints/` folder. A checkpoint appears and disappears by one rename."""

import contextlib
import itertools
import re
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

from onward.errors import CheckpointError, UsageError
from onward.runs import durable, paths
from onward.store.manifest import Damaged, Manifest, read_manifest, verify


def check_name(name: object) -> None:
    """Refuse a name that is no plain folder name, or that Onward gives a meaning of its own."""
    plain = isinstance(name, str) and re.fullmatch(r"\w[\w .+=@,-]{0,99}", name)
    if not plain or paths.step_of(str(name)) is not None or str(name).startswith(paths.DAMAGED):
        raise UsageError(
            f"A checkpoint cannot be named {name!r}. Use up to 100 letters, digits, dots and "
            f"dashes, other than step-NUMBER or {paths.DAMAGED}ANYTHING."
        )


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def by_step(self) -> list[Path]:
        """The checkpoints that a run can go on from, newest first, sound or not."""
        found = [(paths.step_of(path.name), path) for path in self._folders()]
        return [path for _, path in sorted((f for f in found if f[0] is not None), reverse=True)]

    def named(self) -> list[Path]:
        return sorted(
            path
            for path in self._folders()
            if paths.step_of(path.name) is None
            and not path.name.startswith((".", paths.DAMAGED))
            and (path / paths.MANIFEST).exists()
        )

    def _folders(self) -> Iterator[Path]:
        if self.folder.is_dir():
            yield from (path for path in self.folder.iterdir() if path.is_dir())

    def newest_sound(self, warn: Callable[[Path, str], None]) -> tuple[Path, Manifest] | None:
        """The checkpoint to go on from. Damaged ones in front of it are set aside."""
        damaged: dict[Path, str] = {}
        for path in self.by_step():
            try:
                manifest = verify(path)
            except Damaged as damage:
                damaged[path] = str(damage)
                continue
            for bad, reason in damaged.items():
                warn(bad, f"{reason}; set aside as {self._set_aside(bad).name}")
            return path, manifest
        if damaged:
            found = "".join(f"\n  {path.name}: {reason}" for path, reason in damaged.items())
            raise CheckpointError(
                f"No checkpoint in {self.folder} is sound:{found}\n"
                "Put back a copy of one, or start over in a new --dir."
            )
        return None

    def draft(self) -> Path:
        """An empty folder for a checkpoint's files, which `commit` then makes count."""
        self.folder.mkdir(exist_ok=True)
        for number in itertools.count():
            with contextlib.suppress(FileExistsError):
                (draft := self.folder / f"{paths.INCOMING}{number}").mkdir()
                break
        return draft

    def commit(self, draft: Path, manifest: Manifest) -> Path:
        durable.write_new(draft / paths.MANIFEST, [manifest.render()])
        durable.sync(draft)
        target = self.folder / (manifest.name or paths.step_name(manifest.step))
        replaced = target.with_name(paths.REPLACED + target.name)
        if target.exists():
            target.rename(replaced)
        try:
            durable.rename(draft, target)
        finally:
            self._finish_replacing(replaced)
        return target

    def prune(self, keep: int) -> None:
        """Remove all but the newest checkpoints and the one at the step of the best weights."""
        spared = None
        with contextlib.suppress(CheckpointError):
            spared = read_manifest(self.folder / paths.BEST).step
        ours = [path for path in self.by_step() if _has_manifest(path)]
        for path in ours[keep:]:
            if paths.step_of(path.name) != spared:
                self._remove(path.rename(path.with_name(paths.PRUNED + path.name)), path.name)

    def tidy(self) -> None:
        """Finish whatever a kill cut short."""
        for path in list(self._folders()):
            if path.name.startswith(paths.INCOMING):
                shutil.rmtree(path)
            elif path.name.startswith(paths.REPLACED):
                self._finish_replacing(path)
            elif path.name.startswith(paths.PRUNED):
                self._remove(path, path.name.removeprefix(paths.PRUNED))

    def _finish_replacing(self, replaced: Path) -> None:
        target = replaced.with_name(replaced.name.removeprefix(paths.REPLACED))
        if replaced.exists() and target.exists():
            self._remove(replaced, target.name)
        elif replaced.exists():
            durable.rename(replaced, target)

    def _remove(self, folder: Path, name: str) -> None:
        """Delete a checkpoint's own files. Whatever else someone put there stays."""
        with contextlib.suppress(CheckpointError):
            for file in [*read_manifest(folder).files, paths.MANIFEST]:
                (folder / file).unlink(missing_ok=True)
        if any(folder.iterdir()):
            folder.rename(self._unused(f"{name}.leftover"))
        else:
            folder.rmdir()

    def _set_aside(self, path: Path) -> Path:
        return path.rename(self._unused(paths.DAMAGED + path.name))

    def _unused(self, name: str) -> Path:
        names = itertools.chain([name], (f"{name}.{number}" for number in itertools.count(2)))
        return next(self.folder / name for name in names if not (self.folder / name).exists())


def _has_manifest(folder: Path) -> bool:
    try:
        read_manifest(folder)
    except CheckpointError:
        return False
    return not folder.is_symlink()
