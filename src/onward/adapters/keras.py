"""Takes part in `Model.fit` of Keras, on TensorFlow.

The loop of `fit` is one function, so the way in is through the two objects that it drives: its
list of callbacks, and its iterator over an epoch's steps.
"""

import inspect
import os
from collections.abc import Callable, Iterator
from typing import Any

import keras

from onward.adapters.fit import Fit, TrainersProcess, Turn
from onward.format import Event, FitKey, Label
from onward.loop.core import Core
from onward.protocol.status import Phase
from onward.worker.frameworks import Framework
from onward.worker.run import Run

if keras.backend.backend() == "tensorflow":  # With another, TensorFlow may not be installed.
    import tensorflow as tf
    from keras.src.backend.tensorflow import trainer as keras_loop
    from keras.src.trainers.data_adapters.array_data_adapter import ArrayDataAdapter

    from onward.adapters.tensorflow import backend, randomness
    from onward.adapters.tensorflow.feed import Feed, open_feed
    from onward.adapters.tensorflow.fingerprints import VariableSampler
    from onward.adapters.tensorflow.state import Model, Optimizer, proxies

# What Keras's own callbacks change as they go. The script's callbacks are watched whole.
_CALLBACK_STATE = (
    *("wait", "best", "best_epoch", "best_weights", "stopped_epoch", "cooldown_counter"),
    *("history", "epoch", "keys", "_current_epoch", "_last_batch_seen", "_ema_weights_in_model"),
    *("_batches_seen_since_last_saving", "_global_train_batch", "_global_test_batch"),
)


class KerasProcess(TrainersProcess):
    """Sets up a process whose devices, threads and seeds stay as the script has left them."""

    slow_import = "keras"

    def prepare(self, core: Core, threads: int) -> None:
        super().prepare(core, threads)
        core.weight_sampler = VariableSampler(core.attempt, core.tracked)
        if core.attempt.settings.deterministic:
            tf.config.experimental.enable_op_determinism()


