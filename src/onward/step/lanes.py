"""Takes a process through its lanes of a batch: their seeds, their buffers, and their sum."""

import math
from collections.abc import Iterator
from typing import Any

import torch

from onward.data.batch import TooLarge
from onward.loop.attempt import Attempt
from onward.loop.loader import IssuedBatch
from onward.state.tracked import Tracked
from onward.step.piece import Piece, whole_piece
from onward.step.strategies import STAND_IN, Lanes, Strategy
from onward.tensors.modules import BufferCopy, silenced
from onward.tensors.trees import to_device


class LaneRunner:
    def __init__(self, attempt: Attempt, tracked: Tracked, strategy: Strategy) -> None:
        self._attempt, self._tracked, self._strategy = attempt, tracked, strategy
        self._is_alone = attempt.settings.lanes == 1 and attempt.group.size == 1
        self.find_buffers()

    def find_buffers(self) -> None:
        self.at_start = BufferCopy(self._tracked.modules())
        self._after_first_lane = BufferCopy(self._tracked.modules())

    def whole_pieces(self, batch: Any, issued: IssuedBatch | None) -> list[Piece]:
        """This process's share of a batch that is not to be split."""
        attempt = self._attempt
        if issued:
            if any(lane.data is TooLarge for lane in issued.lanes):
                raise MemoryError("The batch does not fit in memory as a whole.")
            return [whole_piece(lane, splittable=False) for lane in issued.lanes]
        # With no batch, the loss function draws its own in each lane.
        lanes = attempt.own_lanes if batch is None else [attempt.group.rank]
        return [Piece(batch, lane) for lane in lanes]

    def share_out(self, pieces: list[Piece]) -> tuple[Lanes, float]:
        """The lanes of every rank's pieces, and how many terms they hold in all."""
        if self._is_alone and len(pieces) == 1:
            return [[pieces[0].lane]], pieces[0].weight
        weights = self._attempt.group.exchange([(piece.lane, piece.weight) for piece in pieces])
        total = math.fsum(weight for own in weights for _, weight in own)
        return [[lane for lane, _ in own] for own in weights], total

    def run(
        self, pieces: list[Piece], lanes: Lanes, parameters: list[torch.Tensor], number: int
    ) -> Iterator[Piece]:
        """Yield each piece for its backward pass. `at_start` must hold the present buffers."""
        if self._is_alone and len(pieces) == 1 and pieces[0].whole:
            # A batch that is computed in one go draws on from the step's seed: seeding takes time.
            return iter(pieces)
        return self._seeded(self._strategy.schedule(pieces, lanes, parameters), lanes, number)

    def _seeded(self, pieces: Iterator[Piece], lanes: Lanes, number: int) -> Iterator[Piece]:
        begun: list[int] = []
        for piece in pieces:
            if piece.lane not in begun:
                # Every lane starts from the step's buffers, as in a process of its own.
                if len(begun) == 1:
                    self._after_first_lane.take()
                if begun:
                    self.at_start.put_back()
                begun.append(piece.lane)
            self._seed("update", number, piece.lane, piece.part)
            yield piece
        if len(begun) > 1:
            self._after_first_lane.put_back()
        if firsts := [(own[0], rank) for rank, own in enumerate(lanes) if own]:
            self.share_buffers(source=min(firsts)[1])
        self._seed("after update", number)

    @property
    def buffers_differ(self) -> bool:
        return self._strategy.buffers_differ

    def share_buffers(self, source: int = 0) -> None:
        self._attempt.group.broadcast(self.at_start.present(), source)
        self._strategy.buffers_differ = False

    def _seed(self, *name: object) -> None:
        self._attempt.generators.seed(self._attempt.seeds(*name) + self._attempt.position.step)

    def by_hand(self, batch: Any, issued: IssuedBatch | None) -> "HandLanes":
        pieces = self.whole_pieces(batch, issued)
        lanes, _ = self.share_out(pieces)
        return HandLanes(self._each_by_hand(pieces, lanes), sum(map(len, lanes)))

    def _each_by_hand(self, pieces: list[Piece], lanes: Lanes) -> Iterator[Any]:
        number = self._attempt.position.count("update")
        if not self._is_alone:
            self.at_start.take()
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
