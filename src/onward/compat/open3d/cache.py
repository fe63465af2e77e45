"""Keeps what a model's `preprocess` returns, for `dataset.use_cache`."""

import hashlib
import os
import pickle
from pathlib import Path
from typing import Any

from onward.config.tree import Config
from onward.runs import durable
from onward.worker.run import Run


def cache_folder(run: Run, cfg: Config) -> Path | None:
    """Return a folder for this data set and model, since either changes the content."""
    if not cfg.use_cache:
        return None
    model = {k: v for k, v in run.config.get("model", {}).items() if k != "ckpt_path"}
    key = hashlib.sha256(repr([run.config.get("dataset"), model]).encode()).hexdigest()
    return Path(cfg.cache_dir or run.dir / "cache").expanduser() / key[:16]


def unpickled(path: Path) -> Any:
    with path.open("rb") as file:
        return pickle.load(file)


def store(path: Path, content: bytes) -> None:
    """Write a file of the cache, whole or not at all."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(f".{os.getpid()}")  # Two workers may have the same sample.
    durable.write_new(draft, [content])
    durable.rename(draft, path)