class KerasFit(Fit):
    """One call of `Model.fit`. The safe point lies before a batch's `on_train_batch_begin`."""

    library, tested = "Keras", "3.16"

    def __init__(self, run: Run, trainer: Any) -> None:
        super().__init__(run, trainer)
        self._given: dict[str, Any] = {}  # the arguments of `fit`, by name
        self._callbacks: Any = None  # Keras's list of them
        self._feeds: dict[str, Feed] = {}
        self._newest_feed: Feed | None = None
        self._epoch = self._validations = 0
        self._logs: dict[str, Any] = {}  # of the last batch
        self._awaits_batch = False  # from a step's beginning until it has been trained
        self._has_trained = self._is_over = False

    @classmethod
    def version(cls) -> str:
        return str(keras.__version__)

    @classmethod
    def framework(cls, trainer: Any = None) -> Framework:
        return KerasProcess()

    @classmethod
    def seed_if_unseeded(cls, seed: int) -> None:
        if keras.backend.backend() == "tensorflow":
            randomness.seed_if_unseeded(seed)

    @classmethod
    def obstacle(cls, trainer: Any, *arguments: Any, **keywords: Any) -> str | None:
        if (name := keras.backend.backend()) != "tensorflow":
            return f"Keras on {name}"
        if trainer._distribute_strategy or tf.distribute.has_strategy():
            return f"training with TensorFlow's {type(trainer.distribute_strategy).__name__}"
        if keras.distribution.distribution() or int(os.environ.get("WORLD_SIZE", 1)) > 1:
            return "Keras on several devices or processes"
        if not hasattr(ArrayDataAdapter, "_tf_shuffle"):  # Its shuffles cannot be repeated.
            return f"the loop of Keras {cls.version()} (it was tested with {cls.tested})"
        return None

    @classmethod
    def call(
        cls, run: Run | None, method: Callable[..., Any], trainer: Any, /, *given: Any, **named: Any
    ) -> Any:
        """Return the history, which is saved as a callback and not as the fit's result."""
        history = super().call(run, method, trainer, *given, **named)
        return trainer.history if history is None else history

    def train(self, method: Callable[..., Any], *arguments: Any, **keywords: Any) -> None:
        model, patches = self.trainer, self.patches
        call = inspect.signature(method).bind(model, *arguments, **keywords)
        call.apply_defaults()
        given = self._given = call.arguments
        if not isinstance(given["callbacks"], keras.callbacks.CallbackList):
            given["callbacks"] = keras.callbacks.CallbackList(
                given["callbacks"], add_history=True, add_progbar=given["verbose"] != 0, model=model
            )
        callbacks = self._callbacks = given["callbacks"]
        patches.around(keras_loop, "TFEpochIterator", self._open_feed)
        patches.around(callbacks, "on_train_begin", self._begin)
        patches.around(callbacks, "on_epoch_begin", self._begin_epoch)
        patches.around(callbacks, "on_train_batch_end", self._end_batch)
        patches.around(model, "_get_metrics_result_or_logs", self._end_pass)
        patches.before(callbacks, "on_test_begin", self._begin_validation)
        patches.before(callbacks, "on_test_batch_end", self._end_validated_batch)
        patches.around(callbacks, "on_epoch_end", self._end_epoch)
        method(*call.args, **call.kwargs)
        self._is_over = True

    # The data

    def _open_feed(self, kind: Callable[..., Any], **given: Any) -> Any:
        """Make an epoch iterator. The first is the training's; a callback may make some too."""
        feed = self._newest_feed = open_feed(self.attempt, kind, given, self.trainer.run_eagerly)
        if not self._feeds:
            self._take_part_in(Label.TRAINING_LOADER, feed)
            self.patches.around(feed.epochs, "_enumerate_iterator", self._steps)
            if not self._callbacks.params:
                params = {key: self._given[key] for key in ("verbose", "epochs")}
                self._callbacks.set_params(params | {"steps": feed.epochs.num_batches})
        return feed.epochs

    def _take_part_in(self, name: str, feed: "Feed") -> None:
        self._feeds[name] = feed
        feed.take_part(name, self.patches)

    def _begin_validation(self) -> None:
        feed = self._newest_feed  # Keras makes the validation's just before the first.
        if feed and Label.VALIDATION_LOADER not in self._feeds:
            self._take_part_in(Label.VALIDATION_LOADER, feed)
            if not self._validations:
                self._warn(feed.inexactness(is_read_once=False))

    def _end_validated_batch(self) -> None:
        feed = self._feeds[Label.VALIDATION_LOADER]
        feed.settle()
        self.validated_batch()
        if self.core.probe and self.core.probe.ends_validation(feed.epochs._steps_seen):
            self.trainer.stop_evaluating = True

    def _passes_validated(self) -> int:
        feed = self._feeds.get(Label.VALIDATION_LOADER)
        return self._validations + (feed.passes if feed else 0)

    def _warn(self, cause: str | None) -> None:
        if cause and not self.attempt.is_resuming:
            self._say_once(f"a resume will not be exact: {cause}")
            self.attempt.log_event(Event.INEXACT_DATA, cause=cause)

    # The loop

    def _begin(self, method: Callable[..., Any], *arguments: Any, **keywords: Any) -> None:
        feed, progress = self._feeds[Label.TRAINING_LOADER], self.saved_moment
        if self.saved:
            self._go_on_in_tables(self.saved[FitKey.TRAINER]["tables"])
        method(*arguments, **keywords)
        if progress:
            self._return_to(progress, feed)
        self._track()
        data = {key: v for key, v in self._given.items() if isinstance(v, keras.utils.PyDataset)}
        self.core.state.script.kept_files |= {os.path.realpath(t.filename) for t in self._tables()}
        self.begin({}, {"callbacks": list(self._callbacks.callbacks), **data}, [])
        self._warn(feed.inexactness(is_read_once=not self.core.position.loop))

    def _return_to(self, progress: dict[str, Any], feed: "Feed") -> None:
        """Bring the data to the top of the saved epoch, and have all variables made.

        Keras makes the optimizer's, the metrics' and perhaps the model's own in its first step, and
        compiles that step for the shape of the first batch. So that step is made again, and the
        restore then overwrites all that it has changed.
        """
        model, saved = self.trainer, self.saved[FitKey.TRAINER]
        is_built = all(layer.built for layer in model._flatten_layers())
        is_needed = saved["has_trained"] and not (progress["is_over"] and is_built)
        place = progress["data"] | ({"is_open": False} if progress["is_over"] else {})
        first = feed.return_to(place, is_needed)
        if is_needed:
            self.status.alive(Phase.STARTUP)
            model.train_function([first])
        self._validations = progress["validations"]
        randomness.count_passes(self._given["validation_data"], self._validations)
        self.patches.set(model, "_initial_epoch", progress["epoch"])

    def _track(self) -> None:
        """Track the model and its optimizers, in place of those of an earlier fit."""
        objects = self.core.tracked.objects
        known = (n for n, v in objects.items() if getattr(v, "original", None) is self.trainer)
        is_taken = "model" in objects and not self.core.tracked.frozen
        name = next(known, "trainer.model" if is_taken else "model")
        found = proxies(name, Model(self.trainer), objects)
        optimizers = (key for key, value in objects.items() if isinstance(value, Optimizer))
        gone: dict[str, Any] = {key: {} for key in optimizers if key.startswith(f"{name}/")}
        self.run.track(**gone | found)

    def _begin_epoch(self, method: Callable[..., Any], epoch: int, *rest: Any) -> None:
        epochs, position = self._feeds[Label.TRAINING_LOADER].epochs, self.core.position
        self._epoch = epoch
        steps = -(-(epochs.num_batches or 0) // epochs.steps_per_execution)
        self.begin_epoch(steps * (self._given["epochs"] - epoch + position.loop_epoch))
        method(epoch, *rest)

    def _steps(self, method: Callable[[], Iterator[Any]]) -> Iterator[Any]:
        """Yield Keras's own steps of an epoch, less those that were made before a resume."""
        feed = self._feeds[Label.TRAINING_LOADER]
        used = self.saved[FitKey.BATCHES] if self.saved else 0
        for number, (first, last, batches) in enumerate(method()):
            turn = self.next_step(iter(())) if number >= used else Turn.SKIP
            if turn is Turn.END_EPOCH:
                feed.epochs.data_adapter.on_epoch_end()
                return
            self.batches = number + 1
            if turn is Turn.SKIP:
                feed.skip(batches, last + 1 - first)
            else:
                self._awaits_batch = True
                yield first, last, batches

    def _end_batch(self, method: Callable[..., Any], batch: int, logs: Any = None) -> None:
        self._feeds[Label.TRAINING_LOADER].settle()
        if not self._has_trained:
            self._warn(randomness.in_step(self.trainer.train_function))
        self._awaits_batch, self._has_trained, self._logs = False, True, logs or {}
        self._log(self._logs)
        self.status.alive(Phase.SCRIPT)  # A callback may save or evaluate.
        method(batch, logs)

    def _end_pass(self, method: Callable[..., Any], logs: Any) -> Any:
        """Give the epoch its metrics, also if its last batch was trained before a resume."""
        if self._awaits_batch:  # Data of unknown length has ended.
            self._awaits_batch = False
            self.core.cancel_step()
        return method(logs or self._logs)

    def _end_epoch(self, method: Callable[..., Any], epoch: int, logs: Any = None) -> None:
        self._log(logs or {})
        self.status.alive(Phase.SCRIPT)
        method(epoch, logs)
        if self.end_epoch():
            self.trainer.stop_training = True

    def _log(self, logs: dict[str, Any]) -> None:
        self.log({_curve(name): _plain(value) for name, value in logs.items()})

    # The state

    def progress(self) -> dict[str, Any]:
        return {
            "epoch": self._epoch,
            "is_over": self._is_over,
            "data": self._feeds[Label.TRAINING_LOADER].place(),
            "validations": self._passes_validated(),
            "generators": randomness.global_states(),
        }

    def set_progress(self, progress: dict[str, Any]) -> None:
        """Set what `_return_to` has not: the data is moved before the restore, and only forward."""
        self._epoch, self._is_over = progress["epoch"], progress["is_over"]
        randomness.set_global_states(progress["generators"])

    def _keras_callbacks(self) -> dict[str, Any]:
        callbacks = enumerate(self._callbacks.callbacks)
        return {
            f"{number} {type(callback).__name__}": callback
            for number, callback in callbacks
            if type(callback).__module__.startswith("keras.")
        }

    def files_to_read_again(self) -> list[Any]:
        callbacks = self._callbacks.callbacks
        paths = (c.filepath for c in callbacks if isinstance(c, keras.callbacks.ModelCheckpoint))
        return [path for path in paths if "{" not in str(path)]

    def _tables(self) -> list[Any]:
        tables = (c for c in self._callbacks.callbacks if isinstance(c, keras.callbacks.CSVLogger))
        return [table for table in tables if os.path.isfile(table.filename)]

    def _go_on_in_tables(self, sizes: dict[str, int]) -> None:
        """Have each `CSVLogger` keep its rows up to the saved step, and write on after them."""
        for table in self._tables():
            self.patches.set(table, "append", True)
            self.patches.set(table, "append_header", table.append_header)
            size = sizes.get(table.filename, 0)
            # The rows that follow those of a finished fit are a later one's.
            if not self.saved_moment["is_over"] and size < os.path.getsize(table.filename):
                os.truncate(table.filename, size)

    def trainer_state(self) -> dict[str, Any]:
        self._callbacks._flush_futures()
        return {
            "has_trained": self._has_trained,
            "logs": keras.tree.map_structure(_plain, dict(self._logs)),
            "metrics": [backend.to_torch(each) for each in self.trainer.metrics_variables],
            "tables": {table.filename: os.path.getsize(table.filename) for table in self._tables()},
            "callbacks": {
                name: {key: vars(callback)[key] for key in _CALLBACK_STATE if key in vars(callback)}
                for name, callback in self._keras_callbacks().items()
            },
        }

    def set_trainer_state(self, state: dict[str, Any]) -> None:
        self._has_trained, self._logs = state["has_trained"], state["logs"]
        if len(variables := self.trainer.metrics_variables) == len(state["metrics"]):
            for variable, values in zip(variables, state["metrics"], strict=True):
                backend.assign(variable, values)
        for name, callback in self._keras_callbacks().items():
            vars(callback).update(state["callbacks"].get(name, {}))


def _plain(value: Any) -> Any:
    return value.numpy().tolist() if isinstance(value, tf.Tensor) else value


def _curve(name: str) -> str:
    """Return the name of a metric's curve. In training, each is the epoch's mean so far."""
    if name.startswith("val_"):
        return f"{Label.VALIDATION_LOADER}/{name.removeprefix('val_')}"
    return f"{Label.TRAINING_LOADER}/{name}"


FIT = KerasFit
