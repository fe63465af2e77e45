"""Finds the config keys in which some runs differ, quickly enough for a thousand of them."""

import contextlib
import functools
import os
import re
import textwrap
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from onward.config.merging import SETTINGS_SECTION, Layer, type_ambiguous_values
from onward.config.reading import read_file
from onward.config.tree import dotted, leaves
from onward.config.values import unpack
from onward.errors import UsageError
from onward.format import Secret
from onward.runs.paths import RunPaths
from onward.runs.secrets import References

Values = dict[str, Any]  # by dotted key

# These say where a run is and whom it tells, and not what it does.
_PLACES = {f"{SETTINGS_SECTION}.{name}" for name in ("name", "root", "mirror", "notify")}
_BEFORE_KEY = re.compile(r"\n(?=[\w'\"])")
_SECTION = re.compile(r"([A-Za-z_][\w.-]*):\n(?= +\w[\w.-]*:[ \n])")


def differing(folders: Sequence[Path]) -> list[Values]:
    """Return each run's values for the keys that differ, the most widely used keys first.

    A key is left out if any of its values holds a secret. A config that cannot be read has no keys.
    """
    if len(folders) < 2:
        return [{} for _ in folders]
    configs = [_read(RunPaths(folder)) for folder in folders]
    readable = [config for config in configs if config is not None]
    uses = Counter(key for config in readable for key in config)
    references = References(os.environ)
    keys: dict[str, int] = {}  # with their order
    for key, count in uses.most_common():
        # By repr, because NaN is unequal to itself, and True equal to 1.
        values = {repr(config[key]): config[key] for config in readable if key in config}
        if (len(values) > 1 or count < len(readable)) and key not in _PLACES:
            stored = {key: list(values.values())}
            text = repr(references.in_config(stored))
            if text == repr(stored) and Secret.PREFIX not in text:
                keys[key] = len(keys)
    return [
        {key: config[key] for key in sorted(config.keys() & keys, key=keys.__getitem__)}
        for config in (each or {} for each in configs)
    ]


def _read(run: RunPaths) -> Values | None:
    with contextlib.suppress(OSError, ValueError, UsageError, RecursionError):
        return _parse(run.config.read_text("utf-8"))
    with contextlib.suppress(UsageError):  # Someone has edited it, and may have used anchors.
        return _flat(read_file(run.config))
    return None


@functools.cache
def _parse(text: str) -> Values:
    """Parse YAML as Onward writes it, key by key, so that what the runs share is parsed once."""
    from onward.config.yaml_text import parse_yaml

    if len(entries := _BEFORE_KEY.split(text.removesuffix("\n"))) > 1:
        return {key: value for entry in entries for key, value in _parse(f"{entry}\n").items()}
    if section := _SECTION.match(text):
        inside = _parse(textwrap.dedent(text[section.end() :]))
        return {f"{section[1]}.{key}": value for key, value in inside.items()}
    tree = unpack(parse_yaml(text, str), {})
    if not isinstance(tree, dict | None):
        raise ValueError(text)
    return _flat(Layer(tree or {}))


def _flat(layer: Layer) -> Values:
    return {dotted(path): value for path, value in leaves(type_ambiguous_values(layer).tree)}
