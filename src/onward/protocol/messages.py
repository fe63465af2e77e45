"""Defines what a supervisor and a script say to each other.

A launched script has one control connection for its whole life. Over it:

    script -> ConfigRequest, only for SCRIPT.py:FUNCTION, which is given its config beforehand
    supervisor -> RunInfo
    script -> StartRequest, from `onward.start`
    supervisor -> RunInfo
    script -> ForkOffer, which says whether it can fork
    supervisor -> the socket of a new attempt, for which the script forks if it can
    script -> the exit status of that fork, and then it waits for the next socket

A script that leaves its loop to a library becomes a template before it is known to have a run:

    script -> ForkOffer, once its imports are done
    supervisor -> the socket of a new attempt, over which the `StartRequest` may come later

A script that makes several runs sends each later `StartRequest` over the attempt's socket, and
joins again. So does a fork for its first run, if the supervisor has moved on to a later one.

An attempt may leave a late template behind. It sends `LateTemplate` over its own socket, and then
the template's. The template sends a `Greeting`, and from then on forks as the script does.

Over an attempt's socket the worker sends `Join`, receives a `ResumePoint`, and then sends the
requests of `store_api.py`. A `Crash` may come over either. The messages are pickled, as both ends
belong to the same launch.
"""

import enum
import signal
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from onward.config.settings import Settings
from onward.config.tree import Config
from onward.errors import INTERRUPTED, STOPPED
from onward.runs.lines import Entry
from onward.runs.sweep import Place
from onward.store.snapshots import SnapshotFiles

# The variable that holds the descriptors of the connection, the status page and the stack file.
VARIABLE = "ONWARD_SUPERVISOR"
# The variable that holds the orders for a probe of `check` or `replay`. An ordinary run has none.
PROBE_VARIABLE = "ONWARD_PROBE"
# The variable that holds `--seed`, if the adapters are to take part in the script's trainers.
ADAPTER_VARIABLE = "ONWARD_ADAPTER_SEED"
# The variable that holds the folder of the launch's first run, as far as the supervisor knows it.
FIRST_RUN_VARIABLE = "ONWARD_FIRST_RUN"

# The exit code that follows each signal that asks for a stop.
STOP_SIGNALS = {signal.SIGTERM: STOPPED, signal.SIGUSR1: STOPPED, signal.SIGINT: INTERRUPTED}
# Like a stop, but the run goes on with other machines. Ranks take the highest code that any of
# them was given, so a real stop beats it.
REGROUP = STOPPED - 1
# Makes a worker write the stacks of all its threads to the stack file.
STACKS_SIGNAL = getattr(signal, "SIGRTMAX", signal.SIGUSR2)
# The same, and then it ends.
LAST_STACKS_SIGNAL = signal.SIGXCPU if STACKS_SIGNAL == signal.SIGUSR2 else STACKS_SIGNAL - 1
# Makes a late template give back its memory.
RETIRE_SIGNAL = signal.SIGALRM
# The other signals that would end a process, but for those of a crash, from which a handler cannot
# return. They ask for a stop too, where nothing else ignores or handles them.
_OTHER_NAMES = "HUP QUIT ABRT USR2 ALRM STKFLT XCPU VTALRM PROF IO PWR"
OTHER_STOP_SIGNALS = (
    *(getattr(signal, f"SIG{n}") for n in _OTHER_NAMES.split() if hasattr(signal, f"SIG{n}")),
    *range(getattr(signal, "SIGRTMIN", 1), getattr(signal, "SIGRTMAX", 0) + 1),
)
# Those of them that schedulers send to every process of a job, to warn of its end. To a worker, the
# rest are failures. Without real-time signals, SIGUSR2 asks for the stacks.
WARNING_SIGNALS = () if STACKS_SIGNAL == signal.SIGUSR2 else (signal.SIGUSR2,)


def stop_signals_with(others: Iterable[int]) -> list[int]:
    """Return the signals to catch: `STOP_SIGNALS`, and the `others` that would end this process."""
    return [*STOP_SIGNALS, *(n for n in others if signal.getsignal(n) == signal.SIG_DFL)]


def exit_code_after(stop_signal: int) -> int:
    """Return the exit code of a stop that this signal has asked for."""
    return INTERRUPTED if stop_signal == signal.SIGINT else STOPPED


