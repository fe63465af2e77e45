"""Tells the user where a set-up that runs again loses the files that the loop has written."""

import contextlib
import itertools
import os
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePath

import psutil

from onward.format import Event
from onward.loop.attempt import Attempt
from onward.runs.journal import read_journal
from onward.state.changes import Baseline, join

_MOST_LOOKED_AT = 1000  # texts that may be paths; files in a folder; members of one object


def check_files(
    attempt: Attempt,
    variables: Mapping[str, object],
    baseline: Baseline,
    given: int,
    kept: set[str],
) -> None:
    """Look at what the set-up has opened and named, as the first loop begins.

    `given` is a digest of the config, the arguments and the code. If that has changed, another
    folder may be what the user wants. The files in `kept` are seen to by a trainer's adapter.
    """
    if not attempt.group.is_rank_zero:
        return
    paths = _paths(attempt, _named_values(variables, baseline))
    if attempt.is_resuming:
        warnings = list(_left_behind(attempt, paths, given))
    else:
        warnings = list(_emptied(kept))
        if paths:
            attempt.log_event(Event.SCRIPT_PATHS, paths=paths, given=given)
    for text in warnings:
        attempt.say(text)
        attempt.store.log_event(Event.SCRIPT_FILES_LOST, {"cause": text})


def _emptied(kept: set[str]) -> Iterator[str]:
    """Warn of each file that the script holds open in mode `w`."""
    files = psutil.Process().open_files()
    # What the shell has opened for it is inheritable, and is not opened again.
    safe = kept | {file.path for file in files if _is_inheritable(file.fd)}
    for path in sorted({f.path for f in files if getattr(f, "mode", "") == "w"} - safe):
        yield (
            f"a resume opens {path} anew, and so loses what the loop has written to it. "
            'Open it in mode "a".'
        )


def _is_inheritable(descriptor: int) -> bool:
    with contextlib.suppress(OSError):
        return os.get_inheritable(descriptor)
    return True  # A thread has closed it meanwhile.


def _left_behind(attempt: Attempt, paths: Mapping[str, str], given: int) -> Iterator[str]:
    """Warn of each path that the loop has written to, and that the script no longer names."""
    journal = read_journal(attempt.folder.pinned.journal) if paths else ()
    *_, first = [{}, *(entry for entry in journal if entry["event"] == Event.SCRIPT_PATHS)]
    if first.get("given") != given:
        return
    told: list[str] = []
    for old, name in sorted((old, name) for name, old in first["paths"].items() if name in paths):
        is_news = old not in paths.values() and not any(map(Path(old).is_relative_to, told))
        if is_news and _is_written_since(Path(old), first["time"]):
            told.append(old)
            yield (
                f"the script now sets {name} to {paths[name]}, but what the loop has written so "
                f"far is in {old}. To keep it together, use run.dir or a name that stays the same."
            )


def _is_written_since(path: Path, moment: float) -> bool:
    with contextlib.suppress(OSError):
        within = itertools.islice(path.rglob("*"), _MOST_LOOKED_AT)
        return any(each.lstat().st_mtime >= moment for each in itertools.chain([path], within))
    return False


def _named_values(
    variables: Mapping[str, object], baseline: Baseline
) -> Iterator[tuple[str, object]]:
    """Yield the variables, and the members of the objects that they lead to."""
    yield from variables.items()
    for path, entry in baseline.by_path.items():
        items = entry.items if isinstance(entry.items, dict) else {}
        for members in (entry.attributes or {}, items):
            if len(members) <= _MOST_LOOKED_AT and not entry.bulk:
                yield from ((join(path, k), v) for k, v in members.items() if type(k) is str)


def _paths(attempt: Attempt, values: Iterator[tuple[str, object]]) -> dict[str, str]:
    """Pick the values that name a folder, or something in one, outside the run's folder."""
    texts = ((name, str(v)) for name, v in values if type(v) is str or isinstance(v, PurePath))
    found, run = {}, attempt.folder.path.resolve()
    for name, text in itertools.islice(texts, _MOST_LOOKED_AT):
        # Any other text stays out of the journal, as it may be a secret.
        is_path = os.path.isdir(text) or os.path.isdir(os.path.dirname(text).rstrip(os.sep))
        if is_path and "\0" not in text and not Path(os.path.realpath(text)).is_relative_to(run):
            found[name] = os.path.abspath(text)
    return found
