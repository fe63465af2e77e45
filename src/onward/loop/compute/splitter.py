"""Computes a batch in pieces that fit in memory.

Only failures are journalled as lessons. The limit is part of the state and the pieces follow from
it, so a replay that applies the same failures at the same step cuts the same pieces.
"""

import copy
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import asdict
from typing import Any, TypeVar

from onward.data.batch import Lane, TooLarge
from onward.frameworks.batches import to_device
from onward.frameworks.memory import give_back, is_out_of_memory
from onward.frameworks.modules import lone_sample_norms
from onward.frameworks.state.decoding import copy_generator
from onward.frameworks.state.tracked import Tracked
from onward.loop.attempt import Attempt
from onward.loop.compute.limit import Limit, cut, size_of
from onward.loop.compute.piece import Piece, whole_piece
from onward.loop.delivery import Delivery
from onward.loop.faults import Restart
from onward.loop.guards.leaks import LeakWatch
from onward.loop.guards.skips import Skips
from onward.runs.journal import OUT_OF_MEMORY
from onward.runs.lines import Entry

T = TypeVar("T")

_SIZE = operator.attrgetter("size")


class Splitter:
    def __init__(self, attempt: Attempt, tracked: Tracked, skips: Skips, leaks: LeakWatch) -> None:
        self._attempt, self._tracked, self._skips, self._leaks = attempt, tracked, skips, leaks
        self._board = attempt.board
        self._lessons = attempt.lessons(OUT_OF_MEMORY)
        self._limits: dict[str, Limit] = {}

    def run(
        self,
        delivery: Delivery,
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
        board, step = self._board, self._attempt.position.step
        board.work_step, board.work, board.samples = step, work, 0
        for lesson in self._lessons.get(step, ()):
            # Other ranks hear of a failure only through a restart.
            is_known = together or any(lesson["first_sample"] in x.places for x in delivery.lanes)
            if lesson["work"] == work and is_known:
                limit = _learn(lesson, limit, before, lost, is_news=lesson.get("restart", False))
        fresh = False
        generators = self._tracked.generators
        at_start = copy.deepcopy(generators) if generators else []
        while True:
            pieces = self._pieces(delivery, limit.bound, lost, fresh)
            try:
                self._refuse_uncollated(pieces)
                result = compute(pieces)
                break
            except Exception as error:
                if not (is_out_of_memory(error) and self._board.samples):
                    raise
                lesson = self._board.piece_in_flight()
            # Only here, past the `except`, have the failed pass's frames let go of their tensors.
            del pieces
            self._board.samples = 0
            undo()
            for saved, generator in zip(at_start, generators, strict=True):
                copy_generator(saved, generator)  # A replay leaves the failed try out.
            give_back(self._attempt.device)
            self._leaks.restart_if_to_blame()
            self._attempt.learn(OUT_OF_MEMORY, **lesson, limit=purpose, restart=together)
            if together:
                raise Restart(f"memory ran out for a batch of size {lesson['size']:,.0f}")
            limit, fresh = _learn(lesson, limit, before, lost, is_news=True), True
        if pieces:
            limit = limit.after_success(max(map(_SIZE, pieces)))
        self._limits[purpose] = limit
        if lost or len(pieces) != len(delivery.lanes):
            self._account(delivery, purpose, pieces, lost)
        return result

    def each(self, pieces: Iterable[Piece]) -> Iterator[tuple[Piece, Any]]:
        """Each piece with its data on the device, shown on the board while it is computed."""
        attempt = self._attempt
        for piece in pieces:
            self.show(piece)
            if piece.samples == 1 and (attempt.settings.lanes > 1 or not piece.whole):
                with lone_sample_norms(self._tracked.modules()):
                    yield piece, to_device(piece.data, attempt.device)
            else:
                yield piece, to_device(piece.data, attempt.device)
            self._board.samples = 0

    def show(self, piece: Piece) -> None:
        board = self._board
        board.first_sample, board.size = piece.first_sample, piece.size
        board.samples = piece.samples if piece.splittable else 0
        board.backward = False
        board.beat += 1

    def _refuse_uncollated(self, pieces: list[Piece]) -> None:
        for piece in pieces:
            if piece.data is TooLarge:
                self.show(piece)
                raise MemoryError

    def _pieces(
        self, delivery: Delivery, bound: float, lost: Mapping[int, bool], fresh: bool
    ) -> list[Piece]:
        """With `fresh`, a failed try may have edited the lanes' data, so none is used again."""
        pieces = []
        for lane in delivery.lanes:
            is_whole = not (lost and any(place in lost for place in lane.places))
            if is_whole and not fresh and (lane.size <= bound or len(lane.keys) == 1):
                pieces.append(whole_piece(lane))
            else:
                with self._attempt.generators.preserved():
                    pieces += _cut_lane(delivery, lane, bound, lost)
        return pieces

    def _account(
        self, delivery: Delivery, purpose: str, pieces: list[Piece], lost: Mapping[int, bool]
    ) -> None:
        total = delivery.source.sample_count()
        lost = {p: lost[p] for lane in delivery.lanes for p in lane.places if p in lost}
        for lane in delivery.lanes:
            for place, key in zip(lane.places, lane.keys, strict=True):
                if place in lost:
                    why = "does not fit in memory even alone"
                    self._skips.sample(delivery.loader, total, key, why, is_news=lost[place])
        if lost:
            self._skips.batch_done(delivery.loader, total, len(lost), all_lost=not pieces)
        if any(piece.part for piece in pieces):
            self._skips.split_batches += 1
            if not self._attempt.catching_up_to:
                facts = {"step": self._attempt.position.step, "work": self._board.work}
                sizes = [piece.samples for piece in pieces]
                self._attempt.keeper.note("split", {**facts, "limit": purpose, "pieces": sizes})

    def state_dict(self) -> dict[str, Any]:
        return {purpose: asdict(limit) for purpose, limit in self._limits.items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._limits = {purpose: Limit(**limit) for purpose, limit in state.items()}


def _learn(
    lesson: Entry, limit: Limit, before: Limit, lost: dict[int, bool], is_news: bool
) -> Limit:
    if lesson["samples"] > 1:
        return limit.after_failure(lesson["size"])
    lost[lesson["first_sample"]] = is_news
    # This one sample explains the batch's earlier failures, so they say nothing about sizes.
    return before.after_failure(lesson["size"]) if lesson["size"] > before.fitted else before


def _cut_lane(
    delivery: Delivery, lane: Lane, bound: float, lost: Mapping[int, bool]
) -> list[Piece]:
    collation = delivery.collation
    samples = delivery.source.samples_of(lane)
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
