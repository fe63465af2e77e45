"""Trains each shard in a fresh process, from the last one's checkpoint: `onward splits`.

One launch on one shard is a turn. A finished turn leaves a receipt in its own folder, so the output
alone says where to go on.
"""

import contextlib
import json
import os
import random
import shlex
import shutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from onward.compat.output import check_writable, holding
from onward.compat.shell import flag_value, read_command, with_flag
from onward.compat.xlm.corpus import read_corpus, unlink
from onward.errors import CheckpointError, OnwardError, UsageError
from onward.format import SHARD_RECEIPT, SPLITS_OPTIONS, Event, JobOption
from onward.jobs.command import ShellCommand
from onward.jobs.handover import Inspector, none_is_sound
from onward.jobs.lifetimes import Lifetimes
from onward.jobs.program import announce_folder
from onward.runs import durable
from onward.runs.record import Command
from onward.store.foreign.folders import matching
from onward.store.foreign.peek import peek
from onward.supervisor.failures import Failure
from onward.supervisor.supervisor import Supervisor
from onward.supervisor.task import Program, Task

_XLM_DUMP_PATH = "./dumped/"
_RELOAD_MODEL, _RELOAD_CHECKPOINT = "--reload_model", "--reload_checkpoint"
_RECEIPT = ".onward-finished.json"


@dataclass(frozen=True)
class SplitsOptions:
    """Holds the options as they were typed. The defaults are Large-XLM's."""

    command_file: str | None = None
    n_reps: int = 1
    delete_old: bool = False
    shuffle: bool = False
    data_flag: str = "--data_path"
    dump_flag: str = "--dump_path"
    reload_flag: str = _RELOAD_MODEL
    checkpoint: str = "checkpoint.pth"


@dataclass(frozen=True)
class Turn:
    """Names one launch of the command, on one shard. Large-XLM and the messages call it a run."""

    number: int
    repetition: int
    shard: str
    folder: Path


