"""What a run's journal means for the replay of one step. Pure functions of its events."""

from collections.abc import Sequence

from onward.runs.journal import LESSONS, OUT_OF_MEMORY
from onward.runs.lines import Entry


def lessons_for(events: Sequence[Entry], step: int) -> list[Entry]:
    """The lessons that led up to a step.

    Of the step's own, only its splits stay. The others would skip what the user wants to see.
    """
    lessons: list[Entry] = []
    dropped_from = None
    for entry in events:
        # A failed run drops its lessons for the next launch. Until then they are still its story.
        if entry["event"] == "launch" and dropped_from is not None:
            lessons = [lesson for lesson in lessons if lesson["step"] < dropped_from]
            dropped_from = None
        elif not isinstance(entry.get("step"), int):
            continue
        elif entry["event"] == "lessons_dropped":
            dropped_from = entry["step"]
        elif entry["event"] in LESSONS:
            lessons.append(entry)
    return [
        lesson
        for lesson in lessons
        if lesson["step"] < step or (lesson["step"] == step and lesson["event"] == OUT_OF_MEMORY)
    ]


def raised_at(events: Sequence[Entry], step: int) -> bool:
    """Whether the run's last failure was an exception of the script's at this step."""
    failure = next((entry for entry in reversed(events) if entry["event"] == "failure"), {})
    return failure.get("step") == step and "Traceback (most" in str(failure.get("report"))


def changes_after(events: Sequence[Entry], start: int) -> list[str]:
    """Settings that the run had otherwise, for some of the steps from `start` on."""
    return [
        f"{entry.get('key')} changed from {entry.get('old')} to {entry.get('new')} at step {step}"
        for entry in events
        if entry["event"] == "changed" and isinstance(step := entry.get("step"), int)
        if step > start
    ]
