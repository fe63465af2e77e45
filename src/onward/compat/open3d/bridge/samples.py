"""Serves a split of an Open3D-ML data set so that a sample follows from its seed alone.

Open3D-ML's own reading depends on history in four ways, each of which is cut here: the order in
which a folder lists its files, which loader worker reads a sample, whether a cloud is already in
the cache, and the points that its spatially regular sampler has covered.
"""

import contextlib
import copy
import hashlib
import itertools
import pickle
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy
from torch.utils.data import Dataset, get_worker_info

from onward.compat.open3d.bridge import library
from onward.compat.open3d.cache import store, unpickled
from onward.compat.open3d.reading import CheckedReader
from onward.data.generators import numbered_generators, preserved
from onward.format import Seed
from onward.loop.core import Core
from onward.tensors.seeds import HOST, reseed
from onward.tensors.torch_private import replace_worker_info

Cloud = dict[str, Any]


class Split:
    """Presents a split's clouds as the model's `preprocess` leaves them, in order of their names.

    To Open3D-ML's `TorchDataloader` and samplers it is a split like their own.
    """

    def __init__(self, source: Any, model: Any, cache: Path | None, sort: bool) -> None:
        self.split: str = source.get_attr(0)["split"]
        self._source, self._model, self._cache = source, model, cache
        names = [_identity(source.get_attr(number)) for number in range(len(source))]
        self._numbers = sorted(range(len(names)), key=names.__getitem__ if sort else None)

    def __len__(self) -> int:
        return len(self._numbers)

    def get_attr(self, number: int) -> dict[str, Any]:
        return dict(self._source.get_attr(self._numbers[number]))

    def original(self, number: int) -> Cloud:
        """Return a cloud as the data set has it."""
        return dict(self._source.get_data(self._numbers[number]))

    def get_data(self, number: int) -> Any:
        if not self._cache:
            return self._preprocessed(number)
        digest = self._digest(number)
        path = self._cache / f"{digest}.pkl"
        if not path.exists():
            with seeded_apart(self._model, int(digest[:8], 16)):
                store(path, pickle.dumps(self._preprocessed(number)))
        return unpickled(path)

    def fill_cache(self, core: Core) -> None:
        """Preprocess this rank's share of the clouds now, as one may take longer than any step."""
        if not self._cache:
            return
        group, present = core.attempt.group, {path.stem for path in self._cache.glob("*.pkl")}
        with contextlib.suppress(Exception):  # It comes again, and is judged, when a loader reads.
            for number in range(group.rank, len(self), group.size):
                if self._digest(number) not in present:
                    self.get_data(number)
                    core.show()

    def _preprocessed(self, number: int) -> Any:
        with _as_main_process():
            return self._model.preprocess(self.original(number), self.get_attr(number))

    def _digest(self, number: int) -> str:
        key = repr((self.split, _identity(self.get_attr(number))))
        return hashlib.sha256(key.encode()).hexdigest()[:32]


def _identity(attributes: Mapping[str, Any]) -> tuple[str, str]:
    return str(attributes["name"]), str(attributes.get("path"))


class Samples(Dataset[Cloud]):
    """Serves a split through Open3D-ML's `TorchDataloader`, which goes round it for `length`."""

    def __init__(self, split: Split, model: Any, sampler: Any, length: int | None) -> None:
        """`sampler` crops the clouds. Detection has none."""
        self._model, self._sampler = model, sampler
        self._loader = torch_dataloader(split, model, length)
        self._reader = CheckedReader(split.split, len(split))

    def __len__(self) -> int:
        return len(self._loader)

    def __getitem__(self, number: int) -> Cloud:
        return self._reader.read(self._read, number)

    def _read(self, number: int) -> Cloud:
        crop = None if self._sampler is None else self._sampler.get_point_sampler()
        with _as_main_process(), cropping_with(self._model, crop):
            return dict(self._loader[number])


