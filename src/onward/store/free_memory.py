"""Measures the memory that this process may still take, on its machine and in its cgroups."""

import contextlib
import functools
from pathlib import Path
from typing import NamedTuple

import psutil

_ROOT = Path("/sys/fs/cgroup")
SHORTEST_PAUSE, _LONGEST_PAUSE = 0.1, 1.0  # seconds between two looks at the memory
_FASTEST_FILLING = 20 << 30  # bytes a second, by all of a machine's processes


class _Files(NamedTuple):
    limit: str
    usage: str
    events: str
    cache_keys: tuple[str, str]


_V1 = _Files(
    "memory.limit_in_bytes",
    "memory.usage_in_bytes",
    "memory.oom_control",
    ("total_active_file", "total_inactive_file"),
)
_V2 = _Files("memory.max", "memory.current", "memory.events", ("active_file", "inactive_file"))


@functools.cache
def _groups() -> list[tuple[Path, _Files]]:
    """List the memory control groups that this process is in, innermost first."""
    groups = []
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if controllers in ("", "memory"):
                files, inner = (_V1 if controllers else _V2), Path(name.lstrip("/"))
                folders = [_ROOT / controllers / part for part in (inner, *inner.parents)]
                groups += [(path, files) for path in folders if (path / files.limit).exists()]
    return groups


def _counters(path: Path) -> dict[str, int]:
    return {key: int(value) for key, value in map(str.split, path.read_text().splitlines())}


def _rooms() -> list[tuple[int, int]]:
    """Return the free bytes and all bytes under each limit. File caches count as free."""
    machine = psutil.virtual_memory()
    rooms = [(machine.available, machine.total)]
    for folder, files in _groups():
        with contextlib.suppress(OSError, ValueError, KeyError):  # No limit reads as "max".
            limit = int((folder / files.limit).read_text())
            if limit < machine.total:
                counters = _counters(folder / "memory.stat")
                cache = sum(counters[key] for key in files.cache_keys)
                rooms.append((limit - int((folder / files.usage).read_text()) + cache, limit))
    return rooms


class FreeMemory(NamedTuple):
    """What is free at one moment, each under the limit that leaves the least."""

    size: int  # bytes
    share: float


def free_memory() -> FreeMemory:
    rooms = _rooms()
    size = max(min(free for free, _ in rooms), 0)
    return FreeMemory(size, min(free / max(limit, 1) for free, limit in rooms))


def available_memory() -> int:
    """Return the bytes that are free under the tightest limit."""
    return free_memory().size


def pause_for(free: int) -> float:
    """Return the seconds until the next look at the memory, in which so much cannot run out."""
    return min(max(free / _FASTEST_FILLING, SHORTEST_PAUSE), _LONGEST_PAUSE)


def is_killed_as_a_group() -> bool:
    """Tell whether a kill for memory ends all processes of the container, as under Kubernetes."""
    for folder, _ in _groups():
        with contextlib.suppress(OSError):
            if (folder / "memory.oom.group").read_text().strip() == "1":
                return True
    return False


def kernel_kills() -> int:
    """Count the kernel's kills for memory: in this control group if it tells, else on the host."""
    for path in [*(folder / files.events for folder, files in _groups()), Path("/proc/vmstat")]:
        with contextlib.suppress(OSError, ValueError, KeyError):
            return _counters(path)["oom_kill"]
    return 0
