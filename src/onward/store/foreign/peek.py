"""Reads the plain values of a torch file, such as its epoch, without torch or its tensors."""

import collections
import io
import pickle
import zipfile
from pathlib import Path
from typing import Any

from onward.store.foreign.pickles import (
    LEGACY_MAGIC,
    Rules,
    StandIn,
    read_pickle,
    skip_legacy_preamble,
)

# What programs call their position in the training. `num` is dcm-net's, `n_total_iter` is XLM's.
_COUNTERS = ("epoch", "step", "global_step", "iter", "iteration", "iter_num", "n_total_iter", "num")
_ONLY_DICTS = Rules(builders={"collections.OrderedDict": collections.OrderedDict})


def peek(path: Path) -> dict[Any, Any]:
    """Return the dict that a torch file or pickle holds, or an empty one if that cannot be told."""
    try:
        with path.open("rb") as file:
            head = file.read(32)
            file.seek(0)
            if head.startswith(b"PK"):
                archive = zipfile.ZipFile(file)
                name = next(name for name in archive.namelist() if name.endswith("data.pkl"))
                content = read_pickle(io.BytesIO(archive.read(name)), _ONLY_DICTS)
            elif head.startswith(pickle.PROTO):
                if LEGACY_MAGIC in head:
                    skip_legacy_preamble(file)
                content = read_pickle(file, _ONLY_DICTS)
            else:
                return {}
    except Exception:  # A pickle can fail in any way.
        return {}
    return content if isinstance(content, dict) and not isinstance(content, StandIn) else {}


def counters_in(path: Path) -> dict[str, int]:
    """Return the epoch, step and the like that a checkpoint holds, the epoch first."""
    content = peek(path)
    return {key: content[key] for key in _COUNTERS if isinstance(content.get(key), int)}
