"""`onward.Shards`, and the source that goes through them with two in memory at most."""

import os
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any, Self

import xxhash

from onward.data.batch import Batch, Lane, PassSpec
from onward.data.collate import Collation
from onward.data.indexed import on_one_thread
from onward.data.kept import KeptLane, KeptSamples, assemble
from onward.data.order import shuffled
from onward.data.shard import PartialBatch, Shard, ShardSpec
from onward.data.shard_workers import Holder, Host, ProcessHolder, ThreadHolder
from onward.data.watch import StepWatch
from onward.data.workers import pinned
from onward.errors import UsageError, announce
from onward.format import Seed, ShardsState
from onward.tensors.seeds import stream


class Shards:
    """A data set that is read one shard at a time. `load(path)` returns a sequence of samples."""

    def __init__(self, paths: Iterable[Any], load: Callable[[Any], Any]) -> None:
        if isinstance(paths, str | bytes | os.PathLike) or not isinstance(paths, Iterable):
            raise UsageError(
                f"Shards was given {paths!r}; expected a list of paths, "
                "such as sorted(Path(folder).glob('*.txt'))."
            )
        # A set or a folder's listing has no order that another machine would repeat.
        self.paths = list(paths) if isinstance(paths, Sequence) else sorted(paths, key=str)
        self.load = load
        if not self.paths:
            raise UsageError("Shards was given no paths. Check the folder and the pattern.")
        if not callable(load):
            raise UsageError(f"load is {load!r}; expected a function from a path to its samples.")
        for path in self.paths:  # Text may be an address or a key, which only `load` understands.
            if (
                isinstance(path, os.PathLike)
                and "://" not in str(path)
                and not os.path.exists(path)
            ):
                raise UsageError(f"The shard {path} does not exist. Check the data's path.")

    def __repr__(self) -> str:
        return f"Shards({len(self.paths)} paths)"


@dataclass(frozen=True)
class _Mark:
    """Names the shard that holds the last sample that a pass has handed out."""

    index: int = 0  # in the pass's order of shards
    start: int = 0  # how many samples the shards before it hold
    length: int | None = None


@dataclass(slots=True, kw_only=True)
class _ShardLane(Lane):
    holder: Holder
    by_index: Lane  # the same lane, with the shard's own indices for keys

    def part(self, indices: Sequence[int], number: int) -> Self:
        return replace(
            Lane.part(self, indices, number), by_index=self.by_index.part(indices, number)
        )


