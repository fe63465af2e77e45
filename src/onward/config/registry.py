"""Keeps classes and factories by name, and records the arguments that each object was made with."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar, overload

from onward.config.tree import plain
from onward.errors import UsageError, suggestion

Constructor = Callable[..., Any]
_C = TypeVar("_C", bound=Constructor)

FRAMEWORKS = {"torch": "torch", "pytorch": "torch", "tf": "tf", "tensorflow": "tf"}
_KINDS_FOR_ALL_FRAMEWORKS = {"dataset", "sampler"}
RECORD_ATTRIBUTE = "_onward_constructor"


@dataclass(frozen=True)
class _Key:
    """Identifies a registered constructor. A kind or framework of None fits any."""

    name: str
    kind: str | None
    framework: str | None

    def fits(self, wanted: "_Key") -> bool:
        pairs = (self.kind, wanted.kind), (self.framework, wanted.framework)
        return all(None in pair or pair[0] == pair[1] for pair in pairs)

    def likeness(self, wanted: "_Key") -> tuple[bool, bool]:
        return self.kind == wanted.kind, self.framework == wanted.framework

    def __str__(self) -> str:
        return " ".join(filter(None, [self.framework, self.kind or "component", repr(self.name)]))


_constructors: dict[_Key, Constructor] = {}


def _key(name: str, kind: str | None, framework: str | None) -> _Key:
    if framework is not None and framework.lower() not in FRAMEWORKS:
        raise UsageError(f"The framework {framework!r} is unknown. Write torch or tf.")
    if framework is None or kind in _KINDS_FOR_ALL_FRAMEWORKS:
        return _Key(name, kind, None)
    return _Key(name, kind, FRAMEWORKS[framework.lower()])


@overload
def register(constructor: _C, /) -> _C: ...
@overload
def register(
    kind: str | None = None, *, name: str | None = None, framework: str | None = None
) -> Callable[[_C], _C]: ...
def register(kind: Any = None, *, name: str | None = None, framework: str | None = None) -> Any:
    """Make a class or a factory function available to configs and checkpoints by name.

    `kind` is "dataset", "sampler", "model", "pipeline" or a word of your own. Each kind has
    its own names, and so has each `framework`; what is left out fits any.
    """
    if callable(kind):
        return register(name=name, framework=framework)(kind)

    def decorate(constructor: Any) -> Any:
        if not callable(constructor) or not hasattr(constructor, "__name__"):
            raise UsageError(
                f"register was given a {type(constructor).__name__} object; expected a class, "
                "or a function that makes the object."
            )
        key = _key(name or constructor.__name__, kind, framework)
        taken = _constructors.get(key)
        # A notebook cell that runs again, or a script imported under a second name, is no clash.
        if taken is not None and _definition(taken) != _definition(constructor):
            raise UsageError(
                f"The {key} is registered twice: by {_definition(taken)} and by "
                f"{_definition(constructor)}. Give one another name, with register(name=...)."
            )
        add_recording = _record_instances if inspect.isclass(constructor) else _record_results
        _constructors[key] = add_recording(constructor, key)
        return _constructors[key]

    return decorate


def _definition(constructor: Constructor) -> str:
    module = sys.modules.get(constructor.__module__)
    home = getattr(module, "__file__", None) or constructor.__module__
    return f"{getattr(constructor, '__qualname__', constructor)} in {home}"


def _record_instances(cls: Any, key: _Key) -> Any:
    """Wrap `__init__` in place, so that isinstance, subclasses and pickling are unaffected."""
    original = cls.__init__

    @functools.wraps(original)
    def initialise(self: Any, /, *args: Any, **kwargs: Any) -> None:
        record = _record(key, args, kwargs)
        original(self, *args, **kwargs)
        # What a subclass passes up would rebuild the wrong class.
        if type(self) is cls:
            _attach(self, record)

    if original is object.__init__:  # It takes nothing, though its signature says anything.
        vars(initialise)["__signature__"] = inspect.signature(lambda self: None)
    # A class built wholly by __new__, such as a named tuple, would refuse arguments here.
    if original is not object.__init__ or cls.__new__ is object.__new__:
        cls.__init__ = initialise
    return cls


def _record_results(factory: Constructor, key: _Key) -> Constructor:
    @functools.wraps(factory)
    def make(*args: Any, **kwargs: Any) -> Any:
        record = _record(key, args, kwargs)
        made = factory(*args, **kwargs)
        _attach(made, record)
        return made

    return make


def _record(key: _Key, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    # Copied before the call, since constructors often pop from their lists and dicts.
    return {"name": key.name, "kind": key.kind, "args": plain(list(args)), "kwargs": plain(kwargs)}


def _attach(made: Any, record: dict[str, Any]) -> None:
    # Past the object's own __setattr__, which may be frozen. A tuple or a dict takes no record.
    with contextlib.suppress(AttributeError, TypeError):
        object.__setattr__(made, RECORD_ATTRIBUTE, record)


def recorded_constructor(obj: object) -> dict[str, Any] | None:
    """Return the `name`, `kind`, `args` and `kwargs` of the registered call that made `obj`."""
    record: dict[str, Any] | None = plain(getattr(obj, RECORD_ATTRIBUTE, None))
    return record


def find_registered(
    name: str, kind: str | None = None, framework: str | None = None
) -> Constructor | None:
    """Return the constructor that fits best. This imports nothing, so `name` may be untrusted."""
    wanted = _key(name, kind, framework)
    keys = [key for key in _constructors if key.name == name and key.fits(wanted)]
    if not keys:
        return None
    best = max(key.likeness(wanted) for key in keys)
    keys = [key for key in keys if key.likeness(wanted) == best]
    if len({_definition(_constructors[key]) for key in keys}) > 1:
        raise UsageError(
            f"{name!r} may mean the {' or the '.join(map(str, keys))}. "
            "Say which kind and framework you mean."
        )
    return _constructors[keys[0]]


def not_registered(name: str, kind: str | None, framework: str | None, *others: str) -> str:
    """Say that a name is unknown, and what may be meant among the registered and `others`."""
    wanted = _key(name, kind, framework)
    namesakes = [str(key) for key in _constructors if key.name == name]
    known = [key.name for key in _constructors if key.fits(wanted)]
    hint = f" There is only the {' and the '.join(namesakes)}." if namesakes else ""
    if any(key.kind == name for key in _constructors):
        hint = f" register({name!r}) gives a kind; for a name, write register(name={name!r})."
    hint = hint or suggestion(name, [*known, *others])
    hint = hint or (f" Registered: {', '.join(sorted(set(known)))}." if known else "")
    return f"No {wanted} is registered.{hint}"
