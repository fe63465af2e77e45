"""What `run.loader` returns."""

import itertools
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing
from typing import Any, NoReturn

import torch

from onward.data.batch import Batch, PassSpec, Source, TooLarge
from onward.data.collate import Collation
from onward.data.spec import LoaderSpec
from onward.errors import UsageError
from onward.loop.attempt import Attempt
from onward.loop.clock import Clock
from onward.loop.position import Cursor, Progress
from onward.loop.skips import Skips
from onward.protocol.status import Phase
from onward.tensors.memory import is_out_of_memory
from onward.tensors.trees import Fingerprint, to_device

# A batch on its way to the script, and finding it again when the script hands it back.


class IssuedBatch:
    """The lanes of one batch, with the means to fetch their samples again."""

    def __init__(self, batch: Batch, loader: str, source: Source, collation: Collation) -> None:
        self.batch, self.loader, self.source, self.collation = batch, loader, source, collation
        self.lanes = batch.lanes
        self._fingerprint: Fingerprint | None = None

    def for_script(self, device: torch.device, several_lanes: bool) -> Any:
        """A plain batch on the device if there is one; else a value for `update` or `lanes`."""
        if several_lanes:
            return Lanes(self, "This process has several lanes of the batch")
        if not self.lanes:
            return Lanes(self, "The batch is too short to give this process a sample")
        lane = self.lanes[0]
        try:
            lane.data = to_device(lane.data, device)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
        else:
            if lane.data is not TooLarge:
                self._fingerprint = Fingerprint(lane.data)
                return lane.data
        return Lanes(self, "This batch does not fit in memory as a whole")

    def is_same(self, value: object) -> bool:
        return self._fingerprint is not None and self._fingerprint.matches(value)


class Lanes:
    """A batch that only `run.update` or `run.lanes` can open."""

    def __init__(self, issued: IssuedBatch, reason: str) -> None:
        self._issued, self._reason = issued, reason

    def __repr__(self) -> str:
        return f"<a batch in {len(self._issued.lanes)} lanes, for run.update or run.lanes>"

    def _refuse(self, *arguments: object, **keywords: object) -> NoReturn:
        raise UsageError(
            f"{self._reason}, so the loop cannot look inside it. Pass it whole to "
            "run.update(optimizer, loss_fn, batch) and unpack it in loss_fn, "
            "or write `for lane in run.lanes(batch)`."
        )

    __iter__ = __getitem__ = __setitem__ = __len__ = __contains__ = _refuse
    __add__ = __sub__ = __mul__ = __truediv__ = __matmul__ = _refuse

    @classmethod
    def __torch_function__(
        cls, function: object, types: object, arguments: Any = (), *_: Any, **__: Any
    ) -> Any:
        lanes = next((item for item in arguments if isinstance(item, Lanes)), None)
        return lanes._refuse() if lanes is not None else NotImplemented

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # Debuggers and `copy` look for these.
            raise AttributeError(name)
        self._refuse()


def delivery_of(value: object) -> IssuedBatch | None:
    return value._issued if isinstance(value, Lanes) else None


# Behind each loader: its source, and the way from there to the script.


class Feed:
    def __init__(self, name: str, training: bool, spec: LoaderSpec, feeds: "Feeds") -> None:
        self.name, self.training, self.spec = name, training, spec
        self.attempt, self.clock, self.skips = feeds.attempt, feeds.clock, feeds.skips
        self.source, self._collation = spec.source(self.clock.show), spec.collation
        self._convert = feeds.convert
        self._has_others = self.attempt.group.size > 1
        self.delivered: IssuedBatch | None = None
        # By an open pass's number: who reads it, and in which of the clock's eras.
        self.holders: dict[int, tuple[object, int]] = {}

    def accept(self, pass_name: str, batch: Batch, shared: bool = True) -> IssuedBatch | None:
        """Account for a batch's unreadable samples. None if it has no others.

        Ranks that share a batch take every one, as each knows only its own lanes.
        """
        if batch.unreadable:
            self.skips.unreadable(self.name, self.source.sample_count(), pass_name, batch)
        is_empty = len(batch.unreadable) == batch.samples and not (shared and self._has_others)
        return None if is_empty else IssuedBatch(batch, self.name, self.source, self._collation)

    def deliver(self, issued: IssuedBatch) -> Any:
        self.delivered = issued
        several_lanes = self.training and len(self.attempt.own_lanes) > 1
        batch = issued.for_script(self.attempt.device, several_lanes)
        return self._convert(batch) if self._convert else batch

    def look(self) -> Iterator[Any]:
        """The script's own pass over a loader that is not for training."""
        with closing(self.validate(each_once=False)) as issued_batches:
            for issued in issued_batches:
                self.attempt.generators.seed(issued.lanes[0].compute_seed)
                yield self.deliver(issued)

    def validate(self, each_once: bool) -> Generator[IssuedBatch, None, None]:
        """A pass that makes no steps and leaves the training's random draws alone.

        It is no part of the position: after a resume it starts over.
        """
        attempt, position = self.attempt, self.attempt.position
        name = f"{self.name}@{position.step}#{position.count('pass ' + self.name)}"
        lanes = range(attempt.settings.lanes if each_once else 1)
        pass_spec = PassSpec(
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
            attempt.status.during(Phase.VALIDATION),
            closing(self.source.read(pass_spec)) as batches,
        ):
            for batch in batches:
                self.clock.validating(on_all_ranks=each_once)
                if issued := self.accept(name, batch, shared=each_once):
                    yield issued


