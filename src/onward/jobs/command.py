"""A command as people write it for a shell, read into words so that no shell has to run it."""

import os
import re
import shlex
import shutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from onward.errors import UsageError, suggestion

_NAME = r"[A-Za-z_][A-Za-z0-9_]*"
_ASSIGNMENT = re.compile(rf"({_NAME})=(.*)", re.DOTALL)
_VARIABLE = rf"\$(?:(?P<bare>{_NAME})|\{{(?P<braced>{_NAME})(?::-(?P<default>[^}}$`]*))?\}})"
_DOUBLE_QUOTED = r'"(?:[^"\\]|\\.)*"'
# Unlike a shell, it overlooks blanks between a backslash and the end of its line.
_TOKEN = re.compile(
    rf"""(?P<gap>[ \t]+|\\[ \t]*\n|\#[^\n]*)|(?P<end>[;\n]|&&)
    |(?P<word>(?:'[^']*'|{_DOUBLE_QUOTED}|\\(?![ \t]+\n).|\$\{{[^}}]*\}}|[^\s'"\\;&|<>()`])+)""",
    re.DOTALL | re.VERBOSE,
)
# No command begins with a dash, so such a line goes on with the one before, as in XLM's README.
_MORE_FLAGS = re.compile(r"(?:\s|#[^\n]*\n)*-")
_PART = re.compile(rf"'[^']*'|{_DOUBLE_QUOTED}|\\.|{_VARIABLE}|.", re.DOTALL)
_QUOTED_PART = re.compile(rf'\\[$`"\\\n]|{_VARIABLE}|\$[({{]|.', re.DOTALL)
_ADVICE = 'Put anything more into a shell script that passes "$@" on, and name that script.'


@dataclass(frozen=True)
class ShellCommand:
    words: list[str]
    environment: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, words: Sequence[str], source: str) -> "ShellCommand":
        """From words that a shell has already expanded. Leading `NAME=value`s are variables."""
        rest, environment = list(words), {}
        while rest and (match := _ASSIGNMENT.fullmatch(rest[0])):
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
        """The file that Python or torch's launcher is to run, where that is certain."""
        program, *rest = self.words
        if Path(program).name.startswith("python"):
            rest = rest[rest[:1] == ["-u"] :]
            if not " ".join(rest).startswith("-m torch.distributed."):
                rest = rest[:1]
        elif Path(program).name != "torchrun" or "-m" in rest:
            return None
        return next((word for word in rest if word.endswith(".py") and word[0] != "-"), None)

    def script(self, cwd: Path) -> Path:
        """The file that the run is named after: the script, or else the module or program."""
        for word in self.words:
            if word.endswith((".py", ".sh")) and os.path.isfile(cwd / word):
                return cwd / word
        is_module = self.words[1:2] == ["-m"] and len(self.words) > 2
        name = Path(self.words[2 if is_module else 0]).name
        return cwd / f"{name}.py"


def _nearby(path: Path) -> str:
    return suggestion(path.name, (other.name for other in path.parent.glob("*.*")))


def read_command(text: str, source: str) -> ShellCommand:
    """One command, after any statements that set variables. `source` names the text in errors."""
    statements = list(_statements(text.replace("\r\n", "\n"), source))
    variables, exported = dict(os.environ), {}
    for words in statements[:-1]:
        is_export = words[0] == "export"
        for word in words[is_export:]:
            name, equals, _ = word.partition("=")
            if not re.fullmatch(_NAME, name) or not (equals or is_export):
                raise UsageError(
                    f"{source} has more than one command; the first is: {' '.join(words)}\n"
                    f"End a line with \\ if the command goes on. {_ADVICE}"
                )
            if equals:
                variables[name] = _value(word, variables, source)
            if is_export or name in os.environ or name in exported:
                exported[name] = variables.get(name, "")
    rest = statements[-1] if statements else []
    while rest and (match := _ASSIGNMENT.fullmatch(rest[0])):
        exported[match[1]] = _value(rest.pop(0), variables | exported, source)
    expanded = [part for word in rest for part in _expand(word, variables, source, is_value=False)]
    return ShellCommand(ShellCommand.of(expanded, source).words, exported)


