"""From how a worker ended to an `Outcome`, and to a decision if the kernel killed it for memory."""

import signal
from collections.abc import Sequence
from dataclasses import dataclass, replace

from onward.errors import INTERRUPTED, STOPPED, WRONG_USAGE
from onward.protocol.messages import STOP_SIGNALS
from onward.protocol.status import Phase
from onward.runs.journal import OUT_OF_MEMORY, Journal
from onward.supervisor.failures import Failure, Kill, Outcome
from onward.supervisor.watchdog import Hang
from onward.supervisor.worker import Worker

_SIGNAL_WORDS = {signal.SIGSEGV: "segmentation fault", signal.SIGABRT: "abort"}


@dataclass(frozen=True)
class Ending:
    """The worker that ended an attempt: by an exit code or a hang, or None if we stopped it."""

    worker: Worker
    how: int | Hang | None


def outcome_of(
    ending: Ending, accepted: frozenset[int], stop: int | None, kernel_counted: bool
) -> Outcome:
    """`stop` is the code of one that was asked for; `kernel_counted`, a kill for memory."""
    worker, how = ending.worker, ending.how
    is_whole = worker.status.phase == Phase.DONE or not worker.pid
    # A plain program that is told to stop may well exit with 0, half done.
    if isinstance(how, int) and how in accepted and is_whole and (worker.pid or not stop):
        return Outcome(done=how)
    if isinstance(how, int) and not worker.crash:
        by_signal = next((code for n, code in STOP_SIGNALS.items() if n == -how), None)
        stop = stop or by_signal or (how if how in (STOPPED, INTERRUPTED) else None)
    if how is None or (stop and not (worker.crash and worker.crash.exit_code)):
        return Outcome(stop=stop)
    return Outcome(failure=_diagnose(worker, how, kernel_counted))


def _diagnose(worker: Worker, ending: int | Hang, kernel_counted: bool) -> Failure:
    status, crash = worker.status, worker.crash
    failure = Failure("", status.step, (), training=worker.began, rank=worker.rank)
    kind: object
    if isinstance(ending, Hang):
        kind = "hang"
        failure = replace(failure, cause=ending.cause, report=ending.stacks, is_hang=True)
        failure = replace(failure, caused_by_peer=ending.only_waits)
    elif crash:
        kind = crash.kind, crash.suspect_until
        failure = replace(
            failure,
            cause=crash.cause,
            step=failure.step if crash.step is None else crash.step,
            report=crash.report,
            exit_code=crash.exit_code,
            planned=crash.planned,
            suspect_until=crash.suspect_until,
            caused_by_peer=crash.caused_by_peer,
        )
    elif ending == -signal.SIGKILL:
        # It comes from outside at any moment, so only one at the very same point is a repeat.
        work = (
            (status.work, status.samples > 0, status.backward)
            if status.work_step == status.step
            else None
        )
        kind = (
            ending,
            status.epoch,
            status.phase,
            status.waiting,
            status.validated,
            work,
            worker.rank,
        )
        is_computing = status.samples and status.phase in (Phase.STEP, Phase.VALIDATION)
        kill = Kill(kernel_counted, status.piece_in_flight() if is_computing else None)
        failure = replace(failure, cause="killed by SIGKILL", kill=kill)
    elif ending < 0:
        kind = ending
        failure = replace(failure, cause=_signal_cause(-ending), report=worker.stacks().strip())
    else:
        kind = ending
        # By custom 2 means wrong arguments, which no restart will mend.
        final = WRONG_USAGE if ending == WRONG_USAGE and not worker.began else None
        cause = f"exit code {ending}" if ending else "exit before the last save"
        failure = replace(failure, cause=cause, exit_code=final)
    return replace(failure, signature=(status.step, kind))


def _signal_cause(number: int) -> str:
    try:
        named = signal.Signals(number)
    except ValueError:
        return f"killed by signal {number}"
    return (
        f"{_SIGNAL_WORDS[named]} ({named.name})"
        if named in _SIGNAL_WORDS
        else f"killed by {named.name}"
    )


def blame_memory(failure: Failure, history: Sequence[Failure], journal: Journal) -> Failure:
    """For a SIGKILL: learn that the piece in flight is too large, but only on evidence.

    A needless split would change the result. The evidence is that the kernel has counted a kill
    for memory, or that the same work was killed before.
    """
    if not failure.kill:
        return failure
    counted, piece = failure.kill.counted, failure.kill.piece
    is_repeat = any(earlier.signature[:2] == failure.signature[:2] for earlier in history)
    if not (counted or is_repeat):
        return failure
    if not piece:
        return replace(failure, cause="killed by the kernel for memory") if counted else failure
    journal.write(OUT_OF_MEMORY, **piece, restart=True)
    cause = "killed by the kernel for memory" if counted else "killed again, likely for memory"
    cause += f", with a batch of size {piece['size']:,.0f}"
    return replace(failure, cause=cause, planned=True)
