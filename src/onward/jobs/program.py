"""Runs any program unchanged, with its own checkpoints: the job of `onward run -- COMMAND`."""

import os
import re
from collections.abc import Mapping
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from onward.config.settings import Settings, flag
from onward.errors import UsageError
from onward.format import Event, JobOption
from onward.jobs.command import ShellCommand, fill, read_template
from onward.jobs.handover import Handover
from onward.jobs.lifetimes import Lifetimes
from onward.protocol.target import calls_start
from onward.runs.record import Command
from onward.store.foreign.folders import by_number, is_counted, matching
from onward.supervisor.failures import Failure
from onward.supervisor.supervisor import Supervisor
from onward.supervisor.task import Program, Task

_SAVES_ELSEWHERE = re.compile(
    r"^[^#\n]*?\b(torch\.save|save_(?:pretrained|model|file|weights))\((?!.*\.dir\b)", re.MULTILINE
)
# The settings that have an effect on a program that does not call `onward.start`.
FOR_ANY_PROGRAM = {
    "dir",
    "name",
    "root",
    "notify",
    "max_restarts",
    "time_limit",
    "grace",
    "hang_timeout",
}
_FOR_ITS_RANKS = {"nproc", "gpus", "nodes", "node_rank", "host", "port"}
_QUOTE_IT = "Quote the pattern, as in --checkpoints 'out/*.pt', so that the shell leaves it alone."


def script_of(command: Command) -> Path:
    """Check the command, and return the file that the run is named after."""
    shell = ShellCommand.of(command.words, "The command line")
    shell.check(Path(command.cwd))
    resume_words(command.options)
    return shell.script(Path(command.cwd))


def run(command: Command, supervisor: Supervisor) -> None:
    """Supervise the command as it was typed."""
    shell = ShellCommand.of(command.words, "The command line")
    uses_onward = calls_start(shell.script(Path(command.cwd)))
    run_program(
        Program(shell.words, command.cwd, shell.environment, uses_onward), command, supervisor
    )


def run_program(program: Program, command: Command, supervisor: Supervisor) -> None:
    """Supervise a program to its end, and watch its checkpoints if the command names them."""
    if not program.uses_onward:  # One that does may still choose its folder.
        announce_folder(supervisor)
        if not program.may_fit:
            _name_idle_settings(supervisor)
    if not (pattern := command.options.get(JobOption.CHECKPOINTS)):
        if supervisor.open_run.mirror:
            _name_unmirrored_files(program, supervisor)
        supervisor.run(_PlainTask(program, supervisor))
        return
    first, second = Path(pattern), Path(command.words[0])
    if first.suffix and (first.parent, first.suffix) == (second.parent, second.suffix):
        raise UsageError(f"Found {second} in place of the program. {_QUOTE_IT}")
    supervisor.run(_ResumingTask(program, command.options, supervisor))
    if not matching(pattern, Path(program.cwd)):
        supervisor.say(f"nothing matches --checkpoints {pattern}; check the pattern")


def _name_unmirrored_files(program: Program, supervisor: Supervisor) -> None:
    """Warn of files that would go with the machine, as far as the script's text shows any."""
    if not (program.uses_onward or program.may_fit):
        supervisor.say("the mirror gets only the run folder, unless --checkpoints names more")
        return
    script = supervisor.folder.launch.script
    text = script.read_text(errors="replace") if script and script.is_file() else ""
    if call := _SAVES_ELSEWHERE.search(text):
        supervisor.say(
            f"what the script writes with {call[1]} is mirrored only if it lies in the run "
            "folder; `onward export` gets the run's weights from the mirror"
        )


def _name_idle_settings(supervisor: Supervisor) -> None:
    settings, effective = supervisor.open_run.settings_with({}), FOR_ANY_PROGRAM | _FOR_ITS_RANKS
    if settings.mirror:
        effective |= {"mirror", "keep"}
    if idle := [
        flag(each.name)
        for each in fields(Settings)
        if each.name not in effective and getattr(settings, each.name) != each.default
    ]:
        supervisor.say(f"unless the program calls onward.start, it ignores {', '.join(idle)}")


def announce_folder(supervisor: Supervisor) -> None:
    """Print the run's folder. For a script with Onward's loop, `onward.start` brings that about."""
    supervisor.open_run.announce_folder()


def resume_words(options: Mapping[str, Any]) -> list[str]:
    """Check `--checkpoints` and `--resume-with`, and return the latter's words, unfilled."""
    pattern = options.get(JobOption.CHECKPOINTS, "")
    if is_counted(Path(pattern)) and not re.search(r"[*?[]", pattern) and os.path.exists(pattern):
        raise UsageError(f"--checkpoints is {pattern}, which no later one will match. {_QUOTE_IT}")
    if (template := options.get(JobOption.RESUME_WITH)) is None:
        return []
    if not pattern:
        raise UsageError(
            "--resume-with needs to know where the program saves. "
            "Add, say, --checkpoints 'checkpoints/*.pt'."
        )
    return read_template(template, "--resume-with", "checkpoint")


class _PlainTask(Task):
    """Restarts a program whose checkpoints, if it has any, are not known."""

    def __init__(self, program: Program, supervisor: Supervisor) -> None:
        super().__init__(program)
        self._supervisor, self._lifetimes = supervisor, Lifetimes()

    def program(self, failure: Failure | None) -> Program:
        self._lifetimes.begin()
        return self._program

    def progress(self) -> object:
        """Return the attempt's lifetime, or None if the program reports its steps."""
        return None if self._supervisor.script_has_started else self._lifetimes.end()


class _ResumingTask(Task):
    """Restarts a program that saves checkpoints of its own. Each new one renews its restarts."""

    def __init__(
        self, program: Program, options: Mapping[str, Any], supervisor: Supervisor
    ) -> None:
        super().__init__(program)
        self._pattern, self._resume_words = options[JobOption.CHECKPOINTS], resume_words(options)
        self._supervisor, self._handover = supervisor, Handover(supervisor)

    def _candidates(self) -> list[Path]:
        return matching(self._pattern, Path(self._program.cwd))

    def program(self, failure: Failure | None) -> Program:
        if not self._resume_words:  # It finds its checkpoints by itself.
            return self._program
        checkpoint = self._handover.choose(self._candidates(), failure)
        if not checkpoint:
            if failure:
                self._supervisor.say(f"nothing matches {self._pattern} yet, so it begins again")
            return self._program
        self._supervisor.say(f"going on from {checkpoint}")
        self._supervisor.log_event(Event.HANDED_OVER, file=str(checkpoint))
        added = fill(self._resume_words, checkpoint=checkpoint)
        return replace(self._program, words=[*self._program.words, *added])

    def progress(self) -> object:
        return self._handover.progress(by_number(self._candidates()))