def _statements(text: str, source: str) -> Iterator[list[str]]:
    """The words of each statement, still as they were written."""
    words: list[str] = []
    at, text = 0, text.rstrip().removesuffix("\\") + "\n"
    while at < len(text):
        if not (token := _TOKEN.match(text, at)):
            line = text.count("\n", 0, at) + 1
            if text[at] in "'\"":
                raise UsageError(f"{source}, line {line}: the quote {text[at]} is never closed.")
            raise UsageError(
                f"{source}, line {line}: found {text[at]!r}; expected one plain command, with no "
                f"pipe, redirection or substitution. Onward keeps the output in logs/. {_ADVICE}"
            )
        at = token.end()
        if token["word"]:
            words.append(token["word"])
        elif token["end"] and words and not (token[0] == "\n" and _MORE_FLAGS.match(text, at)):
            yield words
            words = []


def _value(assignment: str, variables: Mapping[str, str], source: str) -> str:
    return "".join(_expand(assignment.partition("=")[2], variables, source, is_value=True))


def _expand(word: str, variables: Mapping[str, str], source: str, is_value: bool) -> list[str]:
    """The words that a shell would make of one, apart from matching file names."""

    def expanded(part: re.Match[str]) -> str:
        text, name = part[0], part["bare"] or part["braced"]
        if name and part["default"] is not None:
            return variables.get(name) or part["default"]
        # `PATHS=$PATHS:more` is common, but a flag without its value would misplace the output.
        if name and name not in variables and not is_value:
            raise UsageError(
                f"{source} uses ${name}, which is not set. Set it, or write ${{{name}:-default}}."
            )
        if name:
            return variables.get(name, "")
        if part.string.startswith(("${", "$(", "`"), part.start()):
            raise UsageError(f"{source}: {word} needs a shell to expand it. {_ADVICE}")
        return text[1:].replace("\n", "") if text.startswith("\\") and text[1:] else text

    open_run = re.match(r"~[\w.-]*(?=/|$)", word)
    # No argument can hold a null character, so it is free to mark where a word splits.
    text, has_quotes = os.path.expanduser(open_run[0]) if open_run else "", False
    for part in _PART.finditer(word, open_run.end() if open_run else 0):
        if part[0][0] in "'\"":
            inner, has_quotes = part[0][1:-1], True
            text += inner if part[0][0] == "'" else _QUOTED_PART.sub(expanded, inner)
        elif part[0][0] == "$" and not is_value:
            text += re.sub(r"\s+", "\0", expanded(part))
        else:
            text += expanded(part)
    return [word for word in text.split("\0") if word] or [""] * has_quotes


def read_template(text: str, option: str, needed: str) -> list[str]:
    """Arguments with placeholders, such as `--ckpt {checkpoint}`."""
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


def flag_value(words: Sequence[str], flag: str) -> str | None:
    """The value of `--flag VALUE` or `--flag=VALUE`. As in argparse, the last one counts."""
    found = None
    for before, word in zip(["", *words], words, strict=False):
        if word.startswith(flag.removesuffix("=") + "="):
            found = word.partition("=")[2]
        elif before == flag and not word.startswith("--"):
            found = word
    return found


def with_flag(words: Sequence[str], flag: str, value: str | None) -> list[str]:
    """Set a flag where it stands, or else at the end; None removes it.

    A flag that ends with `=`, as Hydra's do, is joined to its value.
    """
    joined = flag.removesuffix("=") + "="
    result, is_there = [], False
    for before, word in zip(["", *words], words, strict=False):
        if word == flag or word.startswith(joined):
            is_there = True
            if value is not None:
                result += [joined + value] if word.startswith(joined) else [flag, value]
        elif before != flag or flag == joined or word.startswith("--"):
            result.append(word)
    if not is_there and value is not None:
        result += [joined + value] if flag == joined else [flag, value]
    return result
