"""The `Run` of a TensorFlow script. Only such a run imports this."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial, wraps
from typing import Any, NoReturn, cast

import keras
import torch

from onward.adapters.libraries import KERAS, Routing, patch
from onward.adapters.tensorflow import backend
from onward.adapters.tensorflow.state import proxies
from onward.config.tree import Config
from onward.data.spec import LoaderSpec
from onward.errors import UsageError, announce
from onward.loop.core import Core, Scope
from onward.step.result import Result
from onward.worker.run import Run


class TensorFlowRun(Run):
    """The same run, with TensorFlow's values converted on their way in and out."""

    def __init__(self, core: Core, config: Config) -> None:
        super().__init__(core, config)
        self.device = cast(torch.device, backend.device())
        patch(KERAS)  # now, or the end of this run would undo it
        core.resources.callback(setattr, keras.Model, "fit", keras.Model.fit)
        keras.Model.fit = _with_warning(keras.Model.fit, core)

    def _batch_converter(self) -> Callable[[Any], Any]:
        return backend.for_script

    def track(self, **objects: object) -> None:
        for name, value in objects.items():
            super().track(**proxies(name, value, self._core.tracked.objects))

    def _spec(self, spec: LoaderSpec) -> LoaderSpec:
        if backend.reshuffles(spec.dataset):
            announce(
                "a resume will not be exact: the state of tf.data's shuffle cannot be saved. "
                "Give run.loader the samples themselves, with shuffle=True."
            )
        if spec.collate_fn:
            return spec
        return replace(spec, collate_fn=partial(backend.collate, spec.collation.collate))

    def evaluate(
        self,
        fn: Callable[[Any], Any],
        loader: Any,
        *,
        count: Callable[[Any], Any] | None = None,
        limit: int | None = None,
        name: str | None = None,
    ) -> Result:
        count = count and partial(_call, count)
        result = super().evaluate(partial(_call, fn), loader, count=count, limit=limit, name=name)
        return backend.for_script(result)  # type: ignore[no-any-return]

    def log(self, /, **values: object) -> None:
        super().log(**backend.from_script(values))

    def prepare(self, *arguments: Any, **keywords: Any) -> NoReturn:
        _refuse("prepare", "A Keras model is on the run's device already; give it to run.track.")

    def update(self, *arguments: Any, **keywords: Any) -> NoReturn:
        _refuse("update", "Write the step with tf.GradientTape and optimizer.apply_gradients.")

    def lanes(self, *arguments: Any, **keywords: Any) -> NoReturn:
        _refuse("lanes", "Use the batch whole, and the optimizer's gradient_accumulation_steps.")


def _with_warning(method: Callable[..., Any], core: Core) -> Callable[..., Any]:
    @wraps(method)
    def fit(model: Any, *arguments: Any, **keywords: Any) -> Any:
        is_adapted = Routing.takes_all or id(model) in Routing.attached
        if core.scope == Scope.OUTSIDE and not is_adapted:
            core.unseen_training.warn(
                "model.fit has no safe points, so this training is not saved and a restart "
                "repeats it. Call model.train_on_batch within `for epoch in run.epochs(n)`, "
                "or run.attach(model) before the fit."
            )
        return method(model, *arguments, **keywords)

    return fit


def _call(function: Callable[[Any], Any], batch: Any) -> Any:
    return backend.from_script(function(backend.for_script(batch)))


def _refuse(method: str, advice: str) -> NoReturn:
    raise UsageError(
        f"run.{method} is for torch, and this is a TensorFlow run. {advice} "
        'If the script trains with torch, write onward.start(framework="torch").'
    )
