"""From the forward pass to gradients that are fit for an optimizer step.

In the order of a step: the forward pass's precision, the loss scale, the backward pass, the check
that all is finite, and clipping. Last comes the watch on optimizers that the script steps itself.
"""

import contextlib
import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.hooks import RemovableHandle

from onward.errors import UsageError
from onward.tensors import torch_private
from onward.tensors.distributed.sharding import is_sharded, local_part
from onward.tensors.trees import map_tensors
from onward.tensors.writing import stored_values, write_into

T = TypeVar("T")
Factor = float | torch.Tensor  # a loss scale; a tensor while only the device knows it

NARROW_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
_APPLIED = "_onward_applied"  # on a gradient: its version when an optimizer last used it
_IDLE = "_onward_idle"  # its version when it was first seen
_KERNEL_TYPES = (torch.float32, torch.float64, torch.float16)
_ONLY_PLAIN = frozenset({torch.Tensor})
_CLEAR, _ONE = (torch.tensor(n, dtype=torch.float32, device="cpu") for n in (0, 1))
_CLEAR_VALUE = _CLEAR.numpy().reshape(1).data  # It is quicker to read than by `item`.
_KIND = operator.attrgetter("__class__", "dtype", "layout", "device")


class Precision:
    """Runs forward passes in the type of `--precision`. Weights and updates stay in fp32."""

    def __init__(self, name: str, device: torch.device) -> None:
        self._dtype = NARROW_TYPES.get(name)
        self._device = device.type
        self.needs_scaling = name == "fp16"

    def call(self, function: Callable[..., T], *arguments: object) -> T:
        """Call the function under autocast, unless the precision is fp32."""
        if self._dtype is None:
            return function(*arguments)
        try:
            with torch.autocast(self._device, self._dtype):
                return function(*arguments)
        except RuntimeError as error:
            if "unsafe to autocast" not in str(error):
                raise
            raise UsageError(
                "The loss function runs under autocast, where a GPU refuses BCELoss and "
                "binary_cross_entropy. Give the logits to BCEWithLogitsLoss, or compute the loss "
                f"from floats within `with torch.autocast({self._device!r}, enabled=False)`."
            ) from error

    def apply_to(self, module: torch.nn.Module) -> None:
        """Put the module's forward pass under autocast also where the script calls it by hand."""
        if self._dtype is not None:
            hooks = _AutocastHooks(self._device, self._dtype)
            module.register_forward_pre_hook(hooks.enter, prepend=True)
            module.register_forward_hook(hooks.leave, always_call=True)


class _AutocastHooks:
    """Enters autocast before a module's forward pass and leaves it after, unless it is on."""

    def __init__(self, device: str, dtype: torch.dtype) -> None:
        self._device, self._dtype = device, dtype
        self._entered: list[torch.autocast | None] = []

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def enter(self, module: torch.nn.Module, inputs: object) -> None:
        context = None
        if not torch.is_autocast_enabled(self._device):
            context = torch.autocast(self._device, self._dtype)
            context.__enter__()
        self._entered.append(context)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def leave(self, module: torch.nn.Module, inputs: object, outputs: object) -> object:
        if not (context := self._entered.pop()):
            return outputs
        context.__exit__(None, None, None)
        # The script's loss is outside the autocast, and expects the type that it always had.
        return map_tensors(lambda t: t.float() if t.dtype == self._dtype else t, outputs)


class LossScale:
    """Keeps fp16 gradients in range. The rule is that of `torch.amp.GradScaler`.

    That class cannot abandon a half-done update, which a retry after running out of memory must.
    While the host has yet to hear how some updates went, the device halves a copy of the scale.
    """

    GROWTH_INTERVAL = 2000

    def __init__(self, scale: float = 2.0**16, good_updates: int = 0) -> None:
        self.scale = scale
        self.good_updates = good_updates
        self.unbooked = 0  # updates that `run_ahead` has been told of, and the host not yet
        self._ahead: Factor = scale

    def factor(self) -> Factor:
        """Return the scale for the next update."""
        return self._ahead if self.unbooked else self.scale

    def run_ahead(self, factor: Factor, overflowed: torch.Tensor) -> None:
        """Follow a flag on the device. Lower `unbooked` once the host has followed too."""
        if not isinstance(factor, torch.Tensor):
            factor = torch.full((), factor, dtype=torch.float32, device=overflowed.device)
        self._ahead = torch.where(overflowed, (factor / 2).clamp(min=1), factor)
        self.unbooked += 1

    @property
    def may_grow(self) -> bool:
        """Whether the unbooked updates could double the scale, which only the host does."""
        return self.good_updates + self.unbooked >= self.GROWTH_INTERVAL

    def succeeded(self) -> None:
        """Count a finite update, and double the scale after enough of them in a row."""
        self.good_updates += 1
        if self.good_updates == self.GROWTH_INTERVAL:
            self.scale, self.good_updates = min(2 * self.scale, 2.0**64), 0

    def overflowed(self) -> bool:
        """Lower the scale. False if it is so low that the gradient itself must be at fault."""
        self.good_updates = 0
        if self.scale <= 1:
            return False
        self.scale /= 2
        return True


