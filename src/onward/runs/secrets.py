"""Keeps passwords and tokens out of all that is stored, and finds them again for a resume.

A secret is known by its name (`--token`, `api_key:`, `HF_TOKEN=`), by its place in a URL, by a
well-known prefix, or by being the value of a secret variable. What a resume needs is stored with a
reference to a variable in the secret's place: `<secret:NAME>` in a command, `${oc.env:NAME}` in a
config. Everywhere else the secret is blanked. A webhook's token can look like anything, so the
command of `--notify` is a secret as a whole unless its arguments have no room for one.

A launch makes a variable for each secret that has none, and adds it to its own environment. So
whatever writes to the run folder has only the environment to ask.
"""

import contextlib
import functools
import itertools
import json
import os
import re
import shlex
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from onward.config.merging import SETTINGS_SECTION
from onward.config.tree import walk
from onward.errors import UsageError
from onward.format import Secret
from onward.runs.record import Command

_REDACTED = "<redacted>"
# A shorter value, such as `1` or `true`, is hidden only where its name gives it away.
_SHORTEST = 8

# Names, as lower-case words joined by `_`.
_PASSWORD = re.compile(r"(passw(or)?d|passphrase|secret|(api|access|secret|private)_?key|key_id)$")
_SERVICE_TOKEN = re.compile(
    r"(^|(^|_)(access|api|auth|bot|gh|github|gitlab|hf|hub|refresh|session|wandb)_?)token$"
)
_MAY_BE_SECRET = re.compile(
    r"(key|keys|token|(^|_)(auth|authorization|pass|pat|pwd|sig|signature))$"
    r"|secret|passw|credential|token_([0-9]+|prod|dev|read|write)$"
)
# The tokens of a vocabulary, and the keys of a mapping.
_HARMLESS = re.compile(
    r"(^|_)(bos|class|cls|end|eos|image|instance|mask|max|min|pad|per|placeholder|sep|special"
    r"|start|stop|trigger|unk)_?token$"
    r"|(^|_)(cache|data|dataset|group|input|label|metric|output|public|sort|target|text)_key$"
)
_WORD_IN_NAME = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|[0-9]+")

# Values. A switch, a small number, the next option, a placeholder or a reference is no secret.
_NO_SECRET = re.compile(
    r"(?i:true|false|yes|no|on|off|none|null|auto|\?\?\?)|-?[0-9.]{0,5}|--.*|-[a-z]|<.*>|\{.*\}"
    r"|\$[A-Z_][A-Z0-9_]*|\$[({].*|.*(\$\{|<secret:).*|(~|\.\.?)/.*",
    re.DOTALL,
)
_TOKEN = re.compile(r"(?![0-9.e+-]+$)[\w.~+/=:-]{8,}", re.ASCII)
_PLAIN_WORDS = re.compile(r"[a-z_-]+")
_RANDOM = re.compile(r"(?<![A-Za-z0-9])(?=[A-Za-z]*[0-9])(?=[0-9]*[A-Za-z])[A-Za-z0-9]{16}")

# Secrets within a text. Each pattern has the secret as its one group.
_SELF_EVIDENT = [
    re.compile(pattern, re.ASCII)
    for pattern in (
        r"://[^\s/:@<{]*:([^\s/]+)@",
        r"://([\w-]{16,})@",
        r"[?&](?:[\w-]*(?:[Ss]ignature|[Tt]oken|[Aa]pi_?[Kk]ey)|sig)=([^\s&#\"']{8,})",
        r"Bearer ([\w.~+/=-]{8,})",
        r"hooks\.slack\.com/services/([\w/]{20,})",
        r"\b((?:hf|gh[opsru])_[A-Za-z0-9]{20,}|github_pat_\w{20,}|A[KS]IA[A-Z0-9]{16}\b"
        r"|(?:sk|glpat|xox[abp])-(?=[\w-]*[A-Za-z0-9]{20})[\w-]+|AIza[\w-]{35})",
    )
]
_NAMED_VALUE = re.compile(
    r"(?<![\w.<-])(?=(?P<name>[\w.-]{1,100}+)[\"']?(?P<joint> ?[=:] *| +)"
    r"(?:\"(?P<double>[^\"\n]*)\"|'(?P<single>[^'\n]*)'|(?P<bare>[^\s\"',;&)}\]]{1,4096})))"
)
_ASSIGNMENT = re.compile(r"\+*(?P<name>[\w.-]+)=(?P<value>[^\"'].*)", re.DOTALL)
_OPTION = re.compile(r"--?[\w.-]+")
_VARIABLE = re.compile(r"[A-Za-z_]\w*", re.ASCII)
_IN_COMMAND = re.compile(Secret.IN_COMMAND.format(r"(\w+)"))
_IN_CONFIG = re.compile(r"\$\{oc\.env:(\w+)\}")

