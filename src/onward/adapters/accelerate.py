"""Takes part in a script's own loop that is written with Hugging Face's Accelerate."""

import contextlib
import itertools
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from accelerate.data_loader import DataLoaderDispatcher
from torch.nn.parallel import DistributedDataParallel

from onward.adapters.buckets import Buckets
from onward.adapters.fit import is_scalar
from onward.adapters.patches import Patches
from onward.adapters.reading import Reading, Reads
from onward.errors import UsageError
from onward.format import LOADER_READS, FitKey, Label, Part
from onward.introspect.unwinding import Caller, Cause
from onward.loop.core import Core, Scope
from onward.protocol.status import Phase
from onward.tensors.modules import unwrap
from onward.tensors.seeds import UnseededGenerators
from onward.worker.run import Run, core_of

# The patches of the accelerator that each run has now. Another one takes its place.
_ATTACHED: weakref.WeakKeyDictionary[Core, Patches] = weakref.WeakKeyDictionary()


def attach(run: Run, accelerator: Any) -> None:
    """Have all that this accelerator prepares belong to the run."""
    core, kind = core_of(run), accelerator.distributed_type.value
    if not (kind == "NO" or kind.startswith("MULTI_")) or accelerator.parallelism_config:
        what = "parallelism_config" if accelerator.parallelism_config else kind
        raise UsageError(
            f"Onward cannot save the sharded state of Accelerate's {what}. Take Onward out of the "
            "script, which `onward run` then restarts from its own checkpoints."
        )
    if accelerator.num_processes != run.world_size:
        raise UsageError(
            f"The Accelerator has {accelerator.num_processes} of the run's {run.world_size} "
            "processes. On a CPU, write Accelerator(cpu=True)."
        )
    if earlier := _ATTACHED.get(core):
        earlier.close()
    _ATTACHED[core] = core.resources.enter_context(Patches())
    AcceleratedLoop(run, accelerator, _ATTACHED[core]).take_part()