class ShardSource:
    """Reads `Shards` one after the other, while the next one loads.

    A `Holder` loads each shard and yields its batches. One that crosses the border between shards
    comes in parts, which are joined here. For each open pass the state holds a `_Mark`, so that a
    resume loads no shard that is done.
    """

    def __init__(
        self,
        shards: Shards,
        batch_size: int,
        shuffle: bool,
        drop_last: bool,
        collation: Collation,
        options: Mapping[str, Any],
        alive: Callable[[], None],
    ) -> None:
        self._alive = alive
        self._shards, self._collation, self._options = shards, collation, options
        self._batch_size, self._shuffle, self._drop_last = batch_size, shuffle, drop_last
        # A shuffle starts from sorted paths, so that the order of `glob.glob` does not matter.
        self._shuffled_paths = sorted(shards.paths, key=str)
        # Only names count, as a run may go on where the data is mounted elsewhere.
        paths = self._shuffled_paths if shuffle else shards.paths
        names = repr([os.path.basename(str(path)) for path in paths])
        self._names = self._marked_names = xxhash.xxh3_64_hexdigest(names.encode())
        self._marks: dict[int, _Mark] = {}  # by pass
        self._seen = 0
        self._load_draws = False
        self._watch = StepWatch({"load": shards.load, "collate_fn": collation.collate})

    def batch_count(self) -> int | None:
        return None

    def sample_count(self) -> int | None:
        """Count the samples in the shards opened so far, for the share of bad samples."""
        return self._seen or None

    def read(self, pass_spec: PassSpec) -> Generator[Batch, None, None]:
        self._collation.begin_pass()
        batches = self._read(pass_spec)
        return self._watch.over(batches, pass_spec) if self._options.get("num_workers") else batches

    def _read(self, pass_spec: PassSpec) -> Generator[Batch, None, None]:
        drops = self._drop_last and not pass_spec.each_once
        number, done = pass_spec.batches_done, pass_spec.samples_done
        with closing(self._batches(pass_spec, drops)) as batches:
            for batch, mark in batches:
                batch.number, number, done = number, number + 1, done + batch.samples
                end = mark.start + (mark.length or 0)
                is_last_shard = mark.index == len(self._shards.paths) - 1
                batch.last = is_last_shard and end - done < (self._batch_size if drops else 1)
                self._seen = max(self._seen, end)
                if pass_spec.training and not pass_spec.each_once:
                    self._marks[pass_spec.number] = mark
                    self._marks.pop(pass_spec.number - 2, None)
                yield pinned(batch, self._options)

    def _batches(
        self, pass_spec: PassSpec, drops: bool
    ) -> Generator[tuple[Batch, _Mark], None, None]:
        parts: list[PartialBatch] = []
        mark = _Mark()
        with closing(self._holders(pass_spec)) as holders:
            for holder, mark in holders:
                while (item := holder.next()) is not None:
                    if isinstance(item, Batch):
                        yield _named(item, holder), mark
                        continue
                    parts.append(item)
                    if sum(len(part.keys) for part in parts) == self._batch_size:
                        yield self._joined(parts, pass_spec), mark
                        parts = []
        if parts and not drops:
            yield self._joined(parts, pass_spec), mark

    def _holders(self, pass_spec: PassSpec) -> Generator[tuple[Holder, _Mark], None, None]:
        """Yield each shard's holder. One is closed before the next but one begins to load."""
        mark = self._resume_from(pass_spec)
        specs = list(self._specs(pass_spec, mark.index))
        held: list[Holder] = []
        hosts: list[Host] = []
        try:
            for number in range(len(specs)):
                held = held or [self._hold(specs, 0, mark.start, hosts)]
                length = held[0].length()
                if mark.length not in (None, length):
                    announce(
                        f"the shard {held[0].spec.path} has changed from {mark.length:,} samples "
                        f"to {length:,}, so this pass may repeat some or leave some out"
                    )
                self._notice_draws(held[0])
                end = mark.start + length
                if number + 1 < len(specs):
                    held.append(self._hold(specs, number + 1, end, hosts))
                yield held[0], replace(mark, length=length)
                held.pop(0).close()
                mark = _Mark(mark.index + 1, end)
        finally:
            for holder in held:
                holder.close()
            for host in hosts:
                host.close()

    def _resume_from(self, pass_spec: PassSpec) -> _Mark:
        """Return the mark of the first shard that still has samples for this pass."""
        mark = self._marks.get(pass_spec.number, _Mark()) if pass_spec.samples_done else _Mark()
        if self._marked_names != self._names:
            message = "the shards are not those that the run was saved with"
            if pass_spec.samples_done:
                message += ", so this pass may repeat some or leave some out"
            announce(message)
            self._marked_names = self._names
        if mark.length is not None and mark.start + mark.length <= pass_spec.samples_done:
            return _Mark(mark.index + 1, mark.start + mark.length)
        return mark

    def _specs(self, pass_spec: PassSpec, first: int) -> Iterator[ShardSpec]:
        shuffle, paths = self._shuffle and not pass_spec.each_once, self._shards.paths
        if shuffle:
            order = shuffled(len(paths), pass_spec.order_seed, 0, len(paths))
            paths = [self._shuffled_paths[index] for index in order]
        for index in range(first, len(paths)):
            seed = stream(pass_spec.order_seed, Seed.SHARD, index)
            size, load = self._batch_size, self._shards.load
            yield ShardSpec(paths[index], load, seed, shuffle, pass_spec, size, self._collation)

    def _hold(self, specs: list[ShardSpec], number: int, start: int, hosts: list[Host]) -> Holder:
        if not self._options.get("num_workers"):
            is_ahead = number > 0 and not self._load_draws
            return ThreadHolder(replace(specs[number], start=start), is_ahead, self._alive)
        if len(hosts) < 2:
            hosts.append(Host(specs, self._options))
        return ProcessHolder(hosts[number % 2], number, start, self._alive)

    def _notice_draws(self, holder: Holder) -> None:
        """Stop loading ahead in a thread once the load function has drawn random numbers."""
        if isinstance(holder, ThreadHolder) and holder.drew and not self._load_draws:
            self._load_draws = True
            announce(
                "the shards' load function draws random numbers, so it cannot run beside the "
                "training in one process. With num_workers=1 the next shard loads meanwhile."
            )

    def _joined(self, parts: list[PartialBatch], pass_spec: PassSpec) -> Batch:
        keys = [key for part in parts for key in part.keys]
        failures = {place: cause for part in parts for place, cause in part.failures.items()}
        samples: dict[int, Any] = {}
        for part in parts:
            samples.update(zip(part.places, part.kept.at(part.places), strict=True))
        number, kept = parts[0].number, KeptSamples(samples)
        return on_one_thread(assemble, number, keys, kept, failures, pass_spec, self._collation)

    def samples_of(self, lane: Lane) -> list[Any]:
        if isinstance(lane, KeptLane):
            return lane.samples()
        assert isinstance(lane, _ShardLane)
        if lane.holder.is_closed:  # The script has kept this batch past the end of its shard.
            return Shard.seeded(lane.holder.spec).samples_of(lane.by_index)
        return lane.holder.samples_of(lane.by_index)

    def state_dict(self) -> dict[str, Any]:
        marks = {number: (m.index, m.start, m.length) for number, m in self._marks.items()}
        return {
            ShardsState.NAMES_DIGEST: self._names,
            ShardsState.MARKS: marks,
            ShardsState.SEEN: self._seen,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._marked_names, self._seen = (
            state.get(ShardsState.NAMES_DIGEST, ""),
            state.get(ShardsState.SEEN, 0),
        )
        self._marks = {
            number: _Mark(index=index, start=start, length=length)
            for number, (index, start, length) in state.get(ShardsState.MARKS, {}).items()
        }

    def close(self) -> None:
        """Do nothing, as each pass lets go of its own shards."""


def _named(batch: Batch, holder: Holder) -> Batch:
    """Give the batch keys that tell the user which shard a sample is from."""
    keys = holder.spec.keys
    batch.unreadable = [(place, keys([index])[0], why) for place, index, why in batch.unreadable]
    batch.lanes = [
        _ShardLane(
            lane.number,
            lane.seed,
            keys(lane.keys),
            lane.places,
            lane.data,
            lane.size,
            holder=holder,
            by_index=Lane(lane.number, lane.seed, lane.keys, lane.places),
        )
        for lane in batch.lanes
    ]
    return batch
