"""What `onward splits` launches, shard by shard. The defaults are Large-XLM's."""

import os
import random
import shlex
from dataclasses import dataclass, replace
from pathlib import Path

from onward.errors import UsageError
from onward.jobs.corpus import read_corpus
from onward.jobs.output import OUTPUT, check_writable
from onward.jobs.shell import ShellCommand, flag_value, read_command, with_flag
from onward.runs.record import Command
from onward.store.skimming import skim

_XLM_DUMP_PATH = "./dumped/"
_RELOAD_MODEL, _RELOAD_CHECKPOINT = "--reload_model", "--reload_checkpoint"


@dataclass(frozen=True)
class Options:
    """As typed. They are saved with the run."""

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
    """One launch of the command, on one shard. Large-XLM calls it a run."""

    number: int
    repetition: int
    shard: str
    folder: Path


class Plan:
    """Making one checks all that can be checked before a launch."""

    def __init__(self, command: Command) -> None:
        given = {name: value for name, value in command.options.items() if name != OUTPUT}
        self.options = options = Options(**given)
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
        is_xlm = options.data_flag == Options.data_flag
        self.data = self._folder(options.data_flag, "--data-flag", None)
        is_usual = options.dump_flag == Options.dump_flag
        self.output = self._folder(options.dump_flag, "--dump-flag", _XLM_DUMP_PATH * is_usual)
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
        """XLM then wants one path for the encoder and one for the decoder."""
        encoder_only = flag_value(self.command.words, "--encoder_only") or "true"
        has_both = {"encoder", "decoder"} <= skim(checkpoint).keys()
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