class CoveringSamples(Dataset[Cloud]):
    """Serves the crops of `SemSegSpatiallyRegularSampler`, each where the clouds are least covered.

    A sample's number says only which turn it is, since each crop moves the sampler on. So this is
    read in the training process, in order, and for training its state is tracked. A validation
    begins with nothing covered. Onward may read a sample again, after an error or to split its
    batch, so the crops of the step in hand are remembered.
    """

    def __init__(
        self, core: Core, split: Split, model: Any, sampler: Any, length: int | None, training: bool
    ) -> None:
        self._core, self._model, self._training = core, model, training
        self._sampler = type(sampler)(split)
        self._loader = torch_dataloader(split, model, length)
        self._reader = CheckedReader(split.split, 0)  # To try other samples would draw crops.
        self._moment: tuple[int, int] | None = None  # the epoch and step that `_drawn` is for
        self._drawn: dict[int, tuple[int, list[Any]]] = {}  # by sample: its cloud and its crops

    def __len__(self) -> int:
        return len(self._loader)

    def __getitem__(self, number: int) -> Cloud:
        return self._reader.read(self._read, number)

    def _read(self, number: int) -> Cloud:
        self._move_on()
        if number not in self._drawn:
            self._drawn[number] = next(self._sampler.get_cloud_sampler()), []
        cloud, crops = self._drawn[number]
        calls = itertools.count()

        def crop(**arguments: Any) -> Any:
            call, seed = next(calls), numpy.random.randint(1 << 31)
            if call == len(crops):
                self._sampler.cloud_id = cloud
                with seeded_apart(self._model, seed):
                    crops.append(self._sampler.get_point_sampler()(**arguments))
            return copy.deepcopy(crops[call])

        with cropping_with(self._model, crop):
            return dict(self._loader[cloud])

    def _move_on(self) -> None:
        """Forget the crops of an earlier step, and set the sampler up if that is due."""
        position, sampler = self._core.position, self._sampler
        if (position.epoch, position.step) == self._moment:
            return
        if not (self._training and hasattr(sampler, "possibilities")):
            seed = self._core.attempt.seeds(Seed.SAMPLES, sampler.split) + position.step
            fresh = type(sampler)(sampler.dataset)  # An error must not leave it half set up.
            with seeded_apart(self._model, seed):
                fresh.initialize_with_dataloader(self._loader)
            self._sampler = fresh
        self._moment, self._drawn = (position.epoch, position.step), {}

    def state_dict(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self._sampler).items() if name != "dataset"}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._sampler = type(self._sampler)(self._sampler.dataset)
        vars(self._sampler).update(copy.deepcopy(dict(state)))
        self._moment = None


def torch_dataloader(split: Any, model: Any, length: int | None = None) -> Any:
    """Return Open3D-ML's `TorchDataloader`, for a split whose clouds are preprocessed already."""
    kind = library.module("torch.dataloaders").TorchDataloader
    return kind(dataset=split, transform=model.transform, use_cache=False, steps_per_epoch=length)


@contextlib.contextmanager
def cropping_with(model: Any, point_sampler: Callable[..., Any] | None) -> Iterator[None]:
    """Have the model's `transform` crop with this sampler, and leave the model as it was."""
    if point_sampler is None:
        yield
        return
    before, model.trans_point_sampler = model.trans_point_sampler, point_sampler
    try:
        yield
    finally:
        model.trans_point_sampler = before


@contextlib.contextmanager
def seeded_apart(model: Any, seed: int) -> Iterator[None]:
    """Seed the global generators and the model's, for work that must leave no trace in them."""
    generators = numbered_generators(model)
    with HOST.preserved(), preserved(generators):
        HOST.seed(seed)
        for number, generator in enumerate(generators):
            reseed(generator, seed + number)
        yield


@contextlib.contextmanager
def _as_main_process() -> Iterator[None]:
    """Hide the loader worker from the model, which would seed itself from the worker's number.

    It then draws from its own generator, which Onward has seeded for the batch.
    """
    worker = get_worker_info()
    replace_worker_info(None)
    try:
        yield
    finally:
        replace_worker_info(worker)
