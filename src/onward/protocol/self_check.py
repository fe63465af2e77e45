"""Compares the steps that an attempt redoes with what the attempt before computed for them.

A worker leaves fingerprints of each step on its status page: the loss and rates of `run.update`,
or a hash of a few weights after a hand-written step. Only rank 0's are read, as its loss and its
weights depend on what every rank has computed.
"""

import bisect
import contextlib
import json
from dataclasses import dataclass, field
from pathlib import Path

from onward.format import FINGERPRINTS_HEADER, VERDICT, Event, JobKind, Redone
from onward.protocol.status import FINGERPRINT, WorkerStatus
from onward.protocol.verdict import Verdict
from onward.runs.folder import RunFolder
from onward.runs.lines import Entry
from onward.runs.provenance import changed_since

# By step and part. The values are compared as text, under which NaN equals itself.
Fingerprints = dict[tuple[int, int], str]

_MOST_BYTES = FINGERPRINT.size << 17  # Beyond twice this, the oldest fingerprints are dropped.
_DECIDED = {
    Event.OUT_OF_MEMORY: "memory ran out, and the batch is cut anew",
    Event.UNREADABLE_SAMPLE: "a sample is now left out",
    Event.NONFINITE_UPDATE: "an update is now left out",
    Event.SKIPPED_STEP: "a step is now left out",
}


@dataclass(frozen=True)
class Conditions:
    """What an attempt has computed under. Fingerprints are comparable only while it stays."""

    launch: int
    resumed_at: int
    ranks: int
    varies: bool  # as on the status page
    command: list[str]
    fixed: dict[str, object]  # as in `run.json`

    def difference_from(self, before: "Conditions") -> str | None:
        """Say why no match with that attempt is promised. None if one is."""
        if self.varies or before.varies:
            return "a GPU repeats its bits only with --deterministic"
        if self.ranks != before.ranks:
            return "the number of processes has changed"
        if self.command != before.command:
            return "the command has changed"
        if self.fixed != before.fixed:
            return "the seed, lanes or threads have changed"
        return None


@dataclass
class _Comparison:
    """One attempt's way through the steps that it redoes."""

    before: Conditions
    unseen: set[tuple[int, int]]  # the keys of the fingerprints that it has yet to come to
    last_step: int  # that has any
    matched_steps: set[int] = field(default_factory=set)


