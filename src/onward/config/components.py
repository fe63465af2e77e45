"""Builds the object that a section of a config describes. Users call `build`."""

import inspect
import pkgutil
from collections.abc import Mapping, Sequence
from importlib import metadata
from types import ModuleType
from typing import Any

from onward.config.registry import Constructor, find_registered, not_registered
from onward.config.tree import Config, plain
from onward.errors import UsageError, suggestion


def lookup(
    name: str,
    kind: str | None = None,
    framework: str | None = None,
    *,
    modules: Sequence[ModuleType] = (),
) -> Constructor:
    """Find a constructor by registered name, in `modules`, as an entry point or by import path.

    This may import code, so it is for names from a config and never from a checkpoint.
    """
    if (found := find_registered(name, kind, framework)) is not None:
        return found
    for module in modules:
        if hasattr(module, name):
            return _callable(getattr(module, name), name)
    entry_points = metadata.entry_points(group=f"onward.{kind or 'component'}s")
    if name in entry_points.names:
        return _imported(f"{entry_points[name].module}:{entry_points[name].attr or ''}")
    if "." in name or ":" in name:
        return _imported(name)
    others = [*entry_points.names, *(public for module in modules for public in dir(module))]
    raise UsageError(
        f"{not_registered(name, kind, framework, *others)} Import the module that registers it, "
        f"or give its import path, such as my_package.my_module.{name}."
    )


def _imported(path: str) -> Constructor:
    module_name, _, attribute = path.rpartition(":" if ":" in path else ".")
    if not all(part.isidentifier() for part in f"{module_name}.{attribute}".split(".")):
        raise UsageError(f"{path!r} is not an import path. Write package.module.Name.")
    try:
        # With a colon, a module that fails to import is reported and not taken for an attribute.
        found = pkgutil.resolve_name(f"{module_name}:{attribute}")
    except ImportError as error:
        raise UsageError(
            f"Cannot import {path}: {error}. Check the spelling, and that the package is installed."
        ) from error
    except AttributeError as error:
        hint = suggestion(error.name or attribute, dir(error.obj))
        raise UsageError(f"Cannot import {path}: {error}.{hint}") from error
    return _callable(found, path)


def _callable(found: Any, name: str) -> Constructor:
    if not callable(found):
        raise UsageError(f"{name} is a {type(found).__name__}. Name a class or a function.")
    constructor: Constructor = found
    return constructor


def build(
    section: Mapping[str, Any],
    kind: str | None = None,
    framework: str | None = None,
    *,
    args: Sequence[Any] = (),
    offered: Mapping[str, Any] | None = None,
    modules: Sequence[ModuleType] = (),
) -> Any:
    """Make the object for `{name: N, key: value}` or for `{type: N, args: {key: value}}`.

    `args` go first, such as a model's parameters for an optimizer. The `offered` keywords, such as
    a seed, beat the section's, and go only to a constructor that takes them.
    """
    label = f"The {kind or 'component'}"
    name, keywords = _name_and_keywords(section, label)
    constructor = lookup(name, kind, framework, modules=modules)
    signature = _signature(constructor)
    optional = dict(offered or {})
    if "name" in keywords and not is_typed(section):
        # Open3D-ML's classes expect their own name; most others would refuse it.
        optional.setdefault("name", keywords.pop("name"))
    if signature is not None:
        keywords |= {key: value for key, value in optional.items() if _takes(signature, key)}
        _check_call(signature, args, keywords, f"{label} {name!r}")
    return constructor(*args, **keywords)


def is_typed(section: Mapping[str, Any]) -> bool:
    """Tell whether `type` names the constructor. Beside a `name` and no `args`, it does not."""
    return "type" in section and ("args" in section or "name" not in section)


def _name_and_keywords(section: Any, label: str) -> tuple[str, dict[str, Any]]:
    forms = "Give `name` with the arguments beside it, or `type` with the arguments under `args`."
    if not isinstance(section, Mapping):
        raise UsageError(f"{label} is {section!r}, not a section. {forms}")
    if is_typed(section):
        name, keywords = section["type"], section.get("args") or {}
        if strays := [str(key) for key in section if key not in ("type", "args")]:
            raise UsageError(f"{label} has {', '.join(strays)} beside its `type`. {forms}")
    else:
        name, keywords = section.get("name"), section
    if not isinstance(name, str) or not isinstance(keywords, Mapping):
        raise UsageError(f"{label} is {plain(section)!r}, which describes no object. {forms}")
    # A copy, so that a constructor that edits its arguments leaves the config as it was.
    return name, dict(Config(plain(dict(keywords))))


def _signature(constructor: Constructor) -> inspect.Signature | None:
    try:
        return inspect.signature(constructor)
    except ValueError:
        # Classes written in C often have none.
        return None


def _takes(signature: inspect.Signature, keyword: str) -> bool:
    return any(
        parameter.name == keyword or parameter.kind is parameter.VAR_KEYWORD
        for parameter in signature.parameters.values()
    )


def _check_call(
    signature: inspect.Signature, args: Sequence[Any], keywords: dict[str, Any], label: str
) -> None:
    """Check the arguments first, so that a constructor's own TypeError keeps its traceback."""
    takes = f"It takes: {', '.join(signature.parameters) or 'nothing'}."
    for keyword in keywords:
        if not _takes(signature, keyword):
            hint = suggestion(str(keyword), signature.parameters)
            raise UsageError(f"{label} has no argument {keyword!r}.{hint} {takes}")
    try:
        signature.bind(*args, **keywords)
    except TypeError as error:
        raise UsageError(f"{label} cannot be built: {error}. {takes}") from None
