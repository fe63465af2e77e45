"""Writes a module's weights as a plain file that needs no Onward to read."""

import os
from pathlib import Path

import safetensors
import safetensors.torch
import torch

from onward.errors import BAD_PATH, OnwardError, UsageError
from onward.runs import durable
from onward.weights import keras_files, pytracking_files
from onward.weights.fit import Weights
from onward.weights.sources import Loaded, weights_of

_SUFFIXES = (".safetensors", ".pt", ".pth", pytracking_files.SUFFIX, keras_files.SUFFIX)


def export(loaded: Loaded, field: str, path: Path) -> None:
    """Write a module's weights whole or not at all, in the format that the file's name says."""
    draft = path.with_name(f".{path.name}.{os.getpid()}.draft")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            draft.touch()
            mode = draft.stat().st_mode  # safetensors would leave the file to its owner alone
            _write(loaded, field, path.name, draft)
            draft.chmod(mode)
            durable.sync(draft)
            durable.rename(draft, path)
        finally:
            draft.unlink(missing_ok=True)
    except (OSError, RuntimeError, safetensors.SafetensorError) as error:
        reason = getattr(error, "strerror", None) or error
        kind = UsageError if getattr(error, "errno", None) in BAD_PATH else OnwardError
        raise kind(f"Cannot write {path}: {reason}. Make room, or choose another.") from None


def check_format(path: Path) -> None:
    """Refuse a name that says no format, before a large source is read."""
    if not path.name.endswith(_SUFFIXES):
        raise UsageError(
            f"Cannot export to {path}. End the name in .safetensors, .pt or .pth, "
            f"for pytracking in {pytracking_files.SUFFIX}, or for Keras in {keras_files.SUFFIX}."
        )


def _write(loaded: Loaded, field: str, name: str, path: Path) -> None:
    weights = weights_of(loaded)[field]
    if name.endswith(pytracking_files.SUFFIX):
        pytracking_files.write_pytracking_file(loaded, field, path)
    elif name.endswith(keras_files.SUFFIX):
        keras_files.write_keras_file(weights, path)
    elif name.endswith(".safetensors"):
        _write_safetensors(weights, path)
    else:
        _write_torch(weights, path)


def _write_torch(weights: Weights, path: Path) -> None:
    """Write with `torch.save`, which keeps tied weights tied and stores them once."""
    with path.open("wb") as file:  # Given a path, torch would put the draft's name into the file.
        torch.save(weights, file)


def _write_safetensors(weights: Weights, path: Path) -> None:
    """Write a copy of a tied weight under each name, since the format has no sharing."""
    tensors, storages = {}, set()
    for key, value in weights.items():
        if not isinstance(value, torch.Tensor) or value.layout != torch.strided:
            raise UsageError(f"{key} is no dense tensor, so safetensors cannot hold it. Use .pt.")
        storage = value.untyped_storage().data_ptr()
        tensors[key] = (value.clone() if storage in storages else value).detach().contiguous()
        storages.add(storage)
    try:
        safetensors.torch.save_file(tensors, path, metadata={"format": "pt"})
    except KeyError as dtype:
        raise UsageError(f"safetensors cannot hold tensors of type {dtype}. Use .pt.") from None
