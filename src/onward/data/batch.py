"""What a source of data is asked for, and what it hands to the loop."""

import functools
from collections.abc import Container, Generator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, Self

from onward.tensors.torch_private import pin_batch


@dataclass(frozen=True)
class PassSpec:
    """One pass over a source, or the rest of one."""

    number: int  # how many passes came before
    order_seed: int
    sample_seeds: Sequence[int]  # by lane: the seed of batch 0, from which later batches count up
    own_lanes: Container[int]  # those that this process computes, and so reads
    resumed: bool = False  # whether this pass began before the last restore
    batches_done: int = 0
    samples_done: int = 0
    each_once: bool = False  # for evaluation: every sample once, whatever the sampler would do
    training: bool = True  # False for a pass that is no part of the position
    # By batch: the places in it of samples that the journal says to leave out.
    unreadable: Mapping[int, Sequence[int]] = field(default_factory=dict)


class TooLarge:
    """In place of collated data that did not fit in memory. The lane has to be split."""


@dataclass(slots=True)
class Lane:
    number: int
    seed: int
    keys: list[Any]  # each sample's index in the data set
    places: Sequence[int]  # each sample's place in the batch
    data: Any = None
    size: float = 0.0  # in units of the loader's cost

    @property
    def compute_seed(self) -> int:
        """For a validation's own draws, far from the seeds that its samples were read under."""
        return self.seed + 0x2000_0000


@dataclass(slots=True)
class Batch:
    number: int
    samples: int  # unreadable ones included
    last: bool = False  # whether the pass is known to end here
    lanes: list[Lane] = field(default_factory=list)  # this process's, if they hold samples
    unreadable: list[tuple[int, Any, str]] = field(default_factory=list)  # place, index, cause

    def pin_memory(self) -> Self:
        """`DataLoader` calls this."""
        for lane in self.lanes:
            lane.data = pin_batch(lane.data)
        return self


class Source(Protocol):
    """A data set with an order."""

    def batch_count(self) -> int | None: ...

    def sample_count(self) -> int | None: ...

    def read(self, pass_spec: PassSpec) -> Generator[Batch, None, None]:
        """The pass's batches from where the visit stands, reading no sample before that."""

    def samples_of(self, lane: Lane) -> list[Any]:
        """The lane's samples once more, as they were before collating. It seeds the generators."""

    def state_dict(self) -> dict[str, Any]:
        """Whatever `read` needs beyond the visit."""

    def load_state_dict(self, state: Mapping[str, Any]) -> None: ...

    def close(self) -> None: ...


@functools.lru_cache(maxsize=256)
def cut_into_lanes(samples: int, lanes: int) -> tuple[range, ...]:
    """Each lane's places in a batch. The first lanes take the remainder."""
    size, extra = divmod(samples, lanes)
    starts = [lane * size + min(lane, extra) for lane in range(lanes + 1)]
    return tuple(map(range, starts, starts[1:]))
