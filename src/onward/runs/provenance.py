"""Records each launch in `source/launch-NNN/`: enough to say what ran, and what changed since.

The record has the project's source files, the config, the git checkout, the installed packages and
the hardware. Files that hold secrets are left out, and secrets in the others are blanked.
"""

import ast
import contextlib
import fnmatch
import itertools
import json
import os
import platform
import re
import subprocess
import sys
import tempfile
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import psutil
import xxhash

from onward.errors import logger
from onward.format import GIT_CHECKOUT, GPU_COLUMNS, HARDWARE, LAUNCH_RECORD, SOURCES
from onward.runs import durable
from onward.runs.paths import RunPaths
from onward.runs.secrets import Blanker

_log = logger(__name__)

MAX_FILE_BYTES = 2**20
MAX_TOTAL_BYTES = 16 * 2**20
MAX_FILES = 1000
MAX_ENTRIES = 20_000
MAX_ENTRIES_PER_FOLDER = 1000

_SECRET_NAMES = [
    ".env*",
    "*.env",
    "*secret*",
    "*credential*",
    "*.pem",
    "*.key",
    ".netrc",
    ".pypirc",
]
_CODE = {".py", ".pyi", ".pyx", ".sh", ".c", ".cc", ".cpp", ".h", ".hpp", ".cu", ".cuh"}
# Not JSON, which in a project's folders is far more often data or a service's key than a config.
_SETTINGS = ["*.yml", "*.yaml", "*.toml", "setup.cfg", "requirements*.txt"]
_NAME_THEIR_VALUES = {".sh", ".yml", ".yaml", ".toml", ".cfg", ".diff"}
_FOREIGN_FOLDERS = {"__pycache__", "site-packages", "node_modules", "build"}
_FOREIGN_FOLDERS |= {"wandb", "mlruns", "lightning_logs"}
# Of an environment, and of Hydra's output.
_FOREIGN_MARKS = ["pyvenv.cfg", "conda-meta", ".hydra", "multirun.yaml"]
_LOG_VERSION = re.compile(r"version_\d+")  # Lightning's loggers write `hparams.yaml` into these.
_DATA_FOLDERS = {"data", "dataset", "datasets"}

MAX_OUTPUT_BYTES = 4 * 2**20
_TIMEOUT_SECONDS = 5
_COMPUTING_PACKAGES = ("torch", "numpy", "tensorflow", "keras")

_CREDENTIALS = re.compile(r"(?<=://)[^/]*@|[?#].*")
_DISTRIBUTION = re.compile(r"([^-]+)-([^-]+).*\.(?:dist|egg)-info")


@dataclass(frozen=True)
class LaunchPaths:
    """Names the files of one launch's record."""

    root: Path

    @classmethod
    def of(cls, run: RunPaths, launch: int) -> "LaunchPaths":
        return cls(run.source / f"launch-{launch:03d}")

    @property
    def record(self) -> Path:
        return self.root / "launch.json"

    @property
    def config(self) -> Path:
        return self.root / "config.yml"

    @property
    def diff(self) -> Path:
        return self.root / "git.diff"

    @property
    def files(self) -> Path:
        return self.root / "files"

    def edits(self, number: int) -> Path:
        """Holds the new content of files that were edited while the launch lived."""
        return self.root / f"edit-{number:03d}"


@dataclass(frozen=True)
class _Sources:
    """Describes the source files that were copied. `launch.json` holds it under `source`."""

    folder: str
    complete: bool  # False where a limit left files out
    checksums: dict[str, str]  # by path below `folder`


@dataclass(frozen=True)
class _Checkout:
    commit: str
    branch: str
    remotes: dict[str, str]


@dataclass(frozen=True)
class _Hardware:
    host: str
    system: str
    cpu: str
    cpu_count: int | None
    memory_bytes: int
    gpus: list[dict[str, str]]


@dataclass(frozen=True)
class _LaunchRecord:
    """Holds the content of `launch.json`, with its sections under their stored keys."""

    number: int
    time: str
    command: list[str]
    cwd: str
    script: str | None
    git: dict[str, Any] | None
    python: str
    packages: dict[str, str]
    hardware: dict[str, Any]
    source: dict[str, Any]


