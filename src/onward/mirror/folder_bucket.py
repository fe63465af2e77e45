"""Keeps a mirror in a folder, such as one on a network disk, for a `file://` URL."""

import contextlib
import os
import secrets
import shutil
from collections.abc import Collection, Iterator
from pathlib import Path

from onward.mirror.bucket import Conflict, Refused, Unreachable, Version
from onward.runs import durable

_CHUNK = 1 << 20


class FolderBucket:
    """Is a `Bucket` whose objects are files.

    What `swap` writes is a folder of numbered versions, of which the highest counts. A version
    appears by a hard link, which fails if the number is taken. No lock is used: not every network
    disk has them, and a frozen process would keep one for ever.
    """

    def __init__(self, root: Path) -> None:
        self._root = root

    def put(self, key: str, content: bytes) -> None:
        with self._translated():
            path = self._root / key
            self._make(path.parent)
            durable.write_new(path, [content])
            durable.sync(path.parent)

    def get(self, key: str) -> Iterator[memoryview]:
        with (
            self._translated(),
            contextlib.suppress(FileNotFoundError),
            (self._root / key).open("rb", buffering=0) as file,
        ):
            while chunk := file.read(_CHUNK):
                yield memoryview(chunk)

    def sizes(self, folder: str) -> dict[str, int]:
        found = {}
        with self._translated():
            for path in (self._root / folder).rglob("*"):
                with contextlib.suppress(FileNotFoundError):
                    if path.is_file():
                        found[path.relative_to(self._root).as_posix()] = path.stat().st_size
        return found

    def delete(self, keys: Collection[str]) -> None:
        with self._translated():
            for key in keys:
                path = self._root / key
                if path.is_dir():
                    shutil.rmtree(path)
                else:
                    path.unlink(missing_ok=True)
                with contextlib.suppress(OSError):
                    for emptied in Path(key).parents[:-2]:
                        (self._root / emptied).rmdir()

    def read(self, key: str) -> Version | None:
        with self._translated():
            while numbers := self._versions(key):
                with (
                    contextlib.suppress(FileNotFoundError),  # A later version has replaced it.
                    (self._root / key / str(numbers[-1])).open("rb") as file,
                ):
                    return Version(file.read(), str(numbers[-1]), os.fstat(file.fileno()).st_mtime)
        return None

    def swap(self, key: str, content: bytes, expected: str | None) -> str:
        folder, before = self._root / key, int(expected or 0)
        with self._translated():
            if max(self._versions(key), default=0) != before:
                raise Conflict
            self._make(folder)
            draft = folder / f".{secrets.token_hex(8)}"
            try:
                durable.write_new(draft, [content])
                os.link(draft, folder / str(before + 1))
            except FileExistsError:
                raise Conflict from None
            finally:
                draft.unlink(missing_ok=True)
            durable.sync(folder)
            numbers = self._versions(key)
            # After a long pause, the number may have been free only because it was cleared away.
            if numbers[-1:] != [before + 1]:
                raise Conflict
            for old in numbers[:-2]:
                (folder / str(old)).unlink(missing_ok=True)
        return str(before + 1)

    def _versions(self, key: str) -> list[int]:
        try:
            names = os.listdir(self._root / key)
        except FileNotFoundError:
            return []
        return sorted(int(name) for name in names if name.isdecimal())

    def _make(self, folder: Path) -> None:
        """Make a folder and those above it, up to the mirror's own, so that their names last."""
        if not folder.is_dir():
            if folder != self._root:
                self._make(folder.parent)
            folder.mkdir(exist_ok=True)
            durable.sync(folder.parent)

    @contextlib.contextmanager
    def _translated(self) -> Iterator[None]:
        """Turn the system's errors into the mirror's. A disk that is not mounted is not empty."""
        try:
            yield
            if not self._root.parent.is_dir():
                raise FileNotFoundError
        except OSError as error:
            if not os.path.isdir(self._root.parent):
                raise Refused(f"there is no folder {self._root.parent}") from None
            is_wrong = isinstance(error, PermissionError | NotADirectoryError | FileExistsError)
            raise (Refused if is_wrong else Unreachable)(error.strerror or str(error)) from None
