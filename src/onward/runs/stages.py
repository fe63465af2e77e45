"""Finds the config that a run had at an earlier step, from the changes in its journal.

A fork goes over steps that its parent has made, and has to make them under the config of that time.
So its way is cut into *stages*. One ends at the step of the fork, and one wherever the config
changes. Each is trained by workers of its own, as if the run had been stopped and resumed there.
"""

import ast
import contextlib
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from onward.config.merging import SETTINGS_SECTION
from onward.config.tree import ABSENT, KeyPath, Tree, dotted, leaves, plain, value_at, walk
from onward.config.values import parse_key
from onward.format import Event
from onward.runs.journal import read_journal
from onward.runs.lines import Entry
from onward.runs.paths import RunPaths
from onward.runs.record import Record

# The settings that shape the steps. The others say where and how a launch runs, and hold at once.
_STAGED = (
    "precision",
    "deterministic",
    "strategy",
    "memory_cap",
    "max_nonfinite",
    "max_bad_samples",
    "best",
)
_KEYWORDS = "start."  # begins the keys of what the script gives to `onward.start`
_NOT_FINITE = {"inf": math.inf, "nan": math.nan}


@dataclass(frozen=True)
class Stage:
    """Holds the config that a fork trains under, up to the step `end`."""

    tree: Tree
    end: int


def stage_at(paths: RunPaths, record: Record, tree: Mapping[Any, Any], step: int) -> Stage | None:
    """Return the stage that a step lies in, or None if `tree`, the run's config, holds there."""
    if not record.parent:
        return None
    earlier, undone = config_at(tree, list(read_journal(paths.journal)), step)
    ends = [end for end in (record.parent.step, *(e["step"] for e in undone)) if end > step]
    return Stage(earlier, min(ends)) if ends else None


def is_staged(key: str) -> bool:
    """Tell whether a dotted key of the config waits for its step."""
    section, _, name = key.partition(".")
    return section != SETTINGS_SECTION or name.replace("-", "_") in _STAGED


def changes_in(events: Iterable[Entry]) -> list[Entry]:
    """Return the events that may tell of a change of the config that shapes the steps."""
    return [
        entry
        for entry in events
        if entry["event"] == Event.CHANGED and isinstance(entry.get("step"), int)
        if all(isinstance(entry.get(name), str) for name in ("key", "old", "new"))
        if is_staged(entry["key"])
    ]


def config_at(
    tree: Mapping[Any, Any], events: Sequence[Entry], step: int
) -> tuple[Tree, list[Entry]]:
    """Undo the changes that came after a step. Return that config, and the changes in order.

    A change counts only if the config has its new value. Others have been overridden since, or are
    about something else, such as a rate that the script declares.
    """
    earlier, undone = plain(dict(tree)), []
    for change in reversed(changes_in(events)):
        if change["step"] > step and _undo(earlier, change):
            undone.append(change)
    return earlier, undone[::-1]


def _undo(tree: Tree, change: Entry) -> bool:
    key = change["key"]
    path, value = next(((p, v) for p, v in leaves(tree) if dotted(p) == key), ((), ABSENT))
    if repr(value) != change["new"] or (not path and key.startswith(_KEYWORDS)):
        return False
    if change["old"] == repr(ABSENT):
        _remove(tree, path)
        return True
    with contextlib.suppress(ValueError, SyntaxError, LookupError, TypeError, RecursionError):
        _put(tree, path or _path_of(tree, key), _parse(change["old"]))
        return True
    return False


def _parse(text: str) -> Any:
    """Read a config's value from its `repr`."""

    class Numbers(ast.NodeTransformer):
        def visit_Name(self, node: ast.Name) -> ast.Constant:
            return ast.Constant(_NOT_FINITE[node.id])

    return ast.literal_eval(Numbers().visit(ast.parse(text, mode="eval")))


def _path_of(tree: Tree, key: str) -> KeyPath:
    """Spell a key that the config lacks. The sections that it has may hold dots in their names."""
    known = (path for path, _ in walk(tree) if f"{key}.".startswith(f"{dotted(path)}."))
    path = max(known, key=len, default=())
    rest = key.removeprefix(dotted(path)).removeprefix(".")
    return (*path, *map(parse_key, rest.split("."))) if rest else path


def _put(parent: Any, path: KeyPath, value: Any) -> None:
    key, *rest = path
    if isinstance(parent, list):
        parent.extend([None] * (key + 1 - len(parent)))
    if not rest:
        parent[key] = value
        return
    child = parent[key] if isinstance(parent, list) else parent.get(key)
    if not (child and isinstance(child, dict | list)):
        child = parent[key] = [] if type(rest[0]) is int else {}
    _put(child, tuple(rest), value)


def _remove(tree: Tree, path: KeyPath) -> None:
    """Remove a value, and the sections that it leaves empty."""
    while path:
        parent = value_at(tree, path[:-1])
        del parent[path[-1]]
        path = () if parent else path[:-1]
