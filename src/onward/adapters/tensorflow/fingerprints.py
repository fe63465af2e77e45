"""Takes the fingerprints of a TensorFlow run's steps, as `loop/fingerprints.py` does for torch."""

import math
from typing import Any

from onward.adapters.tensorflow import backend
from onward.adapters.tensorflow.state import Model
from onward.loop.attempt import Attempt
from onward.loop.fingerprints import Fingerprint, WeightSampler, digest
from onward.state.tracked import Tracked

_MOST_VALUES = 4096  # A variable is read whole.


class VariableSampler(WeightSampler):
    """Hashes a small trained variable after each step. Not on a GPU, where reading it waits."""

    def __init__(self, attempt: Attempt, tracked: Tracked) -> None:
        super().__init__(attempt, tracked)
        self._is_on_gpu = backend.device() != backend.CPU
        self._small: list[Any] = []
        attempt.status.varies = self._is_on_gpu and not attempt.settings.deterministic

    def after_step(self, generation: int) -> list[Fingerprint]:
        if generation != self._generation and not self._is_on_gpu:
            self._generation = generation
            models = [each for each in self._tracked.objects.values() if isinstance(each, Model)]
            self._small = [
                backend.unwrap(variable)
                for model in models
                for variable in model.weights().values()
                if variable.trainable and math.prod(variable.shape) <= _MOST_VALUES
            ]
        if not self._small:
            return []
        value = digest(self._small[-1].numpy().tobytes())
        return [(self._attempt.position.step, len(self._small), value)]
