"""The job of `onward splits`: a fresh process for each shard, from the last one's checkpoint.

A finished turn leaves a receipt in its own folder, so the output alone says where to go on.
"""

import contextlib
import json
import os
import shutil
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path

from onward.errors import CheckpointError, OnwardError, UsageError
from onward.jobs.corpus import unlink
from onward.jobs.handover import Inspector, none_is_sound
from onward.jobs.lifetimes import Lifetimes
from onward.jobs.output import holding
from onward.jobs.program import announce_folder
from onward.jobs.splits_plan import Plan, Turn
from onward.runs import durable
from onward.runs.record import Command
from onward.store.newest import matching
from onward.supervisor.policy import Failure
from onward.supervisor.supervisor import Supervisor
from onward.supervisor.task import Program, Task

_RECEIPT = ".onward-finished.json"


@dataclass(frozen=True)
class Receipt:
    shard: str
    checkpoint: str  # below the turn's folder
    command: str
    experiment: str | None


def script_of(command: Command) -> Path:
    plan = Plan(command)
    return plan.command.script(plan.cwd)


def run(command: Command, supervisor: Supervisor) -> None:
    plan = Plan(command)
    announce_folder(supervisor)
    with holding(plan.output):
        try:
            _run_turns(plan, supervisor)
        finally:
            with contextlib.suppress(OSError):
                unlink(supervisor.home.folder.paths.shard)


