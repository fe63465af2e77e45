"""`onward.Trainer`: a ready-made epoch loop over `Run`."""

import copy
import os
import time
import traceback
from collections.abc import Callable, Collection, Iterable, Mapping, MutableMapping
from functools import partial
from typing import Any

import torch
from torch.optim.lr_scheduler import ReduceLROnPlateau

from onward.errors import CheckpointError, OnwardError, UsageError, announce, describe, printable
from onward.format import Event
from onward.loop.loader import Loader
from onward.runs.paths import BEST
from onward.state.objects import class_name
from onward.step.result import Result
from onward.step.update import Clip
from onward.store.select import Choice
from onward.tensors.torch_private import BatchNorm
from onward.trainer.actor import modules_of
from onward.trainer.arguments import (
    check_parts,
    in_order,
    option,
    run_for,
    take_over,
    workspace_folder,
)
from onward.trainer.checkpoints import load_attributes, reload
from onward.trainer.statistics import (
    LEARNING_RATE,
    Interval,
    Monitor,
    Statistics,
    is_kept,
    stages_of,
    whole,
)
from onward.weights import pytracking_files
from onward.weights.export import export
from onward.weights.sources import read_source
from onward.worker.load import load
from onward.worker.run import Run, core_of

ATTEMPTS = 10  # in a row that finish no further epoch


def retry(run: Run, train: Callable[[], None]) -> None:
    """Call `train` until it returns, for `fail_safe` with no supervisor.

    Entering its loop again goes back to the newest snapshot.
    """
    core = core_of(run)
    if core.attempt.supervised:  # A new process cures more than this can.
        return train()
    core.snapshot_on_entry = True
    failures, furthest = 0, 0
    while True:
        try:
            return train()
        except Exception as error:
            failures = 1 if run.epoch > furthest else failures + 1
            furthest = max(furthest, run.epoch)
            # Ctrl-C also reaches loader workers and other children, and may come back as an error.
            is_stopping = core.attempt.status.stop or _follows_interrupt(error)
            if is_stopping or isinstance(error, OnwardError) or not core.interrupted:
                raise
            if failures == ATTEMPTS:
                announce(f"giving up after {ATTEMPTS} attempts")
                raise
            traceback.print_exc()
            cause = describe(error)
            core.attempt.log_event(Event.FAILURE, cause=cause)
            announce(f"retry at step {run.step}: {cause}; attempt {failures + 1} of {ATTEMPTS}")


def _follows_interrupt(error: BaseException | None) -> bool:
    while error and not isinstance(error, KeyboardInterrupt):
        error = error.__context__
    return error is not None


def _epoch_name(epoch: int) -> str:
    return f"epoch-{epoch:04d}"


