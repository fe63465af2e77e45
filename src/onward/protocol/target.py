"""Reads what is launched, `SCRIPT.py` or `SCRIPT.py:FUNCTION`, for supervisor and worker alike."""

import contextlib
import re
from pathlib import Path

_IMPORT = re.compile(rb"(^|[;:])\s*(from\s+onward\b|import\s[\w., ]*\bonward\b)", re.MULTILINE)
_START = re.compile(rb"\bstart\s*\(|\bTrainer\b")
_LIBRARY = re.compile(
    rb"^\s*(from|import)\s+((sentence_)?transformers|trl|(pytorch_)?lightning|keras|tensorflow)\b",
    re.MULTILINE,
)
_FIT = re.compile(rb"\.fit\(|(?i:trainer)[\s\S]*\.(train|hyperparameter_search)\(|LightningCLI")


def calls_fit(script: Path) -> bool:
    """Guess from its text whether a script leaves its training loop to a library."""
    with contextlib.suppress(OSError):
        return bool(_FIT.search(script.read_bytes()))
    return False


def imports_trainer(script: Path) -> bool:
    """Tell whether a script itself imports a library whose training loop has an adapter."""
    with contextlib.suppress(OSError):
        return bool(_LIBRARY.search(script.read_bytes()))
    return False


def calls_start(script: Path) -> bool:
    """Guess from its text whether a script calls `onward.start`.

    The supervisor has to know before the script runs, since such a script's silence until then is
    no hang. An import alone does not tell: a script may only load or register something.
    """
    with contextlib.suppress(OSError):
        text = script.read_bytes()
        return bool(_IMPORT.search(text) and _START.search(text))
    return False


def split_target(word: str) -> tuple[str, str | None]:
    """Return the script, and the function if one is named."""
    script, _, function = word.rpartition(":")
    return (
        (script, function) if script.endswith(".py") and function.isidentifier() else (word, None)
    )
