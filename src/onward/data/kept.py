"""Batches of samples that cannot be fetched again, and so are kept in case of a split.

Those are a stream's samples, and those of a batch that crosses the border between two shards.
"""

import contextlib
import io
import itertools
import os
import pickle
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy
import torch
import xxhash

from onward.data.batch import Batch, Lane, PassSpec, Unread, cut_into_lanes
from onward.data.collate import Collation
from onward.errors import OnwardError
from onward.runs.paths import SCRATCH_VARIABLE
from onward.tensors.seeds import READING
from onward.tensors.trees import leaves

# Samples that are read before their lanes are known are read this far from a lane's seed.
READ_SEED = 0x1000_0000


class KeptSamples:
    """Holds a batch's samples by place, safe from a collate function that takes them apart.

    They are a mapping, or bytes once they are packed, or None if they were sent from a loader
    worker and could not be pickled.
    """

    def __init__(self, samples: Mapping[int, Any] | bytes | None) -> None:
        self._samples = samples

    def at(self, places: Sequence[int]) -> list[Any]:
        """Return the samples at these places, in containers that the caller may change."""
        if self._samples is None:
            raise OnwardError(
                "A batch must be split, but its samples cannot be pickled, so they have not left "
                "the loader worker. Use num_workers=0, or a smaller batch_size."
            )
        if isinstance(self._samples, bytes):
            samples = pickle.loads(self._samples)
            return [samples[place] for place in places]
        return [_with_new_containers(self._samples[place]) for place in places]

    def pack(self) -> Self:
        """Turn the samples into bytes where possible, so that no view keeps its shard alive."""
        if isinstance(self._samples, Mapping):
            with contextlib.suppress(Exception), io.BytesIO() as file:
                _ByValue(file, pickle.HIGHEST_PROTOCOL).dump(self._samples)
                self._samples = file.getvalue()
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        # Torch would send each sample's tensors through a shared file of their own.
        packed = self.pack()._samples
        return KeptSamples, (packed if isinstance(packed, bytes) else None,)


class SamplesOnDisk(KeptSamples):
    """Holds a stream's samples in a temporary file, as they do not fit in memory together.

    The file goes with this object, also when that is sent to another process.
    """

    def __init__(self, path: str = "", offsets: Mapping[int, int] | None = None) -> None:
        super().__init__(None)
        if not path:
            descriptor, path = tempfile.mkstemp(".batch", dir=os.environ.get(SCRATCH_VARIABLE))
            os.close(descriptor)
        self._path, self._offsets = path, dict(offsets or {})
        self._removal = weakref.finalize(self, _remove, path, os.getpid())

    def add(self, place: int, sample: Any) -> None:
        with open(self._path, "ab") as file:
            self._offsets[place] = file.tell()
            _ByValue(file, pickle.HIGHEST_PROTOCOL).dump(sample)

    def at(self, places: Sequence[int]) -> list[Any]:
        samples = []
        with open(self._path, "rb") as file:
            for place in places:
                file.seek(self._offsets[place])
                samples.append(pickle.load(file))
        return samples

    def __iter__(self) -> Iterator[Any]:
        """Yield the samples in their order, reading one at a time."""
        return (self.at([place])[0] for place in sorted(self._offsets))

    def __reduce__(self) -> tuple[Any, ...]:
        self._removal.detach()
        return SamplesOnDisk, (self._path, self._offsets)


def _remove(path: str, owner: int) -> None:
    if os.getpid() == owner:
        with contextlib.suppress(OSError):
            os.unlink(path)


@dataclass(slots=True, kw_only=True)
class KeptLane(Lane):
    """A lane that carries its batch's samples with it."""

    kept: KeptSamples

    def samples(self) -> list[Any]:
        """Return the lane's samples, and seed the generators for collating them."""
        READING.seed(self.seed)
        return self.kept.at(self.places)


def assemble(
    number: int,
    keys: Sequence[Any],
    kept: KeptSamples,
    failures: Mapping[int, str],
    pass_spec: PassSpec,
    collation: Collation,
) -> Batch:
    """Collate this process's lanes. `failures` gives the cause for each place with no sample."""
    batch = Batch(number, len(keys))
    for index, span in enumerate(cut_into_lanes(len(keys), len(pass_spec.sample_seeds))):
        if index not in pass_spec.own_lanes:
            continue
        batch.unreadable += [(p, keys[p], failures[p]) for p in sorted(failures) if p in span]
        if places := [place for place in span if place not in failures]:
            seed = pass_spec.sample_seeds[index] + number
            lane = KeptLane(index, seed, [keys[place] for place in places], places, kept=kept)
            if isinstance(kept, SamplesOnDisk):
                size = sum(collation.costs(kept.at([place]))[0] for place in places)
                lane.data, lane.size = Unread, max(size, 1)
            else:
                collation.fill(lane, lane.samples())
            batch.lanes.append(lane)
    return batch


def digest_of(samples: Any) -> str:
    """Hash the numbers and text in some samples."""
    digest = xxhash.xxh3_64()
    parts: Iterable[Any] = [samples]
    if isinstance(samples, SamplesOnDisk):
        parts = ([sample] for sample in samples)
    for leaf in itertools.chain.from_iterable(map(leaves, parts)):
        with contextlib.suppress(TypeError, RuntimeError):  # tensors that NumPy cannot show
            is_tensor = hasattr(type(leaf), "numpy")  # torch's or TensorFlow's
            if is_tensor or isinstance(leaf, numpy.ndarray | numpy.generic | int | float | str):
                array = numpy.asarray(leaf.numpy() if is_tensor else leaf)
                digest.update(b"" if array.dtype.hasobject else array.tobytes())
    return digest.hexdigest()


def _with_new_containers(value: Any) -> Any:
    kind = type(value)
    if kind is dict:
        return {key: _with_new_containers(item) for key, item in value.items()}
    if kind is list and value and type(value[0]) in (int, float) and len(value) > 16:
        return value.copy()  # Tokens, most likely, which are too many to look at one by one.
    return kind(map(_with_new_containers, value)) if kind in (list, tuple) else value


class _ByValue(pickle.Pickler):
    """Pickles a view's own elements. Torch would pickle all the storage behind it."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is not torch.Tensor or value.layout != torch.strided:
            return NotImplemented
        try:
            return torch.from_numpy, (numpy.require(value.numpy(), requirements="C"),)
        except (TypeError, RuntimeError):  # a type that NumPy lacks
            return value.detach().clone().__reduce_ex__(pickle.HIGHEST_PROTOCOL)
