"""`run.evaluate`: weighted means over every sample of a loader, each exactly once."""

import itertools
from collections.abc import Callable, Mapping
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple

import torch

from onward.loop.attempt import Attempt
from onward.loop.clock import Clock
from onward.loop.loader import Feed, IssuedBatch
from onward.state.tracked import Tracked
from onward.step.lanes import LaneRunner
from onward.step.piece import Piece
from onward.step.result import Result, Term, Totals, unpack
from onward.step.split import Splitter
from onward.step.strategies import STAND_IN, Strategy
from onward.tensors.gradients import Precision
from onward.tensors.modules import evaluating
from onward.tensors.trees import concatenate, map_tensors, reorder


class _Evaluated(NamedTuple):
    """One piece's result, off the device."""

    order: tuple[int, ...]
    terms: list[Term]
    keys: list[Any]
    outputs: list[Any]  # empty, or the one value that the function returned


class Evaluator:
    def __init__(
        self,
        attempt: Attempt,
        tracked: Tracked,
        clock: Clock,
        splitter: Splitter,
        precision: Precision,
        strategy: Strategy,
        lanes: LaneRunner,
    ) -> None:
        self._attempt, self._tracked, self._clock = attempt, tracked, clock
        self._splitter, self._precision = splitter, precision
        self._strategy, self._lanes = strategy, lanes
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
        group, batches = self._attempt.group, []
        if group.size > 1:
            group.exchange(None)  # A rank that has come here alone is told so, and does not hang.
            self._lanes.share_buffers()
        with (
            closing(feed.validate(each_once=True)) as issued_batches,
            evaluating(self._tracked.modules()),
            torch.no_grad(),
        ):
            for issued in itertools.islice(issued_batches, limit):
                # Updates count their work upward from 0, so evaluations count downward.
                work = -1 - self._attempt.position.count("evaluated batch")
                compute = partial(self._batch, function, count, issued)
                purpose, together = f"evaluation {feed.name}", self._strategy.shares_each_pass
                batches += self._splitter.run(
                    issued, purpose, work, compute, lambda: None, together
                )
        found = sorted(itertools.chain(*group.exchange(batches)), key=lambda piece: piece.order)
        totals = Totals.of(piece.terms for piece in found)
        parts = [outputs for piece in found for outputs in piece.outputs]
        outputs = concatenate(parts) if parts else None
        if feed.spec.batch_sampler is not None:
            keys = [key for piece in found for key in piece.keys]
            outputs = reorder(outputs, sorted(range(len(keys)), key=keys.__getitem__))
        return Result(totals.loss(), totals.metrics(), outputs, count=totals.count)

    def _batch(
        self,
        function: Callable[[Any], Any],
        count: Callable[[Any], Any] | None,
        issued: IssuedBatch,
        pieces: list[Piece],
    ) -> list[_Evaluated]:
        seeds = {lane.number: lane.compute_seed for lane in issued.lanes}
        found = []
        for piece, data in self._splitter.each(self._strategy.for_evaluation(pieces)):
            if piece.lane == STAND_IN:
                self._precision.call(function, data)
                continue
            order, totals = (issued.batch.number, piece.lane, piece.part), Totals()
            self._attempt.generators.seed(seeds[piece.lane] + (piece.part << 20))
            totals.add(order, piece.weigh(count), *unpack(self._precision.call(function, data)))
            outputs = map_tensors(torch.Tensor.cpu, totals.pieces_outputs)
            found.append(_Evaluated(order, totals.terms(), piece.keys or [], outputs))
        return found

    def state_dict(self) -> dict[str, Any]:
        return {"in_epoch": self._in_epoch, "between_loops": self._between_loops}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._in_epoch, self._between_loops = state["in_epoch"], state["between_loops"]