class Feeds:
    """A run's feeds, by name."""

    def __init__(self, attempt: Attempt, clock: Clock, skips: Skips) -> None:
        self.attempt, self.clock, self.skips = attempt, clock, skips
        self.convert: Callable[[Any], Any] | None = None  # for a script that is not torch's
        self._feeds: dict[str, Feed] = {}
        self._lasting: set[str] = set()  # the names of those made outside any loop
        self._taken: set[str] = set()

    def add(self, name: str | None, training: bool, spec: LoaderSpec) -> Feed:
        stem = "train" if training else "val"
        names = itertools.chain([stem], (f"{stem}{number}" for number in itertools.count(2)))
        name = name or next(name for name in names if name not in self._taken)
        self._taken.add(name)
        if not self.clock.in_loop:
            self._lasting.add(name)
        self._feeds[name] = Feed(name, training, spec, self)
        return self._feeds[name]

    def free_inner_names(self) -> None:
        """A loader that is made anew in every epoch has the same name in each."""
        self._taken = set(self._lasting)

    def find(self, batch: object) -> IssuedBatch | None:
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
    size = feed.spec.batch_size
    return {"batch_size": size and int(size), "samples": feed.source.sample_count()}


# One pass over a training loader.
#
# A pass *leads* when it is asked for a batch in an epoch and outside a step: then each of its turns
# is a step. Otherwise it follows, as the second loader in a `zip` or one read within `run.steps`.
# Either way its cursor is part of the position.


