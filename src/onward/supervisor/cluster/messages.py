"""What the supervisors of several machines tell each other, through the store of a round.

Each posts one notice and replaces it as things change, so that only the newest counts. They are
pickled, as the state of PyTorch's rendezvous in the same store is.
"""

from dataclasses import dataclass, field
from pathlib import Path

from onward.protocol.messages import ResumePoint, RunInfo
from onward.runs.lines import Entry
from onward.runs.record import Command
from onward.supervisor.failures import Outcome
from onward.supervisor.stopping import Stop
from onward.supervisor.task import Program

# Members post under their number.
LEADER = "0"
# A machine that is no member yet posts here, and only just before it exits.
DOOR = "door"


@dataclass(frozen=True)
class Card:
    """What a machine brings to the rendezvous."""

    machine: int
    processes: int
    address: str  # machine 0's, as this one knows it


@dataclass(frozen=True)
class Site:
    """Where a machine keeps the things that a program's command line names."""

    python: str
    package: str
    cwd: str


@dataclass(frozen=True)
class Charter:
    """What a machine has to agree with before it joins."""

    root: Path
    launch: tuple[float, int, int]  # from `run.json`: created, launches, pid
    command: Command
    nodes: tuple[int, int]
    site: Site


@dataclass(frozen=True)
class Assignment:
    """One attempt."""

    program: Program
    accepted: frozenset[int]
    environment: dict[str, str]
    plan: ResumePoint
    attempt: int
    generation: str  # A worker can restart warm as long as this stays the same.
    preview: RunInfo


@dataclass(frozen=True)
class Orders:
    """The notice of machine 0."""

    charter: Charter
    last_call: float
    members: tuple[int, ...] = ()
    assignment: Assignment | None = None
    run_info: RunInfo | None = None
    noted: dict[int, int] = field(default_factory=dict)  # by machine: its last journalled note
    stop: Stop | None = None
    regroup: bool = False  # The workers will leave at a safe point, to let a machine in.
    hung: bool = False  # All are to examine their workers, and not to kill them yet.
    over: bool = False  # the attempt
    exit_code: int | None = None  # the run's
    last_words: str = ""


@dataclass(frozen=True)
class Report:
    """The notice of any other machine."""

    machine: int
    notes: tuple[tuple[int, str, Entry], ...] = ()  # for the journal: number, event, facts
    stop: Stop | None = None
    regroup: bool = False  # It has heard of it.
    overdue: bool = False  # Its workers have been silent for too long.
    outcome: Outcome | None = None
    refusal: str | None = None  # why it cannot take part
