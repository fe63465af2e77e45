"""`run.update` and `run.lanes`: one batch's gradient, and one guarded optimizer step."""

import inspect
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim import Optimizer

from onward.data.batch import TooLarge
from onward.errors import UsageError, announce
from onward.frameworks.batches import to_device
from onward.frameworks.gradients import parameters_of, unscale_and_check
from onward.frameworks.memory import is_out_of_memory
from onward.frameworks.modules import BufferCopy
from onward.frameworks.precision import LossScale, Precision
from onward.frameworks.tracked import Tracked
from onward.loop.attempt import Attempt
from onward.loop.delivery import Delivery
from onward.loop.faults import Restart
from onward.loop.poison import PoisonWatch
from onward.loop.result import Result, Totals, unpack
from onward.loop.skips import Skips
from onward.loop.splitter import Piece, Splitter, whole_piece
from onward.runs.journal import NONFINITE_UPDATE, OUT_OF_MEMORY

Clip = float | Callable[..., object] | None


@dataclass(slots=True)
class Request:
    """The arguments of one `run.update`."""

    optimizer: Optimizer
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
        splitter: Splitter,
        skips: Skips,
        poison: PoisonWatch,
        precision: Precision,
    ) -> None:
        self._attempt, self._tracked, self._splitter = attempt, tracked, splitter
        self._skips, self._poison, self._precision = skips, poison, precision
        self._position = attempt.position
        self._nonfinite = attempt.lessons(NONFINITE_UPDATE)
        self._names: dict[int, str] = {}
        self._scales: dict[str, LossScale] = {}
        self._largest: Piece | None = None
        self.find_buffers()

    def find_buffers(self) -> None:
        self._at_start = BufferCopy(self._tracked.modules())
        self._after_first_lane = BufferCopy(self._tracked.modules())

    def name_of(self, optimizer: Optimizer) -> str:
        if id(optimizer) not in self._names:
            names = [name for name, value in self._tracked.objects.items() if value is optimizer]
            if not names:
                announce(
                    "run.update has an optimizer that is not tracked: a resume loses its state"
                )
            self._names[id(optimizer)] = names[0] if names else "optimizer"
        return self._names[id(optimizer)]

    def prefix(self, loader: str, optimizer: Optimizer) -> str:
        """What an update's metrics are logged under."""
        several = self._tracked.hand_written.optimizer_count > 1
        return f"{loader}/{self.name_of(optimizer)}" if several else loader

    def update(self, request: Request) -> Result:
        number = self._position.count("update")
        optimizer, delivery = request.optimizer, request.delivery
        name, parameters = self.name_of(optimizer), parameters_of(optimizer)
        scale = (
            self._scales.setdefault(name, LossScale()) if self._precision.needs_scaling else None
        )
        factor = scale.scale if scale else 1.0

        def undo() -> None:
            _clear(parameters)
            self._at_start.put_back()

        def compute(pieces: list[Piece]) -> Totals:
            return self._accumulate(request, pieces, number, factor)

        _clear(parameters)
        self._at_start.take()
        self._tracked.hand_written.manage(optimizer)
        if delivery and request.split:
            purpose = f"training {delivery.loader} {name}"
            totals = self._splitter.run(delivery, purpose, number, compute, undo)
        else:
            totals = compute(self._unsplittable(request.batch, delivery))
        loss = totals.loss()
        applied = not totals.is_empty and self._is_sound(loss, parameters, number, scale)
        if applied:
            self._step(request, parameters)
        else:
            undo()
            optimizer._opt_called = True  # type: ignore[attr-defined]  # or schedulers would warn
        self._largest = None
        return Result(loss, totals.metrics(), totals.outputs(whole=True), applied, totals.count())

    def _unsplittable(self, batch: Any, delivery: Delivery | None) -> list[Piece]:
        if delivery:
            if any(lane.data is TooLarge for lane in delivery.lanes):
                raise MemoryError("The batch does not fit in memory as a whole.")
            return [whole_piece(lane, splittable=False) for lane in delivery.lanes]
        # With no batch, the loss function draws its own in each lane.
        lanes = self._attempt.settings.lanes if batch is None else 1
        return [Piece(batch, lane) for lane in range(lanes)]

    def _accumulate(
        self, request: Request, pieces: list[Piece], number: int, factor: float
    ) -> Totals:
        """Add up the pieces' gradients, each weighted by its share of the loss's terms."""
        weights = [piece.weight(request.count) for piece in pieces]
        total, totals = sum(weights), Totals()
        # A batch that is computed in one go draws on from the step's seed, which saves seeding.
        is_plain = len(pieces) == 1 and pieces[0].whole and self._attempt.settings.lanes == 1
        lane = pieces[0].lane if pieces else 0
        for weight, (piece, data) in zip(weights, self._splitter.each(pieces), strict=True):
            if piece.lane != lane:
                self._next_lane(is_second=lane == pieces[0].lane)
                lane = piece.lane
            if not is_plain:
                self._seed("update", number, piece.lane, piece.part)
            with self._precision.autocast():
                loss, metrics, outputs = unpack(_call(request.loss_fn, data))
            if weight:
                share = factor * weight / total
                _backward(loss if share == 1 else loss * share)
            totals.add(weight, loss, metrics, outputs)
            del loss, metrics, outputs, data  # They hold memory that the next piece needs.
        if pieces and lane != pieces[0].lane:
            self._after_first_lane.put_back()
        if not is_plain:
            self._seed("after update", number)
        self._largest = pieces[0] if is_plain else max(pieces, key=lambda p: p.size, default=None)
        return totals

    def _next_lane(self, is_second: bool) -> None:
        """Every lane starts from the step's buffers, as it would in a process of its own."""
        if is_second:
            self._after_first_lane.take()
        self._at_start.put_back()

    def _seed(self, *name: object) -> None:
        self._attempt.generators.seed(self._attempt.seeds(*name) + self._position.step)

    def _is_sound(
        self, loss: float, parameters: list[torch.Tensor], number: int, scale: LossScale | None
    ) -> bool:
        gradients = [p.grad for p in parameters if p.grad is not None]
        finite = unscale_and_check(gradients, scale.scale if scale else 1.0)
        step = self._position.step
        lesson = next((x for x in self._nonfinite.get(step, ()) if x["work"] == number), None)
        if finite and math.isfinite(loss) and not lesson:
            if scale:
                scale.succeeded()
            return True
        if not lesson:
            if scale and math.isfinite(loss) and scale.overflowed():
                return False  # That is how fp16 finds its scale.
            self._at_start.put_back()
            self._poison.check_now()
            lesson = {"cause": "the gradient" if math.isfinite(loss) else "the loss"}
            self._attempt.learn(NONFINITE_UPDATE, work=number, **lesson)
            if self._attempt.settings.max_nonfinite:
                announce(f"skipped: an update of step {step}, as {lesson['cause']} is non-finite")
        self._skips.nonfinite(lesson["cause"].capitalize())
        return False

    def _step(self, request: Request, parameters: list[torch.Tensor]) -> None:
        hand_written = self._tracked.hand_written
        hand_written.in_update = True
        try:
            if callable(request.clip):
                request.clip(parameters) if _takes_argument(request.clip) else request.clip()
            elif request.clip is not None:
                torch.nn.utils.clip_grad_norm_(parameters, request.clip)
            request.optimizer.step()
        except Exception as error:
            largest = self._largest
            if not (
                is_out_of_memory(error) and largest and largest.splittable and largest.samples > 1
            ):
                raise
            self._splitter.show(largest)
            self._attempt.learn(OUT_OF_MEMORY, **self._attempt.board.piece_in_flight())
            raise Restart("memory ran out in the middle of an optimizer step") from None
        finally:
            hand_written.in_update = False

    def lanes(self, batch: Any, delivery: Delivery | None) -> "HandLanes":
        return HandLanes(self, self._unsplittable(batch, delivery))

    def visit_lanes(self, pieces: list[Piece]) -> Iterator[Any]:
        number = self._position.count("update")
        if self._attempt.settings.lanes == 1:
            yield to_device(pieces[0].data, self._attempt.device)
            return
        self._at_start.take()
        for index, piece in enumerate(pieces):
            if index:
                self._next_lane(is_second=index == 1)
            self._seed("update", number, piece.lane, 0)
            yield to_device(piece.data, self._attempt.device)
        if len(pieces) > 1:
            self._after_first_lane.put_back()
        self._seed("after update", number)

    def state_dict(self) -> dict[str, Any]:
        return {name: dict(vars(scale)) for name, scale in self._scales.items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._scales = {name: LossScale(**scale) for name, scale in state.items()}


class HandLanes:
    """This process's lanes of a batch. `len` gives their number, to divide a loss by."""

    def __init__(self, updater: Updater, pieces: list[Piece]) -> None:
        self._updater, self._pieces = updater, pieces

    def __len__(self) -> int:
        return len(self._pieces)

    def __iter__(self) -> Iterator[Any]:
        return self._updater.visit_lanes(self._pieces)


def _clear(parameters: list[torch.Tensor]) -> None:
    for parameter in parameters:
        parameter.grad = None


def _call(function: Callable[..., Any], argument: Any) -> Any:
    return function() if argument is None and not _takes_argument(function) else function(argument)


def _takes_argument(function: Callable[..., Any]) -> bool:
    if code := getattr(function, "__code__", None):
        return bool(
            code.co_argcount > inspect.ismethod(function) or code.co_flags & inspect.CO_VARARGS
        )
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
