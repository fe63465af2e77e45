"""Computes a batch in pieces that fit in memory.

Only failures are journalled as decisions. The limit is part of the state and the pieces follow from
it, so a replay that applies the same failures at the same step cuts the same pieces.

Usually a lane is read again and all its pieces are collated at once. If the data itself is too
large for that, the batch is *read in pieces*: each is read and collated only when its turn comes.
"""

import copy
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, TypeVar

from onward import format
from onward.data.batch import Lane, Source, TooLarge, Unread
from onward.data.collate import Collation
from onward.data.kept import KeptSamples
from onward.data.room import LARGE
from onward.errors import UsageError
from onward.format import Event, Part
from onward.loop.core import Core
from onward.loop.errors import Restart
from onward.loop.loader import IssuedBatch
from onward.runs.lines import Entry
from onward.state.decode import copy_generator
from onward.tensors.memory import give_back, is_out_of_memory
from onward.tensors.modules import lone_sample_norms
from onward.tensors.trees import byte_size, is_number, to_device

T = TypeVar("T")

_SIZE = operator.attrgetter("size")
_CLOSE = 0.9  # With the two sizes this close, another try between them is not worth a failure.
_MOST_TESTED = 8  # samples in a specimen
_READ = format.READ_IN_PIECES
_PROBE = 1.25  # How far beyond the smallest failure a probe may go.


@dataclass(slots=True)
class Piece:
    """What one call of the loss function computes. Usually it is a whole lane."""

    data: Any
    lane: int
    part: int = 0  # its number within the lane
    samples: int = 0  # 0 for data that is not a loader's
    first_sample: int = 0  # its place in the batch
    size: float = 0.0
    keys: list[Any] | None = None
    whole: bool = True  # whether it is all of its lane
    splittable: bool = False
    weight: float = 1.0  # how many terms its loss averages over; its samples, unless counted
    places: Sequence[int] = ()  # of its samples in the batch, if it was cut from a lane
    # If the batch is read in pieces, this gives the data, which is `Unread` outside its turn.
    read: Callable[["Piece"], Any] | None = None

    def weigh(self, count: Callable[[Any], Any] | None) -> float:
        """Set the weight by the script's `count`, if it has given one, and return it."""
        if not count:
            return self.weight
        data = self.read(self) if self.read and self.data is Unread else self.data
        if not is_number(terms := count(data)):
            shape = list(getattr(terms, "shape", "")) or ""
            raise UsageError(
                f"count returned a {type(terms).__name__}{shape}; "
                "expected one number: how many terms the loss averages over."
            )
        self.weight = float(terms)
        return self.weight


def weighed(pieces: list[Piece], count: Callable[[Any], Any]) -> list[Piece]:
    """Weigh the pieces, and drop those that have no terms: a mean over none is NaN."""
    return [piece for piece in pieces if piece.weigh(count)]


def with_data(pieces: list[Piece]) -> list[Piece]:
    """Drop the pieces that have collated to None, which means that no sample of them is usable."""
    return [piece for piece in pieces if piece.data is not None]


@dataclass(frozen=True)
class Specimen:
    """A few samples of a split batch, in two halves, for testing whether the loss adds up."""

    samples: KeptSamples
    left: list[int]
    right: list[int]
    has_fitted: bool  # whether as many have just been computed at once


def whole_piece(lane: Lane, splittable: bool = True) -> Piece:
    count, first = len(lane.keys), lane.places[0]
    data, size, keys = lane.data, lane.size, lane.keys
    return Piece(data, lane.number, 0, count, first, size, keys, True, splittable, float(count))