class SelfCheck:
    """Gives each attempt that redoes steps a `Verdict`, and journals it.

    For each attempt that comes to its training, call `begin`, then `poll` a few times a second,
    and `end` once its workers are gone. The first of them that can tell returns the verdict, and
    `is_comparing` holds until then. An attempt that redoes nothing gets none.

    Where several attempts have computed a step, the first one's fingerprint stays the measure, so
    that repeating a wrong result does not pass for a match. The fingerprints are also appended to a
    file in the run folder, for the launch that follows if this one is killed as a whole.
    """

    def __init__(self, folder: RunFolder, status: WorkerStatus, decisions: int) -> None:
        """`decisions` is how many the journal held before this launch trained."""
        self._folder, self._status = folder, status
        self._file = FingerprintFile(folder.pinned.fingerprints)
        self._conditions, self._own = self._file.read()  # of the latest attempt
        if self._conditions and self._conditions.launch != folder.record.launches - 1:
            self._conditions = None
        self._expected: Fingerprints = {}  # of the attempts before that
        self._reached = folder.record.step  # by the last attempt that has ended
        self._read = 0  # how many fingerprints have been taken from the status page
        self._resumed_at = 0
        self._comparison: _Comparison | None = None
        self.is_following = False  # from `begin` to `end`
        # What the earlier fingerprints already reflect, of the journal's changes and decisions.
        self._known_changes: set[str] = set()
        self._known_decisions = decisions
        self._unapplied: list[Entry] = []  # decisions that the last attempt has left to the next
        self._was_spoilt = False
        self._differed_at: int | None = None  # the step of the last attempt's mismatch

    @property
    def is_comparing(self) -> bool:
        return self._comparison is not None

    def begin(self, step: int, ranks: int) -> Verdict | None:
        """Follow an attempt that has loaded its state, and goes on from `step`."""
        record, varies = self._folder.record, bool(self._status.varies)
        # Plain `python` records the script by its whole path.
        words = [Path(word).name for word in record.command.words[:1]] + record.command.words[1:]
        now = Conditions(record.launches, step, ranks, varies, words, dict(record.fixed))
        before, self._conditions = self._conditions, now
        self._resumed_at, self._read, self.is_following = step, 0, True
        if self._differed_at is not None and step > self._differed_at:
            self._expected = {}  # The state now holds the difference, which has been reported.
        self._differed_at = None
        earlier = parse(self._own, step) | self._expected
        # Going further back, it may redo steps from before a change.
        is_usable = before and before.resumed_at <= step
        self._expected = {k: v for k, v in earlier.items() if is_usable and k[0] >= step}
        self._own = bytearray()
        verdict = None
        if before and (self._expected or self._reached > step):
            if cause := now.difference_from(before) or self._new_change():
                verdict = self._not_promised(step, cause)
            elif self._expected:
                self._comparison = _Comparison(before, set(self._expected), max(self._expected)[0])
            else:
                verdict = self._conclude(Verdict(Redone.NOT_COMPARED, step))
        self._file.begin(now, pack(self._expected))
        return verdict

    def poll(self) -> Verdict | None:
        """Take in the worker's new fingerprints."""
        if not self.is_following or not self._conditions:
            return None
        if self._status.fingerprints < self._read:  # The program has started another script.
            self._read = 0
        data, self._read = self._status.fingerprints_since(self._read)
        self._own += data
        if len(self._own) > 2 * _MOST_BYTES:
            del self._own[:-_MOST_BYTES]
            self._file.begin(self._conditions, self._own)
        elif data:
            self._file.append(data)
        return self._compare(self._comparison, data) if self._comparison else None

    def end(self, is_planned: bool = False, is_spoilt: bool = False) -> Verdict | None:
        """Close the attempt.

        `is_planned` says that it has asked for the restart, and `is_spoilt` that it has found
        non-finite weights.
        """
        if not self.is_following:
            return None
        verdict = self.poll() or (self._so_far() if self._comparison else None)
        self.is_following, self._reached, self._was_spoilt = False, self._status.step, is_spoilt
        if decision := self._first_new_decision():
            self._forget_from(decision["step"])
        journal = self._folder.journal
        self._unapplied = [
            decision
            for decision in journal.decisions[self._known_decisions :]
            if decision["event"] == Event.SKIPPED_STEP
            or (is_planned and decision["step"] >= self._reached)
        ]
        self._known_decisions = len(journal.decisions)
        self._known_changes = set(map(_describe, journal.changes))
        return verdict

    def close(self, is_stopped: bool) -> None:
        """Remove the file, unless the run has stopped with steps that a resume will redo."""
        saved_step = self._folder.record.saved_step or 0
        if not (is_stopped and (parse(self._own, saved_step) or self._reached > saved_step)):
            self._file.remove()

    def _compare(self, comparison: _Comparison, data: bytes) -> Verdict | None:
        # A decision is journalled before it takes effect, so none that shaped `data` is missed.
        decision = self._first_new_decision()
        limit = min(decision["step"], comparison.last_step + 1) if decision else None
        # A replay leaves such an update out even if its loss has come out finite this time.
        decisions = self._folder.journal.decisions
        left_out = {d["step"] for d in decisions if d["event"] == Event.NONFINITE_UPDATE}
        for step, part, value in FINGERPRINT.iter_unpack(data):
            if step > comparison.last_step or (limit is not None and step >= limit):
                return self._so_far()
            comparison.unseen.discard((step, part))
            if step in left_out or (step, part) not in self._expected:
                continue
            if self._expected[step, part] != value.hex():
                return self._mismatch(step, comparison.before)
            comparison.matched_steps.add(step)
        return None if comparison.unseen else self._so_far()

    def _so_far(self) -> Verdict:
        """Conclude with the steps that have been redone until now, none of which has differed."""
        assert self._comparison
        matched, decision = self._comparison.matched_steps, self._first_new_decision()
        if decision and decision["step"] <= max(self._comparison.last_step, self._reached):
            step = decision["step"]
            count = self._count({each for each in matched if each < step})
            return self._not_promised(step, _DECIDED[decision["event"]], count)
        result = Redone.MATCHED if matched else Redone.NOT_COMPARED
        return self._conclude(Verdict(result, self._resumed_at, self._count(matched)))

    def _count(self, matched: set[int]) -> int:
        """Count up to the last match, which vouches for the steps that have only accumulated."""
        return max(matched) + 1 - self._resumed_at if matched else 0

    def _mismatch(self, step: int, before: Conditions) -> Verdict:
        """Conclude with a mismatch, unless something explains it that is slow to look for."""
        if self._was_spoilt:
            return self._not_promised(self._resumed_at, "the weights had turned non-finite")
        if changed := changed_since(self._folder.pinned, before.launch):
            return self._not_promised(self._resumed_at, f"{changed} has changed")
        if self._folder.record.command.kind == JobKind.INTERACTIVE:
            return self._not_promised(self._resumed_at, "code that is no script may have changed")
        self._differed_at = step
        return self._conclude(Verdict(Redone.DIFFERED, self._resumed_at, at_step=step))

    def _not_promised(self, step: int, cause: str, matched: int = 0) -> Verdict:
        self._forget_from(step)
        return self._conclude(Verdict(Redone.NOT_PROMISED, self._resumed_at, matched, step, cause))

    def _conclude(self, verdict: Verdict) -> Verdict:
        self._comparison = None
        self._folder.journal.write(Event.REDONE, **VERDICT.dump(verdict))
        return verdict

    def _forget_from(self, step: int) -> None:
        """Let the present attempt's fingerprints be the measure from this step on."""
        assert self._conditions
        self._expected = {key: value for key, value in self._expected.items() if key[0] < step}
        self._file.begin(self._conditions, pack(self._expected) + self._own)

    def _new_change(self) -> str | None:
        """Name a change of the config or the source that the earlier attempts did not have."""
        for change in self._folder.journal.changes:
            if _describe(change) in self._known_changes:
                continue
            if change["event"] == Event.DECISIONS_DROPPED:
                return "the earlier splits and skips no longer hold"
            return f"{change.get('key', 'the source')} has changed"
        return None

    def _first_new_decision(self) -> Entry | None:
        """Return the earliest decision that the expected fingerprints do not reflect."""
        new = [*self._unapplied, *self._folder.journal.decisions[self._known_decisions :]]
        ahead = (decision for decision in new if decision["step"] >= self._resumed_at)
        return min(ahead, key=lambda decision: decision["step"], default=None)


