"""Finds, in a data set's bytecode, the attributes that reading a sample assigns."""

import dis
import functools
from collections.abc import Iterator
from types import CodeType, FunctionType

_ENTRIES = ("__getitem__", "__getitems__")


def assigned_by_reading(classes: frozenset[type]) -> frozenset[str]:
    """Name the attributes that `__getitem__` assigns in these classes, apart from counters.

    Methods are followed by name, whichever of the classes has them.
    """
    names: set[str] = set()
    waiting, seen = list(_ENTRIES), {*_ENTRIES, "__init__"}
    for name in waiting:
        for member in (vars(kind).get(name) for kind in classes):
            if isinstance(member, functools.cached_property):
                names.add(name)
            elif isinstance(function := _function_of(member), FunctionType):
                names.update(_assigned(function.__code__))
                waiting += set(function.__code__.co_names) - seen
                seen.update(function.__code__.co_names)
    return frozenset(names)


def _function_of(member: object) -> object:
    return member.fget if isinstance(member, property) else member


def _assigned(code: CodeType) -> Iterator[str]:
    """Yield `name` for each `self.name = ...` and `self.name[variable] = ...`."""
    steps = list(dis.get_instructions(code))
    read: set[str] = set()  # the attributes that the value in hand is made from
    for earlier, before, step in zip(steps, steps[1:], steps[2:], strict=False):
        variables = _variables_loaded(before)
        if step.opname == "STORE_ATTR" and variables[-1:] == code.co_varnames[:1]:
            yield from {step.argval} - read
        elif (earlier.opname, len(variables), step.opname) == ("LOAD_ATTR", 1, "STORE_SUBSCR"):
            yield earlier.argval
        if step.opname == "LOAD_ATTR":
            read.add(step.argval)
        elif any(word in step.opname for word in ("STORE", "JUMP", "POP_TOP")):
            read.clear()


def _variables_loaded(step: dis.Instruction) -> tuple[str, ...]:
    """Name the locals that an instruction loads. From Python 3.13 on, one may load two."""
    if "LOAD_FAST" not in step.opname and step.opname != "LOAD_DEREF":
        return ()
    return step.argval if isinstance(step.argval, tuple) else (step.argval,)
