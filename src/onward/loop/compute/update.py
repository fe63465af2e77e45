"""`run.update`: one batch's gradient, and one guarded optimizer step."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim import Optimizer

from onward.frameworks.gradients import backward, clip_norm, unscale_and_check
from onward.frameworks.memory import is_out_of_memory
from onward.frameworks.precision import LossScale, Precision
from onward.frameworks.state.tracked import Tracked
from onward.loop.attempt import Attempt
from onward.loop.compute.lanes import LaneRunner
from onward.loop.compute.optimizers import Optimizers
from onward.loop.compute.piece import Piece, weighed
from onward.loop.compute.result import Result, Totals, unpack
from onward.loop.compute.splitter import Splitter
from onward.loop.delivery import Delivery
from onward.loop.faults import Restart
from onward.loop.guards.poison import PoisonWatch
from onward.runs.journal import OUT_OF_MEMORY

Clip = float | Callable[..., object] | None


@dataclass(slots=True)
class Request:
    """The arguments of one `run.update`."""

    optimizers: Optimizers
    loss_fn: Callable[..., Any]
    batch: Any
    delivery: Delivery | None  # if the batch is a loader's, unchanged
    count: Callable[[Any], Any] | None
    clip: Clip
    split: bool


class Updater:
    def __init__(
        self,
        attempt: Attempt,
        tracked: Tracked,
        lanes: LaneRunner,
        splitter: Splitter,
        poison: PoisonWatch,
        precision: Precision,
    ) -> None:
        self._attempt, self._tracked, self._lanes = attempt, tracked, lanes
        self._splitter, self._poison, self._precision = splitter, poison, precision
        self._group, self._board = attempt.group, attempt.board
        self._known: dict[tuple[int, ...], Optimizers] = {}
        self._scales: dict[str, LossScale] = {}
        self._pieces: list[Piece] = []
        self._warned: set[str] = set()

    def optimizers(self, members: Sequence[Optimizer]) -> Optimizers:
        key = (len(self._tracked.hand_written.optimizers), *map(id, members))
        if not (found := self._known.get(key)):
            found = Optimizers.of(tuple(members), self._tracked)
            if all(found.names):  # Any other may be made anew for each step, and must not pile up.
                self._known[key] = found
            else:
                self._warn_once("run.update's optimizer is not tracked: a resume loses its state")
        return found

    def _warn_once(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            self._attempt.say(f"step {self._attempt.position.step}: {text}")

    def update(self, request: Request) -> Result:
        number, delivery = self._attempt.position.count("update"), request.delivery
        optimizers, name = request.optimizers, request.optimizers.name
        parameters = optimizers.parameters()
        bystanders = optimizers.bystanders() if optimizers.others else []
        scale = None
        if self._precision.needs_scaling:
            scale = self._scales.setdefault(name, LossScale())
        factor = scale.scale if scale else 1.0

        def undo() -> None:
            _clear(parameters + bystanders)
            self._lanes.at_start.put_back()

        def compute(pieces: list[Piece]) -> Totals:
            return self._accumulate(request, pieces, parameters, number, factor)

        _clear(parameters)
        self._lanes.at_start.take()
        self._tracked.hand_written.manage(optimizers.members)
        if delivery and request.split:
            purpose = f"training {delivery.loader} {name}"
            own = self._splitter.run(delivery, purpose, number, compute, undo, self._group.size > 1)
        else:
            own = compute(self._lanes.whole_pieces(request.batch, delivery))
        gradients = [gradient for p in parameters if (gradient := p.grad) is not None]
        finite = unscale_and_check(gradients, factor)
        if scale and bystanders:
            unscale_and_check([p.grad for p in bystanders if p.grad is not None], factor)
        totals = own
        if self._group.size > 1:
            terms, verdicts = zip(*self._group.exchange((own.terms(), finite)), strict=True)
            totals, finite = Totals.of(terms), all(verdicts)
        loss, count = totals.loss(), totals.count
        applied = count > 0 and self._is_sound(loss, finite, number, scale, undo)
        if applied:
            self._step(request, parameters)
        else:
            undo()
            for optimizer in optimizers.members:
                vars(optimizer)["_opt_called"] = True  # or a scheduler warns of a missing step
        if request.count and not count:
            self._warn_once("count is 0 for a whole batch; such batches make no update")
        elif count and not gradients:
            self._warn_once(f"the loss depends on none of the weights that {name} trains")
        self._pieces = []
        return Result(loss, totals.metrics(), own.outputs(), applied, count)

    def _accumulate(
        self,
        request: Request,
        pieces: list[Piece],
        parameters: list[torch.Tensor],
        number: int,
        factor: float,
    ) -> Totals:
        """Add up the pieces' gradients, each weighted by its share of the loss's terms."""
        self._pieces = pieces = weighed(pieces, request.count)
        lanes, total = self._lanes.share_out(pieces)
        totals = Totals()
        for piece, data in self._splitter.each(self._lanes.run(pieces, lanes, parameters, number)):
            arguments = () if data is None and not _takes_argument(request.loss_fn) else (data,)
            loss, metrics, outputs = unpack(self._precision.call(request.loss_fn, *arguments))
            share = factor * piece.weight / total
            self._board.backward = True
            backward(loss if share == 1 else loss * share)
            if piece.weight:
                totals.add((piece.lane, piece.part), piece.weight, loss, metrics, outputs)
            # They hold memory that the next piece needs.
            del loss, metrics, outputs, data, arguments
        return totals

    def _is_sound(
        self,
        loss: float,
        finite: bool,
        number: int,
        scale: LossScale | None,
        undo: Callable[[], None],
    ) -> bool:
        if not self._poison.was_skipped(number):
            if finite and math.isfinite(loss):
                if scale:
                    scale.succeeded()
                return True
            if scale and math.isfinite(loss) and scale.overflowed():
                return False  # That is how fp16 finds its scale.
            undo()
            self._poison.skip(number, "the gradient" if math.isfinite(loss) else "the loss")
        return False

    def _step(self, request: Request, parameters: list[torch.Tensor]) -> None:
        hand_written = self._tracked.hand_written
        hand_written.in_update = True
        try:
            if callable(request.clip):
                request.clip(parameters) if _takes_argument(request.clip) else request.clip()
            elif request.clip:  # By custom, 0 turns clipping off.
                clip_norm(parameters, request.clip)
            for optimizer in request.optimizers.members:
                optimizer.step()
        except Exception as error:
            divisible = [piece for piece in self._pieces if piece.splittable and piece.samples > 1]
            if not (is_out_of_memory(error) and divisible):
                raise
            self._splitter.show(max(divisible, key=lambda piece: piece.size))
            self._attempt.learn(OUT_OF_MEMORY, **self._board.piece_in_flight())
            raise Restart("memory ran out in the middle of an optimizer step") from None
        finally:
            hand_written.in_update = False

    def state_dict(self) -> dict[str, Any]:
        return {name: dict(vars(scale)) for name, scale in self._scales.items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._scales = {name: LossScale(**scale) for name, scale in state.items()}


def _clear(parameters: list[torch.Tensor]) -> None:
    for parameter in parameters:
        parameter.grad = None


def _takes_argument(function: Callable[..., Any]) -> bool:
    if code := getattr(function, "__code__", None):  # `inspect.signature` is slow for every step.
        takes_any = bool(code.co_flags & inspect.CO_VARARGS)
        return takes_any or bool(code.co_argcount > inspect.ismethod(function))
    try:
        inspect.signature(function).bind(None)
    except TypeError:
        return False
    return True
