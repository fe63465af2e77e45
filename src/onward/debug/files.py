"""Compares the files that a script has itself written into `run.dir`, in three launches."""

import contextlib
import hashlib
import pickle
import re
import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, Self

from onward.runs.paths import RunPaths

_LARGEST_TEXT = 1 << 24
# A time that is rounded may be the same in two launches by chance, so its looks have to tell.
_TIME = re.compile(
    r"\d+(:\d\d)+([.,]\d+)?|\b\d[\d.]* ?(m?s|secs?|seconds|min|\w+/s)\b"
    r"|(time|elapsed|seconds|duration|took)\W{1,4}\d[\d.e-]*",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class FileFindings:
    """Sorts the script's files, by their paths in `run.dir`, by what the kills did to them."""

    same: list[str] = field(default_factory=list)
    different: dict[str, str] = field(default_factory=dict)  # each with how
    longer: list[str] = field(default_factory=list)  # texts that have only gained lines
    unsteady: list[str] = field(default_factory=list)  # They differ with no kill too.


def compare_files(
    first: RunPaths, second: RunPaths, killed: RunPaths, ignored: Sequence[str] = ()
) -> FileFindings:
    """Compare the killed launch's files with those on which the undisturbed launches agree."""
    findings = FileFindings()
    for name in _names(first):
        if any(Path(name).is_relative_to(each) for each in ignored):
            continue
        expected, again, found = (_read(run.root / name) for run in (first, second, killed))
        if isinstance(expected, dict) and isinstance(again, dict) and isinstance(found, dict):
            # A checkpoint may hold a time beside its weights.
            unsteady = {path for path in expected | again if expected.get(path) != again.get(path)}
            steady = [path for path in expected | found if path not in unsteady]
            if path := next((p for p in steady if expected.get(p) != found.get(p)), None):
                findings.different[name] = "its content" if path == "/" else f"its {path[1:]}"
            else:
                (findings.same if steady else findings.unsteady).append(name)
        elif expected != again:
            findings.unsteady.append(name)
        elif expected == found:
            findings.same.append(name)
        elif isinstance(expected, list) and isinstance(found, list):
            if number := _first_missing_line(expected, found):
                findings.different[name] = f"its line {number} is lost or changed"
            else:
                findings.longer.append(name)
        else:
            findings.different[name] = "it is missing" if found is None else "its content"
    return findings


def _names(run: RunPaths) -> Iterator[str]:
    for entry in run.own_entries():
        is_folder = entry.is_dir() and not entry.is_symlink()
        for path in sorted(entry.rglob("*")) if is_folder else [entry]:
            if path.is_file():
                yield str(path.relative_to(run.root))


def _first_missing_line(expected: list[str], found: list[str]) -> int | None:
    rest = iter(found)
    return next((number for number, line in enumerate(expected, 1) if line not in rest), None)


def _read(path: Path) -> dict[str, str] | list[str] | None:
    """Return a text's lines, or else a digest for each part of the file. None if there is none."""
    if not path.is_file():
        return None
    with contextlib.suppress(Exception):  # A file of another kind fails in any way.
        return dict(_parts(_unpickle(path), ""))
    if path.stat().st_size <= _LARGEST_TEXT:
        with contextlib.suppress(UnicodeDecodeError):
            if "\0" not in (text := path.read_text("utf-8")):
                return _TIME.sub("", text).splitlines()
    with path.open("rb") as file:
        return {"/": hashlib.file_digest(file, "sha256").hexdigest()}


def _unpickle(path: Path) -> object:
    """Load a pickle or a file of `torch.save`, whose bytes vary with which objects are the same."""
    if not zipfile.is_zipfile(path):
        with path.open("rb") as file:
            if file.peek(1)[:1] != pickle.PROTO:
                raise pickle.UnpicklingError
            content = _InertUnpickler(file, {}).load()
            if file.read(1):
                raise pickle.UnpicklingError
            return content
    with zipfile.ZipFile(path) as archive:
        digests = {Path(each.filename).name: each.CRC for each in archive.infolist()}
        with archive.open(next(n for n in archive.namelist() if n.endswith("/data.pkl"))) as member:
            return _InertUnpickler(member, digests).load()


class _Pickled:
    """Stands for an object in a pickle, and keeps all that would have gone into making it."""

    parts: dict[object, object]

    def __new__(cls, *arguments: object, **keywords: object) -> Self:
        self = super().__new__(cls)
        self.parts = {"()": (cls.__name__, *arguments, *keywords.values())}
        return self

    def __setstate__(self, state: object) -> None:
        self.parts["__dict__"] = state

    def __setitem__(self, key: object, value: object) -> None:
        self.parts[key] = value

    def append(self, value: object) -> None:
        self.parts[len(self.parts)] = value

    def __repr__(self) -> str:
        return repr(self.parts)


class _InertUnpickler(pickle.Unpickler):
    """Reads a pickle without importing or running anything, as the script's classes are gone."""

    def __init__(self, file: IO[bytes], digests: dict[str, int]) -> None:
        super().__init__(file)
        self._digests = digests  # of the tensors' data, by key

    def find_class(self, module: str, name: str) -> type:
        return type(name, (_Pickled,), {})

    def persistent_load(self, storage: Any) -> object:
        _, kind, key, _, size = storage
        return kind.__name__, size, self._digests[key]


def _parts(value: object, path: str) -> Iterator[tuple[str, str]]:
    """Yield a digest for each entry of a dict, however deep, and for anything else as a whole."""
    if isinstance(value, _Pickled) and type(value).__name__ == "OrderedDict":
        value = value.parts
    if isinstance(value, dict) and value:
        for key, item in value.items():
            if not _TIME.fullmatch(f"{key}: 0"):
                yield from _parts(item, f"{path}/{key}")
    else:
        text = repr(sorted(map(repr, value)) if isinstance(value, set) else value)
        yield path or "/", hashlib.sha256(text.encode()).hexdigest()
