"""`Run`: the interface that a training script uses."""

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
from onward.loop.loader import Loader
from onward.state.objects import members_of
from onward.step.lanes import HandLanes
from onward.step.result import Result, as_logged
from onward.step.update import Clip, Request
from onward.store.checkpoints import check_name
from onward.tensors.modules import unwrap
from onward.worker.engine import Engine

Module = TypeVar("Module", bound=torch.nn.Module)


class Run:
    """One training run, as its script sees it. `onward.start` makes it."""

    def __init__(self, engine: Engine, config: Config) -> None:
        self._engine = engine
        self._warned_of_no_loop = False
        self._names: set[str] = set()  # of the script's loaders
        engine.tracked.elsewhere.add(id(self))
        self.config = config
        self.dir: Path = engine.attempt.dir
        self.device: torch.device = engine.attempt.device
        self.rank: int = engine.attempt.group.rank
        self.world_size: int = engine.attempt.group.size

    @property
    def step(self) -> int:
        """How many steps are finished."""
        return self._engine.attempt.position.step

    @property
    def epoch(self) -> int:
        """How many epochs are finished."""
        return self._engine.attempt.position.epoch

    @property
    def state(self) -> dict[Any, Any]:
        """The script's own values. They are saved and rolled back with the weights."""
        return self._engine.state.values

    def prepare(self, module: Module, *, compile: bool = False, **wrapper_options: Any) -> Module:
        """Put a module on the run's device, in its precision, and under DDP or FSDP2 if need be.

        `wrapper_options` go to `DistributedDataParallel` or `fully_shard`.
        """
        if not isinstance(module, torch.nn.Module):
            raise UsageError(f"run.prepare takes a torch module, not a {type(module).__name__}.")
        engine, inner = self._engine, unwrap(module)
        if inner not in engine.tracked.prepared:
            engine.starting_weights.offer(inner, None)
            engine.precision.apply_to(inner)
            engine.tracked.prepared.append(inner)
        if compile:
            inner.compile()
        wrapped = engine.strategy.wrap(module, wrapper_options)
        engine.lanes.find_buffers()
        return cast(Module, wrapped)

    def track(self, **objects: object) -> None:
        """Save these objects with every snapshot, and restore them in place."""
        for given in objects.items():
            for name, value in members_of(*given).items():
                self._engine.tracked.add(name, value)
                if isinstance(value, torch.nn.Module):
                    self._engine.starting_weights.offer(value, name)
        self._engine.lanes.find_buffers()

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
        """A loader that resumes in the middle of a pass, from a data set or a `DataLoader`."""
        spec = make_spec(source, batch_size, shuffle, cost, dataloader_options)
        feed = self._engine.feeds.add(name, training, self._spec(spec))
        is_loader = isinstance(source, DataLoader)
        loader = Loader(feed, source if is_loader else types.SimpleNamespace(**dataloader_options))
        self._engine.tracked.elsewhere.add(id(loader))
        self._names.add(loader.name)
        return loader

    def _spec(self, spec: LoaderSpec) -> LoaderSpec:
        """TensorFlow's run changes how samples are collated."""
        return spec

    def epochs(self, n: int | None = None, *, steps: int | None = None) -> Iterator[int]:
        """Epochs 0 to n-1, from where the run stands, or until so many steps are done."""
        return self._engine.loops.epochs(_bound("n", n), _bound("steps", steps))

    def steps(self, n: int) -> Iterator[int]:
        """Steps 0 to n-1, from where the run stands, for a loop with no loader."""
        if (count := _bound("n", n)) is None:
            raise UsageError("run.steps needs the number of steps.")
        return self._engine.loops.steps(count)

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
        """One update: clear the gradients, compute them within memory, check, clip and step.

        `loss_fn(batch)` returns a mean loss, `(loss, metrics)` or `(loss, metrics, outputs)`, and
        may be called more than once. `count(batch)` is how many terms that mean is over.
        """
        engine = self._engine
        if not engine.clock.in_loop and not self._warned_of_no_loop:
            self._warned_of_no_loop = True
            engine.attempt.say(
                "run.update outside run.epochs or run.steps makes no step that a resume keeps"
            )
        if not callable(loss_fn):
            raise UsageError(
                f"run.update was given a {type(loss_fn).__name__} as loss_fn; expected a function "
                "from a batch to its loss, which Onward may have to call again on smaller pieces."
            )
        if not (clip is None or callable(clip) or clip >= 0):
            raise UsageError(f"clip is {clip!r}; expected a norm from 0 up, or a function.")
        members = optimizer if isinstance(optimizer, (list, tuple)) else (optimizer,)
        optimizers = engine.updater.optimizers(members)
        issued = None if batch is None else engine.feeds.find(batch)
        request = Request(optimizers, loss_fn, batch, issued, count, clip, split)
        result = engine.updater.update(request)
        prefix = optimizers.prefix(engine.clock.leader_name)
        engine.logbook.log(as_logged(prefix, result) | optimizers.rates(prefix))
        return result

    def evaluate(
        self,
        fn: Callable[[Any], Any],
        loader: Any,
        *,
        count: Callable[[Any], Any] | None = None,
        limit: int | None = None,
        name: str | None = None,
    ) -> Result:
        """Weighted means of `fn` over each sample once, or over the first `limit` batches."""
        self._engine.starting_weights.insist()
        if not isinstance(loader, Loader):
            # It must not log as a loader that the script has made, whose metric may be --best's.
            name = name or ("eval" if "val" in self._names else "val")
            spec = self._spec(make_spec(loader, None, False, None, {}))
            loader = Loader(self._engine.feeds.add(f"evaluated {name}", False, spec), loader)
        result = self._engine.evaluator.evaluate(fn, loader._feed, count, _bound("limit", limit))
        # A training loader's own name is taken by its updates.
        prefix = name or loader.name + "_eval" * loader.training
        self._engine.logbook.log(as_logged(prefix, result))
        return result

    def lanes(self, batch: Any) -> HandLanes:
        """This process's lanes of a batch, each under its own seed, for a hand-written backward."""
        return self._engine.lanes.by_hand(batch, self._engine.feeds.find(batch))

    def log(self, /, **values: object) -> None:
        """Record metrics at the current step."""
        self._engine.logbook.log(values)

    def save(self, name: str | None = None) -> None:
        """Ask for a checkpoint at the next safe point. With a name, capture the state at once."""
        if name is not None:
            check_name(name)
            self._engine.saver.take_named(name)
        elif not self._engine.attempt.catching_up_to:
            self._engine.saver.asked = True


def _bound(name: str, value: Any) -> int | None:
    if value is None:
        return None
    is_whole = hasattr(value, "__index__") or (isinstance(value, float) and value.is_integer())
    if not is_whole or value < 0:
        raise UsageError(f"{name} is {value!r}; expected a whole number from 0 up.")
    return int(value)