def _run_turns(plan: Plan, supervisor: Supervisor) -> None:
    folder, inspector = supervisor.home.folder, Inspector(supervisor)
    turns = plan.turns(folder.settings.seed)
    done = finished(plan, turns)
    if len(done) == len(turns):
        supervisor.say(f"all {len(turns)} runs in {plan.output} are finished already")
        _tidy(plan, turns[-1], done[-1], supervisor)
        return
    if done and done[-1].command != plan.text:
        supervisor.say(f"the command has changed since run{len(done) - 1}: {plan.text}")
        facts = {"old": done[-1].command, "new": plan.text}
        folder.journal.write("changed", step=0, key="command", **facts)
    checkpoints = [
        turn.folder / receipt.checkpoint for turn, receipt in zip(turns, done, strict=False)
    ]
    first = going_on_at(checkpoints, inspector.is_sound)
    checkpoint = checkpoints[first - 1] if first else None
    if first:
        _tidy(plan, turns[first - 1], done[first - 1], supervisor)
    for turn in reversed(turns[first:]):  # From the back, so that a kill leaves no gap.
        (turn.folder / _RECEIPT).unlink(missing_ok=True)
    for turn in turns[first:]:
        supervisor.say(
            f"run{turn.number} ({turn.number + 1} of {len(turns)}): {turn.shard}"
            + (f", from {checkpoint}" if checkpoint else "")
        )
        supervisor.run(_Shard(plan, turn, checkpoint, supervisor, inspector))
        checkpoint = _result(plan, turn, inspector)
        name = str(checkpoint.relative_to(turn.folder))
        receipt = Receipt(turn.shard, name, plan.text, plan.experiment)
        _write_receipt(turn, receipt)
        facts = {"shard": turn.shard, "file": str(checkpoint)}
        folder.journal.write("shard_finished", run=turn.number, **facts)
        folder.update(epoch=(turn.number + 1) // len(plan.corpus.shards))
        _tidy(plan, turn, receipt, supervisor)
    supervisor.say(f"the last checkpoint is {checkpoint}")


def finished(plan: Plan, turns: list[Turn]) -> list[Receipt]:
    """The receipts of the turns that are done. They have to be of this very plan."""
    receipts = []
    for turn in turns:
        try:
            receipt = Receipt(**json.loads((turn.folder / _RECEIPT).read_bytes()))
        except (OSError, ValueError, TypeError):
            break
        advice = f"To begin anew, choose another {plan.options.dump_flag}."
        if receipt.shard != turn.shard:
            raise UsageError(
                f"{turn.folder} was trained on {receipt.shard}, but would now get {turn.shard}. "
                f"Keep the shards, --shuffle and --seed as they were. {advice}"
            )
        was, now = receipt.experiment, plan.experiment
        if was != now:
            raise UsageError(f"{turn.folder} belongs to --exp_name {was}, not {now}. {advice}")
        receipts.append(receipt)
    return receipts


def going_on_at(checkpoints: list[Path], is_sound: Callable[[Path], bool]) -> int:
    """The turn after the last finished one whose checkpoint is still sound."""
    for number in reversed(range(len(checkpoints))):
        if is_sound(checkpoints[number]):
            return number + 1
    if checkpoints:
        raise none_is_sound(checkpoints[::-1])
    return 0


class _Shard(Task):
    def __init__(
        self,
        plan: Plan,
        turn: Turn,
        checkpoint: Path | None,
        supervisor: Supervisor,
        inspector: Inspector,
    ) -> None:
        self._plan, self._turn, self._inspector = plan, turn, inspector
        self._links, self._lifetimes = supervisor.home.folder.paths.shard, Lifetimes()
        command = plan.command_for(turn, self._links, checkpoint)
        super().__init__(Program(command.words, str(plan.cwd), command.environment))

    def program(self, failure: Failure | None) -> Program:
        self._plan.corpus.link(self._turn.shard, self._links)
        try:
            self._turn.folder.mkdir(exist_ok=True)
            # XLM goes on from a checkpoint in its own folder, and would crash on a torn one.
            for path in _checkpoints(self._plan, self._turn):
                if not self._inspector.is_sound(path):
                    path.rename(path.with_name(f".damaged-{path.name}"))
        except OSError as error:
            raise OnwardError(f"Cannot write to {self._turn.folder}: {error.strerror}.") from None
        self._lifetimes.begin()
        return self._program

    def progress(self) -> object:
        """Its checkpoints do not tell, as a restart may write them all again."""
        return self._lifetimes.end()


def _checkpoints(plan: Plan, turn: Turn) -> list[Path]:
    return matching(os.path.join("**", plan.options.checkpoint), turn.folder)


def _result(plan: Plan, turn: Turn, inspector: Inspector) -> Path:
    """Only the newest counts: an older one is from the middle of the shard, or of another try."""
    found = _checkpoints(plan, turn)
    if not found or not inspector.is_sound(found[0]):
        raise CheckpointError(
            f"run{turn.number} ended with exit code 0, but left no sound {plan.options.checkpoint} "
            f"below {turn.folder}. If the program saves under another name, give --checkpoint."
        )
    return found[0]


def _write_receipt(turn: Turn, receipt: Receipt) -> None:
    try:
        durable.sync(turn.folder / receipt.checkpoint)
        durable.replace_file(turn.folder / _RECEIPT, json.dumps(asdict(receipt)).encode())
    except OSError as error:
        raise OnwardError(f"Cannot write to {turn.folder}: {error.strerror}.") from None


def _tidy(plan: Plan, turn: Turn, receipt: Receipt, supervisor: Supervisor) -> None:
    checkpoint = turn.folder / receipt.checkpoint
    if plan.options.delete_old and checkpoint.exists():
        for folder in needless_folders(turn.folder, checkpoint):
            try:
                shutil.rmtree(folder)
            except OSError as error:
                supervisor.say(f"could not delete {folder}: {error.strerror}")


def needless_folders(top: Path, checkpoint: Path) -> list[Path]:
    """The folders beside the way to the checkpoint: those of other ranks and of failed tries."""
    needed = (checkpoint, checkpoint.resolve())
    way = [folder for folder in checkpoint.parent.parents if folder.is_relative_to(top)]
    return [
        path
        for folder in way
        if folder.resolve().is_relative_to(top.resolve())
        for path in sorted(folder.iterdir())
        if path.is_dir()
        and not path.is_symlink()
        and not any(file.is_relative_to(p) for file in needed for p in (path, path.resolve()))
    ]
