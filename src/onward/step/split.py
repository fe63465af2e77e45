"""Computes a batch in pieces that fit in memory.

Only failures are journalled as decisions. The limit is part of the state and the pieces follow from
it, so a replay that applies the same failures at the same step cuts the same pieces.
"""

import copy
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

from onward.data.batch import Lane, TooLarge
from onward.loop.attempt import Attempt
from onward.loop.faults import Restart
from onward.loop.loader import IssuedBatch
from onward.loop.skips import Skips
from onward.runs.journal import OUT_OF_MEMORY
from onward.runs.lines import Entry
from onward.state.decode import copy_generator
from onward.state.tracked import Tracked
from onward.step.guards import LeakWatch
from onward.step.piece import Piece, whole_piece
from onward.tensors.memory import give_back, is_out_of_memory
from onward.tensors.modules import lone_sample_norms
from onward.tensors.trees import to_device

# What is known about the size that fits in memory, and how a lane is cut to stay within it.

_CLOSE = 0.9  # With the two sizes this close, another try between them is not worth a failure.
_PROBE = 1.25  # How far beyond the smallest failure a probe may go.


@dataclass(frozen=True)
class Limit:
    """Sizes are in units of a loader's cost."""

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
    """Neighbouring samples in pieces within the bound. A single sample is always tried."""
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


# Computes a batch in pieces that fit in memory.
#
# Only failures are journalled as decisions. The limit is part of the state and the pieces follow from
# it, so a replay that applies the same failures at the same step cuts the same pieces.

T = TypeVar("T")

_SIZE = operator.attrgetter("size")


