"""Reads and appends to `journal.jsonl`: what happened to a run, in order. It only grows.

A decision is an event that changes the result, such as a skipped sample. It is on disk before it
takes effect, and a restart replays it at its step. `format.Event` names all events.
"""

import contextlib
import json
import time
from collections.abc import Iterator
from pathlib import Path

from onward.format import DECISION_FACTS, Event
from onward.runs import durable
from onward.runs.lines import Entry, LineWriter, read_entries, read_lines
from onward.runs.secrets import Blanker

DECISIONS = tuple(DECISION_FACTS)
_CHANGES = (Event.CHANGED, Event.SOURCE_CHANGED, Event.DECISIONS_DROPPED)
# The facts that quote the user's text, and that no replay reads.
_TEXTS = ("cause", "report", "old", "new", "index")


def read_journal(path: Path) -> Iterator[Entry]:
    """Yield the events, oldest first, without the lines that are torn or damaged."""
    return (entry for entry in read_entries(path) if isinstance(entry.get("event"), str))


def _is_decision(entry: Entry) -> bool:
    """Tell whether an event is a decision with all the facts that its replay needs.

    A damaged one is skipped like a torn line. If its cause remains, it is made again.
    """
    facts = DECISION_FACTS.get(entry["event"])
    return facts is not None and all(
        isinstance(entry.get(name), kind) for name, kind in {"step": (int,), **facts}.items()
    )


def append_event(path: Path, event: str, facts: Entry) -> None:
    """Add an event from a process that does not hold the folder, such as a rank under torchrun."""
    line = json.dumps(_entry(event, facts)) + "\n"
    with contextlib.suppress(OSError):
        durable.append(path, line.encode(), wait=event in DECISIONS)


def _entry(event: str, facts: Entry) -> Entry:
    texts = {name: Blanker().text(facts[name]) for name in _TEXTS if type(facts.get(name)) is str}
    return {"time": round(time.time(), 3), "event": event, **facts, **texts}


class Journal:
    """Appends to the journal, and tracks the decisions in force and the number of attempts."""

    def __init__(self, path: Path) -> None:
        self._file = LineWriter(path)
        self.decisions: list[Entry] = []
        self.changes: list[Entry] = []  # those of this launch, after which results may differ
        self.own_checkpoints: dict[str, list[str]] = {}  # the latest that each loop has named
        self.attempts = self.launches = 0
        self.damaged_lines = 0  # that no launch has reported
        for entry in read_lines(path):
            if entry and isinstance(entry.get("event"), str):
                self._apply(entry)
            else:
                self.damaged_lines += 1

    def write(self, event: str, **facts: object) -> None:
        """Add an event. A decision is on disk when this returns, unless the disk refuses it."""
        entry = _entry(event, facts)
        self._apply(entry)
        # A file that is edited during the launch need not be loaded, so results may well match.
        if event in _CHANGES and "attempt" not in facts:
            self.changes.append(entry)
        with contextlib.suppress(OSError):  # No checkpoint counts until `sync` has succeeded.
            self._file.append([entry], wait=event in DECISIONS)

    def drop_decisions(self, first_step: int) -> None:
        """Void the decisions from this step on, so that no restart replays them."""
        if any(decision["step"] >= first_step for decision in self.decisions):
            self.write(Event.DECISIONS_DROPPED, step=first_step)

    def _apply(self, entry: Entry) -> None:
        if entry["event"] == Event.ATTEMPT:
            self.attempts += 1
        elif entry["event"] == Event.LAUNCH:
            self.launches += 1
        elif entry["event"] == Event.RECOVERED and isinstance(entry.get("launches"), int):
            self.launches, self.damaged_lines = entry["launches"], 0
        elif entry["event"] == Event.OWN_CHECKPOINTS and isinstance(entry.get("paths"), list):
            self.own_checkpoints[str(entry.get("loop"))] = list(map(str, entry["paths"]))
        elif entry["event"] in DECISIONS and not _is_decision(entry):
            self.damaged_lines += 1
        if not isinstance(entry.get("step"), int):
            return
        if _is_decision(entry):
            self.decisions.append(entry)
        elif entry["event"] == Event.DECISIONS_DROPPED:
            self.decisions = [
                decision for decision in self.decisions if decision["step"] < entry["step"]
            ]

    def sync(self) -> None:
        """Put every event so far on disk, or raise an `OSError`."""
        self._file.append([], wait=True)
