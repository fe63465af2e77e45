"""Whether an update on a GPU is sound: decided there, and told to the host without a wait.

A fused optimizer takes a flag on the device, and does nothing if that is set. So the host need not
know the verdict to go on: it queues the step, and books the verdict once it has arrived.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import optim

from onward.loop.attempt import Attempt
from onward.step.result import Term, Totals, fill_in, take_out
from onward.tensors import torch_private
from onward.tensors.gradients import Factor, flag_nonfinite
from onward.tensors.readout import Layout, from_bytes, read_out, sizes_in, to_bytes

_FUSED = (optim.Adam, optim.AdamW, optim.SGD, optim.Adagrad)
_FLAG_SIZE = torch.float32.itemsize


class _Message(NamedTuple):
    """What a rank tells the others on the host, while its values go from device to device."""

    terms: list[Term]
    layout: Layout
    can_defer: bool


class Verdict:
    """One update's losses, metrics and check, of all ranks. They reach the host in a single copy.

    - `readout` gives the totals, and whether every loss and gradient is finite.
    - `found` gives the opposite of that, as a flag on the device.
    - `terms` have the weights and the metrics' names, which the host knows at once.
    - `can_defer` says that every rank can go on by that flag alone.
    """

    def __init__(
        self,
        attempt: Attempt,
        own: Totals,
        gradients: list[torch.Tensor],
        factor: Factor | None,
        can_defer: bool,
    ) -> None:
        """Check the gradients, and divide them by `factor` if the loss is scaled."""
        device, group = attempt.device, attempt.group
        losses = [term.loss for term in own.raw_terms]
        if factor is None:
            flags = [flag_nonfinite(gradients + losses, device)]
        else:  # The scale is to blame only if the loss itself is finite.
            flags = [flag_nonfinite(gradients, device, factor), flag_nonfinite(losses, device)]
        terms, tensors = take_out(own.raw_terms)
        data, layout = to_bytes([*flags, *tensors], device)
        messages = group.exchange(_Message(terms, layout, can_defer), "run.update")
        if group.size > 1:
            longest = max(sum(sizes_in(message.layout)) for message in messages)
            data = group.gather(data, longest + -longest % _FLAG_SIZE)
            flags = list(data[:, : len(flags) * _FLAG_SIZE].view(torch.float32).amax(0))
        self._flags = flags
        self.can_defer = all(message.can_defer for message in messages)
        self.terms = [term for message in messages for term in message.terms]
        parse = functools.partial(_parse, messages, len(flags))
        self.readout = read_out(data, attempt.status).then(parse)

    def found(self) -> torch.Tensor:
        return functools.reduce(torch.maximum, self._flags)

    def overflowed(self) -> torch.Tensor:
        """Flag a scaled gradient that is not finite, although its loss is."""
        gradient, loss = self._flags
        return gradient > loss


def _parse(messages: list[_Message], flags: int, data: torch.Tensor) -> tuple[Totals, bool]:
    by_rank, finite = [], True
    for message, row in zip(messages, data.view(len(messages), -1), strict=True):
        tensors = from_bytes(row, message.layout)
        finite = finite and not any(tensors[:flags])
        by_rank.append(fill_in(message.terms, tensors[flags:]))
    return Totals.of(by_rank), finite


def can_skip_by_flag(optimizers: Sequence[optim.Optimizer], device: torch.device) -> bool:
    """Tell whether a step with `found_inf` set would leave no trace at all.

    A subclass or a hook may do more than the kernel, and a first step makes the state regardless.
    """
    for optimizer in optimizers:
        if type(optimizer) not in _FUSED or not all(g.get("fused") for g in optimizer.param_groups):
            return False
        if not all(map(_is_ours, torch_private.additions_to_step(optimizer))):
            return False
        for group in optimizer.param_groups:
            has_state, state = group.get("momentum") != 0, optimizer.state
            trained = [weight for weight in group["params"] if weight.grad is not None]
            if any(w.device != device or (has_state and not state.get(w)) for w in trained):
                return False
    return True


def _is_ours(hook: object) -> bool:
    module = getattr(getattr(hook, "func", hook), "__module__", None) or ""
    return module.startswith("onward.")
