"""TensorFlow's device, threads, generators and tensors. Only a TensorFlow run imports this.

Behind the script, such a run is a torch run on the CPU. Values are converted at the border.
"""

from collections.abc import Callable, Mapping
from typing import Any

import keras
import tensorflow as tf
import torch
from keras.src.random.seed_generator import global_seed_generator
from torch.utils.dlpack import from_dlpack

from onward.config.settings import AUTO, Settings
from onward.errors import UsageError, announce
from onward.tensors.trees import map_tensors

CPU = "/CPU:0"
_GPU = "/GPU:0"  # The chosen one is the only one that TensorFlow sees.
_EARLY = "before onward.start(); call that first"


def choose_device(settings: Settings) -> None:
    if (backend := keras.backend.backend()) != "tensorflow":
        raise UsageError(
            f"Keras computes with {backend} here. Set KERAS_BACKEND=tensorflow, "
            "or for Keras on torch give --framework torch."
        )
    name, gpus = settings.device, tf.config.list_physical_devices("GPU")
    index = int(name.partition(":")[2] or 0)
    chosen = [] if name == "cpu" else gpus[index : index + 1]
    if not chosen and name not in (AUTO, "cpu"):
        found = f"only cuda:0 to cuda:{len(gpus) - 1}" if gpus else "no CUDA device"
        raise UsageError(
            f"--device is {name}, but TensorFlow {tf.__version__} finds {found}. "
            "Choose another device, or use --device cpu."
        )
    try:
        tf.config.set_visible_devices(chosen, "GPU")
        if chosen and settings.memory_cap:
            limit = tf.config.LogicalDeviceConfiguration(settings.memory_cap >> 20)
            tf.config.set_logical_device_configuration(chosen[0], [limit])
        elif chosen:  # Or TensorFlow would take all of the GPU's memory at once.
            tf.config.experimental.set_memory_growth(chosen[0], True)
    except RuntimeError:
        raise UsageError(f"The GPU cannot be set up: the script computes {_EARLY}.") from None
    if settings.deterministic:
        tf.config.experimental.enable_op_determinism()


def device() -> str:
    """As `tf.device` takes it."""
    return _GPU if tf.config.get_visible_devices("GPU") else CPU


def set_threads(threads: int) -> None:
    threading = tf.config.threading
    try:
        if not threading.get_intra_op_parallelism_threads():
            threading.set_intra_op_parallelism_threads(threads)
        # A sum of gradients begins with whichever buffer is free, so operations must not race.
        if device() == CPU and not threading.get_inter_op_parallelism_threads():
            threading.set_inter_op_parallelism_threads(1)
    except RuntimeError:
        announce(f"a resume may not be exact: the script computes with TensorFlow {_EARLY}")


class GlobalGenerators:
    """Those of `keras.random` and of `tf.random.get_global_generator`.

    They are seeded once and then saved. `tf.random.set_seed` at every step would also throw away
    every compiled function.
    """

    def __init__(self, seed: int) -> None:
        keras.utils.set_random_seed(seed & 0x7FFF_FFFF)
        tf.random.set_global_generator(tf.random.Generator.from_seed(seed))
        global_seed_generator()  # It is made on first use, which must not be within a step.

    def _variables(self) -> dict[str, Any]:
        return {
            "keras": global_seed_generator().state,
            "tensorflow": tf.random.get_global_generator().state,
        }

    def state_dict(self) -> dict[str, Any]:
        return {name: state.numpy().tolist() for name, state in self._variables().items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name, variable in self._variables().items():
            variable.assign(state[name])


def unwrap(value: Any) -> Any:
    """TensorFlow's own variable behind one of Keras's."""
    return value.value if isinstance(value, keras.Variable) else value


def to_torch(value: Any) -> torch.Tensor:
    """A variable's or a tensor's values. On the CPU they are not copied."""
    with tf.device(CPU):
        return from_dlpack(tf.experimental.dlpack.to_dlpack(tf.identity(unwrap(value))))


def assign(variable: Any, tensor: torch.Tensor) -> None:
    variable = unwrap(variable)
    variable.assign(_array(tensor).astype(variable.dtype.as_numpy_dtype))


def _array(tensor: torch.Tensor) -> Any:
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).detach().numpy()


def for_script(value: Any) -> Any:
    """A batch or a result, with NumPy arrays for torch's tensors."""
    return map_tensors(_array, value)


def from_script(value: Any) -> Any:
    """Metrics, outputs or samples, with NumPy arrays for TensorFlow's tensors and variables."""
    return tf.nest.map_structure(_from_script, value)


def _from_script(value: Any) -> Any:
    if not isinstance(value, tf.Tensor | tf.Variable | keras.Variable):
        return value
    if tf.inside_function():
        raise UsageError(
            "A tensor has no value inside a tf.function. Return it, and give it to Onward outside."
        )
    return value.numpy().astype("float32") if value.dtype == "bfloat16" else value.numpy()


def reshuffles(dataset: Any) -> bool:
    """Whether it is a `tf.data.Dataset` whose order depends on how often it has been read."""
    if not isinstance(dataset, tf.data.Dataset):
        return False
    is_shuffle = getattr(dataset, "_reshuffle_each_iteration", False)
    return is_shuffle is not False or any(map(reshuffles, dataset._inputs()))


def collate(join: Callable[[Any], Any], samples: Any) -> Any:
    """For samples that may be TensorFlow's, as those of a `tf.data.Dataset` are."""
    return join(from_script(samples))
