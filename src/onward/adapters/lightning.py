"""Takes part in `Trainer.fit` of Lightning, under either of its package names.

Lightning's callbacks come too early or too late for a safe point: one at the end of a batch would
lie before its validation. So the methods of the trainer's own loops are wrapped.
"""

import copy
import importlib
import os
import sys
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from onward.adapters.fit import Fit, TrainersProcess, Turn
from onward.adapters.lightning_files import OwnFiles
from onward.errors import UsageError
from onward.format import FitKey, Label
from onward.protocol.status import Phase
from onward.worker.frameworks import Framework
from onward.worker.run import Run

_STRATEGIES = ("SingleDeviceStrategy", "DDPStrategy")
_SHOWING = (
    "ProgressBar",
    "ModelSummary",
    "Timer",
)  # callbacks with no state but their `state_dict`
# The attributes of the loops, beside their counters, that say where they stand.
_LOOP_FLAGS = (
    "_restarting",
    "_loaded_from_state_dict",
    "_resuming_from_checkpoint",
    "_has_run",
    "_restart_stage",
    "_batches_that_stepped",
    "_skip_next_val",
    "_last_train_dl_reload_epoch",
)
_TRAINER_FLAGS = ("should_stop", "accumulate_grad_batches")
_METRICS = ("_callback_metrics", "_logged_metrics", "_progress_bar_metrics", "_first_loop_iter")
_RESULT_VALUES = ("value", "cumulated_batch_size", "has_reset", "_forward_cache", "_update_count")