class AcceleratedLoop:
    """Tracks what an accelerator has prepared, and makes each turn of its training loaders a step.

    The script has the loop, with `run.epochs`. The loaders stay Accelerate's own, so that their
    order and their `end_of_dataloader` do. A resumed pass is replayed up to the saved batch, as
    `reading.py` says. The core takes no snapshot while gradients wait, which keeps `accumulate`
    exact. The script's generators are saved and never seeded, as under plain `python`.
    """

    def __init__(self, run: Run, accelerator: Any, patches: Patches) -> None:
        self._run, self._accelerator, self._patches = run, accelerator, patches
        self._core = core = core_of(run)
        self._generators = UnseededGenerators(core.attempt.device)
        self._reading = Reading(core, patches, lambda: self._ahead)
        self._loaders: dict[str, Any] = {}
        self._lasting = 0  # loaders that were prepared outside any loop
        self._in_scope = (core.scope_number, 0)  # the others: in which scope, and how many
        self._used: dict[str, int] = {}  # by loader: the batches that its open pass has given
        # The passes that were open in the restored state, until they are replayed: by loader, the
        # same number, and what `Reading` has saved.
        self._waiting: dict[str, tuple[int, Any]] = {}
        self._ahead = 0  # batches that the pass which is being replayed had fetched and not given
        self._buckets: dict[Any, Buckets] = {}  # by model
        self._top: list[Any] | None = None  # the generators at the top of the epoch
        self._has_warned = False

    def take_part(self) -> None:
        """Wrap the accelerator's methods, for the rest of the run."""
        accelerator, core, patches = self._accelerator, self._core, self._patches
        core.own_seed.undo_seed_at_start()
        core.attempt.generators = self._generators
        core.state.add_part(Part.ACCELERATE, self, per_rank=True)
        for loader in accelerator._dataloaders:
            self._watch(loader)
        patches.before(core, "begin_loop", self._track)
        patches.after(core, "begin_epoch", self._note_top)
        patches.after(accelerator, "prepare_data_loader", self._watch)
        patches.after(accelerator, "prepare_model", self._note_wrapper)
        patches.around(accelerator, "backward", self._backward)
        patches.around(accelerator, "log", self._log)
        patches.within(accelerator, "end_training", self._keeping_process_group)

    def _track(self) -> None:
        """Track what has been prepared by the time of a loop, without Accelerate's wrappers."""
        accelerator, core = self._accelerator, self._core
        core.abandon_loop()
        prepared = {
            "model": accelerator._models,
            "optimizer": [each.optimizer for each in accelerator._optimizers],
            "scheduler": [each.scheduler for each in accelerator._schedulers],
            "scaler": [accelerator.scaler] if accelerator.scaler else [],
            "registered": accelerator._custom_objects,
        }
        objects = core.tracked.objects
        for stem, values in prepared.items():
            for number, value in enumerate(values):
                if not any(unwrap(value) is unwrap(each) for each in objects.values()):
                    name = _numbered(stem, number)
                    is_taken = name in objects and not core.tracked.frozen
                    self._run.track(**{f"accelerator.{name}" if is_taken else name: value})
        own = [accelerator, accelerator.state, accelerator.gradient_state, *accelerator._optimizers]
        core.state.script.ignored[Part.ACCELERATE] = own

    def _note_wrapper(self, prepared: Any) -> None:
        """Follow a model's DDP wrapper, which the accelerator does not keep."""
        kept = set(map(unwrap, self._accelerator._models))  # `free_memory` lets go of the others.
        self._buckets = {model: each for model, each in self._buckets.items() if model in kept}
        wrappers = (each for each in prepared.modules() if type(each) is DistributedDataParallel)
        if wrapper := next(wrappers, None):
            self._buckets.setdefault(unwrap(wrapper), Buckets(wrapper, self._run.world_size))

    def _note_top(self, _: object) -> None:
        self._top = self._generators.get_state()

    def _backward(self, method: Callable[..., Any], loss: Any, **keywords: Any) -> None:
        if self._core.step_owner is not None and is_scalar(loss):
            self._core.log({f"{Label.TRAINING_LOADER}/loss": loss.detach()})
        method(loss, **keywords)
        for buckets in self._buckets.values() if self._accelerator.sync_gradients else ():
            buckets.settle()

    def _log(self, method: Callable[..., Any], values: Any, *rest: Any, **named: Any) -> None:
        self._core.log({name: v for name, v in values.items() if name != "step" and is_scalar(v)})
        method(values, *rest, **named)

    @contextlib.contextmanager
    def _keeping_process_group(self) -> Iterator[None]:
        """Keep the group for the run's last save, which comes at the script's end."""
        with Patches() as patches:
            patches.set(self._accelerator.state, "destroy_process_group", lambda: None)
            yield

    # The loaders

    def _watch(self, loader: Any) -> None:
        """Take part in a prepared loader. One that is made in every epoch has the same name."""
        core = self._core
        if any(loader is each for each in self._loaders.values()):
            return
        if core.scope == Scope.OUTSIDE:
            number, self._lasting = self._lasting, self._lasting + 1
        else:
            scope, count = self._in_scope
            count = count if scope == core.scope_number else 0
            number, self._in_scope = self._lasting + count, (core.scope_number, count + 1)
        name, kind = _numbered(Label.TRAINING_LOADER, number), type(loader)
        self._loaders[name] = loader
        self._reading.watch(name, loader.base_dataloader)
        core.state.script.ignored[f"{name} (prepared)"] = [loader]

        def turns(own: Any) -> Iterator[Any]:
            batches: Iterator[Any] = kind.__iter__(own)
            return self._turns(name, batches) if own is loader else batches

        # Python looks `__iter__` up in the class, and the loader's own `__class__` is a property.
        set_class = vars(object)["__class__"].__set__
        members = {"__iter__": turns, "__module__": kind.__module__}
        set_class(loader, type(kind.__name__, (kind,), members))
        self._patches.callback(set_class, loader, kind)

    def _turns(self, name: str, batches: Iterator[Any]) -> Iterator[Any]:
        """Yield a pass: as steps, as a validation, or beside the steps of another."""
        core, models = self._core, self._accelerator._models
        # Many a script trains a model that it has loaded in eval mode. Its first loader tells.
        may_train = name == Label.TRAINING_LOADER or any(model.training for model in models)
        if not (may_train and torch.is_grad_enabled()):
            return self._validate(batches)
        if core.scope == Scope.EPOCH and core.step_owner is None:
            return self._drive(name, batches, is_resuming=core.attempt.is_resuming)
        return self._follow(name, batches)

    def _drive(self, name: str, batches: Iterator[Any], is_resuming: bool) -> Iterator[Any]:
        """Yield a pass that was asked for between two steps of an epoch."""
        core, caller = self._core, Caller()
        # A `for` statement begins anew. A `next` goes on in the pass of an earlier epoch.
        if caller.is_for_statement and not is_resuming:
            self._waiting.pop(name, None)
        if core.step_owner is not None:  # It comes second in a `zip`.
            yield from self._follow(name, batches)
            return
        used = self._replay(name, batches) if core.resumes_in(name) or not is_resuming else 0
        if not (label := core.begin_pass(name)):
            return
        self._waiting.pop(name, None)
        self._used[name], scope, owner = used, core.scope_number, object()
        with contextlib.suppress(TypeError):  # A stream has no length.
            core.expect(len(self._loaders[name]) - used, len(self._loaders[name]))
        try:
            while found := self._fetch(name, batches, label):
                if core.begin_step(owner):
                    yield found.pop()
                    if core.step_owner is owner:
                        core.end_step()
                if scope != core.scope_number:
                    scope, label = core.scope_number, self._carry_over(name, caller)
        except GeneratorExit:
            if core.step_owner is owner:
                is_known = caller.is_for_statement
                core.leave_pass(is_known and caller.cause_of_closing() == Cause.EXCEPTION)
            raise
        except BaseException as error:
            core.pass_failed(error)
            raise
        finally:
            if core.step_owner is owner:
                core.end_step()
            if core.position.cut != label:  # That one goes on if the bound is raised.
                self._used.pop(name, None)
            if scope == core.scope_number:
                core.end_pass(label)

    def _fetch(self, name: str, batches: Iterator[Any], label: str) -> list[Any]:
        """Pass the safe point, and return the next step's batch in a list, or an empty one."""
        core, status, used = self._core, self._core.attempt.status, self._used.get(name, 0)
        is_last = bool(used and self._loaders[name].end_of_dataloader)
        is_cut = bool(not is_last and core.probe and core.probe.ends_pass(used, drives=True))
        if not core.request_step(label, is_last or is_cut) or is_cut:
            return []
        status.phase, status.waiting = Phase.STEP, True
        found = list(itertools.islice(batches, 1))
        status.waiting, self._used[name] = False, used + len(found)
        return found

    def _carry_over(self, name: str, caller: Caller) -> str:
        """Begin this epoch's part of a pass that the script has kept, and return its label."""
        if caller.is_for_statement and not self._has_warned:
            self._has_warned = True
            self._core.attempt.say(
                "a resume at the top of an epoch will not be exact: a `for` statement goes on in "
                "the pass of an earlier epoch. Take its batches with `next`."
            )
        return self._core.begin_pass(name) or ""

    def _follow(self, name: str, batches: Iterator[Any]) -> Iterator[Any]:
        used = 0 if self._core.attempt.is_resuming else self._replay(name, batches)
        try:
            for self._used[name], batch in enumerate(batches, used + 1):
                self._core.show()
                yield batch
        finally:
            self._used.pop(name, None)

    def _validate(self, batches: Iterator[Any]) -> Iterator[Any]:
        core = self._core
        core.refuse_to_validate()
        with core.attempt.status.during(Phase.VALIDATION):
            for number, batch in enumerate(batches):
                if core.probe and core.probe.ends_validation(number):
                    return
                core.validated_batch(on_all_ranks=False)
                yield batch

    def _replay(self, name: str, batches: Iterator[Any]) -> int:
        """Take the batches that were used before a resume from a new pass, and count them."""
        used, saved = self._waiting.pop(name, (0, None))
        if used:
            reads = Reads(**LOADER_READS.load(saved))
            # A dispatcher joins batches and so cannot take placeholders: all count as unused.
            is_dispatched = isinstance(self._loaders[name], DataLoaderDispatcher)
            self._ahead = sys.maxsize if is_dispatched else reads.fetched - used
            self._reading.expect({name: saved})
            self._reading.reads[name].passes = reads.passes - 1
            with self._generators.preserved():
                for _ in itertools.islice(batches, used):
                    self._core.attempt.status.alive(Phase.STARTUP)
            self._reading.arrive()
        return used

    # The state

    def state_dict(self) -> dict[str, Any]:
        accelerator, waiting = self._accelerator, self._waiting.items()
        return {
            FitKey.GENERATORS: self._generators.get_state(),
            FitKey.TOP_OF_EPOCH: self._top if self._core.position.within else None,
            FitKey.LOADERS: self._reading.state_dict() | {n: reads for n, (_, reads) in waiting},
            FitKey.BATCHES: {name: used for name, (used, _) in waiting} | self._used,
            FitKey.GRADIENT_ORDER: [each.order for each in self._buckets.values()],
            FitKey.TRAINER: {
                "step": accelerator.step,
                "sync_gradients": accelerator.sync_gradients,
                "iteration": {name: loader.iteration for name, loader in self._loaders.items()},
            },
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        accelerator, own, loaders = self._accelerator, state[FitKey.TRAINER], state[FitKey.LOADERS]
        accelerator.step, accelerator.sync_gradients = own["step"], own["sync_gradients"]
        for name in own["iteration"].keys() & self._loaders.keys():
            self._loaders[name].iteration = own["iteration"][name]
        orders = state[FitKey.GRADIENT_ORDER]
        for buckets, order in zip(self._buckets.values(), orders, strict=False):
            buckets.act_out(order)
        self._reading.expect(loaders)
        self._reading.set_pass_counts({n: r.passes for n, r in self._reading.saved.items()})
        self._reading.arrive()
        self._waiting = {n: (used, loaders[n]) for n, used in state[FitKey.BATCHES].items()}
        top = state[FitKey.TOP_OF_EPOCH] if self._core.scope == Scope.OUTSIDE else None
        self._generators.set_state(top or state[FitKey.GENERATORS])


def _numbered(stem: str, number: int) -> str:
    return f"{stem}{number + 1}" if number else stem
