"""Which files are a project's own source."""

import ast
import fnmatch
import itertools
import os
import tempfile
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from onward.runs.paths import RunPaths

MAX_FILE_BYTES = 2**20
MAX_TOTAL_BYTES = 16 * 2**20
MAX_FILES = 1000
MAX_ENTRIES = 20_000
MAX_ENTRIES_PER_FOLDER = 1000

SECRET_NAMES = [".env*", "*.env", "*secret*", "*credential*", "*.pem", "*.key", ".netrc", ".pypirc"]
_CODE = {".py", ".pyi", ".pyx", ".sh", ".c", ".cc", ".cpp", ".h", ".hpp", ".cu", ".cuh"}
# Not JSON, which in a project's folders is far more often data or a service's key than a config.
_SETTINGS = ["*.yml", "*.yaml", "*.toml", "setup.cfg", "requirements*.txt"]
_FOREIGN_FOLDERS = {"__pycache__", "site-packages", "node_modules", "build", "wandb", "mlruns"}
_ENVIRONMENT_MARKS = ["pyvenv.cfg", "conda-meta"]
_DATA_FOLDERS = {"data", "dataset", "datasets"}


@dataclass(frozen=True)
class Sources:
    folder: Path
    files: dict[str, bytes]
    """By their path below `folder`."""
    complete: bool
    """False where a limit left files out."""


def collect_sources(script: Path | None, cwd: Path, run: Path) -> Sources:
    """The script, the modules that it imports, and then the rest of its project, top down."""
    folder = _project_folder(script, cwd)
    paths = list(_imported_from(script, folder)) if script else []
    complete = True
    if not is_shared(folder):
        rest, complete = _search(folder, run)
        paths += rest
    files: dict[str, bytes] = {}
    room = MAX_TOTAL_BYTES
    for path in dict.fromkeys(paths):
        if (content := _read(path)) is None:
            continue
        room -= len(content)
        if room < 0 or len(files) == MAX_FILES:
            return Sources(folder, files, complete=False)
        files[path.relative_to(folder).as_posix()] = content
    return Sources(folder, files, complete)


def _project_folder(script: Path | None, cwd: Path) -> Path:
    if script is None or (script.is_relative_to(cwd) and not is_shared(cwd)):
        return cwd
    return script.parent


def is_shared(folder: Path) -> bool:
    """Whether a folder holds much that has nothing to do with any one project."""
    commons = [os.path.expanduser("~"), tempfile.gettempdir(), "/tmp"]
    return any(Path(common).resolve().is_relative_to(folder.resolve()) for common in commons)


def _read(path: Path) -> bytes | None:
    try:
        if path.is_file() and path.stat().st_size <= MAX_FILE_BYTES:
            return path.read_bytes()
    except OSError:
        pass
    return None


def _matches(name: str, patterns: list[str]) -> bool:
    return any(fnmatch.fnmatch(name.lower(), pattern) for pattern in patterns)


def _imported_from(script: Path, folder: Path) -> Iterator[Path]:
    """The script, and the project's modules that it reaches by import statements."""
    waiting, seen = deque([script]), {script}
    while waiting and len(seen) <= MAX_FILES:
        yield (file := waiting.popleft())
        for level, names in _imports(file):
            bases = file.parents[level - 1 : level] if level else (script.parent, folder)
            for module in (path for base in bases for path in _module_files(base, names)):
                is_new = module not in seen and module.is_relative_to(folder)
                if is_new and not _matches(module.name, SECRET_NAMES):
                    seen.add(module)
                    waiting.append(module)


def _imports(file: Path) -> Iterator[tuple[int, list[str]]]:
    """The leading dots and the names of everything that a file may import as a module."""
    try:
        tree = ast.parse(_read(file) or b"")
    except (SyntaxError, ValueError, RecursionError):
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((0, alias.name.split(".")) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            package = node.module.split(".") if node.module else []
            yield from ((node.level, [*package, alias.name]) for alias in node.names)


def _module_files(base: Path, names: list[str]) -> Iterator[Path]:
    for name in names:
        yield from filter(os.path.isfile, [base / f"{name}.py", base / name / "__init__.py"])
        base /= name


def _search(top: Path, run: Path) -> tuple[list[Path], bool]:
    """The source files below a folder, and whether the search saw everything."""
    found = []
    waiting, entries_left, complete = deque([top]), MAX_ENTRIES, True
    while waiting and entries_left > 0:
        folder = waiting.popleft()
        entries = _entries(folder)
        entries_left -= len(entries) + 1
        complete &= len(entries) < MAX_ENTRIES_PER_FOLDER
        holds_data = not _DATA_FOLDERS.isdisjoint(folder.relative_to(top).parts)
        for entry in entries:
            if entry.name.startswith(".") or _matches(entry.name, SECRET_NAMES):
                continue
            path = Path(entry.path)
            if entry.is_dir(follow_symlinks=False):
                if path != run and not _is_foreign(path):
                    waiting.append(path)
            elif path.suffix in _CODE or (not holds_data and _matches(entry.name, _SETTINGS)):
                found.append(path)
    return found, complete and not waiting


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            return sorted(itertools.islice(entries, MAX_ENTRIES_PER_FOLDER), key=lambda e: e.name)
    except OSError:
        return []


def _is_foreign(folder: Path) -> bool:
    marks = [RunPaths(folder).record, *(folder / name for name in _ENVIRONMENT_MARKS)]
    return folder.name in _FOREIGN_FOLDERS or any(map(os.path.exists, marks))
