"""Finds what the code of a data set, a collate function or a loss function can get at.

That is more than its attributes: a function also reaches its closure, its defaults and the globals
that it names, and an object reaches its class. The samples of a large data set are left alone.
"""

import argparse
import contextlib
import dis
import functools
import gc
import io
import itertools
import logging
import queue
import threading
import types
from collections import deque
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import numpy
import torch

from onward.state.members import is_own_module
from onward.tensors.seeds import GENERATORS

ABSENT = object()  # the value of a place that has none
SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes})

_COLLECTIONS = (list, tuple, deque, set, frozenset)
_NOT_ENTERED = (
    *GENERATORS,
    torch.Tensor,
    numpy.ndarray,
    numpy.generic,
    torch.optim.Optimizer,
    types.ModuleType,
    io.IOBase,
    logging.Logger,
    queue.Queue,
    threading.Thread,
)
_RUN_PACKAGES = ("onward.worker.", "onward.loop.", "onward.adapters.")
_RECORDS = (torch.nn.Module, types.SimpleNamespace, argparse.Namespace)
_CONSTRUCTORS = ("__init__", "__post_init__", "__new__")  # They have run before any sample is read.
_FEW = 64  # A longer container may hold samples, and is judged by one member of each type.
_MANY = 4096  # A longer one does hold samples, unless its members have generators.
_MOST_OBJECTS = 200_000


class Place(NamedTuple):
    """Where a value is bound to a name: an attribute, a slot, a closure's cell or a global."""

    holder: Any  # a dict of names, or else an object that has the attribute
    name: str

    def get(self) -> Any:
        if isinstance(self.holder, dict):
            return self.holder.get(self.name, ABSENT)
        try:
            return getattr(self.holder, self.name)
        except (AttributeError, ValueError):  # an empty slot or cell
            return ABSENT

    def set(self, value: Any) -> None:
        if isinstance(self.holder, dict):
            self.holder[self.name] = value
        else:
            setattr(self.holder, self.name, value)


class Reach:
    """Walks from some named roots, and lists what it has met under readable paths.

    A path, such as `dataset.steps['train'].rng`, is the same in every process that runs the
    script. An object that several paths lead to is listed under the shortest.

    - `objects`: everything but numbers and text.
    - `places`: where the values are bound, apart from the items of containers.
    - `variables`: those places that belong to no instance: globals, cells and class attributes.
    - `names`: the global and attribute names that occur in the script's own functions.
    """

    def __init__(self, roots: Mapping[str, object], libraries: bool = True) -> None:
        """Walk. Without `libraries`, a library's objects are not entered, bar torch's modules."""
        self.objects: dict[str, Any] = {}
        self.places: dict[str, Place] = {}
        self.variables: dict[str, Place] = {}
        self.names: set[str] = set()
        self._libraries = libraries
        self._waiting = deque(roots.items())
        seen: set[int] = set()
        while self._waiting and len(seen) < _MOST_OBJECTS:
            path, value = self._waiting.popleft()
            if id(value) not in seen and type(value) not in SCALARS:
                seen.add(id(value))
                self.objects[path] = value
                self._enter(path, value)

    def generators(self) -> dict[str, Any]:
        return {path: v for path, v in self.objects.items() if issubclass(type(v), GENERATORS)}

    def parts_of_run(self) -> list[object]:
        """List Onward's own objects, such as the run and its loaders. They are not entered."""
        return list(filter(_belongs_to_run, self.objects.values()))

    def run_attributes(self) -> set[str]:
        """Name the changing attributes of the run that the code may ask for."""
        return self.names & {"epoch", "step", "state"} if self.parts_of_run() else set()

    def _enter(self, path: str, value: Any) -> None:
        kind = type(value)  # Unlike `isinstance`, this does not wake a lazy proxy.
        if issubclass(kind, _NOT_ENTERED) or _belongs_to_run(value):
            return
        if issubclass(kind, type):
            self._enter_class(value)
        elif kind is types.FunctionType:
            self._enter_function(path, value)
        elif kind is types.GeneratorType and (frame := value.gi_frame):
            self._waiting += [(f"{path}.{name}", item) for name, item in frame.f_locals.items()]
            self._enter_code(frame.f_code, frame.f_globals)
        else:
            self._waiting += [(path + suffix, member) for suffix, member in _members(value)]
            if self._libraries or issubclass(kind, _RECORDS) or is_own_module(str(kind.__module__)):
                for place in _attributes(value):
                    self._note(f"{path}.{place.name}", place)
                if kind.__module__ != "builtins":
                    self._waiting.append((f"type({path})", kind))

    def _enter_class(self, kind: type) -> None:
        is_own = is_own_module(str(kind.__module__))
        for name, value in list(vars(kind).items()):
            path = f"{kind.__qualname__}.{name}"
            if type(value) is types.FunctionType or type(value) in (staticmethod, classmethod):
                if is_own and name not in _CONSTRUCTORS:
                    self._waiting.append((path, getattr(value, "__func__", value)))
            elif type(value) is property and is_own:
                self._waiting.append((path, value.fget))
            elif issubclass(type(value), GENERATORS) or (is_own and not _is_machinery(name, value)):
                self._note(path, Place(kind, name), is_variable=True)
        self._waiting += [(f"type({b.__qualname__})", b) for b in kind.__bases__ if b is not object]

    def _enter_function(self, path: str, function: types.FunctionType) -> None:
        code = function.__code__
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            self._note(f"{path}.{name}", Place(cell, "cell_contents"), is_variable=True)
        for name in vars(function):
            self._note(f"{path}.{name}", Place(vars(function), name), is_variable=True)
        defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        self._waiting += [(f"{path}.defaults[{n}]", item) for n, item in enumerate(defaults)]
        self._enter_code(code, function.__globals__)

    def _enter_code(self, code: types.CodeType, module: dict[str, Any]) -> None:
        """Follow the globals that code names, also in other modules of the script's own."""
        names, is_own = _names_in(code), is_own_module(str(module.get("__name__")))
        if is_own:
            self.names.update(names)
        modules = [module]
        for scope in modules:  # It grows on the way.
            title = scope.get("__name__")
            prefix = "" if title in ("__main__", "__mp_main__") else f"{title}."
            for name in filter(
                scope.__contains__, names if scope is not module else _globals_in(code)
            ):
                value = scope[name]
                if issubclass(type(value), types.ModuleType):
                    is_new = all(vars(value) is not known for known in modules)
                    if is_own and is_new and is_own_module(value.__name__):
                        modules.append(vars(value))
                elif is_own or issubclass(type(value), GENERATORS):
                    self._note(prefix + name, Place(scope, name), is_variable=True)

    def _note(self, path: str, place: Place, is_variable: bool = False) -> None:
        self.places[path] = place
        if is_variable:
            self.variables[path] = place
        if (value := place.get()) is not ABSENT and type(value) not in SCALARS:
            self._waiting.append((path, value))