def parameters_of(optimizer: Optimizer) -> list[torch.Tensor]:
    found = []
    for group in optimizer.param_groups:
        found += group["params"]
    return found


def inner_optimizers(wrapper: Any, depth: int = 3) -> dict[str, Optimizer]:
    """Find the optimizers that an object holds, also through further wrappers, by their paths."""
    found: dict[str, Optimizer] = {}
    for name, held in getattr(wrapper, "__dict__", {}).items() if depth else ():
        members = {name: held}
        if isinstance(held, list | tuple):
            members = {f"{name}/{number}": item for number, item in enumerate(held)}
        elif isinstance(held, dict):
            members = {f"{name}/{k}": item for k, item in held.items() if isinstance(k, str)}
        for path, member in members.items():
            if isinstance(member, Optimizer) and torch_private.takes_step_hooks(member):
                found[path] = member
            if hasattr(type(member), "step") and not isinstance(member, LRScheduler):
                within = inner_optimizers(member, depth - 1)
                found |= {f"{path}/{key}": optimizer for key, optimizer in within.items()}
    if not found and hasattr(type(wrapper), "__getattr__"):
        with contextlib.suppress(Exception):  # It may raise anything for a name that it lacks.
            if torch_private.takes_step_hooks(owner := wrapper.step.__self__):
                found["step"] = owner
    return {path: optimizer for path, optimizer in found.items() if optimizer is not wrapper}


def backward(loss: Any, share: float, factor: Factor) -> None:
    """Run the backward pass of the loss times both, or explain why this loss has none."""
    if not getattr(loss, "requires_grad", False):
        raise UsageError(
            "The loss has no gradient. Return the tensor that the model's output leads to, "
            "without .item() or .detach(), and call run.update outside torch.no_grad()."
        )
    if type(factor) is torch.Tensor:  # It is a power of two, so it rounds as a float would.
        factor = factor.to(loss.device, torch.promote_types(loss.dtype, torch.float32))
        loss = loss * (factor * share)
    elif factor * share != 1:
        loss = loss * (factor * share)
    loss.backward()


@functools.lru_cache(maxsize=16)
def _inverse(scale: float, device: torch.device) -> torch.Tensor:
    return torch.full((), 1 / scale, dtype=torch.float32, device=device)


def are_finite(tensors: list[torch.Tensor], scale: Factor) -> bool:
    """Do as `flag_nonfinite` for a run on the CPU, and read the flag."""
    if scale == 1 and _ONLY_PLAIN.issuperset(map(type, tensors)):
        try:  # There the kernel takes any mix of types, and sorting them costs more than it does.
            torch_private.foreach_check_and_unscale(tensors, _CLEAR, _ONE)
        except (RuntimeError, ValueError):  # One is sparse, complex or elsewhere, or there is none.
            pass
        else:
            if not _CLEAR_VALUE[0]:
                return True
        _CLEAR.zero_()
    return not flag_nonfinite(tensors, _CLEAR.device, scale).item()


def flag_nonfinite(
    tensors: list[torch.Tensor], device: torch.device, scale: Factor = 1.0
) -> torch.Tensor:
    """Divide tensors by a loss scale. Return 1 on the device if any is not finite, and else 0.

    It takes a kernel or two for each type among them, and does not wait for any.
    """
    found = torch.zeros((), dtype=torch.float32, device=device)
    kinds = list(map(_KIND, tensors))
    for kind in set(kinds):
        values = list(itertools.compress(tensors, map(kind.__eq__, kinds)))
        class_, dtype, layout, place = kind
        if class_ is not torch.Tensor or layout is not torch.strided:
            values = list(map(_values, values))
        if place == device:
            _check(values, dtype, found, scale)
        else:  # of a model on several devices, or with weights that are offloaded
            there = torch.zeros((), dtype=torch.float32, device=place)
            _check(values, dtype, there, scale.to(place) if torch.is_tensor(scale) else scale)
            found = torch.maximum(found, there.to(device))
    return found


