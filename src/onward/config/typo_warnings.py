"""Warnings of config that would be ignored in silence, as the script has a default for it."""

import logging
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from onward.config.overrides import OWN_KEYS, parse_override
from onward.config.tree import Tree
from onward.errors import suggestion

_log = logging.getLogger(__name__)

_KEY_IN_CODE = re.compile(r"""\b(?:config|cfg)(?:\.get\(\s*["']|\[\s*["']|\.)(\w+)""")


def warn_of_slips(
    script: Path, sought: Iterable[Path], below: Tree, overrides: Sequence[str]
) -> None:
    """`sought` are the script's usual files, and `below` is what its config files hold."""
    try:
        code = script.read_text(errors="replace")
    except OSError:
        return
    if below.keys() - OWN_KEYS or "onward" not in code:
        return
    for path in sought:
        for other in (path.with_suffix(suffix) for suffix in (".yaml", ".json")):
            if (
                other.is_file()
                and not path.exists()
                and other.name not in code
                and ".config" in code
            ):
                _log.warning("%s is not read. Name it %s, or give it with -c.", other, path.name)
    for override in map(parse_override, overrides):
        key = override.names[0]
        if not override.adds and key not in {*OWN_KEYS, *re.findall(r"\w+", code)}:
            _log.warning(
                "%r is set, but neither %s nor a config file has that key.%s If it is meant, "
                "write +%s=VALUE.",
                *(key, script.name, suggestion(key, _KEY_IN_CODE.findall(code)), key),
            )
