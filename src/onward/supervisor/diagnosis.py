"""From how a worker ended to a `Failure`, and to a lesson if the kernel killed it for memory."""

import signal
from collections.abc import Sequence
from dataclasses import replace

from onward.errors import WRONG_USAGE
from onward.protocol.board import Phase
from onward.runs.journal import OUT_OF_MEMORY, Journal
from onward.supervisor.policy import Failure
from onward.supervisor.watchdog import Hang
from onward.supervisor.worker import Worker

_SIGNAL_WORDS = {signal.SIGSEGV: "segmentation fault", signal.SIGABRT: "abort"}


def diagnose(worker: Worker, ending: int | Hang, progress: object) -> Failure:
    """`progress` is anything beyond the step that tells this failure from an earlier one."""
    board, crash = worker.board, worker.crash
    failure = Failure("", board.step, (), training=worker.began, rank=worker.rank)
    kind: object
    if isinstance(ending, Hang):
        failure, kind = replace(failure, cause=ending.cause, report=ending.stacks), "hang"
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
        )
    elif ending == -signal.SIGKILL:
        # It comes from outside at any moment, so only one at the very same point is a repeat.
        work = (
            (board.work, board.samples > 0, board.backward)
            if board.work_step == board.step
            else None
        )
        kind = ending, board.epoch, board.phase, board.waiting, board.validated, work, worker.rank
        failure = replace(failure, cause="killed by SIGKILL")
    elif ending < 0:
        kind = ending
        failure = replace(failure, cause=_signal_cause(-ending), report=worker.stacks().strip())
    else:
        kind = ending
        # By custom 2 means wrong arguments, which no restart will mend.
        final = WRONG_USAGE if ending == WRONG_USAGE and not worker.began else None
        cause = f"exit code {ending}" if ending else "exit before the last save"
        failure = replace(failure, cause=cause, exit_code=final)
    return replace(failure, spot=(board.step, kind, progress))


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


def blame_memory(
    failure: Failure, worker: Worker, history: Sequence[Failure], counted: bool, journal: Journal
) -> Failure:
    """For a SIGKILL: learn that the piece in flight is too large, but only on evidence.

    A needless split would change the result. The evidence is that the kernel has `counted` a kill
    for memory, or that the same work was killed before.
    """
    board = worker.board
    is_repeat = any(earlier.spot[:2] == failure.spot[:2] for earlier in history)
    if not (counted or is_repeat):
        return failure
    if not board.samples or board.phase not in (Phase.STEP, Phase.VALIDATION):
        return replace(failure, cause="killed by the kernel for memory") if counted else failure
    journal.write(OUT_OF_MEMORY, **board.piece_in_flight(), restart=True)
    cause = "killed by the kernel for memory" if counted else "killed again, likely for memory"
    return replace(failure, cause=f"{cause}, with a batch of size {board.size:,.0f}", planned=True)
