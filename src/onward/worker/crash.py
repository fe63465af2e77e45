"""Puts an exception that ends a worker into words for the user."""

import traceback
from dataclasses import replace

from onward.errors import FAILED, NoDevice, OnwardError, describe, printable_lines, script_frames
from onward.loop.errors import Diverged, Interrupted, Restart, was_in_update
from onward.protocol.messages import Crash
from onward.store.snapshots import Poisoned

# What CUDA says of a GPU that needs a reset, has left the bus, or is still held by a dead process.
_DEVICE_FAULTS = (
    "uncorrectable ECC error",
    "uncorrectable NVLink error",
    "busy or unavailable",
    "CUDA unknown error",
    "CUDA error: unknown error",
    "CUDA driver initialization failed",
    "system not yet initialized",
    "GPU is lost",
    "GPU requires reset",
)

_HAND_WRITTEN = """\
Onward can split a batch that does not fit, if it runs the backward pass itself. Change

    optimizer.zero_grad()
    loss = loss_fn(batch)
    loss.backward()
    optimizer.step()

to

    run.update(optimizer, loss_fn, batch)"""

_UNSPLIT = """\
Onward could not cure this by splitting the batch. It splits a batch only as run.loader made it:
move any change to the batch into loss_fn, and leave split=True. If the optimizer's step itself
does not fit, the model is too large for this memory."""

_NO_DETERMINISTIC_KERNEL = "does not have a deterministic implementation"
_NOT_REPEATABLE = """\
Torch has no repeatable kernel for this operation here, so no restart can help. Replace it, or run
it on the CPU. Or give up the same bits after a restart: leave out --deterministic, or after
onward.start() call torch.use_deterministic_algorithms(True, warn_only=True)."""

_RESUMING = """\
The script was on its way back to the saved position, where finished passes yield nothing and
what Onward has not saved stays unset. Keep what the code after a pass needs in run.state."""

_RUNS_AGAIN = """\
On its way back to the saved position, the script runs its set-up and the top of the interrupted
epoch again. Let them accept what is there already, as with os.makedirs(path, exist_ok=True)."""


def explain(error: BaseException, training: bool, resuming: bool) -> Crash:
    """Describe an exception for the supervisor: its cause, its report, and what may cure it."""
    crash = _crash_of(error, training, resuming)
    return replace(crash, report=printable_lines(crash.report), by_device=_is_device_fault(error))


def _crash_of(error: BaseException, training: bool, resuming: bool) -> Crash:
    if isinstance(error, Poisoned):
        advice = "They were not saved. Under `onward run`, the step that did it is left out."
        report = f"onward: {error}. {advice}"
        return Crash(str(error), report, planned=True, suspect_until=error.step)
    if isinstance(error, Interrupted):
        cause = "an exception has ended a step, and the script has caught it outside the loop"
        # The exception is gone, and may have been the loss of another rank.
        return Crash(cause, f"onward: {error}", caused_by_peer=True, signature=cause, origin=cause)
    if isinstance(error, OnwardError):
        frames = script_frames(error)
        place = f"\n  at {frames[-1].filename}, line {frames[-1].lineno}" if frames else ""
        report = f"onward: {error}{place}"
        if isinstance(error, Restart):
            until = error.suspect_until
            return Crash(error.cause, report, planned=True, suspect_until=until, leak=error.leak)
        step = error.step if isinstance(error, Diverged) else None
        return Crash(str(error).partition("\n")[0], report, error.exit_code, step=step)
    report = _traceback(error)
    if training and (death := _death_behind(error)):
        error = death
    if hint := _hint(error, training, resuming):
        report += f"\nonward: {hint}"
    # Leaving the debugger with `q` is the user's wish.
    is_final = type(error).__name__ == "BdbQuit" or _lacks_deterministic_kernel(error)
    exit_code = FAILED if is_final else None
    lines = [frame.lineno for frame in script_frames(error)[:1]]
    signature = f"{type(error).__name__} {lines}"
    by_peer, by_kill = _is_caused_by_peer(error), training and _is_kill(error)
    by_memory = training and _is_out_of_memory(error)
    places = [(frame.filename, frame.lineno) for frame in script_frames(error)]
    return Crash(
        describe(error),
        report,
        exit_code,
        caused_by_peer=by_peer,
        signature=signature,
        origin="" if by_peer or by_kill or by_memory else f"{type(error).__name__} {places}",
        by_killed_child=by_kill,
        is_out_of_memory=by_memory,
    )


def _lacks_deterministic_kernel(error: BaseException) -> bool:
    return isinstance(error, RuntimeError) and _NO_DETERMINISTIC_KERNEL in str(error)


def _is_out_of_memory(error: BaseException) -> bool:
    # Only now, as a script that fails before `start` need not have imported torch.
    from onward.tensors.memory import is_out_of_memory

    return is_out_of_memory(error)


def _is_device_fault(error: BaseException) -> bool:
    """Tell whether an exception says that the GPU cannot be used, whatever the script does."""
    is_cudas = isinstance(error, RuntimeError) and any(
        words in str(error) for words in _DEVICE_FAULTS
    )
    return is_cudas or isinstance(error, NoDevice)


def _is_kill(error: BaseException) -> bool:
    from onward.data.workers import is_kill_of_worker

    return is_kill_of_worker(error)


def _death_behind(error: BaseException) -> BaseException | None:
    """Find a loader worker's death. It is raised at any line, whose clean-up may fail over it."""
    from onward.data.workers import is_death_of_worker

    link: BaseException | None = error
    while link is not None and not is_death_of_worker(link):
        link = link.__context__
    return link


def _is_caused_by_peer(error: BaseException) -> bool:
    """Tell whether this is what a rank sees when another one has died."""
    words = ("gloo", "Connection closed by peer", "Connection reset by peer", "NCCL")
    is_torchs = type(error).__module__ == "torch.distributed"
    return is_torchs or (isinstance(error, RuntimeError) and any(w in str(error) for w in words))


def _traceback(error: BaseException) -> str:
    """Format it as Python would, without Onward's frames unless the fault lies in one of them."""
    summary = traceback.TracebackException.from_exception(error)
    frames = script_frames(error)
    is_ours = summary.stack and (not frames or summary.stack[-1] != frames[-1])
    if not is_ours or isinstance(error, SyntaxError):
        summary.stack = traceback.StackSummary.from_list(frames)
    return "".join(summary.format()).rstrip()


def _hint(error: BaseException, training: bool, resuming: bool) -> str | None:
    if _lacks_deterministic_kernel(error):
        return _NOT_REPEATABLE
    if resuming and isinstance(error, NameError | ZeroDivisionError | StopIteration):
        return _RESUMING
    if resuming and isinstance(error, FileExistsError):
        return _RUNS_AGAIN
    if not training:
        return None
    from onward.worker.frameworks import frameworks

    for framework in frameworks():
        if advice := framework.advice_for(error):
            return advice
    if not _is_out_of_memory(error):
        return None
    return _UNSPLIT if was_in_update(error) else _HAND_WRITTEN