class Splitter:
    """Cuts a batch's lanes into pieces by the memory limit, and tries again if one does not fit."""

    def __init__(self, core: Core) -> None:
        self._core, self._attempt, self._tracked = core, core.attempt, core.tracked
        self._status = core.attempt.status
        self._status.on_device = core.attempt.device.type != "cpu"
        self._decisions = core.attempt.decisions(Event.OUT_OF_MEMORY)
        self._limits: dict[str, Limit] = {}
        self._work = 0  # tells the batch in hand from the others at the same step
        self._in_flight: Piece | None = None  # the piece being computed, if it can be split
        # Until a loss has been tested: the samples of the lanes that are cut, with their costs.
        self._uncollated: dict[int, tuple[Any, float]] | None = None
        self._sampled: tuple[Source, Lane] | None = None  # the same, if it is read in pieces
        self._is_large = False  # whether the samples that were read again take much memory
        core.state.add_part(Part.LIMITS, self, per_rank=True)

    def run(
        self,
        issued: IssuedBatch,
        purpose: str,
        work: int,
        compute: Callable[[list[Piece]], T],
        undo: Callable[[], None],
        together: bool,
    ) -> T:
        """Call `compute` until it gets through. It has to take its pieces through `each`.

        `purpose` names the limit, and `work` tells this batch from the others at the same step.
        With `together`, other ranks are inside the same computation, so a retry takes a restart.
        """
        before = limit = self._limits.get(purpose) or Limit()
        lost: dict[int, bool] = {}  # by place in the batch: whether it failed just now
        cost_each = None  # of a sample, once the batch is read in pieces
        step = self._core.position.step
        self._work, self._in_flight, self._is_large = work, None, False
        self._sampled = None
        self._uncollated = None if purpose in self._core.skips.split_findings else {}
        self._status.work_step, self._status.work, self._status.samples = step, work, 0
        for decision in self._decisions.get(step, ()):
            # Other ranks hear of a failure only through a restart.
            is_own = any(decision["first_sample"] in lane.places for lane in issued.lanes)
            if decision["work"] == work and (is_own or (together and not decision.get(_READ))):
                limit = _apply(
                    decision, limit, before, lost, is_news=decision.get("restart", False)
                )
                cost_each = _cost_each(decision) or cost_each
        is_retry = False
        generators = self._tracked.generators
        at_start = copy.deepcopy(generators) if generators else []
        while True:
            pieces, has_begun = [], False
            try:
                if cost_each:
                    pieces = self._unread_pieces(issued, limit.bound, lost, cost_each)
                else:
                    pieces = self._pieces(issued, limit.bound, lost, is_retry)
                self._refuse_uncollated(pieces)
                has_begun = True
                result = compute(with_data(pieces))
                break
            except Exception as error:
                if not (is_out_of_memory(error) and self._in_flight):
                    raise
                failure = self._facts(self._in_flight)
                if not cost_each and self._is_data_to_blame(self._in_flight, issued):
                    failure[_READ] = True
            # Only here, past the `except`, have the failed pass's frames let go of their tensors.
            _let_go(pieces)
            self._in_flight, self._status.samples = None, 0
            undo()
            for saved, generator in zip(at_start, generators, strict=True):
                copy_generator(saved, generator)  # A replay leaves the failed try out.
            # How a rank reads is its own affair, until it has met the others in the computation.
            self._record_failure(failure, purpose, together and (has_begun or _READ not in failure))
            limit, is_retry = _apply(failure, limit, before, lost, is_news=True), True
            cost_each = _cost_each(failure) or cost_each
        if pieces:
            limit = limit.after_success(max(map(_SIZE, pieces)))
        self._limits[purpose] = limit
        if lost or len(pieces) != len(issued.lanes):
            self._account(issued, purpose, pieces, lost)
        return result

    def each(self, pieces: Iterable[Piece]) -> Iterator[tuple[Piece, Any]]:
        """Yield each piece with its data on the device. A failure meanwhile is blamed on it."""
        attempt = self._attempt
        for piece in pieces:
            self._begin(piece)
            if piece.read:
                piece.data = piece.read(piece)
            if piece.samples == 1 and (attempt.settings.lanes > 1 or not piece.whole):
                with lone_sample_norms(self._tracked.modules()):
                    yield piece, to_device(piece.data, attempt.device)
            else:
                yield piece, to_device(piece.data, attempt.device)
            if piece.read:
                piece.data = Unread
            self._in_flight, self._status.samples = None, 0

    def specimen(self, pieces: list[Piece]) -> Specimen | None:
        """Pick samples of the batch that `run` has just split: of one piece, or else any two."""
        uncollated, self._uncollated = self._uncollated or self._read_for_specimen(), None
        groups = [[p for p in piece.places if p in uncollated] for piece in pieces]
        places = max(groups, key=len, default=[])[:_MOST_TESTED]
        if not (has_fitted := len(places) > 1):
            places = sorted(itertools.chain(*groups), key=lambda place: uncollated[place][1])[:2]
            # Two may fit without a backward pass. But a try is too dear if the kernel kills for it.
            failures = itertools.chain(*self._decisions.values())
            if len(places) < 2 or not all("limit" in failure for failure in failures):
                return None
        half = len(places) // 2
        left, right = places[:half], places[half:]
        largest = max(places, key=lambda place: uncollated[place][1])
        if any(uncollated[place][1] < uncollated[largest][1] for place in places):
            # With the largest sample in both halves, all three are padded alike.
            others = [place for place in places if place != largest]
            left, right = [largest, *others[: half - 1]], [largest, *others[half:]]
        samples = KeptSamples({place: uncollated[place][0] for place in places})
        return Specimen(samples, left, right, has_fitted)

    def _read_for_specimen(self) -> dict[int, tuple[Any, float]]:
        """Read the largest piece once more, if the batch was read in pieces.

        Not with several ranks: each would be sent a copy, for which there is no room.
        """
        if self._sampled and self._attempt.group.size == 1:
            source, part = self._sampled
            try:
                with self._attempt.generators.preserved():
                    samples = source.samples_of(part)
                return {p: (sample, 1.0) for p, sample in zip(part.places, samples, strict=True)}
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
        return {}

    def blame(self, piece: Piece) -> None:
        """Journal that a piece of the last batch was too large, so that a restart splits it."""
        self._attempt.record_decision(Event.OUT_OF_MEMORY, **self._facts(piece))

    def _begin(self, piece: Piece) -> None:
        """Note the piece in flight, also for the supervisor, in case the kernel kills for it."""
        self._in_flight = piece if piece.splittable else None
        status = self._status
        status.first_sample, status.size = piece.first_sample, piece.size
        status.samples = piece.samples if piece.splittable else 0
        status.backward = False
        status.heartbeat += 1

    def _facts(self, piece: Piece) -> Entry:
        return {
            "work": self._work,
            "first_sample": piece.first_sample,
            "samples": piece.samples,
            "size": float(piece.size),
        }

    def _record_failure(self, failure: Entry, purpose: str, together: bool) -> None:
        give_back(self._attempt.device)
        self._core.leaks.restart_if_to_blame()
        self._attempt.record_decision(
            Event.OUT_OF_MEMORY, **failure, limit=purpose, restart=together
        )
        if together:
            cause = f"memory ran out for a batch of size {failure['size']:,.0f}"
            raise self._attempt.end_with(Restart(cause))

    def _refuse_uncollated(self, pieces: list[Piece]) -> None:
        for piece in pieces:
            if piece.data is TooLarge:
                self._begin(piece)
                raise MemoryError

    def _pieces(
        self, issued: IssuedBatch, bound: float, lost: Mapping[int, bool], is_retry: bool
    ) -> list[Piece]:
        """Cut the lanes. A retry collates them anew, as the failed try may have edited the data."""
        pieces = []
        for lane in issued.lanes:
            is_whole = not (lost and any(place in lost for place in lane.places))
            is_small = lane.size <= bound or len(lane.keys) == 1
            if is_whole and not is_retry and is_small and lane.data is not Unread:
                pieces.append(whole_piece(lane))
                continue
            self._in_flight = replace(whole_piece(lane), data=Unread)
            if lane.data is Unread:
                raise MemoryError
            with self._attempt.generators.preserved():
                samples = issued.source.samples_of(lane)
                self._is_large = self._is_large or byte_size(samples) >= LARGE
                pieces += _cut_lane(issued.collation, lane, samples, bound, lost, self._uncollated)
            self._in_flight = None
        return pieces

    def _is_data_to_blame(self, piece: Piece, issued: IssuedBatch) -> bool:
        """Tell whether a piece may have failed only because the rest of the batch is held."""
        if piece.data is Unread:
            return True
        if piece.data is TooLarge and piece.samples == 1 and piece.whole:
            return True  # The batch before it was still held then.
        is_last_resort = piece.samples == 1 or (piece.data is TooLarge and not piece.whole)
        is_large = self._is_large or byte_size([lane.data for lane in issued.lanes]) >= LARGE
        return is_last_resort and is_large and sum(len(lane.keys) for lane in issued.lanes) > 1

    def _unread_pieces(
        self, issued: IssuedBatch, bound: float, lost: Mapping[int, bool], cost_each: float
    ) -> list[Piece]:
        """Cut the lanes into pieces that are read in their turn, as if all samples were alike."""
        self._uncollated = self._sampled = None
        if len(issued.lanes) > 1:  # The script has not been given their data, so it can go.
            for lane in issued.lanes:
                lane.data = Unread
        pieces = []
        for lane in issued.lanes:
            kept = [index for index, place in enumerate(lane.places) if place not in lost]
            for number, span in enumerate(
                cut([cost_each] * len(kept), False, bound) if kept else ()
            ):
                part = lane.part(kept[span.start : span.stop], number)
                piece = whole_piece(part)
                piece.data, piece.part, piece.size = Unread, number, cost_each * len(span)
                piece.whole, piece.places = len(span) == len(lane.keys), part.places
                if not self._sampled or len(span) > len(self._sampled[1].keys):
                    self._sampled = issued.source, part
                piece.read = partial(self._read, issued, part)
                if not issued.collation.is_default and piece.read(piece) is None:
                    piece.data = None
                pieces.append(piece)
        return pieces

    def _read(self, issued: IssuedBatch, part: Lane, piece: Piece) -> Any:
        self._begin(piece)
        with self._attempt.generators.preserved():
            data = issued.collation.join(issued.source.samples_of(part), part.seed)
        if data is TooLarge:
            raise MemoryError
        return data

    def _account(
        self, issued: IssuedBatch, purpose: str, pieces: list[Piece], lost: Mapping[int, bool]
    ) -> None:
        """Count and journal what was split or left out."""
        skips, total = self._core.skips, issued.source.sample_count()
        lost = {p: lost[p] for lane in issued.lanes for p in lane.places if p in lost}
        for lane in issued.lanes:
            for place, key in zip(lane.places, lane.keys, strict=True):
                if place in lost:
                    why = "does not fit in memory even alone"
                    skips.sample(issued.loader, total, key, why, is_news=lost[place])
        if lost:
            skips.batch_done(issued.loader, total, len(lost), all_lost=not pieces)
        if any(piece.part for piece in pieces):
            skips.split_batches += 1
            sizes = [piece.samples for piece in pieces]
            self._attempt.log_event(Event.SPLIT, work=self._work, limit=purpose, pieces=sizes)

    def state_dict(self) -> dict[str, Any]:
        return {purpose: format.MEMORY_LIMIT.dump(limit) for purpose, limit in self._limits.items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._limits = {
            purpose: Limit(**format.MEMORY_LIMIT.load(limit)) for purpose, limit in state.items()
        }


@dataclass(frozen=True)
class Limit:
    """What is known about the size that fits in memory, in units of a loader's cost."""

    fitted: float = 0.0  # the largest size that fitted
    failed: float = math.inf  # the smallest that did not
    calm: int = 0  # batches since the last failure
    patience: int = 50  # calm batches before a probe; doubles with each probe that fails

    @property
    def probing(self) -> bool:
        return self.calm >= self.patience

    @cached_property
    def bound(self) -> float:
        """The largest size that is tried whole."""
        if self.probing:
            return self.failed * _PROBE
        return (
            self.fitted if self.fitted >= _CLOSE * self.failed else (self.fitted + self.failed) / 2
        )

    def after_success(self, size: float) -> "Limit":
        if self.failed == math.inf:
            return Limit(size) if size > self.fitted else self
        failed = size * _PROBE if size >= self.failed else self.failed
        return Limit(max(self.fitted, size), failed, self.calm + 1, self.patience)

    def after_failure(self, size: float) -> "Limit":
        # A size that once fitted may fail later, when there is less memory or it is fragmented.
        fitted = self.fitted if self.fitted < size else size / 2
        patience = 2 * self.patience if self.probing else self.patience
        return replace(
            self, fitted=fitted, failed=min(self.failed, size), calm=0, patience=patience
        )


def size_of(costs: Sequence[float], padded: bool) -> float:
    return len(costs) * max(costs) if padded else sum(costs)


def cut(costs: Sequence[float], padded: bool, bound: float, start: int = 0) -> list[range]:
    """Cut neighbouring samples into pieces within the bound. One sample is always tried."""
    if len(costs) == 1 or size_of(costs, padded) <= bound:
        return [range(start, start + len(costs))]
    left, right = _running_sizes(costs, padded), _running_sizes(costs[::-1], padded)[::-1]
    middle = min(
        range(1, len(costs)),
        key=lambda at: (max(left[at - 1], right[at]), abs(2 * at - len(costs))),
    )
    first = cut(costs[:middle], padded, bound, start)
    return first + cut(costs[middle:], padded, bound, start + middle)


def _running_sizes(costs: Sequence[float], padded: bool) -> list[float]:
    if padded:
        return [n * largest for n, largest in enumerate(itertools.accumulate(costs, max), 1)]
    return list(itertools.accumulate(costs))


def _apply(
    decision: Entry, limit: Limit, before: Limit, lost: dict[int, bool], is_news: bool
) -> Limit:
    """Return the limit after a failure. A sample that failed alone is added to `lost`."""
    if decision["samples"] > 1:
        return limit.after_failure(decision["size"])
    if decision.get(_READ):
        return limit
    lost[decision["first_sample"]] = is_news
    # This one sample explains the batch's earlier failures, so they say nothing about sizes.
    return before.after_failure(decision["size"]) if decision["size"] > before.fitted else before


def _cost_each(decision: Entry) -> float | None:
    """Return the mean cost of a sample, if the decision is to read the batch in pieces."""
    return max(decision["size"], 1) / decision["samples"] if decision.get(_READ) else None


def _let_go(pieces: list[Piece]) -> None:
    """Free the data of a failed try, whoever still holds its pieces."""
    for piece in pieces:
        piece.data = None


def _cut_lane(
    collation: Collation,
    lane: Lane,
    samples: list[Any],
    bound: float,
    lost: Mapping[int, bool],
    uncollated: dict[int, tuple[Any, float]] | None,
) -> list[Piece]:
    """Collate a lane's samples in pieces, and add them to `uncollated`."""
    costs = collation.costs(samples)
    if uncollated is not None:  # Copies, as the collate function may take the samples apart.
        copies = KeptSamples(dict(enumerate(samples))).at(range(len(samples)))
        uncollated.update(zip(lane.places, zip(copies, costs, strict=True), strict=False))
    padded = collation.is_padded(lane, costs)
    costs = costs if any(costs) else [1.0] * len(costs)
    # Into the units of the lane's size, which may be that of the collated data.
    scale = lane.size / size_of(costs, padded)
    kept = [index for index, place in enumerate(lane.places) if place not in lost]
    costs = [costs[index] * scale for index in kept]
    pieces = []
    for part, span in enumerate(cut(costs, padded, bound) if kept else ()):
        indices = kept[span.start : span.stop]
        whole = len(indices) == len(lane.keys)
        own = samples if whole else [samples[index] for index in indices]
        data = collation.join(own, lane.seed + (part << 20))
        size = lane.size if whole else size_of(costs[span.start : span.stop], padded)
        keys = [lane.keys[index] for index in indices]
        places, count = [lane.places[index] for index in indices], len(indices)
        piece = Piece(data, lane.number, part, count, places[0], size, keys, whole, True)
        pieces.append(replace(piece, weight=float(count), places=places))
    return pieces
