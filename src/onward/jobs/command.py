"""Checks a program's command line, and fills in the placeholders of its arguments."""

import os
import re
import shlex
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from onward.errors import UsageError, suggestion

VARIABLE_NAME = r"[A-Za-z_][A-Za-z0-9_]*"
ASSIGNMENT = re.compile(rf"({VARIABLE_NAME})=(.*)", re.DOTALL)


@dataclass(frozen=True)
class ShellCommand:
    """Holds a program's words, and the variables that a shell would set for it."""

    words: list[str]
    environment: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, words: Sequence[str], source: str) -> "ShellCommand":
        """Make one from words that a shell has expanded. Leading `NAME=value`s are variables."""
        rest, environment = list(words), {}
        while rest and (match := ASSIGNMENT.fullmatch(rest[0])):
            environment[match[1]] = match[2]
            del rest[0]
        if not rest:
            raise UsageError(f"{source} has no command; expected one such as: python train.py")
        return cls(rest, environment)

    def __str__(self) -> str:
        variables = [f"{name}={shlex.quote(value)}" for name, value in self.environment.items()]
        return " ".join([*variables, shlex.join(self.words)])

    def check(self, cwd: Path) -> None:
        """Refuse a command that could not even start."""
        program, search = self.words[0], self.environment.get("PATH")
        if not shutil.which(cwd / program if os.sep in program else program, path=search):
            if (cwd / program).is_file():
                raise UsageError(
                    f"{program} cannot be launched by itself. Put its interpreter before it, "
                    f"as in: -- {'python' if program.endswith('.py') else 'bash'} {program}"
                )
            raise UsageError(
                f"The program {program!r} was not found; expected one on the PATH, or an "
                f"executable's path.{_nearby(cwd / program)}"
            )
        if (script := self._python_script()) and not (cwd / script).is_file():
            raise UsageError(
                f"{cwd / script} does not exist. Launch from the project's folder, "
                f"or mend the command.{_nearby(cwd / script)}"
            )

    def _python_script(self) -> str | None:
        """Return the file that Python or torch's launcher is to run, where that is certain."""
        program, *rest = self.words
        if Path(program).name.startswith("python"):
            if rest[:1] == ["-u"]:
                rest = rest[1:]
            if not " ".join(rest).startswith("-m torch.distributed."):
                rest = rest[:1]
        elif Path(program).name != "torchrun" or "-m" in rest:
            return None
        return next((word for word in rest if word.endswith(".py") and word[0] != "-"), None)

    def script(self, cwd: Path) -> Path:
        """Return the file that names the run: the script, or else the module or program."""
        for word in self.words:
            if word.endswith((".py", ".sh")) and os.path.isfile(cwd / word):
                return cwd / word
        is_module = self.words[1:2] == ["-m"] and len(self.words) > 2
        name = Path(self.words[2 if is_module else 0]).name
        return cwd / f"{name}.py"


def _nearby(path: Path) -> str:
    return suggestion(path.name, (other.name for other in path.parent.glob("*.*")))


def read_template(text: str, option: str, needed: str) -> list[str]:
    """Split arguments such as `--ckpt {checkpoint}`, which must hold the placeholder `needed`."""
    try:
        words = shlex.split(text)
    except ValueError as error:
        raise UsageError(f"{option} is {text!r}: {str(error).lower()}.") from None
    if f"{{{needed}}}" not in text:
        raise UsageError(
            f"{option} is {text!r}; expected arguments with {{{needed}}} among them, "
            f"such as '--{needed} {{{needed}}}'."
        )
    return words


def fill(words: Sequence[str], **values: object) -> list[str]:
    """Put values in place of their `{names}`. Any other braces stay, and no word is split."""
    return [
        re.sub(r"\{(\w+)\}", lambda match: str(values.get(match[1], match[0])), word)
        for word in words
    ]