class Splitter:
    def __init__(self, attempt: Attempt, tracked: Tracked, skips: Skips, leaks: LeakWatch) -> None:
        self._attempt, self._tracked, self._skips, self._leaks = attempt, tracked, skips, leaks
        self._status = attempt.status
        self._decisions = attempt.decisions(OUT_OF_MEMORY)
        self._limits: dict[str, Limit] = {}

    def run(
        self,
        issued: IssuedBatch,
        purpose: str,
        work: int,
        compute: Callable[[list[Piece]], T],
        undo: Callable[[], None],
        together: bool,
    ) -> T:
        """Call `compute` until it gets through. It takes its pieces from `each`.

        `purpose` names the limit, and `work` tells this batch from the others at the same step.
        With `together`, other ranks are inside the same computation, so a retry takes a restart.
        """
        before = limit = self._limits.get(purpose) or Limit()
        lost: dict[int, bool] = {}  # by place in the batch: whether it failed just now
        status, step = self._status, self._attempt.position.step
        status.work_step, status.work, status.samples = step, work, 0
        for decision in self._decisions.get(step, ()):
            # Other ranks hear of a failure only through a restart.
            is_known = together or any(decision["first_sample"] in x.places for x in issued.lanes)
            if decision["work"] == work and is_known:
                limit = _record_decision(
                    decision, limit, before, lost, is_news=decision.get("restart", False)
                )
        fresh = False
        generators = self._tracked.generators
        at_start = copy.deepcopy(generators) if generators else []
        while True:
            pieces = self._pieces(issued, limit.bound, lost, fresh)
            try:
                self._refuse_uncollated(pieces)
                result = compute(pieces)
                break
            except Exception as error:
                if not (is_out_of_memory(error) and self._status.samples):
                    raise
                decision = self._status.piece_in_flight()
            # Only here, past the `except`, have the failed pass's frames let go of their tensors.
            del pieces
            self._status.samples = 0
            undo()
            for saved, generator in zip(at_start, generators, strict=True):
                copy_generator(saved, generator)  # A replay leaves the failed try out.
            give_back(self._attempt.device)
            self._leaks.restart_if_to_blame()
            self._attempt.record_decision(
                OUT_OF_MEMORY, **decision, limit=purpose, restart=together
            )
            if together:
                raise Restart(f"memory ran out for a batch of size {decision['size']:,.0f}")
            limit, fresh = _record_decision(decision, limit, before, lost, is_news=True), True
        if pieces:
            limit = limit.after_success(max(map(_SIZE, pieces)))
        self._limits[purpose] = limit
        if lost or len(pieces) != len(issued.lanes):
            self._account(issued, purpose, pieces, lost)
        return result

    def each(self, pieces: Iterable[Piece]) -> Iterator[tuple[Piece, Any]]:
        """Each piece with its data on the device, shown on the status page while it is computed."""
        attempt = self._attempt
        for piece in pieces:
            self.show(piece)
            if piece.samples == 1 and (attempt.settings.lanes > 1 or not piece.whole):
                with lone_sample_norms(self._tracked.modules()):
                    yield piece, to_device(piece.data, attempt.device)
            else:
                yield piece, to_device(piece.data, attempt.device)
            self._status.samples = 0

    def show(self, piece: Piece) -> None:
        status = self._status
        status.first_sample, status.size = piece.first_sample, piece.size
        status.samples = piece.samples if piece.splittable else 0
        status.backward = False
        status.heartbeat += 1

    def _refuse_uncollated(self, pieces: list[Piece]) -> None:
        for piece in pieces:
            if piece.data is TooLarge:
                self.show(piece)
                raise MemoryError

    def _pieces(
        self, issued: IssuedBatch, bound: float, lost: Mapping[int, bool], fresh: bool
    ) -> list[Piece]:
        """With `fresh`, a failed try may have edited the lanes' data, so none is used again."""
        pieces = []
        for lane in issued.lanes:
            is_whole = not (lost and any(place in lost for place in lane.places))
            if is_whole and not fresh and (lane.size <= bound or len(lane.keys) == 1):
                pieces.append(whole_piece(lane))
            else:
                with self._attempt.generators.preserved():
                    pieces += _cut_lane(issued, lane, bound, lost)
        return pieces

    def _account(
        self, issued: IssuedBatch, purpose: str, pieces: list[Piece], lost: Mapping[int, bool]
    ) -> None:
        total = issued.source.sample_count()
        lost = {p: lost[p] for lane in issued.lanes for p in lane.places if p in lost}
        for lane in issued.lanes:
            for place, key in zip(lane.places, lane.keys, strict=True):
                if place in lost:
                    why = "does not fit in memory even alone"
                    self._skips.sample(issued.loader, total, key, why, is_news=lost[place])
        if lost:
            self._skips.batch_done(issued.loader, total, len(lost), all_lost=not pieces)
        if any(piece.part for piece in pieces):
            self._skips.split_batches += 1
            if not self._attempt.catching_up_to:
                facts = {"step": self._attempt.position.step, "work": self._status.work}
                sizes = [piece.samples for piece in pieces]
                self._attempt.store.log_event("split", {**facts, "limit": purpose, "pieces": sizes})

    def state_dict(self) -> dict[str, Any]:
        return {purpose: asdict(limit) for purpose, limit in self._limits.items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._limits = {purpose: Limit(**limit) for purpose, limit in state.items()}


def _record_decision(
    decision: Entry, limit: Limit, before: Limit, lost: dict[int, bool], is_news: bool
) -> Limit:
    if decision["samples"] > 1:
        return limit.after_failure(decision["size"])
    lost[decision["first_sample"]] = is_news
    # This one sample explains the batch's earlier failures, so they say nothing about sizes.
    return before.after_failure(decision["size"]) if decision["size"] > before.fitted else before


def _cut_lane(
    issued: IssuedBatch, lane: Lane, bound: float, lost: Mapping[int, bool]
) -> list[Piece]:
    collation = issued.collation
    samples = issued.source.samples_of(lane)
    costs = collation.costs(samples)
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
        data = collation.join(samples if whole else [samples[index] for index in indices])
        size = lane.size if whole else size_of(costs[span.start : span.stop], padded)
        keys = [lane.keys[index] for index in indices]
        place, count = lane.places[indices[0]], len(indices)
        pieces.append(
            Piece(data, lane.number, part, count, place, size, keys, whole, True, float(count))
        )
    return pieces
