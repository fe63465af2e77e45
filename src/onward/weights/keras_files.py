"""Reads and writes Keras's `.weights.h5` files without importing TensorFlow.

A tracked Keras model's weights are named by their paths in such a file.
"""

import re
from pathlib import Path
from typing import Any

import numpy
import torch

from onward.errors import CheckpointError, UsageError
from onward.weights.fit import Weights

SUFFIX = ".weights.h5"
_VARIABLE_PATH = re.compile(r"(.+/)?vars/[^/]+")


def _h5py() -> Any:
    try:
        import h5py
    except ModuleNotFoundError:
        raise UsageError(f"A {SUFFIX} file needs h5py. Run: pip install 'onward[tf]'") from None
    return h5py


def write_keras_file(weights: Weights, path: Path) -> None:
    if strays := [key for key in weights if not _VARIABLE_PATH.fullmatch(key)]:
        raise UsageError(
            f"Keras's file has no place for {strays[0]}: it holds only the plain weights of a "
            "Keras model. Use .safetensors."
        )
    with _h5py().File(path, "w") as file:
        for key, tensor in weights.items():
            # NumPy has no bfloat16. Keras casts the wider values back, and loses nothing.
            file[key] = (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()


def read_keras_file(path: Path) -> dict[str, torch.Tensor]:
    """Read the model's weights, without the optimizer that a compiled model saves beside them."""
    weights = {}

    def take(key: str, item: Any) -> None:
        if not _VARIABLE_PATH.fullmatch(key) or key.startswith("optimizer/"):
            return
        if item.external or item.is_virtual:
            raise ValueError(f"{key} refers to another file")
        array = numpy.asarray(item)
        if item.attrs.get("dtype") == "bfloat16":
            weights[key] = torch.from_numpy(array.view(numpy.int16)).view(torch.bfloat16)
        else:
            weights[key] = torch.from_numpy(array)

    try:
        with _h5py().File(path, "r") as file:
            file.visititems(take)
    except (OSError, RuntimeError, TypeError, ValueError, AttributeError) as error:
        raise CheckpointError(f"{path} cannot be read as Keras weights: {error}.") from None
    return weights
