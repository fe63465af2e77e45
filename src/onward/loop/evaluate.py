"""`run.evaluate`: weighted means over every sample of a loader, each exactly once."""

import itertools
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from onward.frameworks.batches import reorder
from onward.frameworks.modules import evaluating
from onward.frameworks.precision import Precision
from onward.frameworks.tracked import Tracked
from onward.loop.attempt import Attempt
from onward.loop.clock import Clock
from onward.loop.feed import Feed
from onward.loop.result import Result, Totals, unpack
from onward.loop.splitter import Piece, Splitter


class Evaluator:
    def __init__(
        self,
        attempt: Attempt,
        tracked: Tracked,
        clock: Clock,
        splitter: Splitter,
        precision: Precision,
    ) -> None:
        self._attempt, self._tracked, self._clock = attempt, tracked, clock
        self._splitter, self._precision = splitter, precision
        # Results that a script comes past again on its way to the saved position, where the
        # weights are no longer those that it evaluated: this epoch's, and those between loops.
        self._in_epoch: dict[str, Any] = {}
        self._between_loops: dict[str, Any] = {}

    def evaluate(
        self,
        function: Callable[[Any], Any],
        feed: Feed,
        count: Callable[[Any], Any] | None,
        limit: int | None,
    ) -> Result:
        clock, position = self._clock, self._attempt.position
        if clock.leader is not None:
            return self._compute(function, feed, count, limit)
        known = self._in_epoch if clock.in_epoch else self._between_loops
        stretch = f"epoch {position.epoch} " if clock.in_epoch else f"loop {clock.loops_entered} "
        label = stretch + clock.label(f"evaluate {feed.name}")
        if self._attempt.catching_up_to and label in known:
            loss, metrics, terms, has_outputs = known[label]
            outputs = self._compute(function, feed, count, limit).outputs if has_outputs else None
            return Result(loss, metrics, outputs, count=terms)
        result = self._compute(function, feed, count, limit)
        if clock.in_epoch:
            known = self._in_epoch = {k: v for k, v in known.items() if k.startswith(stretch)}
        known[label] = (result.loss, dict(result.metrics), result.count, result.outputs is not None)
        return result

    def _compute(
        self,
        function: Callable[[Any], Any],
        feed: Feed,
        count: Callable[[Any], Any] | None,
        limit: int | None,
    ) -> Result:
        totals, keys = Totals(), []
        with (
            closing(feed.validate(each_once=True)) as deliveries,
            evaluating(self._tracked.modules()),
            torch.no_grad(),
        ):
            for delivery in itertools.islice(deliveries, limit):
                seeds = {lane.number: lane.compute_seed for lane in delivery.lanes}
                # Updates count their work upward from 0, so evaluations count downward.
                work = -1 - self._attempt.position.count("evaluated batch")
                compute = partial(self._batch, function, count, seeds)
                found, used = self._splitter.run(
                    delivery, f"evaluation {feed.name}", work, compute, undo=lambda: None
                )
                totals.absorb(found)
                keys += used
        result = Result(
            totals.loss(), totals.metrics(), totals.outputs(whole=False), count=totals.count()
        )
        if feed.recipe.batch_sampler is None:
            return result
        order = sorted(range(len(keys)), key=keys.__getitem__)
        return replace(result, outputs=reorder(result.outputs, order))

    def _batch(
        self,
        function: Callable[[Any], Any],
        count: Callable[[Any], Any] | None,
        seeds: Mapping[int, int],
        pieces: list[Piece],
    ) -> tuple[Totals, list[Any]]:
        totals = Totals()
        for piece, data in self._splitter.each(pieces):
            weight = piece.weight(count)
            self._attempt.generators.seed(seeds[piece.lane] + (piece.part << 20))
            with self._precision.autocast():
                totals.add(weight, *unpack(function(data)))
        return totals, [key for piece in pieces for key in piece.keys or ()]

    def state_dict(self) -> dict[str, Any]:
        return {"in_epoch": self._in_epoch, "between_loops": self._between_loops}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._in_epoch, self._between_loops = state["in_epoch"], state["between_loops"]
