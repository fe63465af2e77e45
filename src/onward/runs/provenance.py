"""The record of each launch: enough to say later what ran, and what changed since."""

import json
import logging
import os
import platform
import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import xxhash

from onward.runs import durable, environment
from onward.runs.paths import RunPaths
from onward.runs.source_files import Sources, collect_sources

_log = logging.getLogger(__name__)

_SECRET_VARIABLE = re.compile(r"SECRET|PASSW|(TOKEN|KEY|KEY_ID|CREDENTIALS?)$", re.IGNORECASE)
_URL_PASSWORD = re.compile(r"://[^/:@]*:([^/@]+)@")
# Shorter values, such as `1` or `true`, would be blanked out of every file.
_SHORTEST_SECRET = 8
_REDACTED = "<redacted>"


@dataclass(frozen=True)
class LaunchPaths:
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


def record_launch(
    paths: RunPaths, launch: int, script: Path | None, command: Sequence[str], config_text: str
) -> list[str]:
    """Store a launch's record, and return the source files that changed since the one before."""
    changed: list[str] = []
    try:
        cwd = Path.cwd()
        script = script.resolve() if script else None
        sources = collect_sources(script, cwd, paths.root.resolve())
        changed = _changed(_previous_record(paths, launch), sources)
        facts = {
            "launch": launch,
            "time": datetime.now(UTC).isoformat(timespec="seconds"),
            "command": list(command),
            "cwd": str(cwd),
            "script": script and str(script),
        }
        _store(LaunchPaths.of(paths, launch), facts, sources, config_text)
    except Exception as error:
        # Whatever it is, a missing record is a smaller loss than a job that does not start.
        _log.warning("The record of this launch in %s is incomplete: %s", paths.source, error)
    return changed


def _store(target: LaunchPaths, facts: dict[str, Any], sources: Sources, config_text: str) -> None:
    secrets = _secrets()
    checkout = environment.git_checkout(sources.folder)
    diff = environment.git_diff(sources.folder) if checkout else None
    contents = {target.files / name: content for name, content in sources.files.items()}
    contents[target.config] = config_text.encode(errors="backslashreplace")
    if diff:
        contents[target.diff] = diff
    for path, content in contents.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(_without(secrets, content))
    record = facts | {
        "git": checkout,
        "python": platform.python_version(),
        "packages": environment.package_versions(),
        "hardware": environment.hardware(),
        "source": {
            "folder": str(sources.folder),
            "complete": sources.complete,
            "files": _checksums(sources),
        },
    }
    # Written last, so that a launch that was cut short is never compared with.
    durable.replace_file(target.record, _without(secrets, json.dumps(record, indent=2).encode()))


def without_secrets(text: str) -> str:
    """Text with the values of this process's secret variables blanked out."""
    return os.fsdecode(_without(_secrets(), os.fsencode(text)))


def _secrets() -> list[bytes]:
    """The environment is never stored, but a shell may have expanded it into the command line."""
    values = [value for name, value in os.environ.items() if _SECRET_VARIABLE.search(name)]
    values += _URL_PASSWORD.findall(" ".join(os.environ.values()))
    values = [value for value in values if len(value) >= _SHORTEST_SECRET]
    spellings = {spelling for value in values for spelling in (value, json.dumps(value)[1:-1])}
    return sorted(map(os.fsencode, spellings), key=len, reverse=True)


def _without(secrets: list[bytes], content: bytes) -> bytes:
    for secret in secrets:
        content = content.replace(secret, _REDACTED.encode())
    return content


def _checksums(sources: Sources) -> dict[str, str]:
    return {name: xxhash.xxh3_64_hexdigest(content) for name, content in sources.files.items()}


def _previous_record(paths: RunPaths, launch: int) -> Any:
    for earlier in reversed(range(launch)):
        try:
            return json.loads(LaunchPaths.of(paths, earlier).record.read_bytes())
        except (OSError, ValueError):
            continue
    return None


def _changed(previous: Any, sources: Sources) -> list[str]:
    if previous is None:
        return []
    before, now = previous["source"]["files"], _checksums(sources)
    changed = [name for name in now if name in before and before[name] != now[name]]
    # A file that a limit left out of one of the two lists is neither new nor gone.
    changed += [name for name in before if not os.path.exists(sources.folder / name)]
    if previous["source"]["complete"]:
        changed += [name for name in now if name not in before]
    return sorted(changed)