def _check(
    values: list[torch.Tensor], dtype: torch.dtype, found: torch.Tensor, scale: Factor
) -> None:
    """Do that for dense tensors of one type, on the flag's device."""
    has_kernel = found.is_cpu or torch_private.is_like_cuda(found.device)
    if has_kernel and dtype in _KERNEL_TYPES:
        # The kernel behind `GradScaler`: one call and one pass for all tensors.
        inverse = scale.reciprocal() if torch.is_tensor(scale) else _inverse(scale, found.device)
        torch_private.foreach_check_and_unscale(values, found, inverse)
        return
    if torch.is_tensor(scale) or scale != 1:
        torch_private.foreach_div(values, scale)
    if has_kernel and dtype == torch.bfloat16:
        # CUDA's kernel does not take this type. The largest magnitude cannot overflow.
        if values := [value for value in values if value.numel()]:
            largest = torch_private.foreach_norm(values, math.inf, dtype=torch.float32)
            _check(list(largest), torch.float32, found, 1.0)
    else:
        found.masked_fill_(~torch.stack([value.isfinite().all() for value in values]).all(), 1)


def clip_norm(parameters: list[torch.Tensor], limit: float) -> None:
    """Scale the gradients down to a joint norm of `limit`: dense, sparse and sharded ones alike."""
    dense, sharded, sparse = [], [], []
    for parameter in parameters:
        if parameter.grad is None:
            continue
        if parameter.grad.is_sparse:
            # A row may be listed several times, and only the sum counts in the norm.
            parameter.grad = parameter.grad.coalesce()
            sparse.append(_values(parameter.grad))
        elif is_sharded(parameter):
            sharded.append(parameter)
        else:
            dense.append(parameter)
    if not sparse and not (dense and sharded):
        torch.nn.utils.clip_grad_norm_(dense or sharded, limit)
        return
    # Torch cannot take the norm of these kinds together.
    total = torch.nn.utils.get_total_norm([*_gradients_of(dense), *sparse])
    if sharded:
        norm: Any = torch.nn.utils.get_total_norm(_gradients_of(sharded))
        total = torch.hypot(norm.full_tensor(), total)
    for kind in (sharded, dense):
        torch.nn.utils.clip_grads_with_norm_(kind, limit, total)
    factor = (limit / (total + 1e-6)).clamp(max=1)  # as torch computes it
    for values in sparse:
        values.mul_(factor.to(values.device))


def _gradients_of(parameters: list[torch.Tensor]) -> list[torch.Tensor]:
    return [parameter.grad for parameter in parameters if parameter.grad is not None]


def is_zero(gradient: torch.Tensor) -> bool:
    """Tell whether this rank's part of a gradient is all zeros."""
    return not _values(gradient).any()


def _values(gradient: torch.Tensor) -> torch.Tensor:
    return stored_values(local_part(gradient))