class Pass:
    def __init__(self, feed: Feed) -> None:
        self._feed = feed
        self._attempt, self._clock = feed.attempt, feed.clock
        self._cursor: Cursor | None = None
        self._batches: Generator[Batch, None, None] | None = None
        self._read = 0  # how far `_batches` has come
        self._era = self._label_era = -1
        self._label: str | None = None
        self._ended = False
        if self._clock.in_epoch and self._clock.leader is None:
            # A pass left open by an earlier epoch is not continued by a new `for` statement.
            progress = self._progress()
            progress.open = [cursor for cursor in progress.open if self._is_held(cursor)]

    def turns(self) -> Iterator[Any]:
        clock, feed = self._clock, self._feed
        try:
            while not self._ended:
                if clock.leader is self:
                    clock.end_step()
                leads = clock.in_epoch and clock.leader is None
                if leads and not self._request():
                    return
                issued = self._next(leads)
                if issued and (not leads or clock.begin_step(self, feed.name)):
                    yield feed.deliver(issued)
        except BaseException as error:
            clock.has_raised |= not isinstance(error, GeneratorExit)
            raise
        finally:
            self._end()

    def _request(self) -> bool:
        clock = self._clock
        is_new_here = self._label_era != clock.era
        if is_new_here:
            self._label = clock.lead(self._feed.name)
            self._label_era = clock.era
        if self._label is None:
            return False
        cursor = self._hold_cursor()
        if is_new_here:
            count = self._feed.source.batch_count()
            clock.expect(count and count - cursor.batches, count)
        return clock.request(self._label, cursor.exhausted)

    def _next(self, leads: bool) -> IssuedBatch | None:
        cursor = self._hold_cursor()
        assert self._batches
        if leads:
            status = self._attempt.status
            status.phase, status.waiting = Phase.STEP, True
            batch = next(self._batches, None)
            status.waiting = False
        else:  # Reading in this process seeds the generators, which reading in a worker does not.
            with self._attempt.generators.preserved():
                batch = next(self._batches, None)
        if batch is None:
            cursor.exhausted = self._ended = True
            return None
        self._read = cursor.batches = cursor.batches + 1
        cursor.samples += batch.samples
        cursor.exhausted = batch.last
        self._progress().batches += 1
        return self._feed.accept(self._name(cursor), batch)

    def _progress(self) -> Progress:
        loaders = self._attempt.position.loaders
        return loaders.get(self._feed.name) or loaders.setdefault(self._feed.name, Progress())

    def _name(self, cursor: Cursor) -> str:
        return f"{self._feed.name}#{cursor.number}"

    def _is_held(self, cursor: Cursor) -> bool:
        _, era = self._feed.holders.get(cursor.number, (None, None))
        return era == self._clock.era

    def _hold_cursor(self) -> Cursor:
        """Go on with an open pass that nobody reads, as after a restore, or else begin one."""
        if self._cursor and self._era == self._clock.era:
            return self._cursor
        progress, before = self._progress(), self._cursor
        cursor = next((c for c in progress.open if not self._is_held(c)), None)
        resumed = cursor is not None
        if cursor is None:
            cursor = Cursor(progress.passes, progress.batches)
            progress.passes += 1
            progress.open.append(cursor)
        self._cursor, self._era = cursor, self._clock.era
        self._feed.holders[cursor.number] = (self, self._era)
        if cursor is not before or cursor.batches != self._read:
            self._open(cursor, resumed)
        return cursor

    def _open(self, cursor: Cursor, resumed: bool) -> None:
        attempt, name = self._attempt, self._feed.name
        lanes = range(attempt.settings.lanes)
        pass_spec = PassSpec(
            number=cursor.number,
            order_seed=attempt.seeds("order", name) + cursor.number,
            sample_seeds=[attempt.seeds("samples", name, n) + cursor.first_batch for n in lanes],
            own_lanes=attempt.own_lanes,
            resumed=resumed,
            batches_done=cursor.batches,
            samples_done=cursor.samples,
            unreadable=self._feed.skips.known_unreadable(self._name(cursor)),
        )
        if self._batches:
            self._batches.close()
        self._batches, self._read = self._feed.source.read(pass_spec), cursor.batches

    def _end(self) -> None:
        """The pass is over for good, by its last batch or by `break`, unless it was only cut."""
        clock, cursor, progress = self._clock, self._cursor, self._progress()
        if clock.leader is self:
            clock.end_step()
        if self._label_era == clock.era:
            clock.end_pass(self._label or "")
        if cursor and self._feed.holders.get(cursor.number) == (self, self._era):
            del self._feed.holders[cursor.number]
            is_cut = self._label is not None and self._attempt.position.cut == self._label
            if self._era == clock.era and not is_cut:
                progress.open = [other for other in progress.open if other is not cursor]
                if (
                    clock.is_only_looking()
                    and not progress.open
                    and progress.passes == cursor.number + 1
                ):
                    # A look at a batch before the loop does not change the training.
                    progress.passes, progress.batches = cursor.number, cursor.first_batch
        if self._batches:
            self._batches.close()


# What `run.loader` returns.


class Loader:
    """Batches in an order that follows from the seed. A turn of a training loader is a step."""

    def __init__(self, feed: Feed, original: object) -> None:
        self._feed, self._original = feed, original
        self.name, self.training = feed.name, feed.training
        self.dataset, self.batch_size = feed.spec.dataset, feed.spec.batch_size

    @property
    def position(self) -> int:
        """The number of the current batch in its pass. `enumerate` gets it wrong after a resume."""
        return self._feed.delivered.batch.number if self._feed.delivered else 0

    def __iter__(self) -> Iterator[Any]:
        return Pass(self._feed).turns() if self.training else self._feed.look()

    def __len__(self) -> int:
        if (count := self._feed.source.batch_count()) is None:
            raise TypeError(f"The loader {self.name!r} has no length, as its source has none.")
        return count

    def __getattr__(self, name: str) -> Any:
        """Whatever else the `DataLoader` that this one took over has, such as its sampler."""
        if name.startswith("_") or not hasattr(self._original, name):
            raise AttributeError(f"A loader has no attribute {name!r}")
        return getattr(self._original, name)
