"""What a launch ran on: the git checkout, the installed packages and the hardware."""

import contextlib
import os
import platform
import re
import subprocess
import sys
import threading
from pathlib import Path
from typing import Any

import psutil

from onward.runs.source_files import SECRET_NAMES, is_shared

MAX_OUTPUT_BYTES = 4 * 2**20
_TIMEOUT_SECONDS = 5

_CREDENTIALS = re.compile(r"(?<=://)[^/]*@|[?#].*")
_DISTRIBUTION = re.compile(r"([^-]+)-([^-]+).*\.(?:dist|egg)-info")


def _output(command: list[str], cwd: Path | None = None) -> bytes | None:
    """The start of a program's output, or None if it is missing, fails or takes too long."""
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


def git_checkout(folder: Path) -> dict[str, Any] | None:
    """The commit, branch and remotes of the repository that holds a folder, if one does."""
    head = _lines(["git", "rev-parse", "HEAD", "--abbrev-ref", "HEAD"], folder)
    if len(head) != 2:
        return None
    remotes: dict[str, str] = {}
    for line in _lines(["git", "remote", "--verbose"], folder):
        name, _, url = line.removesuffix(" (fetch)").partition("\t")
        remotes.setdefault(name, _CREDENTIALS.sub("", url))
    return {"commit": head[0], "branch": head[1], "remotes": remotes}


def git_diff(folder: Path) -> bytes | None:
    """A repository's uncommitted changes, staged or not, but none to files that hold secrets."""
    top = _lines(["git", "rev-parse", "--show-toplevel"], folder)
    # A repository of the whole home folder tracks shell profiles, and the keys in them.
    if not top or is_shared(Path(top[0])):
        return None
    plain_patch = ["--no-color", "--no-ext-diff", "--no-textconv"]
    excluded = [
        f":(exclude,glob,icase)**/{name}{inside}" for name in SECRET_NAMES for inside in ("", "/**")
    ]
    diff = _output(["git", "diff", *plain_patch, "HEAD", "--", ".", *excluded], Path(top[0]))
    if diff and len(diff) == MAX_OUTPUT_BYTES:
        return diff + b"\n[The rest of the diff is left out for its size.]\n"
    return diff


def package_versions() -> dict[str, str]:
    """From the names of the metadata folders: opening each would take a second on a cluster."""
    versions: dict[str, str] = {}
    for folder in sys.path:
        with contextlib.suppress(OSError):
            for match in filter(None, map(_DISTRIBUTION.fullmatch, os.listdir(folder or "."))):
                versions.setdefault(re.sub(r"[_.]+", "-", match[1]).lower(), match[2])
    return dict(sorted(versions.items()))


def hardware() -> dict[str, Any]:
    columns = ["name", "memory.total", "driver_version"]
    gpus = _lines(["nvidia-smi", f"--query-gpu={','.join(columns)}", "--format=csv,noheader"])
    return {
        "host": platform.node(),
        "system": f"{platform.system()} {platform.release()} {platform.machine()}",
        "cpu": _cpu_name(),
        "cpu_count": os.cpu_count(),
        "memory_bytes": psutil.virtual_memory().total,
        "gpus": [
            dict(zip(["name", "memory", "driver"], line.split(", "), strict=False)) for line in gpus
        ],
    }


def _cpu_name() -> str:
    with contextlib.suppress(OSError), open("/proc/cpuinfo", errors="replace") as lines:
        for line in lines:
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.machine()