class Trainer:
    """Trains by epochs: every loader that is due, then the scheduler, checkpoints and patience."""

    def __init__(
        self,
        actor: Any,
        loaders: Iterable[Any] | Mapping[str, Any],
        optimizer: torch.optim.Optimizer,
        scheduler: Any = None,
        settings: Any = None,
        *,
        clip: Clip = None,
        count: Callable[[Any], Any] | None = None,
        monitor: str | None = None,
        early_stop: int | None = None,
        checkpoint_interval: Interval = None,
        print_interval: int | None = None,
        print_stats: Collection[str] | None = None,
        freeze_backbone_bn_layers: bool = False,
        lr_scheduler: Any = None,
    ) -> None:
        scheduler, settings = in_order(scheduler, settings, lr_scheduler)
        check_parts(actor, scheduler, freeze_backbone_bn_layers)
        self._stages = stages_of(checkpoint_interval)
        self._patience = None if early_stop is None else whole("early_stop", early_stop, 0)
        self.run = run_for(settings)
        self.device = self.run.device
        self.settings = self.run.config if settings is None else settings
        self.actor, self.optimizer, self.scheduler = actor, optimizer, scheduler
        self.loaders = take_over(self.run, loaders)
        self.stats = Statistics({loader.name: {} for loader in self.loaders})
        self._terms = 0.0  # that the open pass has recorded
        self._count, self._given = count, (clip, print_stats, print_interval)
        self._read_settings()
        self._freezes_backbone = freeze_backbone_bn_layers
        self._monitor = self._choose_monitor(monitor)
        # The finished epochs, and how many those were when each call of `train` began.
        self._progress: dict[str, Any] = {"epoch": 0, "starts": []}
        self._calls = 0
        self._in_epoch = self._is_restored = False
        self._track()
        core_of(self.run).state.script.roots["actor"] = actor  # No variable may lead to it.

    @property
    def epoch(self) -> int:
        """The current epoch, counted from 1; between epochs, how many are finished."""
        return int(self._progress["epoch"]) + self._in_epoch

    @property
    def lr_scheduler(self) -> Any:
        """The scheduler, under pytracking's name for it."""
        return self.scheduler

    @lr_scheduler.setter
    def lr_scheduler(self, scheduler: Any) -> None:
        check_parts(self.actor, scheduler, freezes_backbone=False)
        if scheduler is not None:
            core_of(self.run).tracked.add("scheduler", scheduler, may_replace=True)
            self._parts["scheduler"] = scheduler
        self.scheduler = scheduler

    def update_settings(self, settings: Any = None) -> None:
        """Read the settings again after a change, or take others. Arguments still beat them."""
        if settings is not None:
            self.settings = settings
        self._read_settings()

    def _read_settings(self) -> None:
        clip, print_stats, print_interval = self._given
        self._clip = option(clip, self.settings, "grad_clip_max_norm")
        self._print_stats = option(print_stats, self.settings, "print_stats")
        print_interval = option(print_interval, self.settings, "print_interval", 10)
        self._print_interval = whole("print_interval", print_interval, 0)

    def train(self, max_epochs: int, load_latest: bool = False, fail_safe: bool = True) -> None:
        """Train until `max_epochs` are finished. A run always goes on from where it stands."""
        max_epochs = whole("max_epochs", max_epochs, 0)
        self._restore()
        if load_latest and not (self.run.step or self.epoch):
            self._explain_new_run()
        starts = self._progress["starts"]
        if len(starts) == self._calls:
            starts.append(self.epoch)
        epochs = max(max_epochs - starts[self._calls], 0)
        if fail_safe:
            retry(self.run, lambda: self._train(epochs))
        else:
            self._train(epochs)
        self._calls += 1

    def _explain_new_run(self) -> None:
        """Tell someone who has asked for `load_latest` what there may be to go on from."""
        attempt, folder = core_of(self.run).attempt, workspace_folder(self.settings)
        if folder and any(folder.glob(f"*{pytracking_files.SUFFIX}")):
            attempt.say(
                f"this is a new run. To go on from pytracking's files, call "
                f"load_checkpoint({str(folder)!r}) before train"
            )
        elif not (attempt.supervised or attempt.settings.dir):
            announce("this is a new run. To go on with one, use onward resume or start(dir=...)")

    def _train(self, epochs: int) -> None:
        for _ in self.run.epochs(epochs):
            # Here and not below, since only now does the run count the last epoch as finished.
            self._keep_checkpoints()
            self._in_epoch = True
            try:
                self.train_epoch()
            finally:
                self._in_epoch = False
            self._end_epoch()
            if self._is_out_of_patience():
                break
        self._keep_checkpoints()

    def train_epoch(self) -> None:
        """Make one pass over each loader that is due. Override it for any other kind of epoch."""
        for loader in self.loaders:
            if self.epoch % getattr(loader, "epoch_interval", 1) == 0:
                self.cycle_dataset(loader)

    def cycle_dataset(self, loader: Loader) -> None:
        """Make one pass of training or of validation."""
        self.actor.train(loader.training)
        if self._freezes_backbone:
            for module in self.actor.net.feature_extractor.modules():
                if isinstance(module, BatchNorm):
                    module.eval()
        began, backlog = time.perf_counter(), core_of(self.run).attempt.backlog
        self._terms = 0.0
        if not loader.training:
            self._record(loader, self.run.evaluate(self._act, loader, count=self._count))
        else:
            for batch in loader:
                result = self.run.update(
                    self.optimizer, self._act, batch, count=self._count, clip=self._clip
                )
                # To read the result now would wait for a GPU.
                backlog.then(partial(self._record, loader, result))
                if self._print_interval and (loader.position + 1) % self._print_interval == 0:
                    backlog.work_off(wait=True)
                    self._print(loader, f", batch {loader.position + 1}", self._terms, began)
        backlog.work_off(wait=True)
        self._print(loader, "", self._terms, began)

    def save_checkpoint(self) -> None:
        """Keep the present state for good, as `epoch-0005`. All ranks call this together.

        Where the settings name pytracking's workspace, the network is written there too, as the
        file that its trackers and `load_pretrained` read.
        """
        self._restore()
        core, name = core_of(self.run), _epoch_name(self.epoch)
        self.run.save(name)
        if not (folder := workspace_folder(self.settings)) or core.attempt.is_resuming:
            return
        if trouble := core.snapshots.flush():
            raise CheckpointError(f"Cannot save {name}: {trouble}.")
        if self.run.rank == 0:
            loaded = read_source(self.run.dir, Choice(name), pytracking_files.needed_fields)
            stem = f"{class_name(self.actor.net)}_ep{self.epoch:04d}"
            export(loaded, "net", folder / f"{stem}{pytracking_files.SUFFIX}")

    def load_checkpoint(
        self,
        checkpoint: str | os.PathLike[str] | int | None = None,
        fields: Collection[str] | None = None,
        ignore_fields: Collection[str] | None = (),
        load_constructor: bool = False,
        **choice: Any,
    ) -> bool:
        """Load a run, a checkpoint or a file; by default this run's newest, or else its epoch.

        `choice` is `name`, `epoch` or `step`, as for `onward.load`. With `load_constructor`, the
        network takes over the source's record of how it was built. Returns whether there was
        anything to load.
        """
        self._restore()
        if checkpoint is None and not choice and not self.run.step:
            return False
        if isinstance(checkpoint, int):
            checkpoint, choice = None, {"epoch": checkpoint}
        source = self.run.dir if checkpoint is None else checkpoint
        loaded = load(source, **choice)
        intervals = {each.name: getattr(each, "epoch_interval", 1) for each in self.loaders}
        epoch = reload(self._parts, loaded, fields, ignore_fields, intervals)
        load_attributes(self.actor.net, loaded, load_constructor)
        if epoch is not None:
            self._progress["epoch"] = epoch
        return True

    def _track(self) -> None:
        self.actor.net = self.run.prepare(self.actor.net)
        self.actor.to(self.device)
        # A loss may have weights of its own, and a teacher has running means.
        modules = {name: m for name, m in modules_of(self.actor).items() if m.state_dict()}
        self._parts = {**modules, "net": self.actor.net, "optimizer": self.optimizer}
        self._parts |= {"scheduler": self.scheduler} if self.scheduler is not None else {}
        self._parts |= {"stats": self.stats}
        self.run.track(**self._parts, trainer=self._progress)

    def _restore(self) -> None:
        """Restore the run by entering an empty loop, so that `train` knows how long its own is."""
        if not self._is_restored:
            core = core_of(self.run)
            self._is_restored = core.restores_newest = True
            list(self.run.epochs(0))
            core.restores_newest = False

    def _choose_monitor(self, text: str | None) -> Monitor | None:
        is_plateau = isinstance(self.scheduler, ReduceLROnPlateau)
        if text == "off" and not is_plateau:
            return None
        names = [loader.name for loader in sorted(self.loaders, key=lambda x: not x.training)]
        if text in (None, "off"):
            if not is_plateau and self._patience is None:
                return None
            watched = [loader.name for loader in self.loaders if not loader.training] or names
            text = f"{next(iter(watched), '')}/loss:min"
        monitor = Monitor.parse(str(text), names)
        if is_plateau and (self.scheduler.mode == "min") != monitor.goal.lower_is_better:
            raise UsageError(
                f"The scheduler has mode={self.scheduler.mode!r}, but monitor is {text!r}. "
                "Give both the same direction."
            )
        return monitor

    def _act(self, batch: Any) -> Any:
        """Call the actor. The batch is added to in a copy, so that the run can still split it."""
        if isinstance(batch, MutableMapping):
            batch = copy.copy(batch)
            batch.setdefault("epoch", self.epoch)
            batch.setdefault("settings", self.settings)
        return self.actor(batch)

    def _record(self, loader: Loader, result: Result) -> None:
        if result.count and (result.applied or not loader.training):
            self.stats.add(loader.name, {"loss": result.loss, **result.metrics}, result.count)
            self._terms += result.count

    def _print(self, loader: Loader, place: str, terms: float, began: float) -> None:
        if terms and self._print_interval and self.run.rank == 0:
            means, wanted = self.stats.means(loader.name), self._print_stats
            shown = [f"{n}: {v:.5f}" for n, v in means.items() if wanted is None or n in wanted]
            speed = f"{terms / (time.perf_counter() - began):.1f}"
            speed += " terms/s" if self._count else " samples/s"
            figures = ", ".join([speed, *shown])
            print(printable(f"[{loader.name}: epoch {self.epoch}{place}] {figures}"))

    def _end_epoch(self) -> None:
        self._progress["epoch"] += 1
        groups = enumerate(self.optimizer.param_groups)
        rates = {f"{LEARNING_RATE}{number}": float(group["lr"]) for number, group in groups}
        training = {loader.name for loader in self.loaders if loader.training}
        logged: dict[str, object] = {"epoch": self.epoch}
        for name in self.stats:
            if name in training and self.stats.means(name):
                self.stats.add(name, rates)
            # A training loader's own name is taken by the values of its steps.
            prefix = f"{name}_epoch" if name in training else name
            logged |= {f"{prefix}/{key}": mean for key, mean in self.stats.means(name).items()}
        if self.epoch == 1 and (description := option(None, self.settings, "description")):
            logged["info/description"] = str(description)
        self.run.log(**logged)
        self.stats.end_epoch(self.epoch)
        if not isinstance(self.scheduler, ReduceLROnPlateau | None):
            self.scheduler.step()
        elif self.scheduler and (history := self._watched()):
            self.scheduler.step(history[-1])

    def _watched(self) -> list[float]:
        """Return the monitored statistic's history, if the last epoch has added to it."""
        average = self._monitor and self._monitor.measured(self.stats, self.epoch)
        return average.history if average else []

    def _is_out_of_patience(self) -> bool:
        since = self._monitor.since_best(self._watched()) if self._monitor else 0
        if self._patience is None or since <= self._patience:
            return False
        announce(f"stopping early after epoch {self.epoch}: {self._monitor} no longer improves")
        return True

    def _keep_checkpoints(self) -> None:
        if self.epoch == self._progress["starts"][self._calls]:
            return
        if is_kept(self._stages, self.epoch):
            self.run.save(_epoch_name(self.epoch))
        history = self._watched()
        is_best = self._monitor and history and self._monitor.since_best(history) == 0
        if is_best and not core_of(self.run).attempt.settings.best:  # --best has the last word.
            self.run.save(BEST)
