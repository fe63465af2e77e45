"""One pass over a training loader.

A pass *leads* when it is asked for a batch in an epoch and outside a step: then each of its turns
is a step. Otherwise it follows, as the second loader in a `zip` or one read within `run.steps`.
Either way its cursor is part of the position.
"""

from collections.abc import Generator, Iterator
from typing import Any

from onward.data.batch import Batch, Visit
from onward.loop.delivery import Delivery
from onward.loop.feed import Feed
from onward.loop.position import Cursor, Progress
from onward.protocol.board import Phase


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
                delivery = self._next(leads)
                if delivery and (not leads or clock.begin_step(self, feed.name)):
                    yield feed.deliver(delivery)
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

    def _next(self, leads: bool) -> Delivery | None:
        cursor = self._hold_cursor()
        assert self._batches
        if leads:
            board = self._attempt.board
            board.phase, board.waiting = Phase.STEP, True
            batch = next(self._batches, None)
            board.waiting = False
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
        visit = Visit(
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
        self._batches, self._read = self._feed.source.read(visit), cursor.batches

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
