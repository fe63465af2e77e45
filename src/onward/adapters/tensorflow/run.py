"""The `Run` of a TensorFlow script. Only such a run imports this."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial, wraps
from typing import Any, NoReturn, cast

import keras
import torch

from onward.adapters.tensorflow import backend as tensorflow
from onward.adapters.tensorflow.state import proxies
from onward.config.tree import Config
from onward.data.spec import LoaderSpec
from onward.errors import UsageError, announce
from onward.step.result import Result
from onward.worker.engine import Engine
from onward.worker.run import Run

_FIT = keras.Model.fit


class TensorFlowRun(Run):
    """The same run, with TensorFlow's values converted on their way in and out."""

    def __init__(self, engine: Engine, config: Config) -> None:
        super().__init__(engine, config)
        self.device = cast(torch.device, tensorflow.device())
        engine.feeds.convert = tensorflow.for_script
        keras.Model.fit = _fit_with_warning(engine)

    def track(self, **objects: object) -> None:
        for name, value in objects.items():
            super().track(**proxies(name, value, self._engine.tracked.objects))

    def _spec(self, spec: LoaderSpec) -> LoaderSpec:
        if tensorflow.reshuffles(spec.dataset):
            announce(
                "a resume will not be exact: the state of tf.data's shuffle cannot be saved. "
                "Give run.loader the samples themselves, with shuffle=True."
            )
        if spec.collate_fn:
            return spec
        return replace(spec, collate_fn=partial(tensorflow.collate, spec.collation.collate))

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
        return tensorflow.for_script(result)  # type: ignore[no-any-return]

    def log(self, /, **values: object) -> None:
        super().log(**tensorflow.from_script(values))

    def prepare(self, *arguments: Any, **keywords: Any) -> NoReturn:
        _refuse("prepare", "A Keras model is on the run's device already; give it to run.track.")

    def update(self, *arguments: Any, **keywords: Any) -> NoReturn:
        _refuse("update", "Write the step with tf.GradientTape and optimizer.apply_gradients.")

    def lanes(self, *arguments: Any, **keywords: Any) -> NoReturn:
        _refuse("lanes", "Use the batch whole, and the optimizer's gradient_accumulation_steps.")


def _fit_with_warning(engine: Engine) -> Callable[..., Any]:
    @wraps(_FIT)
    def fit(*arguments: Any, **keywords: Any) -> Any:
        if not engine.clock.in_loop:
            announce(
                "model.fit has no safe points, so this training is not saved and a restart "
                "repeats it. Call model.train_on_batch within `for epoch in run.epochs(n)`."
            )
        return _FIT(*arguments, **keywords)

    return fit


def _call(function: Callable[[Any], Any], batch: Any) -> Any:
    return tensorflow.from_script(function(tensorflow.for_script(batch)))


def _refuse(method: str, advice: str) -> NoReturn:
    raise UsageError(
        f"run.{method} is for torch, and this is a TensorFlow run. {advice} "
        'If the script trains with torch, write onward.start(framework="torch").'
    )
