"""`Run`: the interface that a training script uses."""

import importlib
import types
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar, cast

import torch
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from onward.config.tree import Config
from onward.data.spec import LoaderSpec, make_spec
from onward.errors import UsageError
from onward.format import Label
from onward.loop import iterators
from onward.loop.core import Core, Scope
from onward.loop.loader import Loader, Loaders, state_of
from onward.loop.script_state import CONFIG
from onward.state.objects import members_of
from onward.step.evaluate import Evaluator
from onward.step.lanes import HandLanes, LaneRunner
from onward.step.result import Result, as_logged
from onward.step.split import Splitter
from onward.step.strategies import choose_strategy
from onward.step.update import Clip, Request, Updater
from onward.store.checkpoints import check_name
from onward.tensors.gradients import Precision
from onward.tensors.modules import unwrap

T = TypeVar("T")
Module = TypeVar("Module", bound=torch.nn.Module)


class Run:
    """One training run, as its script sees it. `onward.start` makes it.

    It checks the script's arguments and passes them on: loops to the core, loaders to
    `loop/loader.py`, and what happens within a step to the package `step`.
    """

    def __init__(self, core: Core, config: Config) -> None:
        attempt = core.attempt
        self.config = config
        self.device: torch.device = attempt.device
        self.rank: int = attempt.group.rank
        self.world_size: int = attempt.group.size

        self._core = core
        self._loaders = Loaders(core, self._batch_converter())
        self._strategy = choose_strategy(core)
        self._precision = Precision(attempt.settings.precision, attempt.device)
        self._lanes, splitter = LaneRunner(core, self._strategy), Splitter(core)
        self._updater = Updater(core, self._lanes, splitter, self._precision)
        self._evaluator = Evaluator(core, self._strategy, splitter, self._precision)
        self._loader_names: set[str] = set()  # of those that the script has made
        core.tracked.elsewhere.add(id(self))
        core.state.script.roots[CONFIG] = config

    @property
    def dir(self) -> Path:
        """The run's folder, under its present name."""
        attempt = self._core.attempt
        attempt.status.knows_dir = True
        return attempt.folder.path

    @property
    def step(self) -> int:
        """How many steps are finished."""
        recalled = self._core.state.script.recalled_step
        return self._core.position.step if recalled is None else recalled

    @property
    def epoch(self) -> int:
        """How many epochs are finished."""
        return self._core.position.epoch

    @property
    def state(self) -> dict[Any, Any]:
        """The script's own values. They are saved and rolled back with the weights."""
        return self._core.state.values

    def prepare(self, module: Module, *, compile: bool = False, **wrapper_options: Any) -> Module:
        """Put a module on the run's device, in its precision, and under DDP or FSDP2 if need be.

        `wrapper_options` go to `DistributedDataParallel` or `fully_shard`.
        """
        if not isinstance(module, torch.nn.Module):
            raise UsageError(f"run.prepare takes a torch module, not a {type(module).__name__}.")
        core, inner = self._core, unwrap(module)
        core.attempt.set_up.before_device()
        core.attempt.set_up.progress()
        if inner not in core.tracked.prepared:
            if core.scope == Scope.OUTSIDE and not core.interrupted:
                core.state.script.release()
            core.starting_weights.offer(inner, None)
            self._precision.apply_to(inner)
            core.tracked.prepared.append(inner)
        if compile:
            inner.compile()
        wrapped = self._strategy.wrap(module, wrapper_options)
        core.state.forget_buffers()
        return cast(Module, wrapped)

    def track(self, **objects: object) -> None:
        """Save these objects with every snapshot, and restore them in place."""
        self._core.attempt.set_up.progress()
        for given in objects.items():
            for name, value in members_of(*given).items():
                self._core.tracked.add(name, value)
                if isinstance(value, torch.nn.Module):
                    self._core.starting_weights.offer(value, name)
                self._core.unseen_training.note_weights(value)
        self._core.state.forget_buffers()

    def attach(self, trainer: T) -> T:
        """Take part in another library's training loop, and return the object.

        It is a Transformers or Lightning trainer, an `Accelerator` or a Keras model.
        """
        importlib.import_module("onward.adapters.libraries").attach(self, trainer)
        return trainer

    def loader(
        self,
        source: Any,
        batch_size: int | None = None,
        *,
        shuffle: bool = False,
        training: bool = True,
        name: str | None = None,
        cost: Callable[[Any], float] | None = None,
        **dataloader_options: Any,
    ) -> Loader:
        """Make a loader that resumes in mid-pass, from a data set or a `DataLoader`."""
        self._core.attempt.set_up.progress()
        spec = make_spec(source, batch_size, shuffle, cost, dataloader_options)
        state = self._loaders.add(name, training, self._spec(spec))
        if training:
            self._core.own_seed.add_loader(state.name, source, dataloader_options)
        is_loader = isinstance(source, DataLoader)
        loader = Loader(state, source if is_loader else types.SimpleNamespace(**dataloader_options))
        self._core.tracked.elsewhere.add(id(loader))
        self._loader_names.add(loader.name)
        return loader

    def _spec(self, spec: LoaderSpec) -> LoaderSpec:
        """Let another framework's run change how samples are collated."""
        return spec

    def _batch_converter(self) -> Callable[[Any], Any] | None:
        """Let another framework's run turn each batch into its own kind of values."""
        return None

    def epochs(self, n: int | None = None, *, steps: int | None = None) -> Iterator[int]:
        """Yield epochs 0 to n-1, from where the run stands, or until so many steps are done."""
        return iterators.epochs(self._core, _bound("n", n), _bound("steps", steps))

    def steps(self, n: int) -> Iterator[int]:
        """Yield steps 0 to n-1, from where the run stands, for a loop with no loader."""
        if (count := _bound("n", n)) is None:
            raise UsageError("run.steps needs the number of steps.")
        return iterators.steps(self._core, count)

    def update(
        self,
        optimizer: Optimizer | list[Optimizer] | tuple[Optimizer, ...],
        loss_fn: Callable[..., Any],
        batch: Any = None,
        *,
        count: Callable[[Any], Any] | None = None,
        clip: Clip = None,
        split: bool = True,
    ) -> Result:
        """Clear the gradients, compute them within memory, check, clip and step.

        `loss_fn(batch)` returns a mean loss, `(loss, metrics)` or `(loss, metrics, outputs)`, and
        may be called more than once. `count(batch)` is how many terms that mean is over.
        """
        if not callable(loss_fn):
            raise UsageError(
                f"run.update was given a {type(loss_fn).__name__} as loss_fn; expected a function "
                "from a batch to its loss, which Onward may have to call again on smaller pieces."
            )
        if not (clip is None or callable(clip) or clip >= 0):
            raise UsageError(f"clip is {clip!r}; expected a norm from 0 up, or a function.")
        if self._core.loop is None:  # A warm-up's lanes would undo what the script has seeded.
            self._core.own_seed.look()
        members = optimizer if isinstance(optimizer, (list, tuple)) else (optimizer,)
        issued = None if batch is None else self._loaders.find(batch)
        return self._updater.update(Request(members, loss_fn, batch, issued, count, clip, split))

    def evaluate(
        self,
        fn: Callable[[Any], Any],
        loader: Any,
        *,
        count: Callable[[Any], Any] | None = None,
        limit: int | None = None,
        name: str | None = None,
    ) -> Result:
        """Average `fn` over each sample once, or over the first `limit` batches."""
        self._core.starting_weights.require()
        if not isinstance(loader, Loader):
            # It must not log as a loader that the script has made, whose metric may be --best's.
            name = name or ("eval" if "val" in self._loader_names else "val")
            spec = self._spec(make_spec(loader, None, False, None, {}))
            loader = Loader(
                self._loaders.add(Label.EVALUATED_LOADER.format(name=name), False, spec), loader
            )
        result = self._evaluator.evaluate(fn, state_of(loader), count, _bound("limit", limit))
        # A training loader's own name is taken by its updates.
        prefix = name or (f"{loader.name}_eval" if loader.training else loader.name)
        self._core.log(as_logged(prefix, result))
        return result

    def lanes(self, batch: Any) -> HandLanes:
        """Yield this process's lanes of a batch, each seeded, for a hand-written backward."""
        return self._lanes.by_hand(batch, self._loaders.find(batch))

    def log(self, /, **values: object) -> None:
        """Record metrics at the current step."""
        self._core.log(values)

    def save(self, name: str | None = None) -> None:
        """Ask for a checkpoint at the next safe point. With a name, capture the state at once."""
        if name is not None:
            check_name(name)
            self._core.snapshots.save_named(name)
        else:
            self._core.snapshots.request_save()


def core_of(run: Run) -> Core:
    """Return a run's core, for a trainer or an adapter. It is no part of the script's interface."""
    return run._core


def _bound(name: str, value: Any) -> int | None:
    if value is None:
        return None
    is_whole = hasattr(value, "__index__") or (isinstance(value, float) and value.is_integer())
    if not is_whole or value < 0:
        raise UsageError(f"{name} is {value!r}; expected a whole number from 0 up.")
    return int(value)
