"""What a source of data is asked for, and what it hands to the loop."""

import functools
from collections.abc import Container, Generator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, Self

from onward.errors import UsageError, announce
from onward.tensors.torch_private import pin_batch

# The cause given for a sample that is left out unread, because the journal says so.
KNOWN_UNREADABLE = "unreadable before"


@dataclass(frozen=True)
class PassSpec:
    """Describes one pass over a source, or the rest of one: its seeds and where it begins."""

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
    resumes_within: bool = True  # False if the run only ever goes on from the top of an epoch
    warnings: list[str] = field(default_factory=list)  # what `warn` has said, for the journal

    def warn(self, text: str) -> None:
        """Tell the user what keeps this source from resuming exactly. Only one rank speaks."""
        if self.training and 0 in self.own_lanes:
            announce(text)
            self.warnings.append(text)

    def warn_within_pass(self, text: str) -> None:
        """Warn of something that matters only to a resume in the middle of a pass."""
        if self.resumes_within:
            self.warn(text)


class DataSetError(UsageError):
    """Says that no sample of a data set can be read. Unlike its other errors, this ends the run."""


class TooLarge:
    """Stands for collated data that did not fit in memory. The lane has to be split."""


class Unread:
    """Stands for samples that do not fit in memory together. The lane has to be read in pieces."""


@dataclass(slots=True)
class Lane:
    """One share of a batch, which is read and computed under seeds of its own.

    A sample's *key* is its index in the data set, and its *place* is its position in the batch.
    """

    number: int
    seed: int
    keys: list[Any]  # each sample's index in the data set
    places: Sequence[int]  # each sample's place in the batch
    data: Any = None
    size: float = 0.0  # in units of the loader's cost

    @property
    def has_data(self) -> bool:
        return self.data is not TooLarge and self.data is not Unread

    def part(self, indices: Sequence[int], number: int) -> Self:
        """Return a lane of some of these samples, unread, under the seed of that part number."""
        keys, places = [self.keys[i] for i in indices], [self.places[i] for i in indices]
        return replace(self, seed=self.seed + (number << 20), keys=keys, places=places, data=None)

    @property
    def compute_seed(self) -> int:
        """Return the seed for a validation's own draws, far from those of the samples."""
        return self.seed + 0x2000_0000


@dataclass(slots=True)
class Batch:
    """This process's lanes of one batch, and the samples in them that could not be read."""

    number: int
    samples: int  # unreadable ones included
    last: bool = False  # whether the pass is known to end here
    lanes: list[Lane] = field(default_factory=list)  # this process's, if they hold samples
    unreadable: list[tuple[int, Any, str]] = field(default_factory=list)  # place, index, cause

    def pin_memory(self) -> Self:
        """Move the lanes' data to pinned memory. `DataLoader` calls this."""
        for lane in self.lanes:
            lane.data = pin_batch(lane.data)
        return self


class Source(Protocol):
    """Turns a data set into batches: `IndexedSource`, `StreamSource` or `ShardSource`.

    A source does not own the position. The loop tells it where a pass begins, in a `PassSpec`, and
    the same spec and state give the same batches with any number of ranks.
    """

    def batch_count(self) -> int | None:
        """Return the number of batches in a pass, if it is known."""

    def sample_count(self) -> int | None:
        """Return the number of samples, or a lower bound for it, if either is known."""

    def read(self, pass_spec: PassSpec) -> Generator[Batch, None, None]:
        """Yield the pass's batches, from the first that is not done yet."""

    def samples_of(self, lane: Lane) -> list[Any]:
        """Read the lane's samples again, uncollated, for a split. This seeds the generators."""

    def state_dict(self) -> dict[str, Any]:
        """Return whatever `read` needs for a resume beyond the `PassSpec`."""

    def load_state_dict(self, state: Mapping[str, Any]) -> None: ...

    def close(self) -> None:
        """End the loader workers that outlive a pass."""


@functools.lru_cache(maxsize=256)
def cut_into_lanes(samples: int, lanes: int) -> tuple[range, ...]:
    """Return each lane's places in a batch. The first lanes take the remainder."""
    size, extra = divmod(samples, lanes)
    starts = [lane * size + min(lane, extra) for lane in range(lanes + 1)]
    return tuple(map(range, starts, starts[1:]))
