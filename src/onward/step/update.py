"""`run.update`: one batch's gradient, and one guarded optimizer step."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim import Optimizer

from onward import format
from onward.errors import OnwardError, UsageError
from onward.format import Label, Part, Tally
from onward.loop.core import Core, Scope
from onward.loop.errors import Restart, mark_in_update
from onward.loop.loader import IssuedBatch
from onward.state.tracked import Tracked
from onward.step.additivity import AdditivityTest, Loss, symptom_of
from onward.step.lanes import LaneRunner
from onward.step.result import Result, Totals, as_logged, unpack
from onward.step.split import Piece, Splitter, weighed
from onward.tensors.gradients import (
    LossScale,
    Precision,
    backward,
    clip_norm,
    inner_optimizers,
    parameters_of,
    unscale_and_check,
)
from onward.tensors.memory import is_out_of_memory
from onward.tensors.torch_private import mark_stepped

Clip = float | Callable[..., object] | None


@dataclass(slots=True)
class Request:
    """The arguments of one `run.update`."""

    optimizers: Sequence[Optimizer]
    loss_fn: Callable[..., Any]
    batch: Any
    issued: IssuedBatch | None  # if the batch is a loader's, unchanged
    count: Callable[[Any], Any] | None
    clip: Clip
    split: bool


class Updater:
    """Carries out `run.update`. It also keeps the loss scales of fp16, which are state."""

    def __init__(
        self, core: Core, lanes: LaneRunner, splitter: Splitter, precision: Precision
    ) -> None:
        self._core, self._attempt, self._tracked = core, core.attempt, core.tracked
        self._lanes, self._splitter, self._precision = lanes, splitter, precision
        self._group, self._status = core.attempt.group, core.attempt.status
        self._known: dict[tuple[int, ...], Optimizers] = {}
        self._revision = 0  # of the tracked optimizers, for which `_known` holds
        self._scales: dict[str, LossScale] = {}
        self._pieces: list[Piece] = []  # of the update in hand
        self._is_split = False  # whether any rank has split its share of that update
        self._warned: set[str] = set()
        self._warned_of_no_loop = False
        core.state.add_part(Part.LOSS_SCALES, self)

    def update(self, request: Request) -> Result:
        """Make one update, and log its loss, its metrics and the learning rates."""
        core = self._core
        if core.scope == Scope.OUTSIDE and not self._warned_of_no_loop:
            self._warned_of_no_loop = True
            self._attempt.say(
                "run.update outside run.epochs or run.steps makes no step that a resume keeps"
            )
        optimizers = self._look_up(request.optimizers)
        try:
            result = self._update(request, optimizers)
        except Exception as error:
            mark_in_update(error)
            if not isinstance(error, OnwardError):
                core.skips.failed_updates += 1
            raise
        prefix = optimizers.prefix(core.step_name)
        rates, fingerprint = optimizers.rates(prefix), result.loss
        for rate in rates.values():  # A wrong one would show only in the next step's loss.
            if isinstance(rate, float):
                fingerprint += rate
        core.add_fingerprint(core.position.step, core.position.tally[Tally.UPDATE], fingerprint)
        core.log(as_logged(prefix, result) | rates)
        return result

    def _update(self, request: Request, optimizers: "Optimizers") -> Result:
        """Clear the gradients, compute them within memory, check them, and step or undo."""
        number, issued, name = self._core.count(Tally.UPDATE), request.issued, optimizers.name
        parameters = optimizers.parameters()
        bystanders = optimizers.bystanders() if optimizers.others else []
        scale = None
        if self._precision.needs_scaling:
            scale = self._scales.setdefault(name, LossScale())
        factor = scale.scale if scale else 1.0

        def undo() -> None:
            _clear(parameters + bystanders)
            self._lanes.restore_buffers()

        def compute(pieces: list[Piece]) -> Totals:
            return self._accumulate(request, pieces, parameters, number, factor)

        _clear(parameters)
        self._lanes.keep_buffers()
        self._tracked.hand_written.manage(optimizers.members)
        if issued and request.split:
            purpose = Label.TRAINING_LIMIT.format(loader=issued.loader, optimizer=name)
            own = self._splitter.run(issued, purpose, number, compute, undo, self._group.size > 1)
            if self._is_split and purpose not in self._core.skips.split_findings:
                self._test_loss(
                    purpose, Loss(request.loss_fn, request.count, issued.collation), own, parameters
                )
        else:
            own = compute(self._lanes.whole_pieces(request.batch, issued))

        gradients = [gradient for p in parameters if (gradient := p.grad) is not None]
        finite = unscale_and_check(gradients, factor)
        if scale and bystanders:
            unscale_and_check([p.grad for p in bystanders if p.grad is not None], factor)
        totals = own
        if self._group.size > 1:
            by_rank = self._group.exchange((own.terms(), finite), "run.update")
            terms, verdicts = zip(*by_rank, strict=True)
            totals, finite = Totals.of(terms), all(verdicts)

        loss, count = totals.loss(), totals.count
        applied = count > 0 and self._is_sound(loss, finite, number, scale, undo)
        if applied:
            self._step(request, parameters)
        else:
            undo()
            for optimizer in optimizers.members:
                mark_stepped(optimizer)  # Or a scheduler would warn of a missing step.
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
        self._is_split = sum(map(len, map(set, lanes))) < sum(map(len, lanes))
        totals = Totals()
        for piece, data in self._splitter.each(self._lanes.run(pieces, lanes, parameters, number)):
            arguments = () if data is None and not _takes_argument(request.loss_fn) else (data,)
            loss, metrics, outputs = unpack(self._precision.call(request.loss_fn, *arguments))
            share = factor * piece.weight / total
            if piece.whole and getattr(loss, "is_cpu", False):  # The kill may come in `backward`.
                part = hash((number, piece.lane))
                self._core.add_fingerprint(self._core.position.step, part, loss.item())
            self._status.backward = True
            backward(loss if share == 1 else loss * share)
            if piece.weight:
                totals.add((piece.lane, piece.part), piece.weight, loss, metrics, outputs)
            # They hold memory that the next piece needs.
            del loss, metrics, outputs, data, arguments
        return totals

    def _test_loss(
        self, purpose: str, loss: Loss, own: Totals, parameters: list[torch.Tensor]
    ) -> None:
        """Test whether the loss adds up over samples, now that a batch has been split for it."""
        symptom = None
        if all(piece.samples == 1 for piece in self._pieces):
            gradients = [p.grad for p in parameters if p.grad is not None]
            symptom = symptom_of([term.loss for term in own.terms()], gradients)
        specimen = self._splitter.specimen(self._pieces)
        AdditivityTest(self._core, self._precision).run(purpose, loss, specimen, symptom)

    def _is_sound(
        self,
        loss: float,
        finite: bool,
        number: int,
        scale: LossScale | None,
        undo: Callable[[], None],
    ) -> bool:
        """Tell whether to apply the update. If not, lower the loss scale or journal the skip."""
        if not self._core.nonfinite.was_skipped(number):
            if finite and math.isfinite(loss):
                if scale:
                    scale.succeeded()
                return True
            if scale and math.isfinite(loss) and scale.overflowed():
                return False  # That is how fp16 finds its scale.
            undo()
            self._core.nonfinite.skip(number, "the gradient" if math.isfinite(loss) else "the loss")
        return False

    def _step(self, request: Request, parameters: list[torch.Tensor]) -> None:
        hand_written = self._tracked.hand_written
        hand_written.in_update = True
        try:
            if callable(request.clip):
                arguments = [parameters] if _takes_argument(request.clip) else []
                request.clip(*arguments)
            elif request.clip:  # By custom, 0 turns clipping off.
                clip_norm(parameters, request.clip)
            for optimizer in request.optimizers:
                optimizer.step()
        except Exception as error:
            divisible = [piece for piece in self._pieces if piece.splittable and piece.samples > 1]
            if not (is_out_of_memory(error) and divisible):
                raise
            self._splitter.blame(max(divisible, key=lambda piece: piece.size))
            restart = Restart("memory ran out in the middle of an optimizer step")
            raise self._attempt.end_with(restart) from None
        finally:
            hand_written.in_update = False

    def _look_up(self, members: Sequence[Optimizer]) -> "Optimizers":
        if self._revision != self._tracked.hand_written.revision:
            self._known, self._revision = {}, self._tracked.hand_written.revision
        key = tuple(map(id, members))
        if not (found := self._known.get(key)):
            found = Optimizers.of(tuple(members), self._tracked)
            if all(found.names):  # Any other may be made anew for each step, and must not pile up.
                self._known[key] = found
            elif not self._core.state.script.keeps_variables:
                self._warn_once("run.update's optimizer is not tracked: a resume loses its state")
        return found

    def _warn_once(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            self._attempt.say(f"step {self._attempt.position.step}: {text}")

    def state_dict(self) -> dict[str, Any]:
        return {name: format.LOSS_SCALE.dump(scale) for name, scale in self._scales.items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._scales = {
            name: LossScale(**format.LOSS_SCALE.load(scale)) for name, scale in state.items()
        }


@dataclass(frozen=True)
class Optimizers:
    """The optimizers of one update: their name, their weights and their learning rates."""

    members: Sequence[Optimizer]
    names: Sequence[str | None]  # as they are tracked
    name: str
    others: Sequence[Optimizer]  # those that the script has besides

    @classmethod
    def of(cls, members: Sequence[Optimizer], tracked: Tracked) -> "Optimizers":
        members = [member for given in members for member in _with_groups(given)]
        for member in members:
            _check(member)
        followed = tracked.hand_written.optimizers
        known = {**followed, **tracked.objects}.items()
        names = [next((name for name, value in known if value is m), None) for m in members]
        others = [other for other in followed.values() if other not in members]
        return cls(members, names, "+".join(name or "optimizer" for name in names), others)

    def parameters(self) -> list[torch.Tensor]:
        found = []
        for member in self.members:
            found += parameters_of(member)
        return found

    def bystanders(self) -> list[torch.Tensor]:
        """Return other optimizers' weights that have no gradient. This loss may give them one."""
        return [p for other in self.others for p in parameters_of(other) if p.grad is None]

    def prefix(self, loader: str) -> str:
        """Return the prefix of the names of this update's metrics."""
        return f"{loader}/{self.names[0] or 'optimizer'}" if self.others else loader

    def rates(self, prefix: str) -> dict[str, Any]:
        rates, number = {}, 0
        for member in self.members:
            for group in member.param_groups:
                if "lr" in group:
                    rates[f"{prefix}/lr_{number}" if number else f"{prefix}/lr"] = group["lr"]
                number += 1
        return rates


def _with_groups(given: Any) -> list[Any]:
    """Return the optimizer, or those within a wrapper that has only a `step` and no groups."""
    is_scheduler = hasattr(given, "get_lr") or hasattr(given, "get_last_lr")
    if hasattr(given, "param_groups") or is_scheduler or not hasattr(given, "step"):
        return [given]
    return list(inner_optimizers(given).values()) or [given]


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


def _takes_argument(function: Callable[..., Any]) -> bool:
    if code := getattr(function, "__code__", None):  # `inspect.signature` is slow for every step.
        takes_any = bool(code.co_flags & inspect.CO_VARARGS)
        return takes_any or bool(code.co_argcount > inspect.ismethod(function))
    try:
        inspect.signature(function).bind(None)
    except TypeError:
        return False
    return True
