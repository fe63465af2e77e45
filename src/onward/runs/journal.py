"""The journal: what happened to a run, in order. It only grows."""

import contextlib
import json
import time
from collections.abc import Iterator
from pathlib import Path
from types import UnionType

from onward.runs import durable
from onward.runs.lines import Entry, LineWriter, read_entries

# Events that change the result. A restart replays each at its step.
OUT_OF_MEMORY = "out_of_memory"
UNREADABLE_SAMPLE = "unreadable_sample"
NONFINITE_UPDATE = "nonfinite_update"
POISONOUS_STEP = "poisonous_step"
# What the replay of each needs, beside its step.
_FACTS: dict[str, dict[str, type | UnionType]] = {
    OUT_OF_MEMORY: {"work": int, "first_sample": int, "samples": int, "size": int | float},
    UNREADABLE_SAMPLE: {"pass": str, "batch": int, "place": int},
    NONFINITE_UPDATE: {"work": int, "cause": str},
    POISONOUS_STEP: {},
}
LESSONS = tuple(_FACTS)

# Voids the decisions from its step on: the user will mend what they worked around.
_FORGET = "lessons_dropped"


def read_journal(path: Path) -> Iterator[Entry]:
    return (entry for entry in read_entries(path) if isinstance(entry.get("event"), str))


def is_lesson(entry: Entry) -> bool:
    """A damaged one is passed over like a torn line. If its cause remains, it is learnt again."""
    facts = _FACTS.get(entry["event"])
    return facts is not None and all(
        isinstance(entry.get(name), kind) for name, kind in {"step": int, **facts}.items()
    )


def append_event(path: Path, event: str, facts: Entry) -> None:
    """For a process that does not hold the run's folder, such as another rank under torchrun."""
    line = json.dumps({"time": round(time.time(), 3), "event": event, **facts}) + "\n"
    with contextlib.suppress(OSError):
        durable.append(path, line.encode(), wait=event in LESSONS)


class Journal:
    def __init__(self, path: Path) -> None:
        self._file = LineWriter(path)
        self.decisions: list[Entry] = []
        self.attempts = 0
        for entry in read_journal(path):
            self._take_in(entry)

    def write(self, event: str, **facts: object) -> None:
        """Add an event. A decision is on disk when this returns, unless the disk refuses it."""
        entry = {"time": round(time.time(), 3), "event": event, **facts}
        self._take_in(entry)
        with contextlib.suppress(OSError):  # No checkpoint counts until `sync` has succeeded.
            self._file.append([entry], wait=event in LESSONS)

    def forget_lessons(self, first_step: int) -> None:
        if any(decision["step"] >= first_step for decision in self.decisions):
            self.write(_FORGET, step=first_step)

    def _take_in(self, entry: Entry) -> None:
        self.attempts += entry["event"] == "attempt"
        if not isinstance(entry.get("step"), int):
            return
        if is_lesson(entry):
            self.decisions.append(entry)
        elif entry["event"] == _FORGET:
            self.decisions = [
                decision for decision in self.decisions if decision["step"] < entry["step"]
            ]

    def sync(self) -> None:
        self._file.append([], wait=True)