def record_launch(
    paths: RunPaths, launch: int, script: Path | None, command: Sequence[str], config_text: str
) -> list[str]:
    """Store a launch's record, and return the source files that changed since the one before."""
    changed: list[str] = []
    try:
        cwd = Path.cwd()
        script = script.resolve() if script else None
        folder = _project_folder(script, cwd)
        files, complete = _collect_sources(script, folder, paths.root.resolve())
        checksums = {name: xxhash.xxh3_64_hexdigest(content) for name, content in files.items()}
        sources = _Sources(str(folder), complete, checksums)
        if previous := _previous_sources(paths, launch):
            changed = _changed_files(previous, sources)

        began = datetime.now(UTC).isoformat(timespec="seconds")
        target, checkout = LaunchPaths.of(paths, launch), _git_checkout(folder)
        _store_files(target, files, config_text, _git_diff(folder) if checkout else None)
        record = _LaunchRecord(
            number=launch,
            time=began,
            command=list(command),
            cwd=str(cwd),
            script=str(script) if script else None,
            git=GIT_CHECKOUT.dump(checkout) if checkout else None,
            python=platform.python_version(),
            packages=package_versions(),
            hardware=HARDWARE.dump(_hardware()),
            source=SOURCES.dump(sources),
        )
        content = json.dumps(LAUNCH_RECORD.dump(record), indent=2).encode()
        # Written last, so that a launch that was cut short is never compared with.
        durable.replace_file(target.record, Blanker().blank(content))
    except Exception as error:
        # Whatever it is, a missing record is a smaller loss than a job that does not start.
        _log.warning(
            "The record of this launch in %s is incomplete: %s", paths.source.resolve(), error
        )
    return changed


def _store_files(
    target: LaunchPaths, files: dict[str, bytes], config_text: str, diff: bytes | None
) -> None:
    contents = {target.files / name: content for name, content in files.items()}
    contents[target.config] = config_text.encode(errors="backslashreplace")
    if diff:
        contents[target.diff] = diff
    blanker = Blanker()
    for path, content in contents.items():
        _write_blanked(path, content, blanker)


def _previous_sources(paths: RunPaths, launch: int) -> _Sources | None:
    """Return the source files of the last earlier launch whose record can be read."""
    earlier = (_sources_of(paths, number) for number in reversed(range(launch)))
    return next(filter(None, earlier), None)


def _sources_of(paths: RunPaths, launch: int) -> _Sources | None:
    with contextlib.suppress(OSError, ValueError, TypeError, KeyError, AttributeError):
        stored = json.loads(LaunchPaths.of(paths, launch).record.read_bytes())
        record = _LaunchRecord(**LAUNCH_RECORD.load(stored))
        return _Sources(**SOURCES.load(record.source))
    return None


def _changed_files(previous: _Sources, present: _Sources) -> list[str]:
    before, now = previous.checksums, present.checksums
    changed = [name for name in now if name in before and before[name] != now[name]]
    # A file that a limit left out of one of the two lists is neither new nor gone.
    changed += [name for name in before if not os.path.exists(Path(present.folder, name))]
    if previous.complete:
        changed += [name for name in now if name not in before]
    return sorted(changed)


def recorded_sources(paths: RunPaths, launch: int) -> tuple[Path, dict[Path, str]]:
    """Return the project's folder in a launch's record, and the checksums of its files."""
    sources = _sources_of(paths, launch) or _Sources(os.sep, False, {})
    folder = Path(sources.folder)
    return folder, {folder / name: checksum for name, checksum in sources.checksums.items()}


def record_edits(target: Path, project: Path, files: Sequence[Path]) -> None:
    """Copy edited files of the project into a folder, as far as the disk allows."""
    for file in files:
        if (content := read_source(file)) is not None:
            copy = target / file.relative_to(project)
            with contextlib.suppress(OSError):
                _write_blanked(copy, content, Blanker())


