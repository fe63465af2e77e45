"""Tests whether a loss adds up over samples, which splitting a batch takes for granted.

The loss of a few samples is compared with the weighted mean over their two halves. Those are trial
calls of the script's loss function, without a backward pass, and whatever they change is put back.
"""

import contextlib
import math
import statistics
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from onward.data.batch import TooLarge
from onward.data.collate import Collation
from onward.data.kept import KeptSamples
from onward.data.reach import Reach
from onward.format import Event, Seed, SplitVerdict
from onward.loop.core import Core
from onward.step.result import unpack
from onward.step.split import Piece, Specimen
from onward.step.undo import Operations, undone
from onward.tensors import torch_private
from onward.tensors.distributed.sharding import reshard
from onward.tensors.gradients import Precision, is_zero
from onward.tensors.memory import give_back, is_out_of_memory
from onward.tensors.trees import to_device

# As a share of the loss: how far rounding may set the whole and its halves apart.
_TOLERANCE, _TOLERANCE_ON_GPU, _TOLERANCE_IN_HALF = 1e-3, 5e-3, 4e-2
_SMALLEST_LOSS = 1e-2  # Rounding in a smaller one is that of the larger numbers behind it.
# A loss that draws random numbers has to differ by so many standard errors, over so many seeds.
_STANDARD_ERRORS, _SEEDS = 6, 12

_SMALLER_BATCH = "Lower batch_size until it fits, or pass split=False to fail instead."
_FINDINGS = {
    SplitVerdict.DIFFERS: (
        "the loss does not add up over samples, so a split changes it: {evidence}. If it "
        "averages over tokens or the like, pass count=. If it compares samples, as a contrastive "
        "or ranking loss does, it must not be split. " + _SMALLER_BATCH
    ),
    SplitVerdict.SUMS: (
        "the loss does not add up as a mean: it is a sum over samples, so a split scales it down: "
        "{evidence}. Return the mean, as with reduction='mean'."
    ),
    SplitVerdict.VANISHES: (
        "the loss does not seem to add up over samples: {evidence}, as in a contrastive or "
        "ranking loss, so a split batch teaches nothing. " + _SMALLER_BATCH
    ),
    SplitVerdict.UNTESTED: (
        "whether the loss adds up over samples could not be tested, as {evidence}. If it compares "
        "samples, as a contrastive or ranking loss does, a split changes it. " + _SMALLER_BATCH
    ),
}


@dataclass(frozen=True)
class Loss:
    """The script's loss function, with what it takes to call it on other samples."""

    function: Callable[..., Any]
    count: Callable[[Any], Any] | None
    collation: Collation


@dataclass(frozen=True)
class _Comparison:
    """The loss of some samples, and the mean and the sum over their halves, under one seed."""

    whole: float
    mean: float
    sum: float


class _Untestable(Exception):
    """Says why, in words for the user."""


