"""Defines what `check` and `replay` ask of the probe in a worker, and what it writes back."""

import json
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple, Self

# Begins a fingerprint that is not the value itself.
HASHED = "#"


class Point(NamedTuple):
    """Names a safe point, in a way that is the same in every launch of a script."""

    step: int
    loop: int
    epoch: int
    within: str | None  # the pass; None at the top of an epoch and in `run.steps`


@dataclass(frozen=True)
class TraceOrders:
    """Asks for a `Reading` at every safe point, and to end the script after so many steps."""

    file: str
    steps: int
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


@dataclass(frozen=True)
class Reading:
    """Holds a script's state at one safe point. A fingerprint is a small value, or a hash."""

    point: Point
    kills: int  # how many came before
    resumable: bool  # False while gradients wait for an optimizer step
    tracked: dict[str, dict[str, str]]  # by object, and by the path within it
    variables: dict[str, Variable] = field(default_factory=dict)
    killed: bool = False  # whether the worker dies right after it

    @classmethod
    def of(cls, entry: dict[str, Any]) -> Self:
        """Make one from a line of the trace file."""
        variables = {name: Variable(*fields) for name, fields in entry["variables"].items()}
        return cls(**{**entry, "point": Point(*entry["point"]), "variables": variables})
