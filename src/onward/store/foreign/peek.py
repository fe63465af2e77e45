"""Reads the plain values of a torch file, such as its epoch, without torch or its tensors."""

import collections
import pickle
import zipfile
from pathlib import Path
from typing import IO, Any

# The first pickle of a file that torch wrote before version 1.6 holds only this number.
LEGACY_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
# What programs call their place in the training. `num` is dcm-net's, and `n_total_iter` is XLM's.
_COUNTERS = ("epoch", "step", "global_step", "iter", "iteration", "iter_num", "n_total_iter", "num")


class _Inert:
    """Stands in for every class and function that a pickle names, and does nothing."""

    def __init__(self, *arguments: object, **keywords: object) -> None:
        pass

    def __call__(self, *arguments: object) -> "_Inert":
        return self

    __setstate__ = __setitem__ = append = extend = add = __call__


class Skimmer(pickle.Unpickler):
    """Imports nothing, so no code from the file can run."""

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, encoding="latin1")
        self.storages: list[Any] = []  # what the pickle says of the data that follows it

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return collections.OrderedDict
        return type(name, (_Inert,), {})

    def persistent_load(self, pid: Any) -> Any:
        self.storages.append(pid)
        return _Inert()


def skip_legacy_preamble(file: IO[bytes]) -> None:
    """The magic number, the format's version and a description of the machine."""
    for _ in range(3):
        Skimmer(file).load()


def skim(path: Path) -> dict[Any, Any]:
    """The dict that a torch file or pickle holds, or an empty one if that cannot be told."""
    try:
        with path.open("rb") as file:
            head = file.read(32)
            file.seek(0)
            if head.startswith(b"PK"):
                archive = zipfile.ZipFile(file)
                name = next(name for name in archive.namelist() if name.endswith("data.pkl"))
                content = Skimmer(archive.open(name)).load()
            elif head.startswith(pickle.PROTO):
                if LEGACY_MAGIC in head:
                    skip_legacy_preamble(file)
                content = Skimmer(file).load()
            else:
                return {}
    except Exception:  # A pickle can fail in any way.
        return {}
    return content if isinstance(content, dict) else {}


def counters_in(path: Path) -> list[int]:
    """The epoch, step and the like that a checkpoint holds."""
    return [value for value in map(skim(path).get, _COUNTERS) if isinstance(value, int)]
