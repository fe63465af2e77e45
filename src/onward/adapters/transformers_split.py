"""Splits a batch of a Transformers trainer that does not fit in memory, if its loss adds up.

A failed backward pass has spoilt gradients that earlier batches of the step share. So a failure is
journalled and cured by a restart, after which batches of that size are cut ahead of time.
"""

import contextlib
import itertools
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch
from transformers import PreTrainedModel

from onward.format import Event
from onward.loop.core import Core
from onward.loop.errors import Restart
from onward.tensors.memory import give_back, is_out_of_memory

_IGNORED_LABEL = -100
# The packages and classes whose `compute_loss` is the model's own, a mean or a sum over its labels.
_PLAIN_LOSSES = {("transformers", "Trainer"), ("trl", "SFTTrainer")}
_NEXT_TOKEN_MODELS = ("ForCausalLM", "LMHeadModel")  # They have no loss for a row's first label.
_TESTED_ROWS = 4
_ROUNDING = 2e-2  # of a loss in a narrow type; losses that do not add up are far off


class StepSplitter:
    """Stands in front of `Trainer.training_step`. Until memory runs out it only passes calls on."""

    def __init__(self, core: Core, trainer: Any) -> None:
        self._core, self._attempt, self._trainer = core, core.attempt, trainer
        self._failures = core.attempt.decisions(Event.OUT_OF_MEMORY)

    def training_step(
        self, method: Callable[..., Any], model: Any, inputs: Any, num_items_in_batch: Any = None
    ) -> Any:
        """Compute a batch's gradients, in as many pieces as it takes, and return its loss."""
        count = self._piece_count(inputs) if self._failures else 1
        pieces = _cut(inputs, count) if count > 1 else [inputs]
        try:
            if count == 1:
                return method(model, inputs, num_items_in_batch)
            return self._in_pieces(method, model, pieces, num_items_in_batch)
        except Exception as error:
            if not is_out_of_memory(error) or not _rows(pieces[0]) > 1:
                raise
            failure = error.with_traceback(None)  # Its frames hold the activations.
        model.zero_grad()
        give_back(self._attempt.device)
        self._core.leaks.restart_if_to_blame()
        if not (self._is_plain(pieces[0]) or self._adds_up(pieces[0], num_items_in_batch)):
            failure.add_note(
                "onward: this batch was not split, as the trainer's loss is not known to add up "
                "over the samples. Lower per_device_train_batch_size."
            )
            raise failure
        rows, size = _rows(pieces[0]), _size(pieces[0])
        self._attempt.record_decision(
            Event.OUT_OF_MEMORY, work=0, first_sample=0, samples=rows, size=size, restart=True
        )
        raise self._attempt.end_with(Restart(f"{rows} samples did not fit, and will be split"))

    def _piece_count(self, inputs: Any) -> int:
        """Halve the batch until its pieces are smaller than any that has failed, on all ranks."""
        step = self._core.position.step
        sizes = [d["size"] for at, found in self._failures.items() if at <= step for d in found]
        rows, count = _rows(inputs), 1
        while (
            sizes and count < rows and _size(inputs) / rows * math.ceil(rows / count) >= min(sizes)
        ):
            count *= 2
        if not sizes:
            return 1
        # A trainer may gather metrics over the ranks for each piece.
        counts, all_rows = zip(*self._attempt.group.exchange((count, rows), "a step"), strict=True)
        return max(min(max(counts), *all_rows), 1)

    def _in_pieces(
        self, method: Callable[..., Any], model: Any, pieces: list[dict[str, Any]], items: Any
    ) -> Any:
        """Weigh each piece by its share, unless the loss is divided by the step's labels anyway."""
        trainer, losses = self._trainer, []
        batches, terms = trainer.current_gradient_accumulation_steps, list(map(self._terms, pieces))
        for number, (piece, own) in enumerate(zip(pieces, terms, strict=True)):
            is_last = number == len(pieces) - 1
            if not own and self._attempt.group.size == 1:
                continue  # A mean over no labels is NaN.
            trainer.current_gradient_accumulation_steps = batches * sum(terms) / (own or 1)
            try:
                with contextlib.nullcontext() if is_last else trainer.accelerator.no_sync(model):
                    losses.append(method(model, dict(piece), items))
            finally:
                trainer.current_gradient_accumulation_steps = batches
        return sum(losses, torch.zeros((), device=trainer.args.device))

    def _terms(self, piece: Mapping[str, Any]) -> int:
        """Count what the loss of a piece is a mean over: its labels, or else its samples."""
        labels = piece.get("labels")
        if not isinstance(labels, torch.Tensor) or labels.is_floating_point():
            return _rows(piece)
        if labels.dim() > 1 and type(self._base_model()).__name__.endswith(_NEXT_TOKEN_MODELS):
            labels = labels[..., 1:]
        return int(labels.ne(_IGNORED_LABEL).sum())

    def _base_model(self) -> Any:
        model = self._trainer.model
        return model.get_base_model() if hasattr(model, "get_base_model") else model  # PEFT's

    def _is_plain(self, inputs: Any) -> bool:
        trainer = self._trainer
        owner = next(kind for kind in type(trainer).__mro__ if "compute_loss" in vars(kind))
        is_plain = (owner.__module__.partition(".")[0], owner.__name__) in _PLAIN_LOSSES
        model = self._base_model()
        is_stock = isinstance(model, PreTrainedModel) and type(model).__module__.startswith(
            "transformers."
        )
        return is_plain and is_stock and "labels" in inputs and not trainer.compute_loss_func

    def _adds_up(self, inputs: Any, items: Any) -> bool:
        """Test on a few samples whether their loss is what their own would be put together to.

        The restart that follows undoes whatever this changes. Other ranks cannot be asked to join.
        """
        if self._attempt.group.size > 1:
            return False
        few = _slice(inputs, 0, min(_rows(inputs), _TESTED_ROWS))
        pieces = [piece for piece in _cut(few, _rows(few)) if self._terms(piece)]
        trainer, model = self._trainer, self._trainer.model.eval()
        try:
            with torch.no_grad():
                whole, *parts = (
                    float(
                        trainer.compute_loss(
                            model, trainer._prepare_inputs(dict(each)), num_items_in_batch=items
                        )
                    )
                    for each in (few, *pieces)
                )
        except Exception:  # It needs the samples together, as pairs are.
            return False
        terms = list(map(self._terms, pieces))
        mean = sum(map(operator.mul, parts, terms)) / (sum(terms) or 1)
        is_summed = getattr(trainer, "loss_is_scaled_for_ga", None)
        if is_summed is None:
            is_counted = trainer.model_accepts_loss_kwargs and items is not None
            is_summed = is_counted or trainer.compute_loss_func is not None
        is_narrow = trainer.args.bf16 or trainer.args.fp16 or next(model.parameters()).itemsize < 4
        return math.isclose(
            whole, sum(parts) if is_summed else mean, rel_tol=_ROUNDING if is_narrow else 1e-5
        )


def _has_rows(value: object) -> bool:
    return isinstance(value, list) or (isinstance(value, torch.Tensor) and value.dim() > 0)


def _rows(inputs: Any) -> int:
    """Return the number of samples, or 0 if the batch is no mapping of tensors with a row each."""
    values = inputs.values() if isinstance(inputs, Mapping) else ()
    counts = {len(v) for v in values if _has_rows(v)}
    return counts.pop() if len(counts) == 1 else 0


def _size(inputs: Mapping[str, Any]) -> int:
    return sum(value.numel() for value in inputs.values() if isinstance(value, torch.Tensor))


def _slice(inputs: Mapping[str, Any], start: int, end: int) -> dict[str, Any]:
    return {key: value[start:end] if _has_rows(value) else value for key, value in inputs.items()}


def _cut(inputs: Mapping[str, Any], count: int) -> list[dict[str, Any]]:
    """Cut a batch into so many pieces, the largest first."""
    edges = [math.ceil(_rows(inputs) * number / count) for number in range(count + 1)]
    return [_slice(inputs, start, end) for start, end in itertools.pairwise(edges)]