class SplitsPlan:
    """Works out the turns, and the command for each.

    Making one checks all that can be checked before a launch.
    """

    def __init__(self, command: Command) -> None:
        given = {name: value for name, value in command.options.items() if name != JobOption.OUTPUT}
        self.options = options = SplitsOptions(**SPLITS_OPTIONS.load(given))
        self.cwd = Path(command.cwd)
        self._check_options()
        # As it was written. Only this is recorded, since a variable may hold a secret.
        if file := options.command_file:
            self.text = _read(self.cwd / file)
            self.command = read_command(self.text, file)
        else:
            self.text = shlex.join(command.words)
            self.command = ShellCommand.of(command.words, "The command line")
        self.experiment = flag_value(self.command.words, "--exp_name")
        self.command.check(self.cwd)
        is_xlm = options.data_flag == SplitsOptions.data_flag
        self.data = self._folder(options.data_flag, "--data-flag", None)
        default_output = _XLM_DUMP_PATH if options.dump_flag == SplitsOptions.dump_flag else None
        self.output = self._folder(options.dump_flag, "--dump-flag", default_output)
        self.corpus = read_corpus(self.data)
        if is_xlm and (uneven := self.corpus.uneven()):
            raise UsageError(f"In {self.data}, {uneven}; expected the same names in every shard.")
        inside = [self.data / shard for shard in self.corpus.shards]
        if self.output == self.data or any(map(self.output.is_relative_to, inside)):
            raise UsageError(
                f"{options.dump_flag} is {self.output}, among the data. Choose another folder."
            )
        if self.data.is_relative_to(self.output) and self._is_in_a_turn(self.data):
            raise UsageError(f"The data in {self.data} lies in a folder that a run writes to.")
        check_writable(self.output, options.dump_flag)

    def _check_options(self) -> None:
        options = self.options
        flags = [options.data_flag, options.dump_flag, options.reload_flag]
        if len(set(flags)) < len(flags):
            raise UsageError(f"Found the flags {', '.join(flags)}; expected three different ones.")
        name = Path(options.checkpoint)
        if not name.parts or name.is_absolute() or ".." in name.parts:
            raise UsageError(
                f"--checkpoint is {options.checkpoint!r}; expected a file's name or a pattern, "
                "which is looked for at any depth in each run's folder."
            )

    def _is_in_a_turn(self, path: Path) -> bool:
        top = path.relative_to(self.output).parts[0]
        return top.startswith("run") and top[3:].isdigit()

    def _folder(self, flag: str, option: str, default: str | None) -> Path:
        if not (value := flag_value(self.command.words, flag) or default):
            raise UsageError(
                f"The command has no {flag} with a value: {self.command}\n"
                f"Add it, or name the program's own flag with {option}."
            )
        return Path(os.path.realpath(self.cwd / value))

    def turns(self, seed: int) -> list[Turn]:
        """List the turns of all passes, in order. `seed` matters only with `--shuffle`."""
        turns: list[Turn] = []
        for repetition in range(self.options.n_reps):
            shards = list(self.corpus.shards)
            if self.options.shuffle:
                # Python promises the same `random()` in every version, but not the same `shuffle`.
                draws = random.Random(f"{seed} {repetition}")
                shards.sort(key=lambda shard: draws.random())
            for shard in shards:
                turns.append(Turn(len(turns), repetition, shard, self.output / f"run{len(turns)}"))
        return turns

    def command_for(self, turn: Turn, links: Path, checkpoint: Path | None) -> ShellCommand:
        """Return the command with this turn's data, output folder and checkpoint."""
        options = self.options
        words = with_flag(self.command.words, options.data_flag, str(links))
        words = with_flag(words, options.dump_flag, str(turn.folder))
        if checkpoint:
            value = str(checkpoint)
            if options.reload_flag == _RELOAD_MODEL:
                # XLM applies this one later, so every shard would begin from the same file.
                words = with_flag(words, _RELOAD_CHECKPOINT, None)
                if self._has_decoder(checkpoint):
                    value = f"{value},{value}"
            words = with_flag(words, options.reload_flag, value)
        return replace(self.command, words=words)

    def _has_decoder(self, checkpoint: Path) -> bool:
        """Tell whether XLM wants one path for the encoder and one for the decoder."""
        encoder_only = flag_value(self.command.words, "--encoder_only") or "true"
        has_both = {"encoder", "decoder"} <= peek(checkpoint).keys()
        return has_both or encoder_only.lower() in ("false", "off", "0")


def _read(file: Path) -> str:
    try:
        text = file.read_text(encoding="utf-8-sig", errors="surrogateescape")
    except OSError as error:
        raise UsageError(
            f"Cannot read {file}: {error.strerror}. --command takes a file that holds the "
            "command; the command itself may follow `--`."
        ) from None
    if "\0" in text:
        raise UsageError(f"{file} is not UTF-8 text; expected a file that holds the command.")
    return text.strip()


@dataclass(frozen=True)
class Receipt:
    """Records that a turn is finished, and with what."""

    shard: str
    checkpoint: str  # below the turn's folder
    command: str
    experiment: str | None


def script_of(command: Command) -> Path:
    """Check the command and the data, and return the training script."""
    plan = SplitsPlan(command)
    return plan.command.script(plan.cwd)


def run(command: Command, supervisor: Supervisor) -> None:
    """Run the turns that are not finished yet."""
    plan = SplitsPlan(command)
    announce_folder(supervisor)
    with holding(plan.output):
        try:
            _run_turns(plan, supervisor)
        finally:
            with contextlib.suppress(OSError):
                unlink(supervisor.folder.paths.shard)