class HandWrittenSteps:
    """Follows the optimizers that the script steps itself, since their gradients may be state.

    A script may accumulate gradients over several steps. A hook marks each gradient that an
    optimizer has applied; any other that is not zero is still waiting, and belongs in a snapshot.
    """

    def __init__(self) -> None:
        self.optimizers: dict[str, Optimizer] = {}
        self.revision = 0  # rises whenever `optimizers` changes
        self._hooks: dict[str, list[tuple[Optimizer, RemovableHandle]]] = {}
        # `run.update` clears an optimizer's gradients before use, so those are never state.
        self._managed: set[int] = set()
        self.in_update = False
        self.stepped = False  # whether any optimizer has stepped since this step began
        self.ever_by_hand = False

    def follow(self, name: str, optimizer: Optimizer) -> None:
        """Watch a tracked optimizer's steps, and those of the optimizers that it wraps.

        A wrapper may take no hooks, or be stepped through other methods than `step`.
        """
        self.unfollow(name)
        hooked = [optimizer] if torch_private.takes_step_hooks(optimizer) else []
        hooked += inner_optimizers(optimizer).values()
        if hooked:
            hook = functools.partial(self._after_step, optimizer)
            self.optimizers[name] = optimizer
            self._hooks[name] = [(each, each.register_step_post_hook(hook)) for each in hooked]
            _mark_idle(p.grad for p in parameters_of(optimizer) if p.grad is not None)

    def unfollow(self, name: str) -> None:
        """Let go of the optimizer of this name, if there is one."""
        self.revision += 1
        if name in self.optimizers:
            self._managed.discard(id(self.optimizers.pop(name)))
            for _, handle in self._hooks.pop(name):
                handle.remove()

    def is_watching(self, optimizer: object) -> bool:
        """Tell whether this optimizer is followed, by itself or within a wrapper."""
        hooked = [each for hooks in self._hooks.values() for each, _ in hooks]
        return any(each is optimizer for each in (*self.optimizers.values(), *hooked))

    def manage(self, optimizers: Iterable[Optimizer]) -> None:
        """Note that `run.update` steps these optimizers."""
        self._managed.update(map(id, optimizers))
        self.stepped = True

    def forget(self) -> None:
        """Forget which optimizers `run.update` has stepped."""
        self._managed.clear()

    def _after_step(self, optimizer: Optimizer, *hook_arguments: object) -> None:
        if self.in_update:
            return
        self.stepped = self.ever_by_hand = True
        self._managed.discard(id(optimizer))
        for parameter in parameters_of(optimizer):
            if (gradient := parameter.grad) is not None:
                setattr(gradient, _APPLIED, torch_private.version_of(gradient))

    def _gradients(self) -> Iterator[tuple[str, int, torch.Tensor]]:
        for name, optimizer in self.optimizers.items():
            if id(optimizer) not in self._managed:
                for number, parameter in enumerate(parameters_of(optimizer)):
                    if parameter.grad is not None:
                        yield name, number, parameter.grad

    def waiting(self) -> bool:
        """Tell whether gradients are being accumulated, which rules out a safe point."""
        gradients = (gradient for _, _, gradient in self._gradients())
        return not self.stepped and any(not _is_idle(g) and _is_unapplied(g) for g in gradients)

    def state_dict(self) -> dict[str, Any]:
        """Return the gradients that a later step may add to; None for one spent or zero."""
        state: dict[str, Any] = {name: {} for name in self.optimizers}
        for name, number, gradient in self._gradients():
            if _is_unapplied(gradient):
                state[name][number] = gradient
            else:  # A dense zero in place of a sparse one would make the next sum dense.
                is_dense = gradient.layout == torch.strided
                state[name][number] = None if is_dense else torch.zeros_like(gradient)
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        idle = [gradient for _, _, gradient in self._gradients() if _is_idle(gradient)]
        for name, optimizer in self.optimizers.items():
            for number, parameter in enumerate(parameters_of(optimizer)):
                if number not in state.get(name, ()):
                    parameter.grad = None
                else:
                    _load_gradient(parameter, state[name][number])
        _mark_idle(idle)


def _mark_idle(gradients: Iterable[torch.Tensor]) -> None:
    """Note gradients from before the tracking, which only a captured graph may ever touch again."""
    for gradient in gradients:
        setattr(gradient, _IDLE, torch_private.version_of(gradient))


def _is_idle(gradient: torch.Tensor) -> bool:
    return bool(getattr(gradient, _IDLE, None) == torch_private.version_of(gradient))


def _load_gradient(parameter: torch.Tensor, saved: torch.Tensor | None) -> None:
    """Set a gradient, or zero it for None: in place, as a captured graph may write to it."""
    live = parameter.grad
    is_kept = live is not None and live.layout == torch.strided and not live.requires_grad
    if saved is None:
        zeros = live.zero_() if live is not None and is_kept else torch.zeros_like(parameter)
        # Replaying a graph calls no hook, and raises no version either.
        setattr(zeros, _APPLIED, torch_private.version_of(zeros))
        parameter.grad = zeros
    elif not (live is not None and is_kept and write_into(live, saved)):
        parameter.grad = saved.to(parameter.device)


def _is_unapplied(gradient: torch.Tensor) -> bool:
    if getattr(gradient, _APPLIED, None) == torch_private.version_of(gradient):
        return False
    # Every rank must judge a sharded one alike, whatever its own rows hold.
    return is_sharded(gradient) or bool(_values(gradient).any())
