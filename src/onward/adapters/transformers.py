"""Takes part in `Trainer.train` of Hugging Face's Transformers, and of the trainers built on it."""

import copy
import inspect
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

import transformers
from accelerate.data_loader import DataLoaderDispatcher
from transformers import Trainer
from transformers.integrations import TensorBoardCallback
from transformers.trainer_callback import ExportableState, ProgressCallback
from transformers.trainer_utils import get_last_checkpoint

from onward.adapters.fit import Fit, TrainersProcess, Turn
from onward.adapters.patches import Patches
from onward.adapters.transformers_split import StepSplitter
from onward.format import FitKey, Label
from onward.protocol.status import Phase
from onward.worker.frameworks import Framework
from onward.worker.run import Run

# No public hook says where training begins, so these private methods are wrapped too.
_LOOP_METHODS = ("_inner_training_loop", "_init_training_state", "_run_epoch")
_EPOCH_ARGUMENTS = {"epoch", "train_dataloader", "num_update_steps_per_epoch", "epochs_trained"}
_EPOCH_ARGUMENTS |= {"resume_from_checkpoint", "steps_trained_in_current_epoch"}
_COUNTERS = (
    "_tr_loss",
    "_total_loss_scalar",
    "_globalstep_last_logged",
    "_initial_global_step",
    "_initial_num_input_tokens_seen",
    "current_flos",
)
# These are saved in another way, or stand for something outside the training.
_NOT_WATCHED = ("accelerator", "args", "callback_handler", "_memory_tracker", "processing_class")
_OUTSIDE = ("transformers.integrations", "transformers.utils.notebook")