# The command of `--notify`.
_NOTIFY_KEY, _NOTIFY_VARIABLE = f"{SETTINGS_SECTION}.notify", f"{Secret.PREFIX}NOTIFY"
_OR_OFF = re.compile(r"\$\{oc\.env:(\w+),off\}")
_NO_ROOM = re.compile(r"-[A-Za-z]{0,4}|--[a-z-]+|@-|\$\{[\w.:]+\}")
_ADDRESS = re.compile(r"\b\w+://[^\s\"']+|\b[\w.-]+\.[a-z]{2,}/[^\s\"']+", re.ASCII)
# As a script or a config file has it: to the end of the line, unless that goes on.
_NOTIFY_IN_SOURCE = re.compile(r"(?:--notify|\bnotify[\"']? ?[=:])(?:.|(?<=[(\\>|:-])\n){0,1000}")


def is_secret(name: str, value: str, is_variable: bool = False) -> bool:
    """Tell whether an option, a config key or a variable holds a secret.

    A false alarm costs the user a variable to set for a resume. So the vaguer the name, the more
    the value has to look like a secret. Variables seldom hold anything else under such names.
    """
    name = "_".join(_WORD_IN_NAME.findall(name)).lower()
    if not (_PASSWORD.search(name) or _MAY_BE_SECRET.search(name)) or _HARMLESS.search(name):
        return False
    if _NO_SECRET.fullmatch(value) or (os.sep in value and os.path.exists(value)):
        return False
    if _PASSWORD.search(name):
        return not os.path.exists(value)
    if is_variable:
        return len(value) >= _SHORTEST
    if not _TOKEN.fullmatch(value) or os.path.exists(value):
        return False
    if name.endswith("token"):
        return bool(_SERVICE_TOKEN.search(name)) or not _PLAIN_WORDS.fullmatch(value)
    return bool(_RANDOM.search(value))


class _Found(NamedTuple):
    """Where a secret is in a text, and the name that it has there, if any."""

    start: int
    end: int
    name: str = ""


def _self_evident(text: str) -> Iterator[_Found]:
    for pattern in _SELF_EVIDENT:
        for match in pattern.finditer(text):
            if not _NO_SECRET.fullmatch(match[1]):
                yield _Found(*match.span(1))


def _named(text: str, may_be_prose: bool) -> Iterator[_Found]:
    """Find secrets by their names, in a shell's command, a URL's query, JSON or YAML."""
    for match in _NAMED_VALUE.finditer(text):
        name, joint, group = match["name"], match["joint"].strip(), match.lastgroup or 0
        is_prose = may_be_prose and joint == ":" and match[group].isalpha()
        is_pair = (joint or name[0] == "-") and not is_prose
        if is_pair and is_secret(name, match[group], name.isupper() and joint == "="):
            yield _Found(*match.span(group), name)


def _apart(found: Iterator[_Found]) -> Iterator[_Found]:
    """Yield in order, leaving out what overlaps an earlier or a longer one."""
    end = 0
    for each in sorted(found, key=lambda each: (each.start, -each.end)):
        if each.start >= end:
            end = each.end
            yield each


def _has_room_for_secret(command: str) -> bool:
    """Tell whether a command has any argument but bare options, files and references."""
    with contextlib.suppress(ValueError):
        words = shlex.split(command)[1:]
        return not all(_NO_ROOM.fullmatch(word) or os.path.isfile(word) for word in words)
    return True


def _secrets_in_command(command: str) -> list[str]:
    """List the parts of a command of `--notify` that may turn up by themselves, as in an error."""
    words = [word for word in re.split(r"[\s\"']", command)[1:] if not os.path.exists(word)]
    return [*_ADDRESS.findall(" ".join(words)), *filter(_RANDOM.search, words)]


def _addresses_to_notify(text: str) -> Iterator[_Found]:
    for setting in _NOTIFY_IN_SOURCE.finditer(text):
        yield from (_Found(*each.span()) for each in _ADDRESS.finditer(text, *setting.span()))


def variable_for_notify(tree: Mapping[Any, Any]) -> str | None:
    """Return the variable that a stored config has in the place of the command of `--notify`."""
    match = _OR_OFF.fullmatch(str((tree.get(SETTINGS_SECTION) or {}).get("notify")))
    return match[1] if match else None