def _belongs_to_run(value: object) -> bool:
    return str(type(value).__module__).startswith(_RUN_PACKAGES)


def _is_machinery(name: str, value: object) -> bool:
    """Tell whether Python has put this into a class."""
    return name.startswith(("__", "_abc_")) or type(value) is types.MemberDescriptorType


def _with_inner_code(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _with_inner_code(constant)


@functools.lru_cache(maxsize=4096)
def _names_in(code: types.CodeType) -> list[str]:
    return sorted({name for part in _with_inner_code(code) for name in part.co_names})


@functools.lru_cache(maxsize=4096)
def _globals_in(code: types.CodeType) -> list[str]:
    """List the globals that code uses. `co_names` alone would take `self.epoch` for `epoch`."""
    steps = (step for part in _with_inner_code(code) for step in dis.get_instructions(part))
    return sorted({step.argval for step in steps if step.opname.endswith("_GLOBAL")})


def _attributes(value: object) -> list[Place]:
    """List an instance's attributes and slots."""
    found = []
    kind: Any = type(value)
    if kind.__dictoffset__:
        with contextlib.suppress(AttributeError):
            own = object.__getattribute__(value, "__dict__")
            found = [Place(own, name) for name in list(own)] if len(own) <= _MANY else []
    return found + [Place(value, name) for name in _slots(kind)]


@functools.lru_cache(maxsize=1024)
def _slots(kind: type) -> list[str]:
    members = (
        item for base in kind.__mro__ if "__slots__" in vars(base) for item in vars(base).items()
    )
    return [name for name, value in members if type(value) is types.MemberDescriptorType]


def _members(value: Any) -> list[tuple[str, Any]]:
    """List what a container, a bound method or the like holds, each with the end of its path."""
    kind = type(value)
    if issubclass(kind, dict):
        wanted = _types_to_enter(dict.values(value))
        items = enumerate(list(dict.items(value))) if wanted else ()
        return [(f"[{_key(key, n)}]", item) for n, (key, item) in items if type(item) in wanted]
    if issubclass(kind, _COLLECTIONS):
        wanted = _types_to_enter(value)
        members = list(value) if wanted else []
        if issubclass(kind, set | frozenset):  # Its own order follows the members' addresses.
            members.sort(key=_description)
        return [(f"[{n}]", item) for n, item in enumerate(members) if type(item) in wanted]
    if kind is types.MethodType:
        return [(".__self__", value.__self__), (".__func__", value.__func__)]
    if kind is types.BuiltinMethodType:
        return [(".__self__", value.__self__)]
    if issubclass(kind, functools.partial):
        return [(".func", value.func), (".args", value.args), (".keywords", value.keywords)]
    if kind in (map, filter, zip) or kind.__module__ == "itertools":
        return [(f"[{n}]", item) for n, item in enumerate(gc.get_referents(value))]
    return []


def _key(key: object, number: int) -> str:
    return repr(key) if type(key) in SCALARS else f"#{number}"


def _description(member: object) -> str:
    """Describe a member of a set by what is the same in every process."""
    values = [place.get() for place in _attributes(member)]
    plain = [value for value in values if type(value) in SCALARS]
    code = member.__code__ if type(member) is types.FunctionType else None
    return f"{type(member).__qualname__} {code and code.co_firstlineno} {plain}"


def _types_to_enter(members: Collection[Any]) -> set[type]:
    """Return the types of those members that are worth a look, and are not just samples."""
    if len(members) <= _FEW:
        return set(map(type, members)) - SCALARS
    head = list(itertools.islice(members, _MANY if len(members) <= _MANY else _FEW))
    examples = dict(zip(map(type, head), head, strict=True))
    return {kind for kind, item in examples.items() if _is_active(item, len(members) <= _MANY)}


def _is_active(value: Any, counts_code: bool, depth: int = 3) -> bool:
    """Tell whether a value is or holds a generator or, with `counts_code`, code to run."""
    kind = type(value)
    is_code = callable(value) or issubclass(kind, torch.utils.data.Dataset)
    if issubclass(kind, GENERATORS) or (counts_code and is_code):
        return True
    if not depth or kind in SCALARS or issubclass(kind, _NOT_ENTERED):
        return False
    inner = [place.get() for place in _attributes(value)]
    if issubclass(kind, (dict, *_COLLECTIONS)):
        inner += itertools.islice(value.values() if issubclass(kind, dict) else value, _FEW)
    return any(_is_active(item, counts_code, depth - 1) for item in inner)