class LightningFit(Fit):
    """One call of `Trainer.fit`. The safe point is where it asks for a step's first batch."""

    library, tested = "Lightning", "2.6"

    def __init__(self, run: Run, trainer: Any) -> None:
        super().__init__(run, trainer)
        self._fit_loop = trainer.fit_loop
        self._epoch_loop = trainer.fit_loop.epoch_loop
        self._files = OwnFiles(trainer, self.patches, self.attempt.group)
        self._loaders = 0  # training loaders that the present set-up has made
        self._turn: Turn | None = None  # of the open step
        self._losses: list[Any] = []  # of the open step
        self._check_every: Any = None  # the trainer's own `val_check_batch`, while a probe has cut

    @classmethod
    def version(cls) -> str:
        loaded = (sys.modules.get(name) for name in ("pytorch_lightning", "lightning"))
        return str(next(module for module in loaded if module).__version__)

    @classmethod
    def framework(cls, trainer: Any = None) -> Framework:
        return TrainersProcess(trainer and trainer.strategy.root_device)

    @classmethod
    def is_side_fit(cls, trainer: Any) -> bool:
        is_tuning = any(getattr(callback, "_early_exit", False) for callback in trainer.callbacks)
        return is_tuning or bool(trainer.fast_dev_run)

    @classmethod
    def obstacle(cls, trainer: Any, *arguments: Any, **keywords: Any) -> str | None:
        strategy = trainer.strategy
        own = next(k.__name__ for k in type(strategy).__mro__ if "lightning" in k.__module__)
        if own not in _STRATEGIES:
            return f"training with Lightning's {own}"
        if getattr(strategy, "_start_method", "popen") != "popen":
            return 'processes that Lightning spawns (with strategy="ddp" it can)'
        if not hasattr(trainer.fit_loop, "on_iteration_done"):
            return f"the loop of Lightning {cls.version()} (it was tested with {cls.tested})"
        if int(os.environ.get("WORLD_SIZE", 1)) not in (1, trainer.num_devices * trainer.num_nodes):
            return "more or fewer processes than the Trainer has devices"
        model = arguments[0] if arguments else keywords.get("model")
        code = getattr(getattr(model, "training_step", None), "__code__", None)
        if code and "dataloader_iter" in code.co_varnames[: code.co_argcount]:
            return "a training_step that takes dataloader_iter"
        return None

    @classmethod
    def settings(cls, trainer: Any) -> dict[str, Any]:
        return {"nproc": trainer.num_devices} if trainer.num_devices > 1 else {}

    def site(self, *arguments: Any, **keywords: Any) -> object:
        return id(arguments[0] if arguments else keywords.get("model"))

    def train(self, method: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        trainer, patches = self.trainer, self.patches
        if (wanted := trainer.num_devices * trainer.num_nodes) != self.attempt.group.size:
            raise UsageError(
                f"The Trainer has {wanted} devices, but the run has {self.attempt.group.size} "
                "processes. Launch it with `onward run`, and leave out --nproc."
            )
        is_ours = self.saved and not self.is_inherited
        self._files.go_on(self.saved[FitKey.TRAINER]["files"] if is_ours else None)
        patches.around(trainer._checkpoint_connector, "_restore_modules_and_callbacks", self._load)
        patches.around(trainer, "_run_stage", self._run_stage)
        return method(trainer, *arguments, **keywords)

    def _load(self, method: Callable[..., Any], path: Any = None, *rest: Any, **named: Any) -> None:
        method(self.own_checkpoint(path), *rest, **named)

    def _run_stage(self, method: Callable[..., Any]) -> Any:
        """Wrap the loops only now, as a finder of the rate or the batch size runs them earlier."""
        trainer, patches, fit_loop = self.trainer, self.patches, self._fit_loop
        if not trainer.training:  # A callback validates within the fit.
            return method()
        patches.around(trainer.strategy, "process_dataloader", self._watch)
        patches.before(fit_loop, "setup_data", self._count_loaders_anew)
        patches.before(self._epoch_loop.val_loop, "setup_data", self._count_loaders_anew)
        patches.after(fit_loop, "on_run_start", self._begin)
        patches.before(fit_loop, "on_advance_start", self._begin_epoch)
        patches.around(self._epoch_loop, "advance", self._advance)
        patches.after(trainer.strategy, "training_step", self._note_loss)
        patches.before(trainer.strategy, "validation_step", self.validated_batch)
        patches.within(trainer, "save_checkpoint", lambda: self.status.during(Phase.SCRIPT))
        patches.around(trainer._logger_connector, "log_metrics", self._log)
        patches.before(fit_loop, "on_advance_end", lambda: self.status.alive(Phase.SCRIPT))
        patches.after(fit_loop, "on_iteration_done", self._end_epoch)
        self._files.watch()
        return method()

    # The loaders

    def _count_loaders_anew(self) -> None:
        self._loaders = 0

    def _watch(self, method: Callable[..., Any], loader: Any) -> Any:
        loader, training = method(loader), self.trainer.training
        stem = Label.TRAINING_LOADER if training else Label.VALIDATION_LOADER
        self._loaders += 1
        self.reading.watch(f"{stem}{self._loaders}", loader, training)
        return loader

    def batches_ahead(self) -> int:
        """Lightning reads ahead only if it cannot tell the last batch from the length."""
        try:
            for loader in self._fit_loop._combined_loader.flattened:
                len(loader)
        except (TypeError, NotImplementedError):
            return 1
        return 0

    # The loop

    def _begin(self, _: object) -> None:
        trainer, module = self.trainer, self.trainer.lightning_module
        tracked = {"model": module} | _numbered("optimizer", trainer.optimizers)
        tracked |= _numbered("scheduler", [c.scheduler for c in trainer.lr_scheduler_configs])
        showing = [c for c in trainer.callbacks if _is_a(c, _SHOWING)]
        watched = {"callbacks": list(trainer.callbacks), "datamodule": trainer.datamodule}
        watched["lr_scheduler_configs"] = trainer.lr_scheduler_configs  # A callback may swap one.
        loaded_at = self._fit_loop._last_train_dl_reload_epoch
        self.begin(tracked, watched, [trainer, *showing, *trainer.loggers])
        if (epoch := self._fit_loop._last_train_dl_reload_epoch) != loaded_at:
            self._reload_as_in(epoch)

    def _reload_as_in(self, epoch: int) -> None:
        """Have the script make the loaders that it made at the top of an earlier epoch."""
        moment, current = self.moment(), self._fit_loop.epoch_progress.current
        current.processed = current.completed = epoch
        self._fit_loop._combined_loader = None
        with self.reading.passing_over():
            self._fit_loop.setup_data()
        self.set_moment(moment)

    def _begin_epoch(self) -> None:
        total = self.trainer.estimated_stepping_batches
        self.begin_epoch(total if 0 < total < sys.maxsize else None)

    def _advance(self, method: Callable[..., Any], fetcher: Any) -> None:
        """Train on one batch. A step has as many as are accumulated."""
        loop, module = self._epoch_loop, self.trainer.lightning_module
        is_within_step = module.automatic_optimization and loop._should_accumulate()
        if not (is_within_step and self._turn):
            self._log_loss()
            self._turn = self.next_step(fetcher)
        self.status.alive(Phase.STEP)
        before = loop.batch_progress.total.ready
        if self._turn is Turn.TRAIN:
            method(fetcher)
        elif self._turn is Turn.SKIP:
            next(fetcher)
            loop.batch_progress.increment_by(1, fetcher.done)
        else:  # The validation at the end of the epoch is still to come.
            loop.batch_progress.is_last_batch = True
            self._check_every, self.trainer.val_check_batch = self.trainer.val_check_batch, 1
        self.batches += loop.batch_progress.total.ready - before

    def _end_epoch(self, _: object) -> None:
        if sys.exception():
            return
        self._log_loss()
        self._turn = None
        if self._check_every:
            self.trainer.val_check_batch, self._check_every = self._check_every, None
        if self.end_epoch():
            self.trainer.should_stop, self._fit_loop.min_epochs = True, 0

    def _note_loss(self, output: Any) -> None:
        loss = output.get("loss") if isinstance(output, dict) else output
        if isinstance(loss, Tensor):
            self._losses.append(loss.detach())

    def _log_loss(self) -> None:
        if losses := self._losses:
            mean = losses[0] if len(losses) == 1 else sum(losses) / len(losses)
            self.log({f"{Label.TRAINING_LOADER}/loss": mean})
            self._losses = []

    def _log(self, method: Callable[..., Any], metrics: Any, *rest: Any, **named: Any) -> None:
        self.log(metrics)
        method(metrics, *rest, **named)

    # The state

    def _loops(self) -> dict[str, Any]:
        loop = self._epoch_loop
        inner = ("val_loop", "automatic_optimization", "manual_optimization")
        return {"fit_loop": self._fit_loop, "epoch_loop": loop} | {
            n: getattr(loop, n) for n in inner
        }

    def progress(self) -> dict[str, Any]:
        trainer = self.trainer
        progress = {
            name: {key: v.state_dict() for key, v in vars(loop).items() if key.endswith("progress")}
            | {key: v for key, v in vars(loop).items() if key in _LOOP_FLAGS}
            for name, loop in self._loops().items()
        }
        return progress | {
            "trainer": {key: getattr(trainer, key) for key in _TRAINER_FLAGS},
            "metrics": {k: copy.copy(getattr(trainer._logger_connector, k)) for k in _METRICS},
            "results": [_result_state(each) for each in self._epoch_loop._results.values()],
        }

    def set_progress(self, progress: dict[str, Any]) -> None:
        trainer = self.trainer
        for name, loop in self._loops().items():
            for key, value in progress[name].items():
                if key in _LOOP_FLAGS:
                    setattr(loop, key, value)
                else:
                    getattr(loop, key).load_state_dict(value)
        vars(trainer).update(progress["trainer"])
        vars(trainer._logger_connector).update(progress["metrics"])
        trainer.lightning_module._metric_attributes = None  # It goes by `id`, and is made anew.
        self._epoch_loop._results.clear()
        for state in progress["results"]:
            self._restore_result(state)

    def _restore_result(self, state: dict[str, Any]) -> None:
        """Make a running mean of `self.log` again, as it was after the saved step."""
        results, trainer = self._epoch_loop._results, self.trainer
        kinds = importlib.import_module(type(results).__module__)
        meta = kinds._Metadata(**state["meta"])
        meta.sync = kinds._Sync(fn=trainer.strategy.reduce, **state["sync"])
        result = kinds._ResultMetric(meta, state["is_tensor"]).to(trainer.strategy.root_device)
        for key, value in state["values"].items():
            setattr(result, key, value)
        if not state["is_tensor"]:
            result.value = trainer.lightning_module.get_submodule(meta.metric_attribute)
        results[f"{meta.fx}.{meta.name}"] = result

    def _stateful(self) -> dict[str, Any]:
        """Name what is saved by its `state_dict`. Changes alone miss what a checkpoint gave."""
        trainer, is_loaded = self.trainer, self.has_own_checkpoint
        found = {c.state_key: c for c in trainer.callbacks if is_loaded or _is_a(c, _SHOWING)}
        found |= {"datamodule": trainer.datamodule} if is_loaded and trainer.datamodule else {}
        return found | {"precision": trainer.precision_plugin}

    def trainer_state(self) -> dict[str, Any]:
        states = {name: each.state_dict() for name, each in self._stateful().items()}
        return {"objects": states, "files": self._files.state_dict()}

    def set_trainer_state(self, state: dict[str, Any]) -> None:
        for name, each in self._stateful().items():
            if saved := state["objects"].get(name):
                each.load_state_dict(saved)

    def files_to_read_again(self) -> list[Any]:
        return self._files.kept_checkpoints()

    def replica(self) -> object:
        return self.trainer.strategy.model


def _result_state(result: Any) -> dict[str, Any]:
    meta, sync = dict(vars(result.meta)), result.meta.sync
    del meta["_sync"]
    values = {key: getattr(result, key) for key in _RESULT_VALUES if hasattr(result, key)}
    return {
        "meta": meta | {"reduce_fx": result.meta.reduce_fx.__name__},
        "sync": {"_should": sync.should, "rank_zero_only": sync.rank_zero_only},
        "is_tensor": result.is_tensor,
        "values": {
            key: value.detach().clone() if isinstance(value, Tensor) else value
            for key, value in values.items()
            if not isinstance(value, nn.Module)
        },
    }


def _numbered(name: str, values: list[Any]) -> dict[str, Any]:
    return {f"{name}{number + 1 if number else ''}": value for number, value in enumerate(values)}


def _is_a(callback: object, names: tuple[str, ...]) -> bool:
    return any(kind.__name__ in names for kind in type(callback).__mro__)


FIT = LightningFit
