"""Defines what the supervisors of several machines tell each other, through a round's store.

Each posts one state and replaces it as things change, so that only the newest counts. The states
are pickled, as that of PyTorch's rendezvous in the same store is.
"""

from dataclasses import dataclass, field
from pathlib import Path

from onward.protocol.messages import ResumePoint, RunInfo
from onward.runs.lines import Entry
from onward.runs.record import Command
from onward.supervisor.failures import AttemptOutcome
from onward.supervisor.stopping import StopRequest
from onward.supervisor.task import Program

# The keys in a round's store. Machines that take part post under their number.
COORDINATOR_KEY = "0"
# A machine that is no member yet posts here, and only just before it exits.
PENDING_KEY = "pending"


@dataclass(frozen=True)
class NodeInfo:
    """What a machine brings to the rendezvous."""

    machine: int
    processes: int
    address: str  # machine 0's, as this one knows it


@dataclass(frozen=True)
class NodePaths:
    """Where a machine keeps the things that a program's command line names."""

    python: str
    package: str
    cwd: str


@dataclass(frozen=True)
class JoinRequirements:
    """What a machine has to agree with before it joins."""

    root: Path
    launch: tuple[float, int, int]  # from `run.json`: created, launches, pid
    command: Command
    nodes: tuple[int, int]
    node_paths: NodePaths


@dataclass(frozen=True)
class Assignment:
    """What machine 0 gives the others to run as one attempt."""

    program: Program
    accepted: frozenset[int]
    environment: dict[str, str]
    resume_point: ResumePoint
    attempt: int
    generation: str  # A worker can restart warm as long as this stays the same.
    preview: RunInfo


@dataclass(frozen=True)
class CoordinatorState:
    """What machine 0 posts."""

    requirements: JoinRequirements
    last_call: float  # seconds to wait for more machines once there are enough
    members: tuple[int, ...] = ()  # the machines' numbers, once they have met
    assignment: Assignment | None = None
    run_info: RunInfo | None = None  # once the script has called `start` on machine 0
    journalled: dict[int, int] = field(default_factory=dict)  # by machine: the last number
    stop: StopRequest | None = None
    regroup: bool = False  # The workers will leave at a safe point, to let a machine in.
    hung: bool = False  # All are to examine their workers, and not to kill them yet.
    over: bool = False  # The attempt has ended.
    exit_code: int | None = None  # set when the run has ended
    summary: str = ""  # how it has ended


@dataclass(frozen=True)
class MemberState:
    """What any other machine posts."""

    machine: int
    events: tuple[tuple[int, str, Entry], ...] = ()  # for the journal: number, event, facts
    stop: StopRequest | None = None
    regroup: bool = False  # It knows that the workers will leave.
    overdue: bool = False  # Its workers have been silent for too long.
    outcome: AttemptOutcome | None = None
    refusal: str | None = None  # why it cannot take part
