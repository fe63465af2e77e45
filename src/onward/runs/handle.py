"""Holds a folder open, so that writes go to that very folder whatever becomes of its name."""

import contextlib
import errno
import os
import weakref
from pathlib import Path

from onward.runs.paths import RunPaths

_GONE = (errno.ENOENT, errno.ENOTDIR, errno.ESTALE)


def is_same_file(first: Path | int, second: Path) -> bool:
    """Tell whether both lead to one file. A disk that does not answer has not shown otherwise."""
    try:
        return os.path.samestat(os.stat(first), os.stat(second))
    except OSError as error:
        return error.errno not in _GONE


class FolderHandle:
    """Leads to a run's folder after it, or a folder above it, has been moved.

    `link` is the path of an open descriptor, `/proc/PID/fd/N`, which the kernel follows to the
    folder itself. All that Onward writes during a run goes through `pinned`, the paths below that
    link, and so cannot end up in another folder that has taken the name. Any process on this
    machine can use them for as long as the handle lives. `path` is the folder's present name, for
    people and for other programs. On a system without `/proc`, the link is merely the name.
    """

    def __init__(self, name: Path, link: Path | None = None) -> None:
        """Open the folder, unless another process has done so and gives its `link`."""
        self.name = name  # under which it was last seen
        self._descriptor: int | None = None
        self.link = link or self._open()
        self.pinned = RunPaths(self.link)

    def _open(self) -> Path:
        descriptor = os.open(self.name, os.O_RDONLY | os.O_DIRECTORY)
        weakref.finalize(self, os.close, descriptor).atexit = False  # The last save comes later.
        link = Path(os.path.realpath("/proc/self"), "fd", str(descriptor))
        if not os.path.isdir(link):
            return self.name
        self._descriptor = descriptor
        return link

    @property
    def path(self) -> Path:
        """Return the folder's name. If it has none, return the link, which leads to no other."""
        return self.find() or self.link

    def find(self) -> Path | None:
        """Return the folder's name, or None if it has been deleted or cannot be found."""
        name = self.name
        if is_same_file(name, self.link):
            return name
        with contextlib.suppress(OSError):
            found = self.link.readlink()
            # The kernel does not know the new name if another machine has done the renaming.
            candidates = [found] if os.path.exists(found) else name.parent.iterdir()
            for path in candidates:
                if os.path.isdir(path) and is_same_file(path, self.link):
                    self.name = path
                    return path
        return None

    @property
    def can_switch(self) -> bool:
        return self._descriptor is not None

    def switch_to(self, name: Path) -> None:
        """Let the link lead to another folder from now on, in every process that uses it."""
        assert self._descriptor is not None
        descriptor = os.open(name, os.O_RDONLY | os.O_DIRECTORY)
        os.dup2(descriptor, self._descriptor, inheritable=False)
        os.close(descriptor)
        self.name = name