def changed_since(paths: RunPaths, launch: int, moved: tuple[str, str] | None = None) -> str | None:
    """Name a source file, a library or the hardware that now differs from that launch's record.

    `moved` is the folder that it was typed in, and the one that stands for that now.
    """
    with contextlib.suppress(OSError, ValueError, TypeError, KeyError, AttributeError):
        stored = json.loads(LaunchPaths.of(paths, launch).record.read_bytes())
        record = _LaunchRecord(**LAUNCH_RECORD.load(stored))
        sources = _Sources(**SOURCES.load(record.source))
        project = sources.folder
        if moved and moved[0] != moved[1]:
            project = os.path.join(moved[1], os.path.relpath(project, moved[0]))
        for name, checksum in sources.checksums.items():
            content = read_source(Path(project, name))
            if content is None or xxhash.xxh3_64_hexdigest(content) != checksum:
                return name
        packages = package_versions()
        for name in _COMPUTING_PACKAGES:
            if packages.get(name) != record.packages.get(name):
                return f"the version of {name}"
        then, now = _Hardware(**HARDWARE.load(record.hardware)), _hardware()
        if (then.cpu, then.gpus) != (now.cpu, now.gpus):
            return "the hardware"
    return None


def script_texts(script: Path, cwd: Path) -> list[bytes]:
    """Return the present text of a script, and of the project's modules that it imports."""
    files = _imported_from(script, _project_folder(script, cwd))
    return [text for file in files if (text := read_source(file)) is not None]


def _write_blanked(path: Path, content: bytes, blanker: Blanker) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(blanker.blank(content, by_name=path.suffix in _NAME_THEIR_VALUES))


# Collecting the project's source files


def _collect_sources(script: Path | None, folder: Path, run: Path) -> tuple[dict[str, bytes], bool]:
    """Read the script, the modules that it imports, and then the rest of its project, top down.

    Return the contents by path below `folder`, and whether every file fitted within the limits.
    """
    paths = list(_imported_from(script, folder)) if script else []
    complete = True
    if not _is_shared(folder):
        rest, complete = _search(folder, run)
        paths += rest
    files: dict[str, bytes] = {}
    bytes_left = MAX_TOTAL_BYTES
    for path in dict.fromkeys(paths):
        if (content := read_source(path)) is None:
            continue
        bytes_left -= len(content)
        if bytes_left < 0 or len(files) == MAX_FILES:
            return files, False
        files[path.relative_to(folder).as_posix()] = content
    return files, complete


def _project_folder(script: Path | None, cwd: Path) -> Path:
    if script is None or (script.is_relative_to(cwd) and not _is_shared(cwd)):
        return cwd
    return script.parent


def _is_shared(folder: Path) -> bool:
    """Tell whether a folder holds much that has nothing to do with any one project."""
    commons = [os.path.expanduser("~"), tempfile.gettempdir(), "/tmp"]
    return any(Path(common).resolve().is_relative_to(folder.resolve()) for common in commons)


def read_source(path: Path) -> bytes | None:
    """Return a source file's content, or None if it is gone or too large to be one."""
    try:
        if path.is_file() and path.stat().st_size <= MAX_FILE_BYTES:
            return path.read_bytes()
    except OSError:
        pass
    return None


def _matches(name: str, patterns: list[str]) -> bool:
    return any(fnmatch.fnmatch(name.lower(), pattern) for pattern in patterns)


def _imported_from(script: Path, folder: Path) -> Iterator[Path]:
    """Yield the script, and the project's modules that it reaches by import statements."""
    waiting, seen = deque([script]), {script}
    while waiting and len(seen) <= MAX_FILES:
        yield (file := waiting.popleft())
        for level, names in _imports(file):
            bases = file.parents[level - 1 : level] if level else (script.parent, folder)
            for module in (path for base in bases for path in _module_files(base, names)):
                is_new = module not in seen and module.is_relative_to(folder)
                if is_new and not _matches(module.name, _SECRET_NAMES):
                    seen.add(module)
                    waiting.append(module)


