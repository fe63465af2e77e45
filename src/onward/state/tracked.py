"""The objects that a script asked Onward to save and restore."""

import collections
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim.lr_scheduler import LRScheduler

from onward.errors import CheckpointError, UsageError
from onward.format import Extras, Hidden, NodeKey, TensorPrefix, Tree
from onward.state.constructors import encode_constructors
from onward.state.decode import Decoder
from onward.state.encode import Encoder, Node
from onward.state.file import StoredStateFile
from onward.state.modules import Form, find_resized, forms_of, resize, restore_module, tensors_of
from onward.state.objects import (
    Proxy,
    StateReader,
    can_track,
    class_name,
    has_state_dict,
    is_environment,
    is_tensorflows,
    load_into,
    misfit,
    settings_of,
    state_of,
)
from onward.state.optimizer_state import (
    is_zero,
    read_first_share,
    read_other_shares,
    share_of,
    state_tensors,
)
from onward.state.optimizers import (
    Change,
    Names,
    add_groups,
    added_groups,
    declared_values,
    merge_declared,
    merge_frozen,
    recompute_rates,
)
from onward.tensors.distributed.sharding import is_sharded, local_part
from onward.tensors.gradients import HandWrittenSteps, inner_optimizers, parameters_of
from onward.tensors.modules import (
    hidden_state,
    is_lazy,
    load_hidden_state,
    plain_key,
    unwrap,
    with_plain_keys,
)
from onward.tensors.seeds import GENERATORS
from onward.tensors.writing import storage_address, stored_values


