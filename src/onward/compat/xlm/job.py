"""Trains each shard in a fresh process, from the last one's checkpoint: `onward splits`.

One launch on one shard is a turn. A finished turn leaves a receipt in its own folder, so the output
alone says where to go on. An unfinished one goes on from its own checkpoint: see `resume.py`.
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
from onward.compat.xlm.resume import CHECKPOINT, RELOAD_CHECKPOINT, Rest, epochs_in, rest_after
from onward.compat.xlm.spares import SPARE, SpareKeeper
from onward.config.units import counted
from onward.errors import CheckpointError, OnwardError, UsageError
from onward.format import SHARD_RECEIPT, SPLITS_OPTIONS, Event, JobOption
from onward.jobs.command import ShellCommand
from onward.jobs.handover import Inspector, none_is_sound
from onward.jobs.lifetimes import Lifetimes
from onward.jobs.program import announce_folder
from onward.runs import durable
from onward.runs.record import Command
from onward.store.foreign.folders import matching
from onward.store.foreign.outputs import RECEIPT
from onward.store.foreign.peek import peek
from onward.supervisor.failures import Failure
from onward.supervisor.supervisor import Supervisor
from onward.supervisor.task import Program, Task

_XLM_DUMP_PATH = "./dumped/"
_RELOAD_MODEL = "--reload_model"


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
    checkpoint: str = CHECKPOINT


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
                words = with_flag(words, RELOAD_CHECKPOINT, None)
                if self._has_decoder(checkpoint):
                    value = f"{value},{value}"
            words = with_flag(words, options.reload_flag, value)
        return replace(self.command, words=words)

    def can_reload(self, checkpoint: Path) -> bool:
        """Tell whether the program takes `--reload_checkpoint`, as XLM's `train.py` does."""
        with contextlib.suppress(OSError):
            if RELOAD_CHECKPOINT[2:].encode() in self.command.script(self.cwd).read_bytes():
                return True
        return self.options.reload_flag == RELOAD_CHECKPOINT or "n_total_iter" in peek(checkpoint)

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
        (turn.folder / RECEIPT).unlink(missing_ok=True)
    for turn in turns[first:]:
        supervisor.say(
            f"run{turn.number} ({turn.number + 1} of {len(turns)}): {turn.shard}"
            + (f", from {checkpoint}" if checkpoint else "")
        )
        checkpoint = _ShardTask(plan, turn, checkpoint, supervisor, inspector).train()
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
            stored = dict(json.loads((turn.folder / RECEIPT).read_bytes()))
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
    """Launches one turn, with its shard linked into the run's folder.

    Each attempt goes on from the furthest sound checkpoint that the turn has written, in this
    launch or an earlier one. Until there is one, it begins with `start`, from the turn before.
    """

    def __init__(
        self,
        plan: SplitsPlan,
        turn: Turn,
        start: Path | None,
        supervisor: Supervisor,
        inspector: Inspector,
    ) -> None:
        self._plan, self._turn, self._start = plan, turn, start
        self._supervisor, self._inspector = supervisor, inspector
        self._links, self._lifetimes = supervisor.folder.pinned.shard, Lifetimes()
        self._spares = SpareKeeper(turn.folder, plan.can_reload)
        self._rest: Rest | None = None  # what the latest attempt was asked to train
        self._epochs = 0  # in the checkpoint that it was given
        supervisor.open_run.has_lent_path = True
        command = plan.command_for(turn, supervisor.folder.paths.shard, start)
        super().__init__(Program(command.words, str(plan.cwd), command.environment))

    def train(self) -> Path:
        """Supervise the turn to its end, and return the checkpoint that it has left."""
        with self._spares.keeping():
            self._supervisor.run(self)
            while self._rest and self._rest.is_provisional and self._has_more():
                self._supervisor.run(self)
        # Only the newest counts: an older one is from the middle of the shard.
        name = self._plan.options.checkpoint
        found = self._saved(name)
        if not found or not self._inspector.is_sound(found[0]):
            raise CheckpointError(
                f"run{self._turn.number} ended with exit code 0, but left no sound {name} below "
                f"{self._turn.folder}. If the program saves under another name, give --checkpoint."
            )
        self._spares.remove()
        return found[0]

    def _has_more(self) -> bool:
        rest = self._find_rest()
        return bool(rest and rest.epochs != 0 and (epochs_in(rest.checkpoint) or 0) > self._epochs)

    def program(self, failure: Failure | None) -> Program:
        self._plan.corpus.link(self._turn.shard, self._links)
        try:
            self._turn.folder.mkdir(exist_ok=True)
            self._set_aside()
        except OSError as error:
            raise OnwardError(f"Cannot write to {self._turn.folder}: {error.strerror}.") from None
        self._lifetimes.begin()
        self._rest = rest = self._find_rest()
        if not rest:
            if self._saved(self._plan.options.checkpoint):
                self._supervisor.say(
                    f"run{self._turn.number} begins again. To go on within a shard, the program "
                    f"needs XLM's {RELOAD_CHECKPOINT}, and a {CHECKPOINT} with its epoch."
                )
            return self._program
        self._epochs = epochs_in(rest.checkpoint) or 0
        self._spares.refresh()
        left = "" if rest.epochs is None else f", for {counted(rest.epochs, 'epoch')}"
        self._supervisor.say(f"going on from {rest.checkpoint}{left}")
        self._supervisor.log_event(Event.HANDED_OVER, file=str(rest.checkpoint))
        return replace(self._program, words=rest.applied_to(self._program.words))

    def progress(self) -> object:
        """Return the epochs that are saved, and the lifetime, as an epoch may take hours."""
        rest = self._find_rest()
        return rest and epochs_in(rest.checkpoint), self._lifetimes.end()

    def _saved(self, name: str) -> list[Path]:
        """List the turn's files of a name, newest first, without another `--exp_name`'s."""
        folder, own = self._turn.folder, self._plan.experiment
        found = matching(os.path.join("**", name), folder)
        # XLM saves in `<exp_name>/<exp_id>/`.
        others = [p for p in found if own and p.parents[2] == folder and p.parents[1].name != own]
        return [path for path in found if path not in others]

    def _set_aside(self) -> None:
        """Hide what must not be gone on from, since XLM by itself takes what is in its folder."""
        began = self._start.stat().st_mtime_ns if self._start else 0
        for name in dict.fromkeys([SPARE, CHECKPOINT, self._plan.options.checkpoint]):
            for path in self._saved(name):
                if path.stat().st_mtime_ns < began:  # The turn before has been trained again.
                    path.rename(path.with_name(f".outdated-{path.name}"))
                elif name != SPARE and not self._inspector.is_sound(path):
                    path.rename(path.with_name(f".damaged-{path.name}"))
                    self._spares.put_back(path)

    def _find_rest(self) -> Rest | None:
        saved = sorted(self._saved(CHECKPOINT), key=lambda path: -(epochs_in(path) or 0))
        checkpoint = next(self._inspector.sound(saved), None)
        if not checkpoint or not self._plan.can_reload(checkpoint):
            return None
        return rest_after(checkpoint, self._program.words, self._plan.cwd)


def _write_receipt(turn: Turn, receipt: Receipt) -> None:
    try:
        durable.sync(turn.folder / receipt.checkpoint)
        durable.replace_file(
            turn.folder / RECEIPT, json.dumps(SHARD_RECEIPT.dump(receipt)).encode()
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