def _imports(file: Path) -> Iterator[tuple[int, list[str]]]:
    """Yield the leading dots and the names of everything that a file may import as a module."""
    try:
        tree = ast.parse(read_source(file) or b"")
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
    """Return the source files below a folder, and whether the search saw everything."""
    found = []
    waiting, entries_left, complete = deque([top]), MAX_ENTRIES, True
    while waiting and entries_left > 0:
        folder = waiting.popleft()
        entries = _entries(folder)
        entries_left -= len(entries) + 1
        if len(entries) == MAX_ENTRIES_PER_FOLDER:
            complete = False
        holds_data = not _DATA_FOLDERS.isdisjoint(folder.relative_to(top).parts)
        for entry in entries:
            if entry.name.startswith(".") or _matches(entry.name, _SECRET_NAMES):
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
    marks = [RunPaths(folder).record, *(folder / name for name in _FOREIGN_MARKS)]
    if _LOG_VERSION.fullmatch(folder.name):
        marks.append(folder / "hparams.yaml")
    return folder.name in _FOREIGN_FOLDERS or any(map(os.path.exists, marks))


# Describing the checkout, the packages and the hardware


def _output(command: list[str], cwd: Path | None = None) -> bytes | None:
    """Return the start of a program's output, or None if it is missing, fails or is too slow."""
    try:
        process = subprocess.Popen(
            command,
            cwd=cwd,
            # Otherwise git takes the index's lock, and the user's own commit may fail on it.
            env=os.environ | {"GIT_OPTIONAL_LOCKS": "0"},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )
    except OSError:
        return None
    deadline = threading.Timer(_TIMEOUT_SECONDS, process.kill)
    deadline.daemon = True
    deadline.start()
    with process:
        output = process.stdout.read(MAX_OUTPUT_BYTES) if process.stdout else b""
    deadline.cancel()
    return output if process.returncode == 0 or len(output) == MAX_OUTPUT_BYTES else None


def _lines(command: list[str], cwd: Path | None = None) -> list[str]:
    return (_output(command, cwd) or b"").decode(errors="replace").splitlines()


def _git_checkout(folder: Path) -> _Checkout | None:
    """Describe the repository that holds a folder, if one does, without any credentials."""
    head = _lines(["git", "rev-parse", "HEAD", "--abbrev-ref", "HEAD"], folder)
    if len(head) != 2:
        return None
    remotes: dict[str, str] = {}
    for line in _lines(["git", "remote", "--verbose"], folder):
        name, _, url = line.removesuffix(" (fetch)").partition("\t")
        remotes.setdefault(name, _CREDENTIALS.sub("", url))
    return _Checkout(commit=head[0], branch=head[1], remotes=remotes)


def _git_diff(folder: Path) -> bytes | None:
    """Return the uncommitted changes, staged or not, but none to files that hold secrets."""
    top = _lines(["git", "rev-parse", "--show-toplevel"], folder)
    # A repository of the whole home folder tracks shell profiles, and the keys in them.
    if not top or _is_shared(Path(top[0])):
        return None
    plain_patch = ["--no-color", "--no-ext-diff", "--no-textconv"]
    excluded = [
        f":(exclude,glob,icase)**/{name}{inside}"
        for name in _SECRET_NAMES
        for inside in ("", "/**")
    ]
    diff = _output(["git", "diff", *plain_patch, "HEAD", "--", ".", *excluded], Path(top[0]))
    if diff and len(diff) == MAX_OUTPUT_BYTES:
        return diff + b"\n[The rest of the diff is left out for its size.]\n"
    return diff


def package_versions() -> dict[str, str]:
    """Read versions off the metadata folders' names: opening each takes a second on a cluster."""
    versions: dict[str, str] = {}
    for folder in sys.path:
        with contextlib.suppress(OSError):
            for match in filter(None, map(_DISTRIBUTION.fullmatch, os.listdir(folder or "."))):
                versions.setdefault(re.sub(r"[_.]+", "-", match[1]).lower(), match[2])
    return dict(sorted(versions.items()))


def _hardware() -> _Hardware:
    query = "--query-gpu=name,memory.total,driver_version"
    gpus = _lines(["nvidia-smi", query, "--format=csv,noheader"])
    return _Hardware(
        host=platform.node(),
        system=f"{platform.system()} {platform.release()} {platform.machine()}",
        cpu=_cpu_name(),
        cpu_count=os.cpu_count(),
        memory_bytes=psutil.virtual_memory().total,
        gpus=[dict(zip(GPU_COLUMNS, line.split(", "), strict=False)) for line in gpus],
    )


def _cpu_name() -> str:
    with contextlib.suppress(OSError), open("/proc/cpuinfo", errors="replace") as lines:
        for line in lines:
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.machine()