class Tracked:
    """Holds the objects of `run.track` by name, and encodes and restores them together.

    It has two states. While it is open, `add` takes objects. `freeze` closes it when a loop begins,
    and notes what the script has declared for the new ones: rates, frozen weights and other
    settings. A restore compares those with the saved ones, to tell what the user has changed from
    what training has. `reopen` opens it when the loop has ended, and from then on `add` may put a
    new object under an old name, as each fold of a cross-validation does.

    A restore loads into the script's own objects, so that its variables stay valid.
    """

    def __init__(self) -> None:
        self.objects: dict[str, Any] = {}
        self.prepared: list[nn.Module] = []
        self.hand_written = HandWrittenSteps()
        # Objects, by `id`, that are no part of the state of a plain object that refers to them.
        self.elsewhere: set[int] = set()
        # By optimizer and number: the gradients that there were when the loop began.
        self._first_gradients: Mapping[tuple[str, int], torch.Tensor] = {}
        self.is_open = True
        self.frozen = False  # whether any loop has begun
        self.generators: list[Any] = []
        # False if the objects were loaded from a checkpoint the first time, and are not now.
        self.declares_as_before = True
        # Plain objects' attributes that the script now sets otherwise, and that a restore undid.
        self.overruled: list[Change] = []
        self._new: set[str] = set()  # the names that `add` has taken since the last `freeze`
        self._nested: dict[str, Any] = {}
        self._settings: dict[str, dict[str, Any]] = {}
        self._forms: dict[str, dict[str, Form]] = {}  # the declared shapes and types of tensors
        self._declared: dict[str, Any] = {}
        self._unchecked: list[str] = []  # weights that are infinite by design, such as masks

    def add(self, name: str, value: object, may_replace: bool = False) -> None:
        """Track an object under a name, or raise if it cannot be restored.

        Before the first loop, a name that is taken is a mistake, unless `may_replace` is set.
        """
        if not self.is_open:
            raise UsageError(
                f"run.track({name}=...) came after the loop had begun, too late for a resume. "
                "Build and track it before the first run.epochs or run.steps."
            )
        if is_tensorflows(value):
            raise UsageError(
                f"run.track({name}=...) was given TensorFlow's {type(value).__name__}, but this "
                'is a torch run. Write onward.start(framework="tf").'
            )
        if not can_track(value):
            raise UsageError(
                f"run.track({name}=...) was given a {type(value).__name__}, which cannot be "
                f"restored in place. Keep it in run.state[{name!r}] instead."
            )
        if is_zero(value) and not hasattr(value, "optim"):
            raise UsageError(
                f"run.track({name}=...) was given a ZeroRedundancyOptimizer that steps within the "
                "backward pass, which cannot be resumed. Leave out overlap_with_ddp."
            )
        if name in self.objects:
            if _original(self.objects[name]) is _original(value):
                return
            if not (self.frozen or may_replace):
                raise UsageError(
                    f"Another object is tracked as {name!r} already. Choose a new name."
                )
            self._release(name)
        self.objects[name] = value
        self.elsewhere |= {id(value), id(_original(value))}
        if is_zero(value):
            self.elsewhere |= set(map(id, inner_optimizers(value).values()))
        self._new.add(name)
        self._register(name, value)
        if self.frozen:  # A snapshot may be taken before the next loop begins.
            self._declare(name)

    def _release(self, name: str) -> None:
        """Let go of the object under a name, which is about to be replaced, and of its parts."""
        old = self.objects[name]
        self.objects[name] = None  # The name keeps its place in the order.
        parts = {path: self._nested.pop(path) for path in _within(name, self._nested)}
        kept = {id(_original(v)) for v in (*self.objects.values(), *self._nested.values())}
        gone = {id(_original(v)) for v in (old, *parts.values())} - kept
        if not any(value is old for value in self.objects.values()):
            self.elsewhere.discard(id(old))
        self.elsewhere -= gone & {id(_original(old))}
        if is_zero(old):
            self.elsewhere -= set(map(id, inner_optimizers(old).values()))
        self.prepared[:] = [module for module in self.prepared if id(module) not in gone]
        self.generators[:] = [value for value in self.generators if id(value) not in gone]
        for path in _within(name, self.hand_written.optimizers):
            self.hand_written.unfollow(path)
        stale = _within(name, self._unchecked)
        self._unchecked = [key for key in self._unchecked if key not in stale]

    def _register(self, path: str, value: Any) -> None:
        if isinstance(value, GENERATORS):
            self.generators.append(value)
        # The optimizers within any other wrapper are followed under their own paths.
        is_whole = isinstance(value, torch.optim.Optimizer) or has_state_dict(value)
        if is_whole and hasattr(value, "param_groups"):
            self.hand_written.follow(path, value)

    def _reader(self, name: str) -> StateReader:
        return StateReader(self.elsewhere, None if name in self._new else self._nested)

    def _find_nested(self) -> None:
        """Note the objects within the tracked ones, and follow the optimizers among them."""
        found: dict[str, Any] = {}
        held: dict[str, Any] = {}  # optimizers that may be no part of their holder's state
        for name, value in self.objects.items():
            if not isinstance(value, nn.Module | Proxy):
                reader = self._reader(name)
                reader.read(value, name)
                found |= reader.inner
                if hasattr(type(value), "step") and not isinstance(value, LRScheduler):
                    held |= {f"{name}/{key}": o for key, o in inner_optimizers(value).items()}
        for path, value in (found | held).items():
            is_known = self._nested.get(path) is value or id(value) in self.elsewhere
            if not is_known and not self.hand_written.is_watching(value):
                self._register(path, value)
        self._nested = found

    def named_modules(self) -> dict[str, nn.Module]:
        """Return the tracked modules by name, without their wrappers."""
        return {n: unwrap(v) for n, v in self.objects.items() if isinstance(v, nn.Module)}

    def modules(self) -> list[nn.Module]:
        """List every module that Onward knows of, tracked or only prepared."""
        nested = [unwrap(v) for v in self._nested.values() if isinstance(v, nn.Module)]
        return list(dict.fromkeys([*self.named_modules().values(), *self.prepared, *nested]))

    def parameters(self) -> list[torch.Tensor]:
        """List every weight that Onward knows of, in the same order on all ranks."""
        found = [p for o in self.hand_written.optimizers.values() for p in parameters_of(o)]
        found += [parameter for module in self.modules() for parameter in module.parameters()]
        return list(dict.fromkeys(found))

    def freeze(self, is_new: bool) -> None:
        """Take no more objects, and note what the script declared before a restore undoes it."""
        self.is_open, self.frozen = False, True
        self._find_nested()
        self._first_gradients = weakref.WeakValueDictionary(
            {key: p.grad for key, p in self._optimized() if p.grad is not None}
        )
        for name in self.objects:
            if name in self._new:
                self._declare(name)
        if is_new and self._new:
            # What an earlier loop has trained is not infinite by design.
            old = self.objects.keys() - self._new
            found = list(self.nonfinite_weights())
            trained = {key for name in old for key in _within(name, found)}
            self._unchecked = self._unchecked + [key for key in found if key not in trained]
        self._new.clear()

    @property
    def too_late(self) -> list[str]:
        """The names that were tracked after the last loop, which no resume could fill."""
        return sorted(self._new) if self.frozen else []

    def reopen(self) -> None:
        """Take objects again, now that a loop has ended."""
        self.is_open = True

    def _declare(self, name: str) -> None:
        value = self.objects[name]
        self._forms[name] = forms_of(self._resizable(name))
        is_proxy = isinstance(value, Proxy)
        self._declared[name] = value.declared() if is_proxy else declared_values(value)
        if isinstance(value, nn.Module):
            self._settings[name] = {Hidden.FROZEN: hidden_state(unwrap(value))[Hidden.FROZEN]}
        else:
            self._settings[name] = settings_of(value)

    def _resizable(self, name: str) -> dict[str, torch.Tensor]:
        """Return the tensors of one object that a restore must fill in place, by their keys."""
        value = self.objects[name]
        if isinstance(value, nn.Module):
            return tensors_of(unwrap(value))
        if isinstance(value, torch.Tensor):
            return {"": value}
        if name not in self.hand_written.optimizers:
            return {}
        return {str(number): p for owner, number, p in self._loose_parameters() if owner == name}

    def _weights(self) -> Iterator[tuple[str, torch.Tensor]]:
        for name, module in self.named_modules().items():
            for key, value in with_plain_keys(module.state_dict()).items():
                if isinstance(value, torch.Tensor) and not is_lazy(value):
                    yield f"{name}/{key}", stored_values(local_part(value))
        for name in self._bare_weights():
            yield name, self.objects[name].state_dict()
        for name, number, parameter in self._loose_parameters():
            yield _loose_name(name, number), stored_values(local_part(parameter).detach())

    def _loose_parameters(self) -> Iterator[tuple[str, int, torch.Tensor]]:
        """Yield what each optimizer trains outside the tracked modules, with its number there."""
        in_modules = {id(p) for m in self.named_modules().values() for p in m.parameters()}
        for name, optimizer in self.hand_written.optimizers.items():
            for number, parameter in enumerate(parameters_of(optimizer)):
                if id(parameter) not in in_modules and not is_lazy(parameter):
                    yield name, number, parameter

    def _optimized(self) -> Iterator[tuple[tuple[str, int], torch.Tensor]]:
        for name, optimizer in self.hand_written.optimizers.items():
            for number, parameter in enumerate(parameters_of(optimizer)):
                yield (name, number), parameter

    def _with_first_gradients(self) -> dict[tuple[str, int], torch.Tensor]:
        """Return the parameters whose gradient is still the tensor that it was before the loop."""
        first = self._first_gradients
        pairs = self._optimized() if first else ()
        return {key: p for key, p in pairs if p.grad is not None and p.grad is first.get(key)}

    def _bare_weights(self) -> list[str]:
        return [name for name, v in self.objects.items() if isinstance(v, Proxy) and v.is_weight]

    def nonfinite_weights(self) -> Iterator[str]:
        """Name the weights that hold a NaN or an infinity, unless they began so."""
        for name, weight in self._weights():
            checked = weight.is_floating_point() and weight.itemsize > 1
            if checked and name not in self._unchecked and not weight.isfinite().all():
                yield name

    def encode(self, encoder: Encoder) -> tuple[dict[str, Node], list[str]]:
        """Return the sections of a state file's tree, and the tensors that must be finite."""
        modules = self.named_modules()
        # Modules go first, so that a tensor which others share is named after its module.
        objects = {
            n: encoder.encode(with_plain_keys(m.state_dict()), n) for n, m in modules.items()
        }
        for name in self._bare_weights():
            objects[name] = encoder.encode(self.objects[name].state_dict(), name)
        weights = [name for name in encoder.tensors if name not in self._unchecked]
        for name in self.objects:
            if name not in objects:
                objects[name] = self._encode_object(name, encoder)
        for name, number, parameter in self._loose_parameters():
            stored = encoder.name_of(local_part(parameter))
            if stored and _loose_name(name, number) not in self._unchecked:
                weights.append(stored)
        extras = {
            Extras.CLASSES: {name: class_name(value) for name, value in self.objects.items()},
            Extras.DECLARED: self._declared,
            Extras.SETTINGS: self._settings,
            Extras.ADDED_GROUPS: self._added_groups(),
            Extras.HIDDEN: {name: hidden_state(module) for name, module in modules.items()},
            Extras.GRADIENTS: self.hand_written.state_dict(),
            Extras.SAME_GRADIENTS: list(self._with_first_gradients()),
            Extras.UNCHECKED: self._unchecked,
            Extras.RESIZED: {
                name: find_resized(self._resizable(name), forms)
                for name, forms in self._forms.items()
            },
        }
        sections = {Tree.OBJECTS: objects, Tree.EXTRAS: encoder.encode(extras, TensorPrefix.EXTRAS)}
        return {**sections, Tree.CONSTRUCTORS: encode_constructors(modules, encoder)}, weights

    def _encode_object(self, name: str, encoder: Encoder) -> Node:
        reader = self._reader(name)
        state = reader.read(self.objects[name], name)
        if reader.late and not self.is_open:
            path = reader.late[0]
            raise CheckpointError(
                f"{path} cannot be stored: it is a {type(reader.inner[path]).__name__} that was "
                "made after the loop had begun. Make it beforehand, or keep only its state_dict."
            )
        try:
            return encoder.encode(state, name)
        except CheckpointError as error:
            if not is_environment(self.objects[name]):
                raise
            raise CheckpointError(
                f"{str(error).partition('. ')[0]}, so the environment has state outside Python or "
                "in other processes. Give it state_dict and load_state_dict (for a vector, use "
                "SyncVectorEnv); or leave it untracked, reset it with a seed at the top of each "
                "epoch, and run with --resume-at epoch."
            ) from None

    def encode_loose_parameters(self, encoder: Encoder) -> list[Node]:
        """Refer to each stored parameter that is in no tracked module, by its optimizer's list.

        Call it when all else is encoded. The list finds the live parameter again, whatever
        container holds it, and wherever it has moved there.
        """
        return [
            [name, number, encoder.encode(parameter, name)]
            for name, number, parameter in self._loose_parameters()
            if not is_sharded(parameter) and encoder.name_of(parameter)
        ]

    def restore_loose_parameters(self, tree: Node, decoder: Decoder) -> None:
        """Fill the live parameters, and have the decoder put them into their containers."""
        live = {(name, number): p for name, number, p in self._loose_parameters()}
        for name, number, node in tree.get(Tree.LOOSE_PARAMETERS, ()):
            parameter = live.get((name, number))
            if parameter is not None and not decoder.decode_into(node, parameter):
                there, here = tuple(decoder.decode(node).shape), tuple(parameter.shape)
                if there != here:
                    problem = f"it has shape {there} there, {here} here"
                    raise misfit(_loose_name(name, number), problem)

    @property
    def has_shares(self) -> bool:
        """Whether each rank holds its own share of an optimizer's state, as under ZeRO."""
        return any(map(is_zero, self.objects.values()))

    def encode_shares(self, encoder: Encoder) -> dict[str, Node]:
        """Encode this rank's shares of such optimizers."""
        return {
            name: encoder.encode(share_of(value)["state"], f"{name}/state")
            for name, value in self.objects.items()
            if is_zero(value)
        }

    def read_shares(self, file: StoredStateFile, device: torch.device) -> dict[str, Any]:
        """Read what `restore` needs from the other ranks' files."""
        return {
            name: read_other_shares(file, name, value, device)
            for name, value in self.objects.items()
            if is_zero(value)
        }

    def _added_groups(self) -> dict[str, Names]:
        return {
            name: added_groups(
                value, len(self._declared[name]["param_groups"]), self.named_modules()
            )
            for name, value in self.objects.items()
            if isinstance(value, torch.optim.Optimizer) and self._declared.get(name)
        }

    def restore(
        self, tree: Node, decoder: Decoder, is_final: bool, shares: Mapping[str, Any] | None = None
    ) -> list[Change]:
        """Load every object in place, and return the settings that the script has changed.

        With `is_final`, the script will run nothing more before it goes on from this state.
        `shares` is what `read_shares` gave.
        """
        nodes = tree[Tree.OBJECTS]
        if nodes.keys() != self.objects.keys():
            raise CheckpointError(
                f"The checkpoint holds {', '.join(sorted(nodes)) or 'nothing'}, but the script "
                f"tracks {', '.join(sorted(self.objects)) or 'nothing'}. "
                "Track the same names as before, or begin a new run."
            )
        modules = self.named_modules()
        # The other extras may share tensors with the modules, and so are decoded after those.
        early = dict(decoder.follow(tree[Tree.EXTRAS])[NodeKey.VALUE])
        same = set(decoder.decode(early.get(Extras.SAME_GRADIENTS)) or ())
        for key, parameter in self._with_first_gradients().items():
            if key not in same:  # Training has replaced it, and the script may still want the old.
                parameter.grad = None
        for name, saved in (decoder.decode(early.get(Extras.RESIZED)) or {}).items():
            resize(self._resizable(name), self._forms.get(name, {}), saved)
        for name, module in modules.items():
            restore_module(module, decoder.follow(nodes[name]), name, decoder)
        self.restore_loose_parameters(tree, decoder)
        decoder.offer(self._to_overwrite(tree, decoder))
        extras = decoder.decode(tree[Tree.EXTRAS])
        changes: list[Change] = []
        for name, value in self.objects.items():
            if name in modules:
                hidden = extras[Extras.HIDDEN][name]
                frozen = (
                    extras[Extras.SETTINGS][name][Hidden.FROZEN],
                    self._settings[name][Hidden.FROZEN],
                )
                hidden[Hidden.FROZEN] = merge_frozen(hidden[Hidden.FROZEN], *frozen, name, changes)
                load_hidden_state(modules[name], hidden)
                continue
            is_share = is_zero(value) and extras[Extras.CLASSES][name] == class_name(value)
            node = nodes[name]
            state = read_first_share(decoder, node, value) if is_share else decoder.decode(node)
            if (new := self._declared[name]) is not None:
                if (saved_class := extras[Extras.CLASSES][name]) != class_name(value):
                    raise misfit(name, f"it is {saved_class} there, {class_name(value)} here")
                old = extras[Extras.DECLARED][name] if self.declares_as_before else new
                state = merge_declared(state, old, new, name, changes)
            if shares and name in shares:
                state["state"] |= shares[name]
            if is_final and name in extras[Extras.ADDED_GROUPS] and "param_groups" in state:
                add_groups(
                    value, len(state["param_groups"]), extras[Extras.ADDED_GROUPS][name], modules
                )
            load_into(value, state, name, self.elsewhere)
        if changes:
            self._follow_changed_schedules({key.partition("/")[0] for key, _, _ in changes})
        self.overruled = [
            (f"{name}/{key}", old, self._settings[name][key])
            for name, settings in extras[Extras.SETTINGS].items()
            for key, old in settings.items()
            if name not in modules and self._settings[name].get(key, old) != old
        ]
        self.hand_written.load_state_dict(extras[Extras.GRADIENTS])
        self._unchecked = list(map(plain_key, extras[Extras.UNCHECKED]))
        return changes

    def _to_overwrite(self, tree: Node, decoder: Decoder) -> Iterator[tuple[Node, torch.Tensor]]:
        """Pair those live tensors with their nodes that loading is going to fill in place anyway.

        They are the optimizers' state, the gradients, and the weights of modules within objects.
        """
        optimizers = self.hand_written.optimizers
        modules = {path: v for path, v in self._nested.items() if isinstance(v, nn.Module)}
        addresses = {storage_address(t) for o in optimizers.values() for t in state_tensors(o)}
        if addresses:  # State that shares its memory with a weight is replaced instead.
            addresses -= {storage_address(p) for p in self.parameters() if not is_lazy(p)}
        for module in modules.values():
            addresses |= {storage_address(t) for t in tensors_of(module).values() if not is_lazy(t)}
        for name, value in self.objects.items() if addresses else ():
            if not _within(name, [*optimizers, *modules]):
                continue
            try:
                live = state_of(value, self.elsewhere)
            except Exception:  # It is half restored: it may have state for weights that are gone.
                continue
            pairs = decoder.pairs(tree[Tree.OBJECTS][name], live)
            yield from (pair for pair in pairs if storage_address(pair[1]) in addresses)
        gradients = {
            name: {number: p.grad for number, p in enumerate(parameters_of(optimizer))}
            for name, optimizer in optimizers.items()
        }
        yield from decoder.pairs(tree[Tree.EXTRAS], {Extras.GRADIENTS: gradients})

    def _follow_changed_schedules(self, changed: set[str]) -> None:
        schedulers = [value for value in self.objects.values() if isinstance(value, LRScheduler)]
        schedulers = [scheduler for scheduler in schedulers if hasattr(scheduler, "optimizer")]
        drivers = collections.Counter(id(scheduler.optimizer) for scheduler in schedulers)
        touched = {id(self.objects.get(name)) for name in changed}
        for scheduler in schedulers:
            # Two schedulers on one optimizer each know only their own factor.
            is_alone = drivers[id(scheduler.optimizer)] == 1
            if is_alone and touched & {id(scheduler), id(scheduler.optimizer)}:
                recompute_rates(scheduler)


def _loose_name(optimizer: str, number: int) -> str:
    return f"parameter {number} of {optimizer}"


def _original(value: object) -> object:
    """Return the script's own object behind a proxy or a module's wrapper."""
    return value.original if isinstance(value, Proxy) else unwrap(value)


def _within(name: str, paths: Iterable[str]) -> list[str]:
    """List the paths that lead to the object of this name, or into it."""
    return [path for path in paths if path == name or path.startswith(f"{name}/")]
