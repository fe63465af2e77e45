"""Takes a process through its lanes of a batch: their seeds, their buffers, and their sum."""

import math
from collections.abc import Iterator
from typing import Any

import torch

from onward.format import Seed, Tally
from onward.loop.core import Core
from onward.loop.loader import IssuedBatch
from onward.step.split import Piece, whole_piece, with_data
from onward.step.strategies import STAND_IN, LanesByRank, Strategy
from onward.tensors.buffers import BufferCopy
from onward.tensors.modules import silenced
from onward.tensors.trees import to_device


class LaneRunner:
    """Runs this process's pieces of a batch so that the result is that of one process per lane."""

    def __init__(self, core: Core, strategy: Strategy) -> None:
        attempt = core.attempt
        self._core, self._attempt, self._tracked = core, attempt, core.tracked
        self._strategy = strategy
        self.is_alone = attempt.settings.lanes == 1 and attempt.group.size == 1
        self.at_start = BufferCopy(attempt.device)  # Each lane of an update starts from these.
        self._after_first_lane = BufferCopy(attempt.device)

    def whole_pieces(self, batch: Any, issued: IssuedBatch | None) -> list[Piece]:
        """Return this process's share of a batch that is not to be split."""
        attempt = self._attempt
        if issued:
            if not all(lane.has_data for lane in issued.lanes):
                raise MemoryError("The batch does not fit in memory as a whole.")
            return with_data([whole_piece(lane, splittable=False) for lane in issued.lanes])
        # With no batch, the loss function draws its own in each lane.
        lanes = attempt.own_lanes if batch is None else [attempt.group.rank]
        return [Piece(batch, lane) for lane in lanes]

    def share_out(self, pieces: list[Piece]) -> tuple[LanesByRank, float]:
        """Return the lanes of every rank's pieces, and how many terms they hold in all."""
        ours = [(piece.lane, piece.weight) for piece in pieces]
        weights = self._attempt.group.exchange(ours, "run.update or run.lanes")
        total = math.fsum(weight for own in weights for _, weight in own)
        return [[lane for lane, _ in own] for own in weights], total

    def run(
        self, pieces: list[Piece], lanes: LanesByRank, parameters: list[torch.Tensor], number: int
    ) -> Iterator[Piece]:
        """Yield each piece for its backward pass. Have `at_start` take the buffers first."""
        if self.is_alone and len(pieces) == 1 and pieces[0].whole:
            # A batch that is computed in one go draws on from the step's seed: seeding takes time.
            return iter(pieces)
        return self._seeded(self._strategy.schedule(pieces, lanes, parameters), lanes, number)

    def _seeded(self, pieces: Iterator[Piece], lanes: LanesByRank, number: int) -> Iterator[Piece]:
        begun: list[int] = []
        for piece in pieces:
            if piece.lane not in begun:
                # Every lane starts from the step's buffers, as in a process of its own.
                if len(begun) == 1:
                    self._after_first_lane.take(self.at_start.slots)
                if begun:
                    self.at_start.put_back()
                begun.append(piece.lane)
            self._seed(Seed.UPDATE, number, piece.lane, piece.part)
            yield piece
        if len(begun) > 1:
            self._after_first_lane.put_back()
        if firsts := [(own[0], rank) for rank, own in enumerate(lanes) if own]:
            self._core.state.share_buffers(source=min(firsts)[1])
        self._seed(Seed.AFTER_UPDATE, number)

    def _seed(self, *name: object) -> None:
        self._attempt.generators.seed(self._attempt.seeds(*name) + self._attempt.position.step)

    def by_hand(self, batch: Any, issued: IssuedBatch | None) -> "HandLanes":
        """Return the lanes of a batch for `run.lanes`, where the script makes the passes."""
        pieces = self.whole_pieces(batch, issued)
        lanes, _ = self.share_out(pieces)
        return HandLanes(self._each_by_hand(pieces, lanes), sum(map(len, lanes)))

    def _each_by_hand(self, pieces: list[Piece], lanes: LanesByRank) -> Iterator[Any]:
        number = self._core.count(Tally.UPDATE)
        if not self.is_alone:
            state = self._core.state
            self.at_start.take(state.buffers or state.find_buffers())
        for piece in self.run(pieces, lanes, self._tracked.parameters(), number):
            data = to_device(piece.data, self._attempt.device)
            if piece.lane != STAND_IN:
                yield data
                continue
            with silenced(self._tracked.modules()):
                yield data


class HandLanes:
    """This process's lanes of a batch. `len` counts those of all processes, to divide a loss by."""

    def __init__(self, own: Iterator[Any], total: int) -> None:
        self._own, self._total = own, total

    def __len__(self) -> int:
        return self._total

    def __iter__(self) -> Iterator[Any]:
        return self._own
