"""Reads a command as people write it for a shell, and edits its flags. No shell runs it.

The lexer is our own because a library's would read existing command files otherwise. `shlex` drops
the quotes before variables could be expanded, so it cannot tell `$X` from `"$X"` and `'$X'`, and
`os.path.expandvars` lacks `${X:-default}`. A full shell parser would end the command at the sloppy
line continuations that XLM's README has.
"""

import os
import re
from collections.abc import Iterator, Mapping, Sequence

from onward.errors import UsageError
from onward.jobs.command import ASSIGNMENT, VARIABLE_NAME, ShellCommand

_VARIABLE = (
    rf"\$(?:(?P<bare>{VARIABLE_NAME})"
    rf"|\{{(?P<braced>{VARIABLE_NAME})(?::-(?P<default>[^}}$`]*))?\}})"
)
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


def read_command(text: str, source: str) -> ShellCommand:
    """Read one command, after any statements that set variables. `source` names it in errors."""
    statements = list(_statements(text.replace("\r\n", "\n"), source))
    variables, exported = dict(os.environ), {}
    for words in statements[:-1]:
        is_export = words[0] == "export"
        for word in words[1:] if is_export else words:
            name, equals, _ = word.partition("=")
            if not re.fullmatch(VARIABLE_NAME, name) or not (equals or is_export):
                raise UsageError(
                    f"{source} has more than one command; the first is: {' '.join(words)}\n"
                    f"End a line with \\ if the command goes on. {_ADVICE}"
                )
            if equals:
                variables[name] = _value(word, variables, source)
            if is_export or name in os.environ or name in exported:
                exported[name] = variables.get(name, "")
    rest = statements[-1] if statements else []
    while rest and (match := ASSIGNMENT.fullmatch(rest[0])):
        exported[match[1]] = _value(rest.pop(0), variables | exported, source)
    expanded = [part for word in rest for part in _expand(word, variables, source, is_value=False)]
    return ShellCommand(ShellCommand.of(expanded, source).words, exported)


def _statements(text: str, source: str) -> Iterator[list[str]]:
    """Yield the words of each statement, still as they were written."""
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
    """Return the words that a shell would make of one, apart from matching file names."""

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

    home = re.match(r"~[\w.-]*(?=/|$)", word)
    # No argument can hold a null character, so it is free to mark where a word splits.
    text, has_quotes = os.path.expanduser(home[0]) if home else "", False
    for part in _PART.finditer(word, home.end() if home else 0):
        if part[0][0] in "'\"":
            inner, has_quotes = part[0][1:-1], True
            text += inner if part[0][0] == "'" else _QUOTED_PART.sub(expanded, inner)
        elif part[0][0] == "$" and not is_value:
            text += re.sub(r"\s+", "\0", expanded(part))
        else:
            text += expanded(part)
    words = [word for word in text.split("\0") if word]
    return [""] if has_quotes and not words else words


def flag_value(words: Sequence[str], flag: str) -> str | None:
    """Return the value of `--flag VALUE` or `--flag=VALUE`. As in argparse, the last counts."""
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
