"""Downloads a run for a reader, without the lease. `runs/remote.py` launches this as a program."""

import contextlib
import json
import os
import shutil
import struct
import sys
from dataclasses import replace
from pathlib import Path

from onward.errors import FAILED, INTERRUPTED, CheckpointError, OnwardError, UsageError, announce
from onward.format import PIECE_SIZE, MirrorKey, RunState
from onward.mirror.bucket import Bucket
from onward.mirror.connect import explained, open_bucket
from onward.mirror.fetch import CORE, read_indexes
from onward.mirror.index import Files, Index
from onward.mirror.lease import parse_head
from onward.mirror.transfer import fill, go_on, receive, reserve
from onward.runs.paths import MANIFEST, STATE_FILE, RunPaths
from onward.runs.record import read_record
from onward.runs.remote import Extent
from onward.store.layout import TREE, read_header
from onward.store.select import Choice, candidates
from onward.store.slots import map_file

_TRIES = 5  # for a live run, which may prune what is being read


class Copy:
    """Fills a folder from one index. A piece that is damaged leaves a hole, for the reader to find.

    `damage` then says what is wrong, by path.
    """

    def __init__(self, bucket: Bucket, index: Index, folder: Path) -> None:
        self._bucket, self._index, self._run = bucket, index, RunPaths(folder)
        self.damage: dict[str, str] = {}

    def make(self, extent: Extent, choice: Choice) -> None:
        index, run = self._index, self._run
        self._get(self._plain_files(extent))
        for name, files in index.checkpoints.items():
            (run.root / name).mkdir(parents=True, exist_ok=True)
            for file, stored in files.items():
                reserve(run.root / name / file, stored)
        self._get({f"{n}/{MANIFEST}": f[MANIFEST] for n, f in index.checkpoints.items() if f})
        if extent is Extent.OUTLINE:
            for _, name in index.by_step()[:1]:
                self._get_tree(name)
        elif not index.checkpoints:
            self._get_programs()
        elif extent is Extent.CHECKPOINT:
            paths = candidates(run.root, choice)
            self._get_first_sound([path.relative_to(run.root).as_posix() for path in paths])
        elif extent is Extent.STATE:
            self._get_state(choice.step)
        else:
            for name in index.checkpoints:
                self._get_first_sound([name])

    def _plain_files(self, extent: Extent) -> Files:
        """Choose among the files that are no checkpoints. Some scripts save their weights there."""
        run, files = self._run, self._index.files
        wanted = {*CORE, run.config_copy.name}
        if extent is Extent.OUTLINE:
            wanted |= {run.logs.name, run.source.name, run.vis.name}
        elif extent is not Extent.CHECKPOINT or not self._index.checkpoints:
            return files
        return {name: file for name, file in files.items() if name.partition("/")[0] in wanted}

    def _get(self, files: Files) -> bool:
        damage = receive(self._bucket, files, self._run.root, go_on)
        self.damage |= damage
        return not damage

    def _get_first_sound(self, names: list[str]) -> str | None:
        for name in names:
            if self._get({f"{name}/{n}": f for n, f in self._index.checkpoints[name].items()}):
                return name
        return None

    def _get_state(self, step: int | None) -> None:
        """Download the last checkpoint up to a step, and all without one. Leave out the others."""
        by_step = self._index.by_step()
        found = self._get_first_sound([name for at, name in by_step if step is None or at <= step])
        if not found:  # The reader says why, from all that there is.
            found = self._get_first_sound([name for _, name in reversed(by_step)])
        for _, name in by_step:
            if name != found:
                shutil.rmtree(self._run.root / name)
        for name in self._index.checkpoints.keys() - {name for _, name in by_step}:
            self._get_first_sound([name])

    def _get_tree(self, name: str) -> None:
        """Download the part of a state file that tells of memory limits and skipped samples."""
        path = self._run.root / name / STATE_FILE
        with contextlib.suppress(ValueError, LookupError, struct.error):
            stored = self._index.checkpoints[name][STATE_FILE]
            fill(self._bucket, path, stored, 0)
            entries, header_size = read_header(map_file(path))
            start, end = (header_size + offset for offset in entries[TREE]["data_offsets"])
            for number in range(max(start // PIECE_SIZE, 1), (end - 1) // PIECE_SIZE + 1):
                fill(self._bucket, path, stored, number)

    def _get_programs(self) -> None:
        """Put an unchanged program's checkpoints where other tools' files are looked for."""
        if program := self._index.program:
            shared = os.path.commonpath([os.path.dirname(os.path.abspath(n)) for n in program])
            for name, files in program.items():
                inside = Path(self._run.checkpoints.name, os.path.relpath(name, shared))
                if not self._get({str(inside / file): stored for file, stored in files.items()}):
                    shutil.rmtree(self._run.root / inside, ignore_errors=True)
                    (self._run.root / inside).unlink(missing_ok=True)


def copy_run(url: str, folder: Path, extent: Extent, choice: Choice) -> None:
    """Download a run, and begin again if it has been pruned meanwhile."""
    bucket, read_before = open_bucket(url), None
    damage: dict[str, str] = {}
    trouble = None
    for _ in range(_TRIES):
        version = bucket.read(MirrorKey.HEAD)
        if not version or not (head := parse_head(version, url)).indexes:
            bucket.sizes(MirrorKey.INDEXES)  # This tells a bucket that is missing.
            raise UsageError(f"There is no run at {url}.")
        if head.indexes == read_before:
            break
        read_before, trouble = head.indexes, None
        shutil.rmtree(folder, ignore_errors=True)
        try:
            copy = Copy(bucket, read_indexes(bucket, head, url, announce)[0], folder)
            copy.make(extent, choice)
        except CheckpointError as error:
            trouble = error
            continue
        if not (damage := copy.damage):
            break
    if trouble:
        raise trouble
    for name, cause in damage.items():
        announce(f"{url}/{name} {cause}")
    if version and head.token:
        _show_as_alive(RunPaths(folder), version.modified)


def _show_as_alive(run: RunPaths, heard_at: float) -> None:
    """Date the record by the lease, as a long upload would make its launch look dead."""
    with contextlib.suppress(OnwardError):
        record = read_record(run.record)
        if record.state == RunState.RUNNING and heard_at > record.updated:
            run.record.write_bytes(replace(record, updated=heard_at).render())


def main() -> None:
    """Copy as the command line says. An error goes to standard output, for the caller to raise."""
    url, folder, extent, choice = sys.argv[1:]
    try:
        with explained(url):
            copy_run(url, Path(folder), Extent(extent), Choice(**json.loads(choice)))
    except OnwardError as error:
        print(str(error).replace(folder, url))
        sys.exit(error.exit_code)
    except OSError as error:
        print(f"Cannot download {url}: {error}. Set TMPDIR to a folder with room.")
        sys.exit(FAILED)
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)


if __name__ == "__main__":
    main()
