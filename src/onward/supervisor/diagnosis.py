"""Turns how a worker ended into an `AttemptOutcome`."""

import signal
from dataclasses import dataclass, replace

from onward.errors import INTERRUPTED, STOPPED, WRONG_USAGE
from onward.protocol.messages import STOP_SIGNALS, Leak
from onward.protocol.status import Phase
from onward.supervisor.failures import (
    AttemptOutcome,
    Failure,
    FailureKind,
    KillEvidence,
    MemoryEvidence,
)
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
    ending: Ending, accepted: frozenset[int], stop: int | None, memory: MemoryEvidence
) -> AttemptOutcome:
    """Judge whether an ending is success, a stop or a failure.

    `stop` is the exit code of a stop, if one was asked for. `memory` is what was seen of the
    machine's memory at the end of the attempt.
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
    return AttemptOutcome(failure=_diagnose(worker, how, memory))


def _diagnose(worker: Worker, how: int | Hang, memory: MemoryEvidence) -> Failure:
    """Describe a worker's failure, from its hang, its last message or its exit code."""
    status, crash = worker.status, worker.crash
    step, is_leaking = status.step, bool(status.is_leaking)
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
            FailureKind.DEVICE if crash.by_device and not worker.began else FailureKind.EXCEPTION,
            report=crash.report,
            exit_code=crash.exit_code,
            planned=crash.planned,
            suspect_until=crash.suspect_until,
            caused_by_peer=crash.caused_by_peer,
            kill=KillEvidence(memory, None, is_leaking) if crash.by_killed_child else None,
            fault=(crash.origin,) if crash.origin and not is_leaking else (),
            leak=crash.leak,
        )
        if crash.is_out_of_memory and is_leaking:
            cause = f"memory ran out after it had grown step by step: {crash.cause}"
            failure = replace(failure, cause=cause, planned=True, leak=Leak(step))
    elif how == -signal.SIGKILL:
        kill = KillEvidence(memory, status.piece_in_flight(), is_leaking)
        signature = (step, _moment_of_kill(worker))
        failure = Failure("killed by SIGKILL", step, signature, FailureKind.KILLED, kill=kill)
    elif how < 0:
        report = worker.stacks().strip()
        failure = Failure(_signal_cause(-how), step, (step, how), FailureKind.SIGNAL, report)
        # Anyone may send a signal, so it takes more for two to be the same fault.
        line = report.partition("Current thread")[2].splitlines()[1:2]
        failure = replace(failure, fault=(how, status.steps_here, *line))
    else:
        cause = f"exit code {how}" if how else "exit before the last save"
        kind = FailureKind.KILLED if how == _SIGKILL_IN_A_SHELL else FailureKind.EXIT_CODE
        # By custom 2 means wrong arguments, which no restart will mend.
        final = WRONG_USAGE if how == WRONG_USAGE and not worker.began else None
        failure = Failure(cause, step, (step, how), kind, exit_code=final)
        if kind is FailureKind.EXIT_CODE:
            failure = replace(failure, fault=(how,))
    return replace(
        failure,
        training=worker.began,
        rank=worker.rank,
        steps_made=status.steps_here,
        # A plain program shows no progress, so its kills cannot be told from a crash at its start.
        from_outside=failure.kill is not None and worker.will_join,
    )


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
