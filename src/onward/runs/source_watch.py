"""Notices source files that are edited while a launch lives.

An edit takes effect when the file is next imported or read: at a cold restart, at a warm one if
that happens after `onward.start`, or with no restart at all by a late import. No one can tell in
general whether it has, so every edit is reported.
"""

import os
import queue
import site
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from types import ModuleType

import xxhash

from onward.runs.provenance import package_versions, read_source

_PAUSE = 15.0  # seconds between looks, unless an attempt begins
_CODE_AND_SETTINGS = {".py", ".sh", ".yml", ".yaml", ".toml", ".json", ".ini", ".cfg", ".gin"}
_LIBRARIES = tuple(
    f"{folder}{os.sep}"
    for folder in (Path(os.__file__).parent, Path(__file__).parents[1], *site.getsitepackages())
)


def named_files(words: Sequence[str], cwd: str) -> list[Path]:
    """List the scripts and config files among a command's words, as in `--config=big.json`."""
    paths = (Path(cwd, word.rpartition("=")[2]) for word in words)
    return [path for path in paths if path.suffix in _CODE_AND_SETTINGS and os.path.isfile(path)]


class Imports:
    """Finds the files that this process has imported, as they may lie outside the project."""

    def __init__(self) -> None:
        self._known = 0  # modules
        self._files: list[Path] = []

    def files(self) -> list[Path]:
        """List them, apart from Python's and installed ones. New ones are added at the end."""
        if (known := self._known) != len(sys.modules):
            modules = list(sys.modules.values())
            self._known = len(modules)
            files = (
                # Not `getattr`, which would make a lazy module load.
                object.__getattribute__(module, "__dict__").get("__file__")
                for module in modules[known:]
                if issubclass(type(module), ModuleType)
            )
            self._files += [
                Path(f) for f in files if isinstance(f, str) and not f.startswith(_LIBRARIES)
            ]
        return self._files


IMPORTS = Imports()


class SourceWatch:
    """Compares files with their checksums. One thread runs `edits`; any may call the rest."""

    def __init__(self) -> None:
        self._checksums: dict[Path, str | None] = {}
        self._stamps: dict[Path, tuple[int, ...]] = {}
        self._added: queue.SimpleQueue[Path] = queue.SimpleQueue()
        self._wakes: queue.SimpleQueue[bool] = queue.SimpleQueue()  # True for the last

    def add(self, files: Iterable[Path]) -> None:
        """Watch these files too, as they are now."""
        for file in files:
            self._added.put(file)
        self.look()

    def look(self) -> None:
        """Look at every file at once, as an attempt is about to load them."""
        self._wakes.put(False)

    def close(self) -> None:
        """End `edits`, after a last look."""
        self._wakes.put(True)

    def edits(self, checksums: dict[Path, str]) -> Iterator[tuple[list[Path], list[str]]]:
        """Yield the files with new content and the packages with a new version, as they come.

        A file that keeps changing is given once, and then again at each `look`. One that is gone
        is not given, as it cannot be loaded unnoticed.
        """
        self._checksums.update(checksums)
        given: set[Path] = set()
        versions, is_last = package_versions(), False
        while not is_last:
            try:
                is_last = self._wakes.get(timeout=_PAUSE)
                given.clear()
            except queue.Empty:
                pass
            while not self._added.empty():
                if (file := self._added.get().resolve()) not in self._checksums:
                    self._checksums[file] = _checksum(file)
            files = [f for f in self._checksums if f not in given and self._has_changed(f)]
            before, versions = versions, versions | package_versions()
            packages = [name for name in before if before[name] != versions[name]]
            if files or packages:
                given.update(files)
                yield files, packages

    def _has_changed(self, file: Path) -> bool:
        stamp = _stamp(file)
        if stamp == self._stamps.get(file):
            return False
        self._stamps[file] = stamp
        if (checksum := _checksum(file)) in (None, self._checksums[file]):
            return False
        self._checksums[file] = checksum
        return True


def _stamp(file: Path) -> tuple[int, ...]:
    """Return what changes whenever the file is written, so that others need not be read."""
    try:
        status = file.stat()
    except OSError:
        return ()
    return status.st_ino, status.st_size, status.st_ctime_ns


def _checksum(file: Path) -> str | None:
    content = read_source(file)
    return None if content is None else xxhash.xxh3_64_hexdigest(content)
