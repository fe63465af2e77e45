"""Gives a resumed `DistributedDataParallel` the buckets that the one before it had.

DDP adds gradients up in buckets, which it regroups once, by the order in which the gradients of its
first step have come. From three ranks up the sums depend on the grouping, so a new wrapper's first
step would differ from the step that it redoes.
"""

import functools
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import RemovableHandle


class Buckets:
    """Notes the order of the first step's gradients, or acts a saved one out."""

    def __init__(self, wrapper: Any, ranks: int) -> None:
        self.order: list[int] = []  # the weights' numbers, once a step is over
        self._wrapper = wrapper
        self._weights: list[torch.Tensor] = []
        if ranks > 2 and isinstance(wrapper, DistributedDataParallel) and _regroups(wrapper):
            named, left_out = wrapper.module.named_parameters(), wrapper.parameters_to_ignore
            self._weights = [w for name, w in named if w.requires_grad and name not in left_out]
        self._arrived: dict[int, None] = {}
        self._hooks: list[RemovableHandle] = [
            weight.register_post_accumulate_grad_hook(functools.partial(self._note, number))
            for number, weight in enumerate(self._weights)
        ]

    def _note(self, number: int, weight: torch.Tensor) -> None:
        self._arrived.pop(number, None)  # Of accumulated passes, the last one counts.
        self._arrived[number] = None

    def settle(self) -> None:
        """Keep the order, between two steps, if all gradients have come by now."""
        if self._hooks and len(self._arrived) == len(self._weights):
            self.order = list(self._arrived)
            self.close()

    def act_out(self, order: list[int]) -> None:
        """Pass zeros through the wrapper in this order, on all ranks. Its next forward regroups."""
        if not self._hooks or len(order) != len(self._weights):
            return
        kept = [weight.grad for weight in self._weights]
        for weight in self._weights:
            weight.grad = None
        self._wrapper.reducer.prepare_for_forward()
        self._wrapper.reducer.prepare_for_backward([])
        for number in order:
            self._weights[number].backward(torch.zeros_like(self._weights[number]))
        for weight, gradient in zip(self._weights, kept, strict=True):
            weight.grad = gradient
        self.settle()

    def close(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()


def _regroups(wrapper: DistributedDataParallel) -> bool:
    return not (wrapper.find_unused_parameters or wrapper.static_graph)
