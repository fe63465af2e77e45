"""Judges the end of a fork's stage, and whether the replay has given the parent's steps."""

from onward.errors import CheckpointError, OnwardError
from onward.format import Event
from onward.runs.folder import RunFolder
from onward.runs.lines import row_at
from onward.runs.recovery import forking


def close_stage(folder: RunFolder, trouble: str | None) -> bool:
    """Tell whether the workers have ended for their stage, and not because the script has.

    `trouble` is why their last state is not on disk, if it is not.
    """
    assert folder.stage
    if trouble:
        raise CheckpointError(f"The last save failed: {trouble}")
    parent, end, reached = folder.record.parent, folder.stage.end, folder.record.saved_step or 0
    assert parent
    if reached < end <= parent.step:
        raise OnwardError(
            f"The script has ended at step {reached}, where its parent went on to step "
            f"{parent.step}. Undo what has changed in its source or data, or fork an earlier step."
        )
    if end <= parent.step <= reached:
        _report_arrival(folder, parent.step, reached)
    return reached >= end


def _report_arrival(folder: RunFolder, step: int, reached: int) -> None:
    expected = forking(folder.pinned).get("losses") or {}
    row = row_at(folder.pinned.metrics, step - 1)
    differences = [
        f"{name} is {row.get(name)} at step {step - 1}, but {value} in the parent"
        for name, value in expected.items()
        if row.get(name) != value
    ]
    cause = differences[0] if differences else None
    folder.journal.write(Event.CAUGHT_UP, step=reached, cause=cause)
    if cause:
        folder.say(
            f"the replay has not given the parent's state: {cause}. That takes the same source, "
            "data and hardware, and on a GPU --deterministic. A fork at a checkpoint needs none."
        )
    else:
        folder.say(f"replayed up to step {step}{', with the same loss' if expected else ''}")
    if reached > step:
        folder.say(f"no run can go on from step {step}, so the changes hold from step {reached}")
