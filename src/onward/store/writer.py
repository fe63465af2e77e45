"""Turns a snapshot into a checkpoint, and remembers what the disk refused."""

import contextlib
import shutil
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

import xxhash

from onward.config.units import format_size
from onward.runs import durable, paths
from onward.runs.folder import RunFolder
from onward.store.checkpoints import Checkpoints
from onward.store.manifest import Manifest
from onward.store.slots import Snapshot

Images = Mapping[str, memoryview]

_CHUNK = 4 << 20
_FIRST_PAUSE, _LONGEST_PAUSE = 1.0, 60.0


class Writer:
    """Used by one thread at a time, apart from reading its attributes."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self.checkpoints = Checkpoints(folder.paths.checkpoints)
        self.saved_at = time.monotonic()
        self.trouble: str | None = None  # why the last save failed
        self._retry_at = 0.0
        self._pause = _FIRST_PAUSE
        self._warned_of_room = False
        # A later snapshot stands in for any other, but not for a named one.
        self.pending_named: dict[str, tuple[Snapshot, Images]] = {}

    @property
    def due(self) -> bool:
        """Whether the next snapshot should go to disk even if nobody asks for that."""
        now, interval = time.monotonic(), self._folder.settings.save_every.seconds
        if self.trouble:
            return now >= self._retry_at
        return interval is not None and now - self.saved_at >= interval

    def check_room(self, size: int) -> None:
        """Warn, once, if the disk cannot hold the checkpoints that the run will keep."""
        if self._warned_of_room:
            return
        settings = self._folder.settings
        more = max(1, (settings.keep or 1) + 1 - len(self.checkpoints.by_step()))
        more += settings.best is not None
        with contextlib.suppress(OSError):
            free = shutil.disk_usage(self._folder.paths.root).free
            if self.checkpoints.folder.exists():  # It may be another disk.
                free = shutil.disk_usage(self.checkpoints.folder).free
            if free < more * size:
                self._warned_of_room = True
                self._folder.say(
                    f"too little room: {self.checkpoints.folder} has {format_size(free)} free, and "
                    f"needs {format_size(more * size)} for {more} more of {format_size(size)}. "
                    "Free some space, or lower --keep."
                )

    def save(self, snapshot: Snapshot, images: Images, draft: Path | None = None) -> bool:
        """Write a checkpoint. With `draft`, the images are its files, already in that folder."""
        if snapshot.name:
            self.pending_named.pop(snapshot.name, None)
        if not self._write(snapshot, images, draft):
            if snapshot.name:
                copies = {name: memoryview(bytes(image)) for name, image in images.items()}
                self.pending_named[snapshot.name] = (snapshot, copies)
            return False
        if not snapshot.name:
            self.saved_at = time.monotonic()
            if self.trouble:
                self._folder.say(f"saving works again: step {snapshot.step} is on disk")
            self.trouble, self._pause = None, _FIRST_PAUSE
            self.save_pending_named()
        return True

    def save_pending_named(self) -> None:
        for name, (snapshot, images) in list(self.pending_named.items()):
            if self._write(snapshot, images, None):
                del self.pending_named[name]

    def failed(self, snapshot: Snapshot, error: OSError) -> None:
        target = self.checkpoints.folder / (snapshot.name or paths.step_name(snapshot.step))
        trouble = f"cannot save {target}: {error.strerror or error}"
        if not self.trouble:
            self._folder.say(f"{trouble}. The state stays in memory, and the save will be retried.")
            self._folder.journal.write("save_failed", step=snapshot.step, cause=trouble)
        self.trouble = trouble
        self._retry_at = time.monotonic() + self._pause
        self._pause = min(2 * self._pause, _LONGEST_PAUSE)

    def _write(self, snapshot: Snapshot, images: Images, draft: Path | None) -> bool:
        began, in_place = time.monotonic(), draft is not None
        try:
            # A checkpoint must never be ahead of the decisions and metrics that led to it.
            self._folder.journal.sync()
            self._folder.metrics.sync()
            draft = draft or self.checkpoints.draft()
            files = {name: _store(draft / name, image, in_place) for name, image in images.items()}
            manifest = Manifest(**vars(snapshot), files=files)
            path = self.checkpoints.commit(draft, manifest)
        except OSError as error:
            if draft:
                shutil.rmtree(draft, ignore_errors=True)
            self.failed(snapshot, error)
            return False
        seconds = round(time.monotonic() - began, 3)
        self._folder.journal.write(
            "checkpoint", step=snapshot.step, name=path.name, seconds=seconds
        )
        if snapshot.name == paths.BEST and (goal := self._folder.settings.best):
            value = snapshot.metrics.get(goal.metric)
            self._folder.update(best={"metric": goal.metric, "value": value, "step": snapshot.step})
        if not snapshot.name:
            self._folder.update(saved_step=snapshot.step)
            if keep := self._folder.settings.keep:
                with contextlib.suppress(OSError):  # The next save prunes again.
                    self.checkpoints.prune(keep)
        return True


def _store(path: Path, image: memoryview, in_place: bool) -> dict[str, object]:
    digest = xxhash.xxh3_64()

    def chunks() -> Iterator[memoryview]:
        # Hashing each chunk just before it is written reads the memory only once.
        for start in range(0, len(image), _CHUNK):
            digest.update(chunk := image[start : start + _CHUNK])
            yield chunk

    if in_place:
        digest.update(image)
        durable.sync(path)
    else:
        durable.write_new(path, chunks())
    return {"bytes": len(image), "xxh3": digest.hexdigest()}