class AdditivityTest:
    """Tests a loss at its first split, and reports the verdict. All ranks do so together."""

    def __init__(self, core: Core, precision: Precision) -> None:
        self._core, self._attempt, self._precision = core, core.attempt, precision

    def run(self, purpose: str, loss: Loss, own: Specimen | None, symptom: str | None) -> None:
        """Test with this rank's samples, or another's if it has none.

        `symptom` is what the split batch itself showed, and counts where no test is possible.
        """
        by_rank = self._attempt.group.exchange((own, symptom), "the test of a split loss")
        specimens = [specimen for specimen, _ in by_rank if specimen]
        try:
            if not specimens:
                raise _Untestable("not even two samples fit in memory for the test")
            verdict, evidence = self._test(loss, max(specimens, key=lambda s: s.has_fitted))
        except _Untestable as why:
            symptoms = [found for _, found in by_rank if found]
            verdict = SplitVerdict.VANISHES if symptoms else SplitVerdict.UNTESTED
            evidence = symptoms[0] if symptoms else str(why)
        give_back(self._attempt.device)
        finding = _FINDINGS.get(verdict, "").format(evidence=evidence)
        self._core.skips.split_findings[purpose] = finding
        if finding:
            self._attempt.say(f"step {self._attempt.position.step}, {purpose}: {finding}")
        if self._attempt.group.is_rank_zero:
            self._attempt.log_event(
                Event.SPLIT_TESTED, limit=purpose, verdict=verdict, cause=finding
            )

    def _test(self, loss: Loss, specimen: Specimen) -> tuple[str, str]:
        # A loss with a gradient penalty needs autograd. Across ranks, it would arm DDP's reducer.
        modes = [False, True] if self._attempt.group.size == 1 else [False]
        for with_grad in modes:
            try:
                with self._without_trace(loss) as operations, torch.set_grad_enabled(with_grad):
                    return self._judge(loss, specimen, operations)
            except _Untestable:
                raise
            except Exception as error:
                if is_out_of_memory(error):
                    why = "not even two samples fit in memory"
                    break
                why = f"it raises {type(error).__name__} on a few samples"
        raise _Untestable(why)

    def _judge(self, loss: Loss, specimen: Specimen, operations: Operations) -> tuple[str, str]:
        trials = [self._compare(loss, specimen, 0)]
        tolerance = _TOLERANCE if self._attempt.device.type == "cpu" else _TOLERANCE_ON_GPU
        if operations.uses_half:
            tolerance = _TOLERANCE_IN_HALF
        if not math.isfinite(trials[0].whole):
            raise _Untestable("it is not finite on a few samples")
        if _agree([trials[0].whole], [trials[0].mean], tolerance):
            return SplitVerdict.ADDS_UP, ""
        trials.append(self._compare(loss, specimen, 1))
        if trials[0].whole != trials[1].whole:
            trials += [self._compare(loss, specimen, number) for number in range(2, _SEEDS)]
            finite = [trial for trial in trials if math.isfinite(trial.whole + trial.mean)]
            trials = finite or trials
        wholes, means = [t.whole for t in trials], [t.mean for t in trials]
        if _agree(wholes, means, tolerance):
            return SplitVerdict.ADDS_UP, ""
        evidence = (
            f"{len(specimen.left) + len(specimen.right)} samples give "
            f"{statistics.fmean(wholes):.4g} together and {statistics.fmean(means):.4g} in halves"
        )
        is_sum = _agree(wholes, [trial.sum for trial in trials], tolerance)
        return SplitVerdict.SUMS if is_sum else SplitVerdict.DIFFERS, evidence

    def _compare(self, loss: Loss, specimen: Specimen, number: int) -> _Comparison:
        seed = self._attempt.seeds(Seed.SPLIT_TEST) + 3 * number
        groups = (specimen.left + specimen.right, specimen.left, specimen.right)
        (whole, weight), *halves = (
            self._call(loss, specimen.samples, group, seed + n) for n, group in enumerate(groups)
        )
        total = sum(terms for _, terms in halves)
        if not (weight and total):
            raise _Untestable("the samples at hand have no terms")
        mean = sum(value * terms for value, terms in halves) / total
        return _Comparison(whole, mean, sum(value for value, _ in halves))

    def _call(
        self, loss: Loss, samples: KeptSamples, group: Sequence[int], seed: int
    ) -> tuple[float, float]:
        """Return the loss of some samples, and the weight that they would have in a split."""
        self._core.show()
        self._attempt.generators.seed(seed)
        data = loss.collation.join(samples.at(group), seed)
        if data is TooLarge:
            raise MemoryError
        if data is None or not (weight := Piece(data, 0, weight=len(group)).weigh(loss.count)):
            return 0.0, 0.0
        returned = self._precision.call(loss.function, to_device(data, self._attempt.device))
        value = unpack(returned)[0]
        return float(value.item() if hasattr(value, "item") else value), weight

    @contextlib.contextmanager
    def _without_trace(self, loss: Loss) -> Iterator[Operations]:
        core = self._core
        roots = {
            "loss_fn": loss.function,
            "count": loss.count,
            "collate_fn": loss.collation.collate,
            "tracked": core.tracked.objects,
            "run.state": core.state.values,
            "tally": core.position.tally,
        }
        # In a flat list, the walk cannot take the many layers of a model for samples.
        layers = [part for module in core.tracked.modules() for part in module.modules()]
        reach = Reach(
            roots | {f"layer {n}": part for n, part in enumerate(layers)}, libraries=False
        )
        modules = [part for part in reach.objects.values() if issubclass(type(part), nn.Module)]
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._attempt.generators.preserved())
            stack.enter_context(core.metrics.muted())
            if torch_private.COMPILER_MODULE in sys.modules:  # Other shapes would compile anew.
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            operations = stack.enter_context(undone(reach))
            stack.callback(reshard, modules)
            for module in modules:
                _isolate_samples(module)
            yield operations


def _isolate_samples(module: nn.Module) -> None:
    """Switch off dropout and batch statistics, which see the pieces whatever the loss is.

    Other modules stay in training mode, as some compute their loss only there.
    """
    kind = type(module).__name__
    if isinstance(module, torch_private.BatchNorm):
        if module.running_mean is None:
            like = module.weight if module.affine else torch.empty(0)
            module.running_mean = like.new_zeros(module.num_features)
            module.running_var = like.new_ones(module.num_features)
        module.training = False
    elif isinstance(module, nn.MultiheadAttention | nn.RNNBase) or any(
        word in kind for word in ("Dropout", "DropPath", "StochasticDepth", "BatchNorm")
    ):
        module.training = False


def _agree(wholes: Sequence[float], parts: Sequence[float], tolerance: float) -> bool:
    """Tell whether the differences are within rounding, or within what chance would give."""
    differences = [whole - part for whole, part in zip(wholes, parts, strict=True)]
    if not all(map(math.isfinite, differences)):
        return False
    allowed = tolerance * max(*map(abs, wholes), _SMALLEST_LOSS)
    if len(differences) > 1:
        allowed += _STANDARD_ERRORS * statistics.stdev(differences) / math.sqrt(len(differences))
    return abs(statistics.fmean(differences)) <= allowed


def symptom_of(losses: Sequence[float], gradients: Sequence[torch.Tensor]) -> str | None:
    """Say what gives away a loss that compares samples, in a batch cut to single ones."""
    if len(losses) < 2:
        return None
    if not any(losses):
        return "it is exactly zero for every single sample"
    if all(map(math.isnan, losses)):
        return "it is NaN for every single sample"
    if gradients and all(map(is_zero, gradients)):
        return "its gradient is exactly zero for every single sample"
    return None
