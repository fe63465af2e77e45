"""Keeps a spare of the `checkpoint.pth` that a shard is writing.

XLM writes over that file in place after each epoch, so a kill in mid-save would lose the shard.
"""

import contextlib
import os
import shutil
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

from onward.compat.xlm.resume import CHECKPOINT
from onward.store.foreign.folders import matching
from onward.store.foreign.integrity import damage_of

SPARE = f".spare-{CHECKPOINT}"
_DRAFT = f"{SPARE}.tmp"
_LOOK_EVERY = 1.0  # seconds


class SpareKeeper:
    """Copies each new version of a shard's newest checkpoint, and keeps the last whole copy."""

    def __init__(self, folder: Path, is_wanted: Callable[[Path], bool]) -> None:
        self._folder, self._is_wanted = folder, is_wanted
        self._lock = threading.Lock()
        self._seen: object = None

    @contextlib.contextmanager
    def keeping(self) -> Iterator[None]:
        """Look for new versions in a thread."""
        ended = threading.Event()

        def follow() -> None:
            while not ended.wait(_LOOK_EVERY):
                self.refresh()

        thread = threading.Thread(target=follow, daemon=True)
        thread.start()
        try:
            yield
        finally:
            ended.set()
            thread.join()

    def refresh(self) -> None:
        """Copy the newest checkpoint if it has changed. A full disk only means no new spare."""
        with self._lock, contextlib.suppress(OSError):
            for checkpoint in self._find(CHECKPOINT)[:1]:
                version = checkpoint, checkpoint.stat().st_mtime_ns
                if version != self._seen:
                    self._seen = version
                    if self._is_wanted(checkpoint):
                        self._copy(*version)

    def _copy(self, checkpoint: Path, written: int) -> None:
        draft, spare = checkpoint.with_name(_DRAFT), checkpoint.with_name(SPARE)
        try:
            shutil.copy2(checkpoint, draft)
            if draft.stat().st_mtime_ns == written and not damage_of(draft):
                draft.rename(spare)
                self.remove(but=spare)
        finally:
            draft.unlink(missing_ok=True)

    def put_back(self, checkpoint: Path) -> None:
        """Let the spare take the place of a checkpoint that has been set aside as damaged."""
        spare = checkpoint.with_name(SPARE)
        with self._lock:
            if checkpoint.name == CHECKPOINT and not damage_of(spare):
                spare.rename(checkpoint)
                self._seen = None

    def remove(self, but: Path | None = None) -> None:
        """Delete the spares, or all but one."""
        for spare in self._find(SPARE):
            if spare != but:
                spare.unlink(missing_ok=True)

    def _find(self, name: str) -> list[Path]:
        return matching(os.path.join("**", name), self._folder)
