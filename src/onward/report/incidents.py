"""From the journal's events to what a person would say had happened."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from onward.config.units import counted, format_duration
from onward.runs import journal
from onward.runs.lines import Entry

_ENDINGS = ("finished", "stopped", "failed")
_DIED = "the whole launch ended without notice, as after a SIGKILL or a power cut"
# These may strike at every step, so neighbours with one cause are told as one.
_GROUPED = ("out of memory", "skipped update", "skipped sample")


@dataclass(frozen=True)
class Incident:
    kind: str
    step: int | None
    time: float | None
    cause: str
    report: str = ""  # a traceback, or the stacks of a hang
    rank: int | None = None
    steps_lost: int | None = None
    seconds_lost: float | None = None
    count: int = 1
    last_step: int | None = None  # where a group of them ends

    @property
    def cost(self) -> str:
        steps = [counted(self.steps_lost, "step")] if self.steps_lost is not None else []
        seconds = [format_duration(self.seconds_lost)] if self.seconds_lost is not None else []
        return ", ".join(steps + seconds)

    @property
    def story(self) -> str:
        rank = f"rank {self.rank}: " if self.rank is not None else ""
        until = (
            f", up to step {self.last_step:,}" if self.last_step not in (None, self.step) else ""
        )
        return rank + self.cause + (f" ({self.count:,} times{until})" if self.count > 1 else "")


def incidents_of(entries: Iterable[Entry], died: Incident | None = None) -> list[Incident]:
    """`died` is how the latest launch ended, if the journal cannot know."""
    found: list[Incident] = []
    open_failure = None  # its place in `found`, until a restart or the run's end follows
    unended: Incident | None = None
    samples: dict[str, int] = {}  # by cause: the place in `found`
    for entry in entries:
        event, step, moment = entry["event"], _whole(entry, "step"), _seconds(entry, "time")
        if event == "launch":
            found += [unended] if unended else []
            unended, open_failure = Incident("died", None, moment, _DIED), None
        elif event in _ENDINGS:
            unended = None
        elif unended:
            unended = replace(unended, step=unended.step if step is None else step, time=moment)

        if event == "restart" and open_failure is not None:
            steps, seconds = _whole(entry, "steps_lost"), _seconds(entry, "seconds_lost")
            failure = found[open_failure]
            found[open_failure] = replace(
                failure, kind="restart", steps_lost=steps, seconds_lost=seconds
            )
            open_failure = None
        elif event == "failed" and open_failure is not None:
            found[open_failure] = replace(found[open_failure], kind="failed")
        elif told := _told(entry):
            report, rank = str(entry.get("report") or ""), _whole(entry, "rank")
            new = Incident(told[0], step, moment, told[1], report, rank)
            place = len(found) - 1
            if event == journal.UNREADABLE_SAMPLE:  # It comes again in every epoch.
                place = samples.setdefault(new.cause, len(found))
            if 0 <= place < len(found) and _is_repeat(found[place], new):
                found[place] = replace(found[place], count=found[place].count + 1, last_step=step)
            else:
                open_failure = len(found) if event == "failure" else open_failure
                found.append(new)
    return [*found, replace(died, cause=_DIED)] if died else found


def _is_repeat(old: Incident, new: Incident) -> bool:
    return new.kind in _GROUPED and (old.kind, old.cause) == (new.kind, new.cause)


def _told(entry: Entry) -> tuple[str, str] | None:
    """An event's kind and cause, or None if it is no incident."""
    fact = {key: str(value) for key, value in entry.items()}.get
    match entry["event"]:
        case "failure":
            return "failure", fact("cause", "")
        case "failed":
            return "failed", fact("cause", "the script ended with an error")
        case "stopped":
            return "stopped", fact("cause", "the run was asked to stop")
        case "requeue":
            return "requeued", f"Slurm job {fact('job')}, for {fact('cause')}"
        case "machines" if isinstance(entry.get("machines"), list):
            return "machines", f"taking part: {', '.join(map(str, entry['machines']))}"
        case "damaged_checkpoint":
            return "damaged checkpoint", f"{fact('name')}: {fact('cause')}"
        case "passed_over":
            return "damaged checkpoint", f"{fact('file')}: {fact('cause')}"
        case "save_failed":
            return "failed save", fact("cause", "")
        case "changed":
            return "changed", f"{fact('key')}: {fact('old')} -> {fact('new')}"
        case "source_changed" if isinstance(entry.get("files"), list):
            return "changed", f"source: {', '.join(map(str, entry['files']))}"
        case journal.OUT_OF_MEMORY if entry.get("samples") == 1:
            return "skipped sample", "a sample did not fit in memory even alone"
        case journal.OUT_OF_MEMORY:
            return "out of memory", f"{fact('samples')} samples did not fit, and were split"
        case journal.UNREADABLE_SAMPLE:
            return "skipped sample", f"sample {fact('index')} of {fact('loader')}: {fact('cause')}"
        case journal.NONFINITE_UPDATE:
            return "skipped update", f"{fact('cause')} was non-finite"
        case journal.POISONOUS_STEP:
            return "skipped step", f"it made {fact('weight')} non-finite"
    return None


def _whole(entry: Entry, key: str) -> int | None:
    value = entry.get(key)
    return value if isinstance(value, int) else None


def _seconds(entry: Entry, key: str) -> float | None:
    value: Any = entry.get(key)
    return value if isinstance(value, int | float) and 0 <= value < 1e11 else None
