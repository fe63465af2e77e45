"""Parses and formats durations, sizes and counts."""

import re

_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_NUMBER = r"[0-9]+(?:\.[0-9]*)?|\.[0-9]+"
_TERM = rf"({_NUMBER})\s*(ms|min|[smhd])\s*"


def parse_duration(value: object) -> float:
    """Return the seconds in `90`, `90s`, `1h30m` or `1:30:00`."""
    text = str(value).strip().lower()
    seconds = 0.0
    if re.fullmatch(_NUMBER, text):
        seconds = float(text)
    elif clock := re.fullmatch(r"([0-9]+):([0-5][0-9]):([0-5][0-9])", text):
        seconds = int(clock[1]) * 3600 + int(clock[2]) * 60 + int(clock[3])
    elif re.fullmatch(f"(?:{_TERM})+", text):
        seconds = sum(float(number) * _SECONDS[unit] for number, unit in re.findall(_TERM, text))
    if seconds <= 0:
        raise ValueError("a duration above zero, such as 90s, 10m, 1h30m or 1:30:00")
    return seconds


def parse_size(value: object) -> int:
    """Return the bytes in `512M`, `2GB` or `1.5GiB`. As in Slurm, every unit is binary."""
    match = re.fullmatch(rf"({_NUMBER})\s*(?:([kmgt])i?)?b?", str(value).strip().lower())
    size = int(float(match[1]) * 1024 ** " kmgt".index(match[2] or " ")) if match else 0
    if size <= 0:
        raise ValueError("a size above zero, such as 512M or 2GB")
    return size


def format_duration(seconds: float) -> str:
    if seconds < 59.5:
        return f"{seconds:.2f} s" if seconds < 10 else f"{seconds:.0f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def format_size(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1024
    return f"{size:.1f} TiB"


def counted(number: int, noun: str, plural: str | None = None) -> str:
    """Write a number with its noun: `1 step`, `2 steps`."""
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"