class Forking(enum.IntEnum):
    """How late in the script attempts may be forked. The names are the values of `--restart`."""

    COLD = 0  # never
    EARLY = 1  # from `onward.start`, or from the end of the imports
    WARM = 2  # from the latest moment that is safe


@dataclass(frozen=True)
class ConfigRequest:
    """Asks for the folder, settings and config, without joining."""


@dataclass(frozen=True)
class ForkOffer:
    """Says that the script waits for the socket of an attempt, and whether it can fork for it."""

    cold: str | None = None  # why it cannot; empty if it has been told not to
    starts_late: bool = False  # Until a fork starts a run, it is any program.


@dataclass(frozen=True)
class LateTemplate:
    """Says that the attempt has left a template behind, or why it has not."""

    obstacle: str | None


@dataclass(frozen=True)
class CleanUp:
    """Says that an exception from this loop would run code that may undo the set-up."""


@dataclass(frozen=True)
class Greeting:
    """Names the process of a late template."""

    pid: int


@dataclass(frozen=True)
class StartRequest:
    """Says that the script has called `onward.start`, and with which keywords."""

    keywords: dict[str, Any]
    threads: int
    seeds: dict[str, int]  # that the script has set so far
    place: Place = field(default_factory=Place)
    previous: str | None = None  # the `RunState` in which the script has left the run before


@dataclass(frozen=True)
class RunEnded:
    """Says how the script's last run has ended, where the script's own end would not tell."""

    state: str  # a `RunState`


@dataclass(frozen=True)
class RunInfo:
    """The run's folder, settings and config, and the number of threads for torch."""

    dir: Path
    settings: Settings
    config: Config
    threads: int
    first_format: int  # under which the run was begun
    link: Path | None = None  # as in `FolderHandle`; None on another machine than the folder's
    # Set for a run that this launch has finished. The script passes through it, and saves nothing.
    finished: "ResumePoint | None" = None
    seeds: dict[str, int] = field(default_factory=dict)  # of rank 0's `StartRequest`


@dataclass(frozen=True)
class Join:
    """Names the process that runs this attempt, and asks what to go on from."""

    pid: int


@dataclass(frozen=True)
class RankInfo:
    """A worker's place among the processes of its attempt."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    machines: int = 1
    address: str = ""  # where they meet, as `torch.distributed` spells it
    # With several machines: what they sign their messages to each other with.
    key: bytes = field(default=b"", repr=False)


@dataclass(frozen=True)
class Leak:
    """A restart for memory that had grown, for the next attempt to tell whether it has helped."""

    step: int
    kind: str = ""  # of memory, if it is known
    free_if_cured: int = 0  # bytes


@dataclass(frozen=True)
class Interruptions:
    """How often this launch's training has been cut off, in so many seconds."""

    count: int = 0
    seconds: float = 0.0


@dataclass(frozen=True)
class ResumePoint:
    """What one attempt goes on from."""

    saved: SnapshotFiles | None
    decisions: list[Entry] = field(default_factory=list)
    # Up to this step, weights are checked after every step, to find the one that spoils them.
    suspect_until: int = 0
    rank_info: RankInfo = RankInfo()
    # The step at which this attempt, the last, will likely fail. It saves all that it can first.
    save_at: int | None = None
    leak: Leak | None = None  # the latest of this launch
    has_moved_on: bool = False  # whether this is of another run than the template has started
    stage_end: int | None = None  # the step at which a fork's workers save and end
    forking: Forking = Forking.WARM  # at the latest, after the failures so far
    interruptions: Interruptions = Interruptions()


@dataclass(frozen=True)
class Crash:
    """Why a worker is about to exit."""

    cause: str  # one line
    report: str = ""  # what to show if the run fails for it
    exit_code: int | None = None  # set if a restart cannot help
    planned: bool = False  # the worker asks for the restart, having learned something
    suspect_until: int = 0
    caused_by_peer: bool = False  # it has only lost its connection to another rank
    signature: str = ""  # the same for each occurrence of one bug, whatever its message says
    step: int | None = None  # the step to look at, if not the one at which the worker stands
    origin: str = ""  # the exception's type and where it was raised, if it may be a bug
    by_killed_child: bool = False  # it has lost a loader worker to a SIGKILL
    is_out_of_memory: bool = False
    leak: Leak | None = None
    by_device: bool = False  # the GPU is missing or cannot be used
