"""The bounds on a config. Real ones are a few kilobytes; past these, it is a mistake."""

from dataclasses import dataclass

from onward.errors import UsageError

MAX_FILE_BYTES = 2**20
MAX_DEPTH = 64
MAX_VALUES = 100_000
MAX_CHARACTERS = 4_000_000

_ADVICE = "Keep bulk data in a file of its own, and its path in the config."


@dataclass(frozen=True)
class Size:
    """How much a value holds once its aliases or references are expanded."""

    values: int = 0
    characters: int = 0

    def __add__(self, other: "Size") -> "Size":
        return Size(self.values + other.values, self.characters + other.characters)

    def __sub__(self, other: "Size") -> "Size":
        return Size(self.values - other.values, self.characters - other.characters)


def check_size(size: Size, place: str) -> None:
    if size.values > MAX_VALUES or size.characters > MAX_CHARACTERS:
        raise UsageError(
            f"{place}: with aliases and references expanded, the config passes the limit of "
            f"{MAX_VALUES:,} values or {MAX_CHARACTERS:,} characters. {_ADVICE}"
        )


def check_depth(depth: int, place: str) -> None:
    if depth > MAX_DEPTH:
        raise too_deep(place)


def too_deep(place: str) -> UsageError:
    return UsageError(
        f"{place}: the config is nested deeper than the limit of {MAX_DEPTH} levels. Flatten it."
    )


def check_file_size(size: int, place: str) -> None:
    if size > MAX_FILE_BYTES:
        raise UsageError(
            f"{place}: the config is larger than the limit of {MAX_FILE_BYTES // 2**20} MiB. "
            f"{_ADVICE}"
        )
