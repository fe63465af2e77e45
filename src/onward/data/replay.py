"""What a stream needs, beyond its own attributes, for a replay to give the same samples again."""

import io
import random
from collections.abc import Iterator
from typing import Any

import numpy
import torch

from onward.data.attributes import is_plain
from onward.data.reach import Reach

# Code that names one of these may seed itself from the clock or from the system.
_SEEDING = frozenset(
    {"Random", "RandomState", "SystemRandom", "default_rng", "Generator", "seed", "urandom"}
    | {"manual_seed", "uuid4"}
)
_HEAD = 32  # so many members of a list show whether it has been shuffled


def seed_webdataset(reach: Reach) -> None:
    """Make the stages of a webdataset pipeline that seed themselves from the clock repeatable."""
    for stage in reach.objects.values():
        kind = type(stage)
        if not str(kind.__module__).startswith("webdataset."):
            continue
        if kind.__name__ == "FilterFunction" and getattr(stage.f, "__name__", "") == "_shuffle":
            is_seeded = stage.kw.get("seed") is not None or stage.kw.get("rng") is not None
            if not is_seeded and len(stage.args) <= 2:
                stage.kw["rng"] = random.Random(0)  # It is found, and seeded for each pass.
        elif kind.__name__ == "ResampledShards" and not stage.deterministic:
            stage.deterministic, stage.worker_seed = True, _draw_seed
            stage.rng = random.Random(0)  # Or it would be among the generators only after a pass.
        elif kind.__name__ == "SimpleShardList" and isinstance(stage.seed, float):
            stage.seed = torch.initial_seed()  # `seed=True` has taken the time.


def _draw_seed() -> int:
    return random.getrandbits(31)  # A stream is read under seeds that follow from the position.


def needs_second_look(reach: Reach) -> bool:
    """Tell whether the stream may seed itself, and can be begun twice without losing samples."""
    is_used_up_by_reading = any(issubclass(type(v), Iterator) for v in reach.objects.values())
    return not is_used_up_by_reading and not _SEEDING.isdisjoint(reach.names)


class CarriedState:
    """Notices state that a stream carries from pass to pass, and that a snapshot cannot hold.

    Make one before a pass, and ask it after the first batch.
    """

    def __init__(self, reach: Reach) -> None:
        self._places = reach.places
        values = {path: place.get() for path, place in reach.places.items()}
        self._iterators = {
            path: value
            for path, value in values.items()
            if issubclass(type(value), Iterator) and not isinstance(value, io.IOBase)
        }
        self._heads = {
            path: (value, _head(value))
            for path, value in values.items()
            if type(value) in (list, numpy.ndarray, torch.Tensor) and not is_plain(value)
        }

    def lasting_iterator(self) -> str | None:
        """Return the path of an iterator that the pass has not made anew."""
        kept = (path for path, old in self._iterators.items() if self._places[path].get() is old)
        return next(kept, None)

    def shuffled(self) -> dict[str, Any]:
        """Return, by path, the large or unusual lists that the pass has reordered in place."""
        return {
            path: value
            for path, (value, before) in self._heads.items()
            if len(now := _head(value)) == len(before) and now != before
        }


def _head(members: Any) -> list[object]:
    if isinstance(members, list):
        return list(map(id, members[:_HEAD]))
    is_indices = members.ndim == 1 and "int" in str(members.dtype)
    return list(members[:_HEAD].tolist()) if is_indices else []