def _run_turns(plan: SplitsPlan, supervisor: Supervisor) -> None:
    folder, inspector = supervisor.folder, Inspector(supervisor)
    turns = plan.turns(folder.settings.seed)
    done = finished(plan, turns)
    if len(done) == len(turns):
        supervisor.say(f"all {len(turns)} runs in {plan.output} are finished already")
        _tidy(plan, turns[-1], done[-1], supervisor)
        return
    if done and done[-1].command != plan.text:
        supervisor.say(f"the command has changed since run{len(done) - 1}: {plan.text}")
        facts = {"old": done[-1].command, "new": plan.text}
        supervisor.log_event(Event.CHANGED, step=0, key="command", **facts)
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
        supervisor.run(_ShardTask(plan, turn, checkpoint, supervisor, inspector))
        checkpoint = _result(plan, turn, inspector)
        name = str(checkpoint.relative_to(turn.folder))
        receipt = Receipt(turn.shard, name, plan.text, plan.experiment)
        _write_receipt(turn, receipt)
        facts = {"shard": turn.shard, "file": str(checkpoint)}
        supervisor.log_event(Event.SHARD_FINISHED, run=turn.number, **facts)
        folder.update(epoch=(turn.number + 1) // len(plan.corpus.shards))
        _tidy(plan, turn, receipt, supervisor)
    supervisor.say(f"the last checkpoint is {checkpoint}")


def finished(plan: SplitsPlan, turns: list[Turn]) -> list[Receipt]:
    """Return the receipts of the turns that are done, and refuse those of another plan."""
    receipts = []
    for turn in turns:
        try:
            stored = dict(json.loads((turn.folder / _RECEIPT).read_bytes()))
            receipt = Receipt(**SHARD_RECEIPT.load(stored))
        except (OSError, ValueError, TypeError, KeyError):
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
    """Return the number of the turn after the last one whose checkpoint is still sound."""
    for number in reversed(range(len(checkpoints))):
        if is_sound(checkpoints[number]):
            return number + 1
    if checkpoints:
        raise none_is_sound(checkpoints[::-1])
    return 0


class _ShardTask(Task):
    """Launches one turn, with its shard linked into the run's folder."""

    def __init__(
        self,
        plan: SplitsPlan,
        turn: Turn,
        checkpoint: Path | None,
        supervisor: Supervisor,
        inspector: Inspector,
    ) -> None:
        self._plan, self._turn, self._inspector = plan, turn, inspector
        self._links, self._lifetimes = supervisor.folder.pinned.shard, Lifetimes()
        supervisor.open_run.has_lent_path = True
        command = plan.command_for(turn, supervisor.folder.paths.shard, checkpoint)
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
        """Return the attempt's lifetime, since a restart may write every checkpoint again."""
        return self._lifetimes.end()


def _checkpoints(plan: SplitsPlan, turn: Turn) -> list[Path]:
    return matching(os.path.join("**", plan.options.checkpoint), turn.folder)


def _result(plan: SplitsPlan, turn: Turn, inspector: Inspector) -> Path:
    """Return the checkpoint that a finished turn has left.

    Only the newest counts: an older one is from the middle of the shard, or of another try.
    """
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
        durable.replace_file(
            turn.folder / _RECEIPT, json.dumps(SHARD_RECEIPT.dump(receipt)).encode()
        )
    except OSError as error:
        raise OnwardError(f"Cannot write to {turn.folder}: {error.strerror}.") from None


def _tidy(plan: SplitsPlan, turn: Turn, receipt: Receipt, supervisor: Supervisor) -> None:
    checkpoint = turn.folder / receipt.checkpoint
    if plan.options.delete_old and checkpoint.exists():
        for folder in needless_folders(turn.folder, checkpoint):
            try:
                shutil.rmtree(folder)
            except OSError as error:
                supervisor.say(f"could not delete {folder}: {error.strerror}")


def needless_folders(top: Path, checkpoint: Path) -> list[Path]:
    """List the folders beside the way to the checkpoint: other ranks' and failed tries'."""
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
