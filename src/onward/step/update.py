"""`run.update`: one batch's gradient, and one guarded optimizer step."""

import functools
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
from onward.step.result import Result, Totals, as_logged, late_result, unpack
from onward.step.split import Piece, Splitter, weighed
from onward.step.verdict import Verdict, can_skip_by_flag
from onward.tensors.gradients import (
    Factor,
    LossScale,
    Precision,
    are_finite,
    backward,
    clip_norm,
    flag_nonfinite,
    inner_optimizers,
    parameters_of,
)
from onward.tensors.memory import is_out_of_memory
from onward.tensors.torch_private import is_like_cuda, mark_stepped

Clip = float | Callable[..., object] | None

_LOSS, _GRADIENT = "the loss", "the gradient"  # what the journal may call non-finite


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
    """Carries out `run.update`. It also keeps the loss scales of fp16, which are state.

    An update ends in one of two ways. Either the host reads whether all is finite, which on a GPU
    is one wait, and then steps or undoes. Or, with fused optimizers on a GPU, the device decides by
    a flag, and the verdict is booked from `Attempt.backlog`: when it has arrived, and in any case
    before the state is next saved. Both give the same bits.
    """

    def __init__(
        self, core: Core, lanes: LaneRunner, splitter: Splitter, precision: Precision
    ) -> None:
        self._core, self._attempt, self._tracked = core, core.attempt, core.tracked
        self._lanes, self._splitter, self._precision = lanes, splitter, precision
        self._group, self._status = core.attempt.group, core.attempt.status
        self._state = core.state
        self._known: dict[tuple[int, ...], Optimizers] = {}
        self._revision = 0  # of the tracked optimizers, for which `_known` holds
        self._scales: dict[str, LossScale] = {}
        self._pieces: list[Piece] = []  # of the update in hand
        self._is_split = False  # whether any rank has split its share of that update
        self._late: Verdict | None = None  # of that update, if the host has gone on without it
        self._is_on_cpu = core.attempt.device.type == "cpu"
        # Of sharded weights no rank can tell alone whether they are what has spoilt an update.
        # And under format 1 a script found the gradients of every skipped update cleared.
        is_sharded = core.attempt.settings.strategy == "fsdp" and self._group.size > 1
        is_released = core.attempt.first_format == 1
        self._may_defer = is_like_cuda(core.attempt.device) and not (is_sharded or is_released)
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
        rates, step = optimizers.rates(prefix), core.position.step
        number = core.position.tally[Tally.UPDATE]
        if not (late := self._late):
            core.add_fingerprint(step, number, _fingerprint(result.loss, rates))
            core.log(as_logged(prefix, result) | rates)
            return result

        def arrived(_: object) -> None:
            core.write_fingerprint(step, number, _fingerprint(result.loss, rates))

        self._late = None
        self._attempt.backlog.append(late.readout.then(arrived))
        names = ["loss", *(name for term in late.terms for name in term.metrics)]
        logged = late.readout.then(lambda _: as_logged(prefix, result))
        core.log({f"{prefix}/{name}": logged for name in names} | rates)
        return result

    def _update(self, request: Request, optimizers: "Optimizers") -> Result:
        """Clear the gradients, compute them within memory, check them, and step or undo."""
        number, issued, name = self._core.count(Tally.UPDATE), request.issued, optimizers.name
        parameters, device = optimizers.parameters(), self._attempt.device
        bystanders = optimizers.bystanders() if optimizers.others else []
        scale = None
        if self._precision.needs_scaling:
            scale = self._scales.setdefault(name, LossScale())
        factor = scale.factor() if scale else 1.0

        def undo() -> None:
            _clear(parameters + bystanders)
            self._lanes.at_start.put_back()

        def compute(pieces: list[Piece]) -> Totals:
            return self._accumulate(request, pieces, parameters, number, factor)

        _clear(parameters)
        self._lanes.at_start.take(self._state.buffers or self._state.find_buffers())
        self._tracked.hand_written.manage(optimizers.members)
        if issued and request.split:
            purpose = _purpose(issued.loader, name)
            own = self._splitter.run(issued, purpose, number, compute, undo, self._group.size > 1)
            if self._is_split and purpose not in self._core.skips.split_findings:
                self._test_loss(
                    purpose, Loss(request.loss_fn, request.count, issued.collation), own, parameters
                )
        else:
            own = compute(self._lanes.whole_pieces(request.batch, issued))

        gradients = [gradient for p in parameters if (gradient := p.grad) is not None]
        stray = bystanders and [p.grad for p in bystanders if p.grad is not None]
        if scale and stray:
            flag_nonfinite(stray, device, factor)
        if self._is_on_cpu:
            totals, finite = own, are_finite(gradients, factor)
            if self._group.size > 1:
                by_rank = self._group.exchange((own.terms(self._status), finite), "run.update")
                terms, verdicts = zip(*by_rank, strict=True)
                totals, finite = Totals.of(terms), all(verdicts)
        else:
            can_defer = bool(gradients) and not stray and self._can_defer(request)
            verdict = Verdict(self._attempt, own, gradients, factor if scale else None, can_defer)
            if verdict.can_defer:
                return self._step_by_flag(request, parameters, verdict, own, scale, factor)
            totals, finite = verdict.readout.get()

        loss, count = totals.loss(), totals.count
        if not (finite and math.isfinite(loss)):
            undo()  # The guard is going to look at the weights, and the buffers among them.
        if self._attempt.backlog:
            self._attempt.backlog.work_off(wait=True)
        step = self._core.position.step
        applied = count > 0 and self._book(step, number, loss, finite, scale, together=True)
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

    def _can_defer(self, request: Request) -> bool:
        """Tell whether the device can leave this update out by itself, should it have to."""
        return (
            self._may_defer
            and self._core.step_owner is not None
            and not self._attempt.is_resuming
            and not callable(request.clip)  # It might remember the norms that it has seen.
            and can_skip_by_flag(request.optimizers, self._attempt.device)
            and self._lanes.at_start.can_put_back_by_flag()
        )

    def _step_by_flag(
        self,
        request: Request,
        parameters: list[torch.Tensor],
        verdict: Verdict,
        own: Totals,
        scale: LossScale | None,
        factor: Factor,
    ) -> Result:
        """Queue the step and its undoing, and leave it to the device which of them acts."""
        step, number = self._core.position.step, self._core.position.tally[Tally.UPDATE] - 1
        is_replay = bool(self._core.nonfinite.journalled(step, number))
        found = torch.ones_like(verdict.found()) if is_replay else verdict.found()
        self._lanes.at_start.put_back_if(found)
        for optimizer in request.optimizers:
            vars(optimizer)["found_inf"] = found  # as `GradScaler` hands it over
        try:
            self._step(request, parameters)
        finally:
            for optimizer in request.optimizers:
                vars(optimizer).pop("found_inf", None)
        if scale:
            scale.run_ahead(factor, verdict.overflowed())

        def values(totals: Totals, finite: bool) -> tuple[float, dict[str, Any], bool]:
            return totals.loss(), totals.metrics(), finite and not is_replay

        def book(arrived: tuple[Totals, bool]) -> None:
            if scale:
                scale.unbooked -= 1
            self._book(step, number, arrived[0].loss(), arrived[1], scale, together=False)

        self._attempt.backlog.append(verdict.readout.then(book))
        if is_replay or (scale and scale.may_grow):
            self._attempt.backlog.work_off(wait=True)
        self._pieces, self._late = [], verdict
        count = Totals.of([verdict.terms]).count
        return late_result(verdict.readout.then(lambda v: values(*v)), own.outputs(), count)

    def _accumulate(
        self,
        request: Request,
        pieces: list[Piece],
        parameters: list[torch.Tensor],
        number: int,
        factor: Factor,
    ) -> Totals:
        """Add up the pieces' gradients, each weighted by its share of the loss's terms."""
        self._pieces = pieces = weighed(pieces, request.count) if request.count else pieces
        if self._lanes.is_alone and len(pieces) == 1 and pieces[0].whole:  # the usual step
            in_turn, total, self._is_split = iter(pieces), pieces[0].weight, False
        else:
            lanes, total = self._lanes.share_out(pieces)
            self._is_split = sum(map(len, map(set, lanes))) < sum(map(len, lanes))
            in_turn = self._lanes.run(pieces, lanes, parameters, number)
        totals = Totals()
        for piece, data in self._splitter.each(in_turn):
            arguments = () if data is None and not _takes_argument(request.loss_fn) else (data,)
            loss, metrics, outputs = unpack(self._precision.call(request.loss_fn, *arguments))
            value = loss.item() if self._is_on_cpu and getattr(loss, "is_cpu", False) else loss
            if piece.whole and type(value) is float:  # The kill may come in `backward`.
                part = hash((number, piece.lane))
                self._core.add_fingerprint(self._core.position.step, part, value)
            self._status.backward = True
            backward(loss, piece.weight / total, factor)
            if piece.weight:
                totals.add((piece.lane, piece.part), piece.weight, value, metrics, outputs)
            # They hold memory that the next piece needs.
            del loss, value, metrics, outputs, data, arguments
        return totals

    def _test_loss(
        self, purpose: str, loss: Loss, own: Totals, parameters: list[torch.Tensor]
    ) -> None:
        """Test whether the loss adds up over samples, now that a batch has been split for it."""
        symptom = None
        if all(piece.samples == 1 for piece in self._pieces):
            gradients = [p.grad for p in parameters if p.grad is not None]
            symptom = symptom_of([term.loss for term in own.terms(self._status)], gradients)
        specimen = self._splitter.specimen(self._pieces)
        AdditivityTest(self._core, self._precision).run(purpose, loss, specimen, symptom)

    def _book(
        self,
        step: int,
        number: int,
        loss: float,
        finite: bool,
        scale: LossScale | None,
        together: bool,
    ) -> bool:
        """Tell whether an update is sound. If not, lower the loss scale or journal the skip.

        `together` says that all ranks make this call at the same moment.
        """
        guard = self._core.nonfinite
        if cause := guard.journalled(step, number):
            if scale and cause == _GRADIENT:
                scale.good_updates = 0  # as when it was found
            self._core.skips.nonfinite(cause.capitalize(), step)
            return False
        if finite and math.isfinite(loss):
            if scale:
                scale.succeeded()
            return True
        if not (scale and math.isfinite(loss) and scale.overflowed()):  # So fp16 finds its scale.
            guard.skip(step, number, _GRADIENT if math.isfinite(loss) else _LOSS, together)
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


@functools.lru_cache(maxsize=256)
def _purpose(loader: str, optimizer: str) -> str:
    return Label.TRAINING_LIMIT.format(loader=loader, optimizer=optimizer)


def _fingerprint(loss: float, rates: Mapping[str, Any]) -> float:
    """Add the rates to the loss, as a wrong one would show only in the next step's."""
    for rate in rates.values():
        if isinstance(rate, float):
            loss += rate
    return loss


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
