"""Defines what the supervisors of several machines tell each other.

Each posts one state and replaces it as things change, so that only the newest counts. It does so
by sending machine 0's gate one `Request` after another, each of which gets a `Reply`.
"""

from dataclasses import dataclass, field
from pathlib import Path

from onward.protocol.messages import ResumePoint, RunInfo
from onward.runs.lines import Entry
from onward.runs.record import Command
from onward.store.shard_slots import SnapshotId
from onward.supervisor.failures import AttemptOutcome
from onward.supervisor.stopping import StopRequest
from onward.supervisor.task import Program

# The keys of a round. Machines that take part post under their number.
COORDINATOR_KEY = "0"
# A machine that is no member yet posts here, and only just before it exits.
PENDING_KEY = "pending"


@dataclass(frozen=True)
class NodeInfo:
    """What a machine brings to the rendezvous."""

    machine: int
    processes: int
    address: str  # machine 0's, as this one knows it
    free_memory: int = 0  # bytes
    held: frozenset[SnapshotId] = frozenset()  # the snapshots of which it has its shards


@dataclass(frozen=True)
class Request:
    """One heartbeat of a machine, with whatever it has to say."""

    name: str | None = None  # the key under which it posts
    state: str | None = None  # encoded, if there is a new one
    follows: list[str] = field(default_factory=list)  # the keys that it wants news of
    node: NodeInfo | None = None  # from when it joins until it is told the members
    own_ports: dict[int, bool] = field(default_factory=dict)  # answers `Reply.unknown_ports`


@dataclass(frozen=True)
class Reply:
    """What is new for a machine."""

    news: dict[str, str | None]  # each key with a new heartbeat, and its state if that is new too
    members: list[NodeInfo] | None  # by number, once the rendezvous is complete
    waiting: int  # machines that could be let in
    # Connections from the machine's address that may be its workers', by their ports there.
    unknown_ports: list[int] = field(default_factory=list)


@dataclass(frozen=True)
class ReadRequest:
    """Asks for a part of one of `Assignment.offered`. The answer is the bare bytes."""

    name: str
    start: int
    size: int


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
    # For a snapshot in memory: the sizes of the files to fetch from machine 0, by name,
    offered: dict[str, int] = field(default_factory=dict)
    spread: SnapshotId | None = None  # and its name, if each machine holds its own shards.


@dataclass(frozen=True)
class CoordinatorState:
    """What machine 0 posts."""

    requirements: JoinRequirements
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
    held: frozenset[SnapshotId] = frozenset()  # as in `NodeInfo`; posted with the outcome
    refusal: str | None = None  # why it cannot take part
