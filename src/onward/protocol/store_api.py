"""The calls that a worker makes on the snapshot store, and how they reach the supervisor.

Training code sees only `Store`. Behind it is one of three things:

- `SnapshotStore` itself, when the script runs with no supervisor;
- `StoreClient`, which sends each call to the supervisor's `SnapshotStore` as a request;
- `NonZeroRankStore`, on ranks other than 0, as rank 0 logs and saves for all.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Protocol, assert_never

from onward.runs.lines import Entry
from onward.store.slots import Snapshot
from onward.store.snapshots import ClaimedFiles, ShardStore, SnapshotFiles


class Store(Protocol):
    """Keeps a worker's snapshots, metrics and events where they outlive the worker.

    A snapshot takes three steps: `claim` files, fill them, and then `publish` or `give_up`.
    """

    @property
    def shards(self) -> ShardStore | None:
        """This machine's memory for its shards. The first rank of each machine may call it."""

    def newest(self) -> SnapshotFiles | None:
        """Return the newest sound state, in memory or on disk, or None if nothing is saved.

        Called to go back within one attempt. An attempt's first state comes in its `ResumePoint`.
        """

    def began(self, step: int, size: int) -> None:
        """Report that the worker stands at `step`, with `size` bytes of state, ready to train.

        Called once the saved state has loaded. It rolls the metrics back to that step, and makes
        this launch's config the run's own.
        """

    def log(self, rows: list[Entry]) -> None:
        """Append rows to the metrics. Called from the loop, which does not wait for the write."""

    def log_event(self, event: str, facts: Entry) -> None:
        """Add an event to the journal. Any rank may call; a decision is on disk on return."""

    def watch_sources(self, files: list[Path]) -> None:
        """Name files that the script has imported, so that an edit of them is reported."""

    def claim(self, sizes: Mapping[str, int], wait: bool, in_memory: bool) -> ClaimedFiles | None:
        """Reserve files of these sizes for a snapshot. Called at a safe point.

        Without `wait`, returns None unless there is room right now. Without `in_memory`, the
        files are on disk. Raises `Poisoned` if an earlier snapshot held non-finite weights.
        """

    def about_to_claim(self) -> AbstractContextManager[None]:
        """Hear that this block will likely repeat the last `claim`, once it has done other work."""

    def publish(self, snapshot: Snapshot, save: bool) -> None:
        """Hand over the claimed files, now filled. They are checked and written in the background.

        With `save` they become a checkpoint even if none is due.
        """

    def give_up(self, snapshot: Snapshot, error: OSError) -> None:
        """Release the claimed files, in place of `publish`, as the disk refused the data."""

    def flush(self) -> str | None:
        """Wait until the newest snapshot and all named ones are on disk; return why not, or None.

        Called for a stop and for the last save. Raises `Poisoned` as `claim` does.
        """


# One request for each method of `Store`.


@dataclass(frozen=True)
class Newest:
    pass


@dataclass(frozen=True)
class Began:
    step: int
    size: int


@dataclass(frozen=True)
class Log:
    rows: list[Entry]


@dataclass(frozen=True)
class LogEvent:
    event: str
    facts: Entry


@dataclass(frozen=True)
class WatchSources:
    files: list[Path]


@dataclass(frozen=True)
class Claim:
    sizes: Mapping[str, int]
    wait: bool
    in_memory: bool


@dataclass(frozen=True)
class Publish:
    snapshot: Snapshot
    save: bool


@dataclass(frozen=True)
class GiveUp:
    snapshot: Snapshot
    error: OSError


@dataclass(frozen=True)
class Flush:
    pass


@dataclass(frozen=True)
class ClaimShards:
    sizes: Mapping[str, int]


@dataclass(frozen=True)
class PublishShards:
    snapshot: Snapshot


# These get no answer, so that training does not wait for them.
OneWayRequest = Log | WatchSources | Publish | PublishShards
StoreRequest = OneWayRequest | Newest | Began | LogEvent | Claim | ClaimShards | GiveUp | Flush


