"""A piece: what one call of the loss function computes. Usually it is a whole lane."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from onward.data.batch import Lane
from onward.errors import UsageError
from onward.tensors.trees import is_number


@dataclass(slots=True)
class Piece:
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

    def weigh(self, count: Callable[[Any], Any] | None) -> float:
        if not count:
            return self.weight
        if not is_number(terms := count(self.data)):
            shape = list(getattr(terms, "shape", "")) or ""
            raise UsageError(
                f"count returned a {type(terms).__name__}{shape}; "
                "expected one number: how many terms the loss averages over."
            )
        self.weight = float(terms)
        return self.weight


def weighed(pieces: list[Piece], count: Callable[[Any], Any] | None) -> list[Piece]:
    """Without those that have no terms: a mean over none is NaN, and counts for nothing."""
    return [piece for piece in pieces if piece.weigh(count)] if count else pieces


def whole_piece(lane: Lane, splittable: bool = True) -> Piece:
    count, first = len(lane.keys), lane.places[0]
    data, size, keys = lane.data, lane.size, lane.keys
    return Piece(data, lane.number, 0, count, first, size, keys, True, splittable, float(count))
