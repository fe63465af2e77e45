"""Tells the user of training that goes on outside the run's loops, where nothing is saved."""

import itertools
import os
import threading
from collections import Counter

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.hooks import RemovableHandle

from onward.format import Event
from onward.loop.attempt import Attempt
from onward.runs.journal import read_journal
from onward.state.tracked import Tracked
from onward.tensors.gradients import parameters_of

# More steps than these, by one optimizer or by all together, are no warm-up.
_WARM_UP, _WARM_UP_IN_ALL = 2, 8
# So many values of so many weights of each tracked object show whether it has been trained.
_SAMPLED_VALUES, _SAMPLED_WEIGHTS = 64, 8

_UNSEEN = (
    "this training is not saved: {optimizer} steps in a loop that Onward does not see, so nothing "
    "is being saved of it, and a restart repeats it. To save it, write "
    "`for epoch in run.epochs(n)` or `for step in run.steps(n)`; for a library's trainer, "
    "`run.attach(trainer)`."
)
_SIDE_FIT = (
    "{optimizer} fits untracked weights outside the run's loops. Nothing is being saved of that "
    "fit, so a restart repeats it. If it is long, track them and write `for step in run.steps(n)`."
)
_NO_LOOP = "nothing was saved, as that takes a loop over run.epochs(n) or run.steps(n)"


class UnseenTraining:
    """Counts the steps of all torch's optimizers while the script is outside the run's loops.

    The hook that counts them is removed within a loop, so it costs a step there nothing. Each
    warning is given once in a launch, and journalled for `onward show`. A fit of other weights than
    the tracked ones, such as a linear probe, only gets a note.
    """

    def __init__(self, attempt: Attempt, tracked: Tracked) -> None:
        self._attempt, self._tracked = attempt, tracked
        self._hook: RemovableHandle | None = None
        self._steps: Counter[int] = Counter()  # by the optimizer's `id`, since the last loop
        self.note_process()
        self._has_warned = self._has_noted = False
        self._samples: list[tuple[torch.Tensor, torch.Tensor]] = []  # weights, and how they began

    def note_process(self) -> None:
        """Make this process and thread the ones whose steps count."""
        self._owner = (os.getpid(), threading.get_ident())

    def watch(self, outside_loops: bool) -> None:
        """Begin or stop counting."""
        if self._hook:
            self._hook.remove()
            self._hook = None
        if outside_loops and self._attempt.group.is_rank_zero:
            self._steps.clear()
            self._hook = register_optimizer_step_post_hook(self._after_step)

    def _after_step(self, optimizer: Optimizer, args: object, kwargs: object) -> None:
        if torch.compiler.is_compiling():
            return
        # Another thread or process must not write to the supervisor's connection.
        if self._has_warned or self._owner != (os.getpid(), threading.get_ident()):
            return
        self._steps[id(optimizer)] += 1
        is_past_warm_up = self._steps[id(optimizer)] == _WARM_UP + 1
        if not is_past_warm_up and self._steps.total() != _WARM_UP_IN_ALL + 1:
            return
        name, tracked = type(optimizer).__name__, set(map(id, self._tracked.parameters()))
        if not tracked or not tracked.isdisjoint(map(id, parameters_of(optimizer))):
            self.warn(_UNSEEN.format(optimizer=name))
        elif not self._has_noted:
            self._has_noted = True
            if not self._attempt.is_resuming:
                self._attempt.say(_SIDE_FIT.format(optimizer=name))

    def warn(self, text: str) -> None:
        """Say that some training is not saved, unless this launch has said so already."""
        if self._has_warned or not self._attempt.group.is_rank_zero:
            return
        self._has_warned = True
        if not self._was_journalled():
            self._attempt.say(text)
            facts = {"step": self._attempt.position.step, "cause": text}
            self._attempt.store.log_event(Event.UNSEEN_TRAINING, facts)

    def _was_journalled(self) -> bool:
        """Tell whether an earlier attempt of this launch has warned."""
        events = [entry["event"] for entry in read_journal(self._attempt.folder.pinned.journal)]
        since_launch = itertools.takewhile(lambda event: event != Event.LAUNCH, reversed(events))
        return Event.UNSEEN_TRAINING in since_launch

    def note_weights(self, value: object) -> None:
        """Copy a little of a newly tracked object, as it may be trained with no optimizer."""
        if self._tracked.frozen or self._attempt.is_resuming:
            return
        weights = value.parameters() if isinstance(value, nn.Module) else [value]
        for weight in itertools.islice(filter(_is_plain_weight, weights), _SAMPLED_WEIGHTS):
            assert isinstance(weight, torch.Tensor)
            self._samples.append((weight, _sample(weight)))

    def end_without_loop(self, save_requested: bool) -> None:
        """Warn at the end of a script that has trained, or asked for a save, and had no loop."""
        has_changed = any(
            _is_plain_weight(weight) and not torch.equal(_sample(weight), first)
            for weight, first in self._samples
        )
        if save_requested or has_changed or self._tracked.hand_written.stepped:
            self.warn(_NO_LOOP)


def _is_plain_weight(value: object) -> bool:
    """Tell whether this is a trainable tensor that is not lazy, sharded, sparse or empty."""
    return (
        isinstance(value, torch.Tensor)
        and type(value) in (torch.Tensor, nn.Parameter)
        and value.requires_grad
        and value.layout == torch.strided
        and not value.is_meta
    )


def _sample(weight: torch.Tensor) -> torch.Tensor:
    return weight.detach().flatten()[:_SAMPLED_VALUES].to("cpu", copy=True)
