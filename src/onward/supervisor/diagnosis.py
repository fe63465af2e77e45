"""Turns how a worker ended into an `AttemptOutcome`, and finds out if a kill was for memory."""

import signal
from collections.abc import Sequence
from dataclasses import dataclass, replace

from onward.errors import INTERRUPTED, STOPPED, WRONG_USAGE
from onward.format import Event
from onward.protocol.messages import STOP_SIGNALS
from onward.protocol.status import Phase
from onward.runs.journal import Journal
from onward.supervisor.failures import AttemptOutcome, Failure, FailureKind, KillEvidence
from onward.supervisor.watchdog import Hang
from onward.supervisor.worker import Worker

_SIGNAL_WORDS = {signal.SIGSEGV: "segmentation fault", signal.SIGABRT: "abort"}
_SIGKILL_IN_A_SHELL = 128 + signal.SIGKILL  # the exit code of a shell script whose program got it


@dataclass(frozen=True)
class Ending:
    """The worker that ended an attempt: by an exit code or a hang, or None if we stopped it."""

    worker: Worker
    how: int | Hang | None


def outcome_of(
    ending: Ending, accepted: frozenset[int], stop: int | None, kernel_counted: bool
) -> AttemptOutcome:
    """Judge whether an ending is success, a stop or a failure.

    `stop` is the exit code of a stop, if one was asked for. `kernel_counted` says that the kernel
    has counted a kill for memory during the attempt.
    """
    worker, how = ending.worker, ending.how
    is_complete = worker.status.phase == Phase.DONE or not worker.pid
    # A plain program that is told to stop may well exit with 0, half done.
    if isinstance(how, int) and how in accepted and is_complete and (worker.pid or not stop):
        return AttemptOutcome(done=how)
    if isinstance(how, int) and not worker.crash:
        by_signal = next((code for n, code in STOP_SIGNALS.items() if n == -how), None)
        stop = stop or by_signal or (how if how in (STOPPED, INTERRUPTED) else None)
    if how is None or (stop and not (worker.crash and worker.crash.exit_code)):
        return AttemptOutcome(stop=stop)
    return AttemptOutcome(failure=_diagnose(worker, how, kernel_counted))


def _diagnose(worker: Worker, how: int | Hang, kernel_counted: bool) -> Failure:
    """Describe a worker's failure, from its hang, its last message or its exit code."""
    status, crash = worker.status, worker.crash
    step = status.step
    if isinstance(how, Hang):
        failure = Failure(
            how.cause,
            step,
            (step, FailureKind.HANG),
            FailureKind.HANG,
            report=how.stacks,
            caused_by_peer=how.only_waits,
        )
    elif crash:
        failure = Failure(
            crash.cause,
            step if crash.step is None else crash.step,
            (step, (crash.signature, crash.suspect_until)),
            FailureKind.EXCEPTION,
            report=crash.report,
            exit_code=crash.exit_code,
            planned=crash.planned,
            suspect_until=crash.suspect_until,
            caused_by_peer=crash.caused_by_peer,
        )
    elif how == -signal.SIGKILL:
        is_computing = status.samples and status.phase in (Phase.STEP, Phase.VALIDATION)
        kill = KillEvidence(kernel_counted, status.piece_in_flight() if is_computing else None)
        signature = (step, _moment_of_kill(worker))
        failure = Failure("killed by SIGKILL", step, signature, FailureKind.KILLED, kill=kill)
    elif how < 0:
        report = worker.stacks().strip()
        failure = Failure(_signal_cause(-how), step, (step, how), FailureKind.SIGNAL, report)
    else:
        cause = f"exit code {how}" if how else "exit before the last save"
        kind = FailureKind.KILLED if how == _SIGKILL_IN_A_SHELL else FailureKind.EXIT_CODE
        # By custom 2 means wrong arguments, which no restart will mend.
        final = WRONG_USAGE if how == WRONG_USAGE and not worker.began else None
        failure = Failure(cause, step, (step, how), kind, exit_code=final)
    return replace(failure, training=worker.began, rank=worker.rank)


def _moment_of_kill(worker: Worker) -> tuple[object, ...]:
    """Return where in its step a worker was killed, as finely as its status tells.

    A SIGKILL comes from outside at any moment, so only one at the very same point is a repeat.
    """
    status, work = worker.status, None
    if status.work_step == status.step:
        work = status.work, status.samples > 0, status.backward
    return status.epoch, status.phase, status.waiting, status.validated, work, worker.rank


def _signal_cause(number: int) -> str:
    try:
        named = signal.Signals(number)
    except ValueError:
        return f"killed by signal {number}"
    if named in _SIGNAL_WORDS:
        return f"{_SIGNAL_WORDS[named]} ({named.name})"
    return f"killed by {named.name}"


def blame_memory(failure: Failure, history: Sequence[Failure], journal: Journal) -> Failure:
    """Journal that the piece in flight is too large, if a SIGKILL was evidently for memory.

    The evidence is that the kernel has counted a kill for memory, or that the same work was killed
    before. Less will not do, as a needless split would change the result. Returns the failure,
    which is a planned restart if there is now a decision to replay.
    """
    if not failure.kill:
        return failure
    counted, piece = failure.kill.counted, failure.kill.piece
    is_repeat = any(earlier.signature[:2] == failure.signature[:2] for earlier in history)
    if not (counted or is_repeat):
        return failure
    if not piece:
        return replace(failure, cause="killed by the kernel for memory") if counted else failure
    journal.write(Event.OUT_OF_MEMORY, **piece, restart=True)
    cause = "killed by the kernel for memory" if counted else "killed again, likely for memory"
    cause += f", with a batch of size {piece['size']:,.0f}"
    return replace(failure, cause=cause, planned=True)
