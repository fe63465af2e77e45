"""`run.update`: one batch's gradient, and one guarded optimizer step."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim import Optimizer

from onward.errors import UsageError
from onward.frameworks.gradients import clip_norm, parameters_of, unscale_and_check
from onward.frameworks.memory import is_out_of_memory
from onward.frameworks.precision import LossScale, Precision
from onward.frameworks.tracked import Tracked
from onward.loop.attempt import Attempt
from onward.loop.delivery import Delivery
from onward.loop.faults import Restart
from onward.loop.lanes import LaneRunner
from onward.loop.piece import Piece
from onward.loop.poison import PoisonWatch
from onward.loop.result import Result, Totals, as_logged, unpack
from onward.loop.splitter import Splitter
from onward.runs.journal import OUT_OF_MEMORY

Clip = float | Callable[..., object] | None


@dataclass(slots=True)
class Request:
    """The arguments of one `run.update`."""

    optimizers: Sequence[Optimizer]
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
        self._names: dict[int, str] = {}
        self._scales: dict[str, LossScale] = {}
        self._pieces: list[Piece] = []
        self._warned: set[str] = set()

    def _name_of(self, optimizer: Optimizer) -> str:
        if id(optimizer) not in self._names:
            _check(optimizer)
            known = {**self._tracked.hand_written.optimizers, **self._tracked.objects}
            names = [name for name, value in known.items() if value is optimizer]
            if not names:
                self._attempt.say("run.update's optimizer is not tracked: a resume loses its state")
            self._names[id(optimizer)] = names[0] if names else "optimizer"
        return self._names[id(optimizer)]

    def as_logged(self, loader: str, request: Request, result: Result) -> dict[str, Any]:
        several = len(self._tracked.hand_written.optimizers) > len(request.optimizers)
        prefix = f"{loader}/{self._name_of(request.optimizers[0])}" if several else loader
        logged = as_logged(prefix, result.loss, result.metrics)
        groups = [group for optimizer in request.optimizers for group in optimizer.param_groups]
        for number, group in enumerate(groups):
            if "lr" in group:
                logged[f"{prefix}/lr_{number}" if number else f"{prefix}/lr"] = group["lr"]
        return logged

    def _warn_once(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            self._attempt.say(f"step {self._attempt.position.step}: {text}")

    def update(self, request: Request) -> Result:
        number, delivery = self._attempt.position.count("update"), request.delivery
        hand_written = self._tracked.hand_written
        name = "+".join(map(self._name_of, request.optimizers))
        parameters = [p for optimizer in request.optimizers for p in parameters_of(optimizer)]
        # Another optimizer's gradients may come from this loss too, and must not count a retry.
        others = [o for o in hand_written.optimizers.values() if o not in request.optimizers]
        bystanders = [p for other in others for p in parameters_of(other) if p.grad is None]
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
        for optimizer in request.optimizers:
            hand_written.manage(optimizer)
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
        loss, count = totals.loss(), totals.count()
        applied = count > 0 and self._is_sound(loss, finite, number, scale, undo)
        if applied:
            self._step(request, parameters)
        else:
            undo()
            for optimizer in request.optimizers:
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
        # A mean over no terms is NaN, and counts for nothing.
        self._pieces = pieces = [piece for piece in pieces if piece.weigh(request.count)]
        weights = self._group.exchange([(piece.lane, piece.weight) for piece in pieces])
        total = math.fsum([weight for own in weights for _, weight in own])
        lanes = [[lane for lane, _ in own] for own in weights]
        totals = Totals()
        for piece, data in self._splitter.each(self._lanes.run(pieces, lanes, parameters, number)):
            loss, metrics, outputs = unpack(self._precision.call(_call, request.loss_fn, data))
            share = factor * piece.weight / total
            self._board.backward = True
            _backward(loss if share == 1 else loss * share)
            if piece.weight:
                totals.add((piece.lane, piece.part), piece.weight, loss, metrics, outputs)
            del loss, metrics, outputs, data  # They hold memory that the next piece needs.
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
            for optimizer in request.optimizers:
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


def _check(optimizer: Any) -> None:
    if not hasattr(optimizer, "param_groups"):
        raise UsageError(
            f"run.update was given a {type(optimizer).__name__} first; expected "
            "run.update(optimizer, loss_fn, batch), or a list of optimizers in that place."
        )
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    if closure and closure.default is closure.empty:
        raise UsageError(
            f"{type(optimizer).__name__} evaluates the loss by itself, which run.update cannot "
            "guard. Write optimizer.step(closure) by hand: that resumes exactly too."
        )


def _clear(parameters: list[torch.Tensor]) -> None:
    for parameter in parameters:
        parameter.grad = None


def _call(function: Callable[..., Any], argument: Any) -> Any:
    return function() if argument is None and not _takes_argument(function) else function(argument)


def _takes_argument(function: Callable[..., Any]) -> bool:
    if code := getattr(function, "__code__", None):  # `inspect.signature` is slow for every step.
        takes_any = bool(code.co_flags & inspect.CO_VARARGS)
        return takes_any or bool(code.co_argcount > inspect.ismethod(function))
    try:
        inspect.signature(function).bind(None)
    except TypeError:
        return False
    return True


def _backward(loss: Any) -> None:
    if not getattr(loss, "requires_grad", False):
        raise UsageError(
            "The loss has no gradient. Return the tensor that the model's output leads to, "
            "without .item() or .detach(), and call run.update outside torch.no_grad()."
        )
    loss.backward()
