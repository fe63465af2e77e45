"""What is launched, `SCRIPT.py` or `SCRIPT.py:FUNCTION`, as supervisor and worker both read it."""

import contextlib
import re
from pathlib import Path

_IMPORT = re.compile(rb"(^|[;:])\s*(from\s+onward\b|import\s[\w., ]*\bonward\b)", re.MULTILINE)
_START = re.compile(rb"\bstart\s*\(|\bTrainer\b")


def calls_start(script: Path) -> bool:
    """A guess from the text. A script may import Onward only to load or register something."""
    with contextlib.suppress(OSError):
        text = script.read_bytes()
        return bool(_IMPORT.search(text) and _START.search(text))
    return False


def split_target(word: str) -> tuple[str, str | None]:
    """The script and the function, if one is named."""
    script, _, function = word.rpartition(":")
    return (
        (script, function) if script.endswith(".py") and function.isidentifier() else (word, None)
    )
