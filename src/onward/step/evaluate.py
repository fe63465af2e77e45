"""`run.evaluate`: weighted means over every sample of a loader, each exactly once."""

import itertools
from collections.abc import Callable, Mapping
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple

import torch

from onward import format
from onward.format import Label, Part, Tally
from onward.loop.core import Core, Scope
from onward.loop.loader import IssuedBatch, LoaderState
from onward.step.additivity import AdditivityTest, Loss
from onward.step.result import Result, Term, Totals, unpack
from onward.step.split import Piece, Splitter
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
    """Carries out `run.evaluate`, and remembers the results that a resume comes past again."""

    def __init__(
        self, core: Core, strategy: Strategy, splitter: Splitter, precision: Precision
    ) -> None:
        self._core, self._attempt, self._tracked = core, core.attempt, core.tracked
        self._strategy, self._splitter, self._precision = strategy, splitter, precision
        self._pieces: list[Piece] = []  # of the batch in hand
        core.state.add_part(Part.EVALUATIONS, self)
        # Results that a script comes past again on its way to the saved position, where the
        # weights are no longer those that it evaluated: this epoch's, and those between loops.
        self._in_epoch: dict[str, Any] = {}
        self._between_loops: dict[str, Any] = {}

    def evaluate(
        self,
        function: Callable[[Any], Any],
        loader: LoaderState,
        count: Callable[[Any], Any] | None,
        limit: int | None,
    ) -> Result:
        """Compute the result, or give the remembered one while the attempt is resuming."""
        core = self._core
        if core.step_owner is not None:
            return self._compute(function, loader, count, limit)
        if core.scope == Scope.EPOCH:
            known, prefix = self._in_epoch, Label.IN_EPOCH.format(number=core.position.epoch)
        else:
            known = self._between_loops
            prefix = Label.BETWEEN_LOOPS.format(number=core.loops_entered)
        label = prefix + core.label(Label.EVALUATION.format(loader=loader.name))
        if self._attempt.is_resuming and label in known:
            loss, metrics, terms, has_outputs = known[label]
            outputs = self._compute(function, loader, count, limit).outputs if has_outputs else None
            return Result(loss, metrics, outputs, count=terms)
        result = self._compute(function, loader, count, limit)
        if core.scope == Scope.EPOCH:
            known = self._in_epoch = {k: v for k, v in known.items() if k.startswith(prefix)}
        known[label] = (result.loss, dict(result.metrics), result.count, result.outputs is not None)
        return result

    def _compute(
        self,
        function: Callable[[Any], Any],
        loader: LoaderState,
        count: Callable[[Any], Any] | None,
        limit: int | None,
    ) -> Result:
        group, batches = self._attempt.group, []
        if group.size > 1:
            self._core.refuse_to_validate()  # If it has failed, the others are still in a step.
            # A rank that has come here alone is told so, and does not hang.
            group.exchange(None, "run.evaluate")
            self._core.state.share_buffers()
        with (
            closing(loader.validate(each_once=True)) as issued_batches,
            evaluating(self._tracked.modules()),
            torch.no_grad(),
        ):
            for issued in itertools.islice(issued_batches, limit):
                # Updates count their work upward from 0, so evaluations count downward.
                work = -1 - self._core.count(Tally.EVALUATED_BATCH)
                compute = partial(self._batch, function, count, issued)
                purpose, together = (
                    Label.EVALUATION_LIMIT.format(loader=loader.name),
                    self._strategy.shares_each_pass,
                )
                batches += self._splitter.run(
                    issued, purpose, work, compute, lambda: None, together
                )
                self._test_loss_if_split(purpose, Loss(function, count, issued.collation))
        by_rank = group.exchange(batches, "the end of run.evaluate")
        found = sorted(itertools.chain(*by_rank), key=lambda piece: piece.order)
        totals = Totals.of(piece.terms for piece in found)
        parts = [outputs for piece in found for outputs in piece.outputs]
        outputs = concatenate(parts) if parts else None
        if loader.spec.batch_sampler is not None:
            keys = [key for piece in found for key in piece.keys]
            outputs = reorder(outputs, sorted(range(len(keys)), key=keys.__getitem__))
        return Result(totals.loss(), totals.metrics(), outputs, count=totals.count)

    def _test_loss_if_split(self, purpose: str, loss: Loss) -> None:
        """Test whether the loss adds up, unless ranks would have to meet in every batch for it."""
        pieces, self._pieces = self._pieces, []
        is_due = self._attempt.group.size == 1 and purpose not in self._core.skips.split_findings
        if is_due and any(piece.part for piece in pieces):
            specimen = self._splitter.specimen(pieces)
            if specimen and specimen.has_fitted:
                AdditivityTest(self._core, self._precision).run(purpose, loss, specimen, None)

    def _batch(
        self,
        function: Callable[[Any], Any],
        count: Callable[[Any], Any] | None,
        issued: IssuedBatch,
        pieces: list[Piece],
    ) -> list[_Evaluated]:
        seeds = {lane.number: lane.compute_seed for lane in issued.lanes}
        self._pieces, found = pieces, []
        for piece, data in self._splitter.each(self._strategy.for_evaluation(pieces)):
            if piece.lane == STAND_IN:
                self._precision.call(function, data)
                continue
            order, totals = (issued.batch.number, piece.lane, piece.part), Totals()
            self._attempt.generators.seed(seeds[piece.lane] + (piece.part << 20))
            totals.add(order, piece.weigh(count), *unpack(self._precision.call(function, data)))
            outputs = map_tensors(torch.Tensor.cpu, totals.pieces_outputs)
            terms = totals.terms(self._attempt.status)
            found.append(_Evaluated(order, terms, piece.keys or [], outputs))
            del data  # The next piece needs the memory.
        return found

    def state_dict(self) -> dict[str, Any]:
        return format.EVALUATIONS.dump(self)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        vars(self).update(format.EVALUATIONS.load(state))
