"""Trains an epoch and then evaluates it, each in a fresh process: the job of `onward cycle`.

What comes next is always read from the files, so a relaunch is no special case.
"""

import contextlib
import glob
import json
import os
import re
import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from onward.compat.output import check_writable, holding
from onward.compat.shell import read_command
from onward.config.reading import read_file
from onward.config.units import counted
from onward.errors import FAILED, UsageError
from onward.format import CYCLE_OPTIONS, Event, JobOption
from onward.jobs.command import ShellCommand, fill, read_template
from onward.jobs.handover import Handover, Inspector, fingerprint, none_is_sound
from onward.jobs.program import announce_folder
from onward.runs.journal import read_journal
from onward.runs.record import Command
from onward.store.foreign.folders import matching, number_of
from onward.store.foreign.outputs import EPOCH_FILES
from onward.store.foreign.peek import counters_in, peek
from onward.supervisor import failures as policy
from onward.supervisor.failures import Failure
from onward.supervisor.supervisor import RunOver, Supervisor
from onward.supervisor.task import Program, Task


@dataclass(frozen=True)
class CycleOptions:
    """Holds the options as they were typed. The defaults are dcm-net's."""

    config: str | None = None
    only_training: bool = False
    s3dis_gt_pcd: bool = False
    train: str | None = None
    evaluate: str | None = None
    checkpoints: str | None = None
    current: str | None = None
    limit_file: str | None = None
    resume_with: str = "-r {checkpoint}"
    limit_with: str = "-p {limit} -o {epoch}"
    trained_code: int = 92
    evaluated_code: int = 10
    oom_code: int = 91
    finished_code: int = 0


@dataclass(frozen=True)
class BatchLimit:
    """Records the size of a batch that did not fit, and the epoch in which that was found."""

    epoch: int
    size: int


class CyclePlan:
    """Works out the commands to launch, and where their files lie.

    Making one checks all that can be checked before a launch.
    """

    def __init__(self, options: CycleOptions, cwd: Path) -> None:
        self.options, self.cwd = options, cwd
        _check(options)
        self._resume_words = read_template(options.resume_with, "--resume-with", "checkpoint")
        self._limit_words = read_template(options.limit_with, "--limit-with", "limit")
        self.train = self._command(options.train, "--train") or ShellCommand(
            [_python(), "run.py", "-c", "{config}"]
        )
        self._evaluate = self._command(options.evaluate, "--eval") or _with(self.train, ["-e"])
        for command in (self.train, self._evaluate):
            command.check(cwd)
        self.config: dict[str, Any] = {}
        if options.checkpoints:
            self.pattern = os.path.expanduser(options.checkpoints)
            self.folder = cwd / os.path.dirname(re.split(r"[*?[]", self.pattern)[0])
        else:
            self.config = read_file(cwd / str(options.config), str(options.config)).tree
            self.folder = cwd / _folder_of(self.config, str(options.config))
            self.pattern = os.path.join(glob.escape(str(self.folder)), EPOCH_FILES)
        check_writable(self.folder, "the checkpoints' folder")
        self.current = cwd / (options.current or self.folder / "checkpoint-curr.pth")
        self.limit_file = cwd / (options.limit_file or self.folder / "max_num_points.txt")

    def _command(self, text: str | None, option: str) -> ShellCommand | None:
        if text is not None and "{config}" in text and not self.options.config:
            raise UsageError(f"{option} has {{config}}, but there is none. Give it with -c.")
        return None if text is None else read_command(text, option)

    def training(self, checkpoint: Path | None, limit: BatchLimit | None) -> ShellCommand:
        """Return the command that trains one epoch from a checkpoint, or from the beginning."""
        words = list(self._resume_words) if checkpoint else []
        if limit:
            words += fill(self._limit_words, limit=limit.size, epoch=limit.epoch)
        return self._filled(_with(self.train, words), checkpoint, self.options.config)

    def evaluation(self, checkpoint: Path, config: Path | None = None) -> ShellCommand:
        """Return the command that evaluates a checkpoint, with another config if one is given."""
        is_placed = any("{checkpoint}" in word for word in self._evaluate.words)
        command = _with(self._evaluate, [] if is_placed else self._resume_words)
        return self._filled(command, checkpoint, config or self.options.config)

    def _filled(
        self, command: ShellCommand, checkpoint: Path | None, config: object
    ) -> ShellCommand:
        words = fill(command.words, checkpoint=checkpoint, config=config)
        if self.options.s3dis_gt_pcd:
            words.append("-s")
        return replace(command, words=words)