def dispatch(request: StoreRequest, store: Store) -> SnapshotFiles | str | None:
    """Make the call that a request stands for, and return its result. Runs in the supervisor."""
    match request:
        case Newest():
            return store.newest()
        case Began(step, size):
            store.began(step, size)
        case Log(rows):
            store.log(rows)
        case LogEvent(event, facts):
            store.log_event(event, facts)
        case WatchSources(files):
            store.watch_sources(files)
        case Claim(sizes, wait, in_memory):
            return store.claim(sizes, wait, in_memory)
        case Publish(snapshot, save):
            store.publish(snapshot, save)
        case GiveUp(snapshot, error):
            store.give_up(snapshot, error)
        case Flush():
            return store.flush()
        case ClaimShards(sizes):
            return store.shards.claim(sizes) if store.shards else None
        case PublishShards(snapshot):
            assert store.shards
            store.shards.publish(snapshot)
        case _:
            assert_never(request)
    return None


class StoreClient:
    """Sends each call of `Store` to the supervisor, and raises what the call raised there."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self.shards = _ShardClient(self._ask, connection.send)
        self._usual_claim: Claim | None = None  # the last, if a repeat can destroy nothing needed
        self._sent_ahead: StoreRequest | None = None  # Its answer has not been read.

    def newest(self) -> SnapshotFiles | None:
        files: SnapshotFiles | None = self._ask(Newest())
        return files

    def began(self, step: int, size: int) -> None:
        self._ask(Began(step, size))

    def log(self, rows: list[Entry]) -> None:
        self._connection.send(Log(rows))

    def log_event(self, event: str, facts: Entry) -> None:
        self._ask(LogEvent(event, facts))

    def watch_sources(self, files: list[Path]) -> None:
        self._connection.send(WatchSources(files))

    def claim(self, sizes: Mapping[str, int], wait: bool, in_memory: bool) -> ClaimedFiles | None:
        request = Claim(sizes, wait, in_memory)
        files: ClaimedFiles | None = self._ask(request)
        self._usual_claim = request if files and files.is_spare and not wait else None
        return files

    @contextlib.contextmanager
    def about_to_claim(self) -> Iterator[None]:
        """Send the claim now, so that its answer is there by then. A later claim replaces it."""
        if self._usual_claim:
            self._send(self._usual_claim)
        try:
            yield
        finally:
            self._drop_answer()

    def publish(self, snapshot: Snapshot, save: bool) -> None:
        self._connection.send(Publish(snapshot, save))

    def give_up(self, snapshot: Snapshot, error: OSError) -> None:
        self._ask(GiveUp(snapshot, error))

    def flush(self) -> str | None:
        trouble: str | None = self._ask(Flush())
        return trouble

    def _ask(self, request: StoreRequest) -> Any:
        if request != self._sent_ahead:
            self._send(request)
        self._sent_ahead = None
        answer = self._connection.recv()
        if isinstance(answer, Exception):
            raise answer
        return answer

    def _send(self, request: StoreRequest) -> None:
        self._drop_answer()
        self._connection.send(request)
        self._sent_ahead = request

    def _drop_answer(self) -> None:
        if self._sent_ahead:
            self._sent_ahead = None
            self._connection.recv()


class _ShardClient:
    """Sends each call of `ShardStore` to this machine's supervisor."""

    def __init__(
        self, ask: Callable[[StoreRequest], Any], tell: Callable[[OneWayRequest], None]
    ) -> None:
        self._ask, self._tell = ask, tell

    def claim(self, sizes: Mapping[str, int]) -> ClaimedFiles | None:
        files: ClaimedFiles | None = self._ask(ClaimShards(sizes))
        return files

    def publish(self, snapshot: Snapshot) -> None:
        self._tell(PublishShards(snapshot))


class NonZeroRankStore:
    """Passes on events and shards and does nothing else, as rank 0 logs and saves for all.

    A rank has to journal its own decisions, since no other knows of them in time.
    """

    def __init__(
        self, write_event: Callable[[str, Entry], None], shards: ShardStore | None = None
    ) -> None:
        self._write_event, self.shards = write_event, shards

    def log_event(self, event: str, facts: Entry) -> None:
        self._write_event(event, facts)

    def watch_sources(self, files: list[Path]) -> None:
        pass

    def newest(self) -> SnapshotFiles | None:
        return None

    def began(self, step: int, size: int) -> None:
        pass

    def log(self, rows: list[Entry]) -> None:
        pass

    def claim(self, sizes: Mapping[str, int], wait: bool, in_memory: bool) -> ClaimedFiles | None:
        return None

    def about_to_claim(self) -> AbstractContextManager[None]:
        return contextlib.nullcontext()

    def publish(self, snapshot: Snapshot, save: bool) -> None:
        pass

    def give_up(self, snapshot: Snapshot, error: OSError) -> None:
        pass

    def flush(self) -> str | None:
        return None
