"""Defines what `check` and `replay` ask of the probe in a worker, and what it writes back."""

import enum
import json
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple, Self

# Begins a fingerprint that is not the value itself.
HASHED = "#"
# What `Point.within` is for the two kinds of points that lie outside the loops.
AFTER_LOOP, END_OF_SCRIPT = "after the loop", "end of the script"

# A loop is checked for at least so many epochs: two ends, and an epoch for the second to act on.
EPOCHS = 3
MOST_LOOPS = 6
_SHORTEST_PASS = 8
_LONGEST_EPOCH = 20  # times `--steps`


class Shortcut(enum.StrEnum):
    """Names the ways in which a check leaves out a part of the training."""

    PASS = "pass"  # one whose turns are steps
    SIDE_PASS = "side pass"  # one that is read within steps
    VALIDATION = "validation"
    LOOP = "loop"  # ended early, to get to the next one
    # With each of these, the script is ended.
    LAST_LOOP = "last loop"
    MANY_LOOPS = "many loops"
    LONG_EPOCH = "long epoch"


def pass_length(steps: int) -> int:
    """Return the number of batches at which a check of so many steps cuts a pass."""
    return max(-(-steps // EPOCHS), _SHORTEST_PASS)


def longest_epoch(steps: int) -> int:
    """Return the number of steps after which a check stops waiting for an epoch's end."""
    return _LONGEST_EPOCH * max(steps, EPOCHS * _SHORTEST_PASS)


class Point(NamedTuple):
    """Names a safe point, in a way that is the same in every launch of a script."""

    step: int
    loop: int
    epoch: int
    within: str | None  # the pass; None at the top of an epoch and in `run.steps`


@dataclass(frozen=True)
class TraceOrders:
    """Asks for a `Reading` at every safe point, and to shorten each loop to about `steps`."""

    file: str
    shortcuts_file: str  # for a line whenever another `Shortcut` is taken
    steps: int
    forbidden: list[str]  # the shortcuts that the script does not bear
    # Take a snapshot at each of these, and die at the next safe point.
    kills: list[Point] = field(default_factory=list)


@dataclass(frozen=True)
class ReplayOrders:
    """Asks to end the script after this step, and says when to open the debugger."""

    step: int
    debug_step: bool
    debug_exception: bool


ProbeOrders = TraceOrders | ReplayOrders


def render_orders(orders: ProbeOrders) -> str:
    """Return the value of `PROBE_VARIABLE` for these orders."""
    return json.dumps(asdict(orders))


def parse_orders(text: str) -> ProbeOrders:
    """Read what `render_orders` has written."""
    fields = json.loads(text)
    if "kills" not in fields:
        return ReplayOrders(**fields)
    return TraceOrders(**{**fields, "kills": [Point(*point) for point in fields["kills"]]})


class Variable(NamedTuple):
    """Describes a variable of the script that it does not track."""

    kind: str  # "optimization" (an optimizer or a scheduler), "stateful", "counter" or "value"
    type: str
    fingerprint: str
    is_live: bool = False  # whether the script can read it again


@dataclass(frozen=True)
class Reading:
    """Holds a script's state at one safe point. A fingerprint is a small value, or a hash."""

    point: Point
    kills: int  # how many came before
    resumable: bool  # False while gradients wait for an optimizer step
    tracked: dict[str, dict[str, str]]  # by object, and by the path within it
    variables: dict[str, Variable] = field(default_factory=dict)
    back_to: Point | None = None  # if the worker dies right after it: where it goes on from
    keeps_variables: bool = False  # whether snapshots hold the live variables
    # If they do not: the iterators that a restart begins anew, each with what it is.
    iterators: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, entry: dict[str, Any]) -> Self:
        """Make one from a line of the trace file."""
        variables = {name: Variable(*fields) for name, fields in entry["variables"].items()}
        points = {key: entry[key] and Point(*entry[key]) for key in ("point", "back_to")}
        return cls(**{**entry, **points, "variables": variables})