def _check(options: CycleOptions) -> None:
    if not options.config and not (options.train and options.checkpoints):
        raise UsageError(
            "Give dcm-net's config with -c CONFIG.json, or, for another project, "
            "--train COMMAND and --checkpoints GLOB."
        )
    if options.oom_code in (options.trained_code, options.finished_code):
        raise UsageError(
            f"--oom-code is {options.oom_code}, which also means that training went well. "
            "Give it a code of its own."
        )
    if "{checkpoint}" in (options.train or ""):
        raise UsageError(
            "--train has {checkpoint}, but the first epoch has none. "
            "Move those arguments to --resume-with."
        )


def _with(command: ShellCommand, words: list[str]) -> ShellCommand:
    return replace(command, words=[*command.words, *words])


def _python() -> str:
    """Return the active environment's Python, which for an old project need not be Onward's."""
    is_active = "VIRTUAL_ENV" in os.environ or "CONDA_PREFIX" in os.environ
    return "python" if is_active and shutil.which("python") else sys.executable


def _folder_of(config: dict[str, Any], name: str) -> Path:
    trainer = config.get("trainer")
    parts = {
        "trainer.save_dir": trainer.get("save_dir") if isinstance(trainer, dict) else None,
        "name": config.get("name"),
        "id": config.get("id"),
    }
    if missing := [key for key, value in parts.items() if not isinstance(value, str | int | float)]:
        raise UsageError(
            f"{name} lacks {' and '.join(missing)}; expected a config of dcm-net, which saves in "
            "<trainer.save_dir>/<name>/<id>/. For another project, add --checkpoints GLOB."
        )
    return Path(*map(str, parts.values()))


def plan_of(command: Command) -> CyclePlan:
    """Make the plan from a stored command."""
    options = {name: value for name, value in command.options.items() if name != JobOption.OUTPUT}
    return CyclePlan(CycleOptions(**CYCLE_OPTIONS.load(options)), Path(command.cwd))


def script_of(command: Command) -> Path:
    """Check the command, and return the training script."""
    plan = plan_of(command)
    return plan.train.script(plan.cwd)


def run(command: Command, supervisor: Supervisor) -> None:
    """Train and evaluate in turn, until the program says that no epoch is left."""
    plan = plan_of(command)
    announce_folder(supervisor)
    with holding(plan.folder):
        _Cycle(plan, supervisor).run()


class _Phase(Task):
    """Launches one training or evaluation, with a command that is made anew for each attempt."""

    def __init__(
        self,
        command: Callable[[Failure | None], ShellCommand],
        cwd: Path,
        accepted: set[int],
        progress: Callable[[], object] = lambda: None,
    ) -> None:
        self._command, self._cwd, self._progress = command, cwd, progress
        self.accepted = frozenset(accepted)

    def program(self, failure: Failure | None) -> Program:
        command = self._command(failure)
        return Program(command.words, str(self._cwd), command.environment)

    def progress(self) -> object:
        return self._progress()