def holds_secret(variable: str, value: str) -> bool:
    """Tell whether a variable is a secret, or has one in it as a database's URL does."""
    is_ours = variable.startswith(Secret.PREFIX) and bool(value)
    return is_ours or is_secret(variable, value, is_variable=True) or any(_self_evident(value))


def _secret_variables(environment: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in sorted(environment.items()) if holds_secret(name, value)}


class References:
    """Puts references in the place of secrets, and keeps track of the variables that they name."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        self._environment = dict(environment)
        self._known = {value: name for name, value in _secret_variables(environment).items()}
        self.used: dict[str, str] = {}  # the variables that references were made to
        self.made: dict[str, str] = {}  # those of them that are not in the environment

    def learn(self, command: Command, tree: Mapping[Any, Any]) -> None:
        """Find a launch's secrets, so that each is known also where it has no telling name."""
        for word in command.words:
            if not (match := _ASSIGNMENT.fullmatch(word)) or not _VARIABLE.fullmatch(match[1]):
                break
            name, value = match.groups()
            is_new = value not in self._known and name not in self._environment
            if is_new and holds_secret(name, value):
                self._add(name, value)
        self.in_command(command)
        self.in_config(tree)

    def in_command(self, command: Command, but: Collection[str] = ()) -> Command:
        """Return a command with references, `but` for those values."""
        words, options = self._within([command.words, command.options], "", Secret.IN_COMMAND, but)
        return replace(command, words=words, options=options)

    def in_words(self, words: Sequence[str]) -> list[str]:
        return list(self._within(list(words), "", Secret.IN_COMMAND, ()))

    def in_config(self, tree: Mapping[Any, Any], but: Collection[str] = ()) -> dict[Any, Any]:
        """Return a config with references, `but` for those values."""
        return dict(self._within(tree, "", Secret.IN_CONFIG, but))

    def _within(self, value: Any, name: str, form: str, but: Collection[str]) -> Any:
        """Replace the secrets within a value. `name` is its key, or the option before it."""
        if isinstance(value, Mapping):
            keys = {key: f"{name}.{key}" if name else str(key) for key in value}
            return {key: self._within(value[key], keys[key], form, but) for key in value}
        if type(value) in (list, tuple):
            return type(value)(
                self._within(item, _option(before) or name, form, but)
                for before, item in itertools.pairwise([None, *value])
            )
        if type(value) is int and form == Secret.IN_CONFIG and is_secret(name, str(value)):
            reference = self._in_text(str(value), name, form, but)
            return value if reference == str(value) else Secret.AS_NUMBER.format(reference)
        return self._in_text(value, name, form, but) if isinstance(value, str) else value

    def _in_text(self, text: str, name: str, form: str, but: Collection[str]) -> str:
        if name == _NOTIFY_KEY and text not in but and _has_room_for_secret(text):
            return Secret.OR_OFF.format(self._variable(text, "notify"))
        parts, end = [], 0
        for found in _apart(self._find(text, name)):
            if (secret := text[found.start : found.end]) not in but:
                before = text[end : found.start]
                if form == Secret.IN_CONFIG:  # A backslash would escape the reference.
                    before += before[len(before.rstrip("\\")) :]
                parts += [before, form.format(self._variable(secret, found.name or name))]
                end = found.end
        return "".join([*parts, text[end:]])

    def _find(self, text: str, name: str) -> Iterator[_Found]:
        if is_secret(name, text) or is_secret(name.rpartition(".")[2], text):
            yield _Found(0, len(text))
        if match := _ASSIGNMENT.fullmatch(text):
            key, value = match.groups()
            is_one_value = key[0] == "-" or " " not in value or value in self._known
            if is_one_value and is_secret(key, value, is_variable=key.isupper()):
                yield _Found(*match.span("value"), key)
        yield from _named(text, may_be_prose=True)
        yield from _self_evident(text)
        for secret in self._known:
            # A password such as `postgres` may well be meant as a word.
            is_word = secret.isalpha() and secret.islower() and len(secret) < 2 * _SHORTEST
            if secret in text and len(secret) >= _SHORTEST and not is_word:
                yield from (_Found(*each.span()) for each in re.finditer(re.escape(secret), text))

    def _variable(self, secret: str, name: str) -> str:
        """Return the variable that holds a secret, and make one after `name` if there is none."""
        if secret not in self._known:
            stem = Secret.PREFIX + ("_".join(_WORD_IN_NAME.findall(name)).upper() or "VALUE")
            names = itertools.chain([stem], (f"{stem}_{n}" for n in itertools.count(2)))
            self._add(next(each for each in names if each not in self._environment), secret)
        self.used[self._known[secret]] = secret
        return self._known[secret]

    def _add(self, name: str, secret: str) -> None:
        self._known[secret] = name
        self._environment[name] = self.made[name] = secret


