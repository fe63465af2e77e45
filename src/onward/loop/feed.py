"""Behind each loader: its source, and the way from there to the script."""

import itertools
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing
from typing import Any

from onward.data.batch import Batch, Visit
from onward.data.recipe import Recipe
from onward.loop.attempt import Attempt
from onward.loop.clock import Clock
from onward.loop.delivery import Delivery, delivery_of
from onward.loop.guards.skips import Skips
from onward.protocol.board import Phase


class Feed:
    def __init__(self, name: str, training: bool, recipe: Recipe, feeds: "Feeds") -> None:
        self.name, self.training, self.recipe = name, training, recipe
        self.attempt, self.clock, self.skips = feeds.attempt, feeds.clock, feeds.skips
        self.source, self._collation = recipe.source(self.clock.show), recipe.collation
        self._convert = feeds.convert
        self._has_others = self.attempt.group.size > 1
        self.delivered: Delivery | None = None
        # By an open pass's number: who reads it, and in which of the clock's eras.
        self.holders: dict[int, tuple[object, int]] = {}

    def accept(self, visit_name: str, batch: Batch, shared: bool = True) -> Delivery | None:
        """Account for a batch's unreadable samples. None if it has no others.

        Ranks that share a batch take every one, as each knows only its own lanes.
        """
        if batch.unreadable:
            self.skips.unreadable(self.name, self.source.sample_count(), visit_name, batch)
        is_empty = len(batch.unreadable) == batch.samples and not (shared and self._has_others)
        return None if is_empty else Delivery(batch, self.name, self.source, self._collation)

    def deliver(self, delivery: Delivery) -> Any:
        self.delivered = delivery
        several_lanes = self.training and len(self.attempt.own_lanes) > 1
        batch = delivery.for_script(self.attempt.device, several_lanes)
        return self._convert(batch) if self._convert else batch

    def look(self) -> Iterator[Any]:
        """The script's own pass over a loader that is not for training."""
        with closing(self.validate(each_once=False)) as deliveries:
            for delivery in deliveries:
                self.attempt.generators.seed(delivery.lanes[0].compute_seed)
                yield self.deliver(delivery)

    def validate(self, each_once: bool) -> Generator[Delivery, None, None]:
        """A pass that makes no steps and leaves the training's random draws alone.

        It is no part of the position: after a resume it starts over.
        """
        attempt, position = self.attempt, self.attempt.position
        name = f"{self.name}@{position.step}#{position.count('pass ' + self.name)}"
        lanes = range(attempt.settings.lanes if each_once else 1)
        visit = Visit(
            number=position.epoch,
            order_seed=attempt.seeds("order", name),
            sample_seeds=[attempt.seeds("samples", name, lane) for lane in lanes],
            own_lanes=attempt.own_lanes if each_once else lanes,
            each_once=each_once,
            training=False,
            unreadable=self.skips.known_unreadable(name),
        )
        with (
            attempt.generators.preserved(),
            attempt.board.during(Phase.VALIDATION),
            closing(self.source.read(visit)) as batches,
        ):
            for batch in batches:
                self.clock.validating(on_all_ranks=each_once)
                if delivery := self.accept(name, batch, shared=each_once):
                    yield delivery


class Feeds:
    """A run's feeds, by name."""

    def __init__(self, attempt: Attempt, clock: Clock, skips: Skips) -> None:
        self.attempt, self.clock, self.skips = attempt, clock, skips
        self.convert: Callable[[Any], Any] | None = None  # for a script that is not torch's
        self._feeds: dict[str, Feed] = {}
        self._lasting: set[str] = set()  # the names of those made outside any loop
        self._taken: set[str] = set()

    def add(self, name: str | None, training: bool, recipe: Recipe) -> Feed:
        stem = "train" if training else "val"
        names = itertools.chain([stem], (f"{stem}{number}" for number in itertools.count(2)))
        name = name or next(name for name in names if name not in self._taken)
        self._taken.add(name)
        if not self.clock.in_loop:
            self._lasting.add(name)
        self._feeds[name] = Feed(name, training, recipe, self)
        return self._feeds[name]

    def free_inner_names(self) -> None:
        """A loader that is made anew in every epoch has the same name in each."""
        self._taken = set(self._lasting)

    def find(self, batch: object) -> Delivery | None:
        """The delivery that the script has handed back unchanged, if it has."""
        for feed in self._feeds.values():
            if feed.delivered and feed.delivered.is_same(batch):
                return feed.delivered
        return delivery_of(batch)

    def state_dict(self) -> dict[str, Any]:
        training = {name: feed for name, feed in self._feeds.items() if feed.training}
        return {n: {"source": f.source.state_dict(), **_shape(f)} for n, f in training.items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name in state.keys() & self._feeds.keys():
            self._feeds[name].source.load_state_dict(state[name]["source"])
            for key, now in _shape(self._feeds[name]).items():
                if name in self._lasting and state[name][key] != now:
                    self.clock.note_change(f"{name}/{key}", state[name][key], now)

    def close(self) -> None:
        for feed in self._feeds.values():
            feed.source.close()


def _shape(feed: Feed) -> dict[str, int | None]:
    size = feed.recipe.batch_size
    return {"batch_size": size and int(size), "samples": feed.source.sample_count()}