class _Cycle:
    """Alternates training and evaluation, led by the program's exit codes and files.

    After each training it evaluates every epoch that has no scores yet. An exit for lack of memory,
    or with no new epoch, is a setback: training is launched again, unless the same setback keeps
    coming at the same position.
    """

    def __init__(self, plan: CyclePlan, supervisor: Supervisor) -> None:
        self._plan, self._options, self._supervisor = plan, plan.options, supervisor
        self._folder = supervisor.folder
        self._inspector = Inspector(supervisor)
        self._limit: BatchLimit | None = None
        self._unreadable_limit: str | None = None
        # By file and date: True once it is evaluated, False while that has only begun.
        self._evaluated = {
            (entry.get("file"), entry.get("written")): entry["event"] == Event.EVALUATED
            for entry in read_journal(self._folder.paths.journal)
            if entry["event"] in (Event.EVALUATING, Event.EVALUATED)
        }

    def run(self) -> None:
        options, setbacks = self._options, list[Failure]()
        self._evaluate_pending()
        while True:
            before = self._last_number()
            code = self._train()
            number = self._last_number()
            if is_further := number > before:
                setbacks.clear()
                self._supervisor.log_event(Event.TRAINED, epoch=number[0])
                self._folder.update(epoch=number[0])
            if code == options.oom_code:
                self._count_setback(setbacks, f"out of memory (exit code {code})")
            elif code != options.finished_code and not is_further:
                self._count_setback(setbacks, f"exit code {code}, but no new {self._plan.pattern}")
            self._evaluate_pending()
            if code == options.finished_code and not (is_further and code == options.trained_code):
                return

    def _count_setback(self, setbacks: list[Failure], cause: str) -> None:
        """Count an exit that the protocol allows for, and fail if it repeats without effect."""
        signature = cause, self._position(), self._read_limit()
        setbacks.append(failure := Failure(cause, 0, signature))
        self._supervisor.log_event(
            Event.FAILURE, step=0, rank=0, kind=failure.kind.value, cause=cause, report=""
        )
        # A new limit is a decision, which deserves its restart even where crashes get none.
        if not policy.should_restart(setbacks, max(self._folder.settings.max_restarts, 1)):
            raise RunOver(FAILED, failure, policy.repeats_without_progress(setbacks))
        self._supervisor.log_event(Event.RESTART, step=0, steps_lost=0, seconds_lost=0.0)
        self._folder.update(restarts=self._folder.record.restarts + 1)
        limit = f"; the limit is {self._limit.size:,}" if self._limit else ""
        self._supervisor.say(f"restart: {cause}{limit}")

    def _epochs(self) -> list[Path]:
        """Return every epoch's checkpoint, newest first."""
        found = matching(self._plan.pattern, self._plan.cwd)
        return [
            path
            for path in found
            if number_of(path) and path != self._plan.current and path.suffix != ".txt"
        ]

    def _last_epoch(self) -> Path | None:
        return next(self._inspector.sound(self._epochs()), None)

    def _last_number(self) -> tuple[int, ...]:
        last = self._last_epoch()
        return number_of(last) if last else ()

    def _candidates(self) -> list[Path]:
        """Return the mid-epoch checkpoint if it is ahead, then the last epoch's."""
        last, current = self._last_epoch(), self._plan.current
        if current.exists() and self._inspector.is_sound(current) and _is_ahead(current, last):
            return [current, last] if last else [current]
        # A torn file of the first epoch, or from within it, is no reason to stop: as with any
        # other, that epoch is repeated.
        if not last and (damaged := self._epochs()) and number_of(damaged[0])[0] > 1:
            raise none_is_sound(damaged)
        return [last] if last else []

    def _position(self) -> object:
        """Return how far training has got. Writing the mid-epoch file again is no progress."""
        within = counters_in(self._plan.current)  # The epoch alone says nothing here.
        return self._last_number(), within if len(within) > 1 else fingerprint(self._plan.current)

    def _train(self) -> int:
        options, handover = self._options, Handover(self._supervisor, self._inspector)
        position: object = None

        def command(failure: Failure | None) -> ShellCommand:
            checkpoint = handover.choose(self._candidates(), failure)
            source = checkpoint.name if checkpoint else "the beginning"
            self._supervisor.say(f"training from {source}")
            return self._plan.training(checkpoint, self._read_limit())

        def progress() -> object:
            nonlocal position
            if not handover.has_given_way:  # After that, the epoch is merely being repeated.
                position = self._position()
            return position

        codes = {options.trained_code, options.oom_code, options.finished_code}
        return self._supervisor.run(_Phase(command, self._plan.cwd, codes, progress))

    def _read_limit(self) -> BatchLimit | None:
        """Read the limit file. A kill can leave it empty, and the known limit then stays."""
        path = self._plan.limit_file
        with contextlib.suppress(OSError):
            text = path.read_text(errors="replace").strip()
            if match := re.fullmatch(r"([0-9]{1,18})\s*;\s*([0-9]{1,18})", text):
                self._limit = BatchLimit(int(match[1]), int(match[2]))
            elif text != self._unreadable_limit:
                self._unreadable_limit = text
                self._supervisor.say(f"ignoring {path}: found {text[:40]!r}, expected EPOCH;SIZE")
        return self._limit

    def _evaluate_pending(self) -> None:
        if self._options.only_training:
            return
        pending = [path for path in reversed(self._epochs()) if not self._is_evaluated(path)]
        if len(pending) > 1:
            self._supervisor.say(f"{counted(len(pending), 'epoch')} are not evaluated yet")
        for checkpoint in self._inspector.sound(pending):
            self._evaluate(checkpoint)

    def _is_evaluated(self, checkpoint: Path) -> bool:
        state, scores = self._evaluated.get(_identity(checkpoint)), _scores(checkpoint)
        # An empty file from an evaluation that was cut off is no result.
        return bool(state or (scores.exists() and (state is None or scores.stat().st_size)))

    def _evaluate(self, checkpoint: Path) -> None:
        self._supervisor.say(f"evaluating {checkpoint.name}")
        self._log_evaluation(Event.EVALUATING, checkpoint)
        code = self._launch_evaluation(checkpoint, None)
        expected = self._options.evaluated_code
        # To dcm-net, 0 means that it has done nothing. To another project's command, it is success.
        if code != expected and not (self._options.evaluate or _scores(checkpoint).exists()):
            if config := self._config_with_room(checkpoint):
                code = self._launch_evaluation(checkpoint, config)
            if code != expected:
                self._supervisor.say(f"{checkpoint.name} has no scores: the exit code was {code}")
        self._log_evaluation(Event.EVALUATED, checkpoint)

    def _launch_evaluation(self, checkpoint: Path, config: Path | None) -> int:
        def command(failure: Failure | None) -> ShellCommand:
            scores = _scores(checkpoint)
            with contextlib.suppress(OSError):
                if not scores.stat().st_size:  # The program would take it for a result.
                    scores.unlink()
            return self._plan.evaluation(checkpoint, config)

        accepted = {self._options.evaluated_code, 0}
        return self._supervisor.run(_Phase(command, self._plan.cwd, accepted))

    def _config_with_room(self, checkpoint: Path) -> Path | None:
        """Write a config with one epoch more, if the checkpoint is the last epoch's.

        dcm-net evaluates inside its loop over the remaining epochs, and so never the last.
        """
        config, epoch = self._plan.config, number_of(checkpoint)[0]
        epochs = config.get("trainer", {}).get("epochs")
        if not isinstance(epochs, int) or epoch < epochs:
            return None
        path = self._folder.paths.source / "last-evaluation.json"
        with contextlib.suppress(OSError):
            path.parent.mkdir(exist_ok=True)
            trainer = {**config["trainer"], "epochs": epoch + 1}
            path.write_text(json.dumps({**config, "trainer": trainer}, indent=4))
            return path
        return None

    def _log_evaluation(self, event: str, checkpoint: Path) -> None:
        file, written = identity = _identity(checkpoint)
        self._evaluated[identity] = event == Event.EVALUATED
        self._supervisor.log_event(
            event, epoch=number_of(checkpoint)[0], file=file, written=written
        )
        with contextlib.suppress(OSError):
            self._folder.journal.sync()


def _is_ahead(current: Path, last: Path | None) -> bool:
    """Return whether the mid-epoch checkpoint is newer than the last epoch's.

    Its `epoch` is the last one that was finished. Where it has none, the dates decide.
    """
    if not last:
        return True
    epoch = peek(current).get("epoch")
    if isinstance(epoch, int):
        return epoch >= number_of(last)[0]
    return current.stat().st_mtime_ns > last.stat().st_mtime_ns


def _scores(checkpoint: Path) -> Path:
    return checkpoint.with_suffix(".txt")


def _identity(checkpoint: Path) -> tuple[str, int]:
    with contextlib.suppress(OSError):
        return checkpoint.name, checkpoint.stat().st_mtime_ns
    return checkpoint.name, 0