def _option(word: object) -> str | None:
    return word if isinstance(word, str) and _OPTION.fullmatch(word) else None


def split_at_references(word: str) -> list[str]:
    """Split a word of a stored command: text at the even places, variables at the odd ones."""
    return _IN_COMMAND.split(word)


def with_secrets(command: Command, variables: Mapping[str, str] = os.environ) -> Command:
    """Return a stored command with its secrets read from the variables, or ask for them."""
    names = _IN_COMMAND.findall(json.dumps([command.words, command.options]))
    _ask_for([name for name in names if not variables.get(name)], "")
    words, options = _restored([command.words, command.options], variables)
    return replace(command, words=words, options=options)


def _restored(value: Any, variables: Mapping[str, str]) -> Any:
    if isinstance(value, dict):
        return {key: _restored(item, variables) for key, item in value.items()}
    if isinstance(value, list):
        return [_restored(item, variables) for item in value]
    if isinstance(value, str):
        return _IN_COMMAND.sub(lambda match: variables[match[1]], value)
    return value


def check_variables(tree: Mapping[Any, Any]) -> None:
    """Ask for the variables that a launch has made for a stored config's secrets, if unset."""
    texts = (value for _, value in walk(tree) if isinstance(value, str))
    names = (name for text in texts for name in _IN_CONFIG.findall(text))
    missing = [name for name in names if name.startswith(Secret.PREFIX) and not os.getenv(name)]
    _ask_for(missing, ", give the config's values again with -c or --set")


def _ask_for(names: list[str], other_way: str) -> None:
    if names:
        raise UsageError(
            f"The run's secrets are not stored. Set {', '.join(dict.fromkeys(names))} in the "
            f"environment{other_way}, or repeat the run's command with --dir."
        )


@functools.lru_cache(maxsize=2)  # Each restart asks.
def _spellings(environment: tuple[tuple[str, str], ...]) -> list[bytes]:
    """List the secrets in an environment, also as JSON spells them, the longest first."""
    spellings = set()
    for name, value in _secret_variables(dict(environment)).items():
        parts = [value[each.start : each.end] for each in _self_evident(value)]
        if name.startswith(_NOTIFY_VARIABLE):
            parts += [value, *_secrets_in_command(value)]
        for secret in parts or [value]:
            if len(secret) >= _SHORTEST:
                spellings |= {secret, json.dumps(secret)[1:-1]}
    return sorted(map(os.fsencode, spellings), key=len, reverse=True)


class Blanker:
    """Blanks the values of this process's secret variables out of what is about to be stored.

    `notify` adds the secrets in the words of that setting, with its references resolved.
    """

    def __init__(self, notify: Sequence[str] = ()) -> None:
        more = [(f"{_NOTIFY_VARIABLE}_WORDS", shlex.join(notify))] if notify[1:] else []
        self._secrets = _spellings((*os.environ.items(), *more))
        self._held = b""

    def blank(self, content: bytes, by_name: bool = False) -> bytes:
        """Blank out these, and the secrets that are evident as such.

        `by_name` also blanks values by their names, which in code would hit expressions.
        """
        text = os.fsdecode(self._without_known(content))
        parts, end = [], 0
        named = _named(text, may_be_prose=False) if by_name else ()
        for found in _apart(
            itertools.chain(_self_evident(text), _addresses_to_notify(text), named)
        ):
            parts += [text[end : found.start], _REDACTED]
            end = found.end
        return os.fsencode("".join([*parts, text[end:]]))

    def text(self, text: str) -> str:
        """Blank the secrets out of a text, such as a traceback."""
        return self.blank(text.encode(errors="backslashreplace")).decode(errors="backslashreplace")

    def feed(self, data: bytes, is_last: bool = False) -> bytes:
        """Blank the next part of a stream. What may be the start of a secret is held back."""
        data, held = self._without_known(self._held + data), 0
        if not is_last and not data.endswith(b"\n"):
            starts = (secret[:size] for secret in self._secrets for size in range(len(secret)))
            held = max((len(start) for start in starts if data.endswith(start)), default=0)
        self._held = data[len(data) - held :]
        return data[: len(data) - held]

    def _without_known(self, content: bytes) -> bytes:
        for secret in self._secrets:
            content = content.replace(secret, _REDACTED.encode())
        return content
