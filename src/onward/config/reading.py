"""One config file, as editors save it, to a layer."""

import codecs
import contextlib
import logging
import os
import re
from pathlib import Path

from onward.config.json_text import parse_json
from onward.config.limits import MAX_FILE_BYTES, check_file_size
from onward.config.merging import Layer
from onward.config.nodes import Node, unpack
from onward.config.tree import KeyPath
from onward.errors import UsageError, suggestion

_log = logging.getLogger(__name__)

# UTF-32 comes first because its little-endian mark begins with UTF-16's.
_MARKS = [
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
]
# A line's indentation, dashes and key, with the spaces after the key.
_LINE_START = re.compile(r"^[- \xa0]*+(?:[\w.-]++:[ \xa0]+)?", re.MULTILINE)
_MARKDOWN_FENCE = re.compile(r"^```\w*$", re.MULTILINE)


def read_file(path: Path, shown_as: str | None = None) -> Layer:
    """A `.json` file is read as JSON and any other as YAML. Messages call it `shown_as`."""
    name = shown_as or str(path)
    if path.suffix == ".py":
        raise UsageError(f"{name}: a config is YAML or JSON, never code. Save its values as YAML.")
    text = _tidied(_decoded(_content(path, name), name))
    if path.suffix.lower() == ".json":
        return _layer(parse_json(text, lambda line: f"{name}:{line}"))
    from onward.config.yaml_text import parse_yaml

    return _layer(parse_yaml(text, lambda line: f"{name}:{line}"))


def _content(path: Path, name: str) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except FileNotFoundError:
        raise missing_file(path, name) from None
    except OSError as error:
        raise UsageError(f"{name}: cannot read the config file: {error.strerror}.") from None
    check_file_size(len(content), name)
    return content


def missing_file(path: Path, name: str) -> UsageError:
    try:
        neighbours = os.listdir(path.parent)
    except OSError:
        neighbours = []
    return UsageError(f"{name}: there is no such file.{suggestion(path.name, neighbours)}")


def _decoded(content: bytes, name: str) -> str:
    encoding = _encoding(content)
    try:
        return content.decode(encoding)
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        problem = f"{name}:{line}: the byte {content[error.start]:#04x} is not {encoding.upper()}"
    if encoding == "utf-8" and b"\0" not in content:
        # What Windows editors call ANSI. Other code pages look the same, hence the warning.
        with contextlib.suppress(UnicodeDecodeError):
            text = content.decode("cp1252")
            _log.warning("%s, so the file is read as Windows-1252. Save it as UTF-8.", problem)
            return text
    raise UsageError(f"{problem}. Save the file as UTF-8 text.")


def _encoding(content: bytes) -> str:
    for marks, encoding in _MARKS:
        if content.startswith(marks):
            return encoding
    # With no mark, the zero half of a first ASCII character gives UTF-16 away.
    if content[:1] == b"\0":
        return "utf-16-be"
    if content[1:2] == b"\0":
        return "utf-16-le"
    return "utf-8"


def _tidied(text: str) -> str:
    """The text without what an editor or a web page leaves in it."""
    lines = re.split(r"\r\n|\r|\n", text.lstrip("\ufeff"))
    text = "\n".join(_without_trailing_tabs(line) for line in lines)
    # To YAML a no-break space is part of the key, which would move the key out of its section.
    text = _LINE_START.sub(lambda match: match[0].replace("\xa0", " "), text)
    return _MARKDOWN_FENCE.sub("", text)


def _without_trailing_tabs(line: str) -> str:
    bare = line.rstrip(" \t")
    return bare if "\t" in line[len(bare) :] else line


def _layer(top: Node) -> Layer:
    if top.content is None:
        return Layer()
    if not isinstance(top.content, dict):
        found = "a list" if isinstance(top.content, list) else "a single value"
        raise UsageError(
            f"{top.place}: the top of the file is {found}, but a config is made of keys. "
            "Write `key: value`, with a space after the colon."
        )
    origins: dict[KeyPath, str] = {}
    return Layer(unpack(top, origins), origins)