class TransformersFit(Fit):
    """One call of `Trainer.train`. The safe point is where it asks for a step's batches."""

    library, tested = "transformers", "5.27"

    def __init__(self, run: Run, trainer: Any) -> None:
        super().__init__(run, trainer)
        self._epoch = 0  # the one that is open, or that comes next
        self._skipped = 0  # batches of this epoch that lie before the script's own checkpoint
        self._ahead = 0  # batches
        self._loss: Any = None  # of the open step
        self._splitter = StepSplitter(self.core, trainer)
        self._evaluates_on_start = trainer.args.eval_on_start

    @classmethod
    def version(cls) -> str:
        return str(transformers.__version__)

    @classmethod
    def framework(cls, trainer: Any = None) -> Framework:
        return TrainersProcess(trainer and trainer.args.device)

    @classmethod
    def obstacle(cls, trainer: Any, *arguments: Any, **keywords: Any) -> str | None:
        args, kind = trainer.args, type(trainer)
        has_hooks = all(hasattr(Trainer, name) for name in _LOOP_METHODS) and _skipping(trainer)
        if (
            not has_hooks
            or _EPOCH_ARGUMENTS - inspect.signature(Trainer._run_epoch).parameters.keys()
        ):
            return f"the loop of transformers {cls.version()} (it was tested with {cls.tested})"
        if trainer.is_deepspeed_enabled or args.deepspeed:
            return "training with DeepSpeed"
        is_sharded = getattr(trainer, "is_distributed_loading_by_transformers", False)
        if trainer.is_fsdp_enabled or is_sharded or getattr(args, "parallelism_config", None):
            return "Transformers' sharded training"
        if args.auto_find_batch_size:
            return "auto_find_batch_size (without it, Onward splits a batch that does not fit)"
        if any(getattr(kind, name) is not getattr(Trainer, name) for name in _LOOP_METHODS):
            return f"{kind.__name__}, which has a loop of its own,"
        if hasattr(trainer, "_buffered_inputs") or hasattr(trainer, "use_vllm"):
            return f"{kind.__name__}, which generates its own data,"
        if args.device.type == "xla":
            return "training on XLA"
        if args.world_size != int(os.environ.get("WORLD_SIZE", 1)):
            return "processes that Transformers has not joined (on a CPU, set use_cpu=True)"
        return None

    def train(self, method: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        trainer, patches, handler = self.trainer, self.patches, self.trainer.callback_handler
        asked = arguments[0] if arguments else keywords.pop("resume_from_checkpoint", None)
        if asked is True and not self.saved:
            asked = get_last_checkpoint(trainer.args.output_dir) or asked
        own = asked if asked is True and not self.saved else self.own_checkpoint(asked)
        if self.saved:  # It has been done.
            patches.set(trainer.args, "eval_on_start", False)
            folders = [] if self.is_inherited else self.saved[FitKey.TRAINER]["log_folders"]
            for board, folder in zip(self._boards(), folders, strict=False):
                board.logging_dir = board.logging_dir or folder
        patches.after(trainer, "get_train_dataloader", self._watch)
        patches.after(trainer, "get_eval_dataloader", self._watch_for_evaluation)
        patches.around(trainer, "_init_training_state", self._choose_first_epoch)
        patches.around(handler, "on_train_begin", self._begin)
        patches.before(handler, "on_epoch_begin", self._begin_epoch)
        patches.around(trainer, "_run_epoch", self._run_epoch)
        if skipping := _skipping(trainer):
            patches.around(*skipping, self._skip_own_batches)
        patches.around(trainer, "get_batch_samples", self._next_batches)
        patches.around(trainer, "training_step", self._training_step)
        patches.before(handler, "on_step_end", self._end_of_update)
        patches.before(handler, "on_prediction_step", self.validated_batch)
        patches.before(handler, "on_evaluate", lambda: self.status.alive(Phase.SCRIPT))
        patches.around(handler, "on_log", self._log)
        self.core.state.trusts_frozen = True
        return method(trainer, own, *arguments[1:], **keywords)

    def _boards(self) -> list[Any]:
        """Return the TensorBoard callbacks. Left alone, each attempt would log to a new folder."""
        callbacks = self.trainer.callback_handler.callbacks
        return [each for each in callbacks if isinstance(each, TensorBoardCallback)]

    # The loaders

    def _watch(self, loader: Any) -> None:
        """Take part in the loader within Accelerate's wrapper, which reads one batch ahead."""
        inner = getattr(loader, "base_dataloader", loader)
        # A dispatcher joins batches and so cannot take placeholders: all count as unused.
        is_dispatched = type(loader) is DataLoaderDispatcher
        self._ahead = sys.maxsize if is_dispatched else int(inner is not loader)
        self.reading.watch(Label.TRAINING_LOADER, inner)

    def _watch_for_evaluation(self, loader: Any) -> None:
        kept = getattr(self.trainer, "_eval_dataloaders", {})
        for key in (key for key, each in kept.items() if each is loader):
            name = f"{Label.VALIDATION_LOADER}.{key}"
            self.reading.watch(name, getattr(loader, "base_dataloader", loader), training=False)
            self.core.state.script.ignored[f"{name} (prepared)"] = [loader]

    def batches_ahead(self) -> int:
        return self._ahead

    def _skip_own_batches(self, method: Callable[..., Any], loader: Any, count: int) -> Any:
        if self._skipped:
            loader = method(loader, self._skipped)
            self._watch(loader)
        return loader

    # The loop

    def _choose_first_epoch(self, method: Callable[..., Any], *arguments: Any) -> tuple[int, int]:
        self._epoch, self._skipped = method(*arguments)
        if moment := self.saved_moment:
            self._epoch, self._skipped = moment["epoch"], moment["skipped"]
        return self._epoch, self._skipped

    def _begin(self, method: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        trainer, handler = self.trainer, self.trainer.callback_handler
        trainer.control = method(*arguments, **keywords)
        optimizer = getattr(trainer.optimizer, "optimizer", trainer.optimizer)
        callbacks = handler.callbacks
        outside = [c for c in callbacks if isinstance(c, ProgressCallback) or _is_outside(c)]
        unwatched = [getattr(trainer, name, None) for name in _NOT_WATCHED]
        unwatched += [trainer.state, trainer.control, trainer._tr_loss, handler.train_dataloader]
        if optimizer is not trainer.optimizer:
            unwatched.append(trainer.optimizer)
        self.begin(
            {"model": trainer.model, "optimizer": optimizer, "scheduler": trainer.lr_scheduler},
            {"trainer": trainer, "callbacks": list(callbacks)},
            outside + unwatched,
        )
        return trainer.control

    def _begin_epoch(self) -> None:
        trainer = self.trainer
        trainer.args.eval_on_start = self._evaluates_on_start
        self.begin_epoch(trainer.state.max_steps - getattr(trainer, "_initial_global_step", 0))

    def _run_epoch(self, method: Callable[..., Any], **given: Any) -> None:
        """Run an epoch. A resumed one is entered as if from a checkpoint at the saved batch."""
        with Patches() as patches:
            if self.saved and (used := self.saved[FitKey.BATCHES]):
                given["steps_trained_in_current_epoch"] = self._skipped + used
                given["resume_from_checkpoint"] = given["resume_from_checkpoint"] or ""
                patches.set(self.trainer, "_load_rng_state", lambda checkpoint: None)
            elif self.core.position.loop_epoch:  # The script's own checkpoint lies further back.
                given["resume_from_checkpoint"] = None
            method(**given)
        self._epoch, self._skipped = self._epoch + 1, 0
        if self.end_epoch():
            self.trainer.control.should_training_stop = True

    def _next_batches(
        self,
        method: Callable[..., Any],
        batches: Iterator[Any],
        count: int,
        *rest: Any,
        **named: Any,
    ) -> Any:
        turn = self.next_step(batches)
        if turn is Turn.END_EPOCH:
            self.trainer.control.should_epoch_stop = True
            return [], None
        self._loss = None
        samples, items = method(batches, count, *rest, **named)
        self.batches += len(samples)
        if not samples and turn is Turn.TRAIN:  # A stream has ended.
            self.core.cancel_step()
            self.trainer.control.should_epoch_stop = True
        return ([], None) if turn is Turn.SKIP else (samples, items)

    def _training_step(self, method: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        self.status.alive(Phase.STEP)
        loss = self._splitter.training_step(method, *arguments, **keywords)
        self._loss = loss if self._loss is None else self._loss + loss
        return loss

    def _end_of_update(self) -> None:
        self.log({f"{Label.TRAINING_LOADER}/loss": self._loss})
        self.status.alive(Phase.SCRIPT)  # A save or an evaluation of the trainer's may follow.

    def _log(self, method: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        logs = keywords["logs"] if "logs" in keywords else arguments[3]
        self.log({_curve(name): value for name, value in logs.items() if not _is_timing(name)})
        return method(*arguments, **keywords)

    # The state

    def progress(self) -> dict[str, Any]:
        trainer = self.trainer
        counters = {n: copy.copy(getattr(trainer, n)) for n in _COUNTERS if hasattr(trainer, n)}
        state = {k: v for k, v in vars(trainer.state).items() if not isinstance(v, list | dict)}
        return {
            "epoch": self._epoch,
            "skipped": self._skipped,
            "counters": counters | {"_tr_loss": trainer._tr_loss.clone()},
            "state": state,
            "control": dict(vars(trainer.control)),
        }

    def set_progress(self, progress: dict[str, Any]) -> None:
        trainer = self.trainer
        self._epoch, self._skipped = progress["epoch"], progress["skipped"]
        trainer._tr_loss.copy_(progress["counters"].pop("_tr_loss"))
        vars(trainer).update(progress["counters"])
        vars(trainer.state).update({k: v for k, v in progress["state"].items() if k not in _SET_UP})
        vars(trainer.control).update(progress["control"])

    def files_to_read_again(self) -> list[Any]:
        return [self.trainer.state.best_model_checkpoint]

    def trainer_state(self) -> dict[str, Any]:
        trainer, scaler = self.trainer, self.trainer.accelerator.scaler
        callbacks = trainer.callback_handler.callbacks if self.has_own_checkpoint else []
        return {
            "state": {k: v for k, v in vars(trainer.state).items() if isinstance(v, list | dict)},
            "scaler": scaler and scaler.state_dict(),
            "log_folders": [board.logging_dir for board in self._boards()],
            "callbacks": {
                type(each).__name__: each.state()["attributes"]
                for each in callbacks
                if isinstance(each, ExportableState)
            },
        }

    def set_trainer_state(self, state: dict[str, Any]) -> None:
        trainer = self.trainer
        vars(trainer.state).update(state["state"])
        if state["scaler"] and trainer.accelerator.scaler:
            trainer.accelerator.scaler.load_state_dict(state["scaler"])
        for callback in trainer.callback_handler.callbacks:
            vars(callback).update(state["callbacks"].get(type(callback).__name__, {}))

    def replica(self) -> object:
        return self.trainer.model_wrapped


# What `TrainerState` takes from the arguments, which a resumed script may have changed.
_SET_UP = ("max_steps", "num_train_epochs", "logging_steps", "eval_steps", "save_steps")


def _skipping(trainer: Any) -> tuple[object, str] | None:
    """Find what skips a resumed epoch's batches: a method, or in 5.17 a function of the module."""
    places = (trainer, "get_resumed_dataloader"), (transformers.trainer, "skip_first_batches")
    return next((place for place in places if hasattr(*place)), None)


def _is_outside(callback: object) -> bool:
    return any(kind.__module__.startswith(_OUTSIDE) for kind in type(callback).__mro__)


def _is_timing(name: str) -> bool:
    return name.endswith(("_runtime", "_per_second", "_preparation_time"))


def _curve(name: str) -> str:
    """Return the name of a metric's curve. The plain `loss` is a mean since the last log."""
    if name.startswith("eval_"):
        return f"{Label.VALIDATION_LOADER}/{name.removeprefix('eval_')}"
    name = {"loss": "logged_loss", "train_loss": "mean_loss"}.get(name, name)
    return f"{Label.TRAINING_LOADER}/{name}"


FIT = TransformersFit
