"""Knows the folders that `save_pretrained` and the `Trainer` of Transformers write."""

import json
import os
import re
from pathlib import Path
from typing import Any

from onward.errors import CheckpointError

INDEX_SUFFIX = ".index.json"
_SHARD = re.compile(r"(.+)-[0-9]+-of-[0-9]+(\.safetensors|\.bin)")
_WHOLE_NAMES = (
    *("model.safetensors", "pytorch_model.bin"),
    *("adapter_model.safetensors", "adapter_model.bin"),  # PEFT's
    *("diffusion_pytorch_model.safetensors", "diffusion_pytorch_model.bin"),
)
_CHECKPOINT = re.compile(r"checkpoint[-_]([0-9]+)")  # Accelerate writes the underscore
_TRAINER_STATE = "trainer_state.json"


def model_file(folder: Path) -> Path | None:
    """Return the file with a saved model's weights, or the index of its shards.

    The index is returned even if only shards are there, so that reading reports it as missing.
    """
    names = _names_in(folder)
    indexes = [index.name for name in names if (index := index_of(folder / name))]
    usual = [name + suffix for name in _WHOLE_NAMES for suffix in ("", INDEX_SUFFIX)]
    found = [name for name in usual if name in names] or sorted(indexes)
    return folder / found[0] if found else None


def is_model_file(path: Path) -> bool:
    is_named_so = path.name in _WHOLE_NAMES or path.name.endswith(INDEX_SUFFIX)
    return is_named_so and path == model_file(path.parent)


def index_of(path: Path) -> Path | None:
    """Return the index that a file belongs to, if it is named as a shard."""
    match = _SHARD.fullmatch(path.name)
    return path.with_name(f"{match[1]}{match[2]}{INDEX_SUFFIX}") if match else None


def checkpoint_files(folder: Path) -> list[Path]:
    """List the model file of each `checkpoint-N` in a folder."""
    names = filter(_CHECKPOINT.fullmatch, _names_in(folder))
    return [file for name in names if (file := model_file(folder / name))]


def number_of(file: Path) -> int | None:
    """Return the N of the `checkpoint-N` whose model file this is, or None for any other file."""
    match = _CHECKPOINT.fullmatch(file.parent.name)
    return int(match[1]) if match and is_model_file(file) else None


def trainer_state(file: Path) -> dict[str, Any]:
    """Return what the Trainer noted beside a model file, such as `epoch` and `global_step`."""
    return read_json(file.with_name(_TRAINER_STATE)) if is_model_file(file) else {}


def best_of(files: list[Path]) -> str | None:
    """Return the name of the `checkpoint-N` that the first of these files calls the best."""
    best = trainer_state(files[0]).get("best_model_checkpoint") if files else None
    return Path(best).name if isinstance(best, str) else None


def read_json(path: Path) -> dict[str, Any]:
    """Return the keys of a JSON file, or none if it is missing or damaged."""
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return {}
    return content if isinstance(content, dict) else {}


def shards_of(index: Path) -> dict[Path, list[str]]:
    """Return each shard that an index names, with the tensors that it should hold."""
    places = read_json(index).get("weight_map")
    if not isinstance(places, dict) or not places:
        problem = "damaged: it has no weight_map" if index.exists() else "missing"
        raise CheckpointError(
            f"{index}, the list of a model's shards, is {problem}. "
            "Copy it again, or use an earlier checkpoint."
        )
    shards: dict[Path, list[str]] = {}
    for key, name in places.items():
        shards.setdefault(index.parent / str(name), []).append(key)
    return shards


def _names_in(folder: Path) -> list[str]:
    try:
        return [name for name in os.listdir(folder) if not name.startswith(".")]
    except OSError:
        return []