def _describe(change: Entry) -> str:
    """Return what is the same if each attempt from one checkpoint reports a change again."""
    return repr([change["event"], change.get("key"), change.get("new")])


def parse(data: bytes | bytearray, first_step: int) -> Fingerprints:
    """Unpack the fingerprints from this step on, without any that was given two values."""
    size = FINGERPRINT.size
    offsets = range(0, len(data) - size + 1, size)
    first = bisect.bisect_left(
        offsets, first_step, key=lambda offset: FINGERPRINT.unpack_from(data, offset)[0]
    )
    found: Fingerprints = {}
    ambiguous = set()
    for step, part, value in FINGERPRINT.iter_unpack(data[first * size : len(offsets) * size]):
        if found.setdefault((step, part), value.hex()) != value.hex():
            ambiguous.add((step, part))
    return {key: value for key, value in found.items() if key not in ambiguous}


def pack(fingerprints: Fingerprints) -> bytes:
    items = sorted(fingerprints.items())
    return b"".join(FINGERPRINT.pack(*key, float.fromhex(value)) for key, value in items)


class FingerprintFile:
    """Holds a line of JSON with the `Conditions`, and then packed fingerprints.

    It is never synced, and a disk that refuses it is ignored: all that is lost then is one check.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._is_whole = False  # After a write that was cut short, no more would line up.

    def read(self) -> tuple[Conditions | None, bytearray]:
        try:
            header, _, data = self._path.read_bytes().partition(b"\n")
            conditions = Conditions(**FINGERPRINTS_HEADER.load(json.loads(header)))
        except (OSError, ValueError, TypeError, KeyError, AttributeError, RecursionError):
            return None, bytearray()
        # Part 0 is never written, but a power cut may leave zeros.
        whole = FINGERPRINT.iter_unpack(data[: len(data) - len(data) % FINGERPRINT.size])
        rising = sorted((each for each in whole if each[1]), key=lambda each: each[0])
        packed = bytearray().join(FINGERPRINT.pack(*each) for each in rising)
        return conditions if isinstance(conditions.resumed_at, int) else None, packed

    def begin(self, conditions: Conditions, data: bytes | bytearray) -> None:
        """Write the file anew."""
        self.remove()
        self._is_whole = True
        self.append(json.dumps(FINGERPRINTS_HEADER.dump(conditions)).encode() + b"\n" + data)

    def append(self, data: bytes) -> None:
        if self._is_whole:
            try:
                with self._path.open("ab") as file:
                    file.write(data)
            except OSError:
                self._is_whole = False

    def remove(self) -> None:
        self._is_whole = False
        with contextlib.suppress(OSError):
            self._path.unlink()
