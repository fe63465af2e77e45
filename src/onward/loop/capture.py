"""Copies the state of all ranks into a place of the keeper's."""

from pathlib import Path

from onward.frameworks.state.images import Buffer, Image, identify
from onward.loop.attempt import Attempt
from onward.loop.guards.drift import DriftWatch
from onward.loop.state import State
from onward.protocol.board import Phase
from onward.store.keeper import Place
from onward.store.slots import Snapshot


class Capture:
    def __init__(self, attempt: Attempt, state: State) -> None:
        self._attempt, self._state = attempt, state
        self._keeper, self._group = attempt.keeper, attempt.group
        self._is_sharded = attempt.settings.strategy == "fsdp"
        self._drift = DriftWatch(attempt, state.tracked)
        self._buffers: dict[Path, Buffer] = {}

    def size(self) -> int:
        """Bytes on disk. This also raises for state that cannot be stored."""
        images = self._state.images()
        for image in images.values():
            image.release()
        return sum(self._group.exchange(sum(image.layout.size for image in images.values())))

    def take(self, snapshot: Snapshot, wait: bool) -> bool:
        """Returns whether a place is filled, and so is to be published.

        All ranks call this together. Only a named snapshot of replicated state needs rank 0 alone,
        so that a script may ask for it there alone.
        """
        is_solo = snapshot.name is not None and not self._is_sharded
        if is_solo and not self._group.leads:
            return False
        images = self._state.images()
        try:
            with self._attempt.board.during(Phase.SAVE):
                if self._is_sharded:
                    return self._take_shards(snapshot, images, wait)
                if is_solo or self._group.size == 1:
                    return self._take_here(snapshot, images, wait)
                return self._take_gathered(snapshot, images, wait)
        finally:
            for image in images.values():
                image.release()

    def _take_here(self, snapshot: Snapshot, images: dict[str, Image], wait: bool) -> bool:
        place = self._claim(snapshot, {n: image.layout.size for n, image in images.items()}, wait)
        return place is not None and self._conclude(snapshot, [self._fill(place, images, wait)])

    def _take_gathered(self, snapshot: Snapshot, images: dict[str, Image], wait: bool) -> bool:
        """What is a rank's own is little, so it goes to rank 0, which holds all the rest."""
        self._drift.look()
        leads = self._group.leads
        for theirs in self._group.exchange({} if leads else images):
            images = {**images, **theirs}
        return self._group.exchange(leads and self._take_here(snapshot, images, wait))[0]

    def _take_shards(self, snapshot: Snapshot, images: dict[str, Image], wait: bool) -> bool:
        """Each rank copies its own file. The place counts once all of them have."""
        all_sizes = self._group.exchange({n: image.layout.size for n, image in images.items()})
        sizes = {name: size for own in all_sizes for name, size in own.items()}
        if not (place := self._group.exchange(self._claim(snapshot, sizes, wait))[0]):
            return False
        return self._conclude(snapshot, self._group.exchange(self._fill(place, images, wait)))

    def _claim(self, snapshot: Snapshot, sizes: dict[str, int], wait: bool) -> Place | None:
        # The keeper's memory is out of reach for shards on other machines.
        in_memory = not self._is_sharded or self._attempt.plan.team.machines == 1
        try:
            return self._keeper.claim(sizes, wait, in_memory)
        except OSError as error:
            self._keeper.give_up(snapshot, error)
            return None

    def _conclude(self, snapshot: Snapshot, outcomes: list[bool | OSError]) -> bool:
        if errors := [outcome for outcome in outcomes if isinstance(outcome, OSError)]:
            self._keeper.give_up(snapshot, errors[0])
        return all(outcome is True for outcome in outcomes)

    def _fill(self, place: Place, images: dict[str, Image], wait: bool) -> bool | OSError:
        try:
            if not place.in_memory:
                for name, image in images.items():
                    image.write(place.files[name])
                return True
            buffers = {name: self._buffer(place.files[name]) for name in images}
        except OSError as error:
            return error
        if not wait and not all(buffer.warm for buffer in buffers.values()):
            return False
        for name, image in images.items():
            buffers[name].fill(image)
        return True

    def _buffer(self, path: Path) -> Buffer:
        if path in self._buffers and self._buffers[path].identity != identify(path):
            self._buffers.pop(path).close()
        if path not in self._buffers:
            self._buffers[path] = Buffer(path, self._attempt.device)
        return self._buffers[path]

    def close(self) -> None:
        while self._buffers:
            self._buffers.popitem()[1].close()
