"""The script's variables by name, in all its frames between the module and the safe point."""

import inspect
import os
import sys
import types
import zlib
from collections.abc import Collection, Iterator, Mapping
from types import CodeType, FrameType
from typing import Any

from onward.introspect.bytecode import flow_of, only_appended_to, read_by_functions
from onward.introspect.frames import (
    OUR_FOLDER,
    is_function,
    is_own,
    live_names,
    read_locals,
    write_locals,
)
from onward.introspect.iterators import is_supported
from onward.introspect.stack import iterators_of, operands_of, set_operands

Site = list[
    list[Any]
]  # for each of the script's frames: its name, its code's hash, its place in that


class Variables:
    """Reads and writes the variables of a script that has just entered a loop.

    A global of the script goes by its name, and a local by its function's and its own, such as
    `main.total`. Only those count that can be read again. The globals of an imported module
    are that module's attributes; `modules` has those whose functions are running.
    """

    def __init__(self) -> None:
        frames = _frames()
        own = [frame for frame in frames if is_own(frame)]
        self.modules: dict[str, types.ModuleType] = {}
        self.script_modules: list[object] = []  # those whose globals are variables here
        self._globals: dict[int, tuple[str, dict[str, Any], set[str]]] = {}
        for frame in sorted(own, key=is_function):
            self._add_globals(frame)
        self._never_read = self._lists_never_read()
        # A resumed script comes through the `for` statements around the loop by itself.
        self._outer_scopes = len(own) - sum(map(is_own, _asking(frames)))
        self._outer = {id(each) for frame in frames for each in iterators_of(frame)}
        for frame in _asking(frames):
            if flow_of(frame.f_code).is_iterating(frame.f_lasti):
                self._outer.discard(id(iterators_of(frame)[-1]))

    def _lists_never_read(self) -> set[str]:
        """Name the lists that are only ever appended to. Saving one would keep a leak."""
        found = set()
        for prefix, frame in _scopes():
            names = only_appended_to(frame.f_code)
            if names and is_function(frame):
                values = read_locals(frame, set(names))
            elif names and frame.f_globals.get("__name__") == "__main__":
                prefix, values = "", {name: frame.f_globals.get(name) for name in names}
            else:
                continue
            found |= {prefix + name for name, value in values.items() if type(value) is list}
        return found

    def _add_globals(self, frame: FrameType) -> None:
        space = frame.f_globals
        name = str(space.get("__name__"))
        module = sys.modules.get(name)
        is_registered = module is not None and vars(module) is space
        if id(space) not in self._globals:
            if module and is_registered and is_function(frame):
                self.modules[name] = module
                return
            read = set().union(*map(read_by_functions, _functions_of(space)))
            self._globals[id(space)] = ("" if name == "__main__" else f"{name}.", space, read)
            self.script_modules += [module] if is_registered else []
        self._globals[id(space)][2].update(read_by_functions(frame.f_code))

    def read(self, also: Collection[str] = ()) -> dict[str, Any]:
        """Return the variables that can be read again, and those named in `also`."""
        found: dict[str, Any] = {}
        live = {key: set(read) for key, (_, _, read) in self._globals.items()}
        for prefix, frame in _scopes():
            if is_function(frame):
                names = {*live_names(frame), *_within(prefix, also)}
                found |= {prefix + k: v for k, v in read_locals(frame, names).items()}
            elif id(frame.f_globals) in live:
                live[id(frame.f_globals)].update(live_names(frame))
        for key, (prefix, space, _) in self._globals.items():
            names = (live[key] | _within(prefix, also)) & space.keys()
            found |= {prefix + n: space[n] for n in sorted(names) if not n.startswith("__")}
        for name in self._never_read.difference(also):
            found.pop(name, None)
        return found

    def write(self, values: Mapping[str, Any]) -> None:
        """Assign variables. Those of functions that are not running now are left out."""
        for prefix, frame in _scopes():
            code = frame.f_code
            names = _within(prefix, values) & {
                *code.co_varnames,
                *code.co_cellvars,
                *code.co_freevars,
            }
            if names and is_function(frame):
                write_locals(frame, {name: values[prefix + name] for name in names})
        for prefix, space, _ in self._globals.values():
            space.update({name: values[prefix + name] for name in _within(prefix, values)})

    def iterators(self) -> list[tuple[str, Any]]:
        """Return the iterators of the loop's own `for` statement and of those inside it."""
        return [
            (f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}", iterator)
            for frame in _frames()
            for iterator in iterators_of(frame)
            if id(iterator) not in self._outer
        ]

    def site(self) -> Site:
        """Describe where the script stands, within the function that has the loop."""
        return [
            [prefix, zlib.crc32(frame.f_code.co_code), flow_of(frame.f_code).place(frame.f_lasti)]
            for prefix, frame in self._inner_scopes()
        ]

    def read_operands(self) -> list[dict[int, Any]]:
        """Return each frame's half-used values, as `total` is in `total += step(next(batches))`."""
        return [operands_of(frame) for _, frame in self._inner_scopes()]

    def write_operands(self, operands: list[dict[int, Any]], there: Site) -> None:
        """Put back what `read_operands` gave at a site, in each frame that stands there again."""
        for (_, frame), values, now, then in zip(
            self._inner_scopes(), operands, self.site(), there, strict=False
        ):
            if now == then:
                set_operands(frame, values)

    def _inner_scopes(self) -> list[tuple[str, FrameType]]:
        return _scopes()[self._outer_scopes :]


def analyse_ahead() -> None:
    """Analyse the code that is running now, so that each fork of this process need not."""
    if is_supported():
        for frame in filter(is_own, _frames()):
            live_names(frame)
            iterators_of(frame)
            read_by_functions(frame.f_code)
            only_appended_to(frame.f_code)


def is_elsewhere(here: Site, there: Site) -> bool:
    """Tell whether two sites certainly differ. In code that has been edited, that is unknown."""
    for (name, code, offset), (other_name, other_code, other_offset) in zip(
        here, there, strict=False
    ):
        if name != other_name:
            return False
        if code == other_code and offset != other_offset:
            return True
    return False


def code_digest() -> int:
    """Return a number that changes with any edit of the functions that are running."""
    texts = [repr(list(_constants(frame.f_code))) for _, frame in _scopes()]
    return zlib.crc32(repr(texts).encode(errors="replace"))


def is_gathering() -> bool:
    """Tell whether the script is collecting batches in a way that no variable shows."""
    asking = [frame for frame in _asking(_frames()) if is_own(frame)]
    return any(flow_of(frame.f_code).is_gathering(frame.f_lasti) for frame in asking)


def _frames() -> list[FrameType]:
    """List the script's frames and the libraries' generators among them, outermost first."""
    frames, frame = [], sys._getframe().f_back
    while frame:
        is_wrapper = _is_generator(frame) and not frame.f_code.co_filename.startswith(OUR_FOLDER)
        if is_wrapper or is_own(frame):
            frames.append(frame)
        frame = frame.f_back
    return frames[::-1]


def _is_generator(frame: FrameType) -> bool:
    return bool(frame.f_code.co_flags & inspect.CO_GENERATOR)


def _asking(frames: list[FrameType]) -> Iterator[FrameType]:
    """Yield the innermost frame that is no generator, and the generators that it draws from."""
    for frame in reversed(frames):
        yield frame
        if not _is_generator(frame):
            return


def _scopes() -> list[tuple[str, FrameType]]:
    """List the script's frames, outermost first, each with the prefix of its locals."""
    scopes: dict[str, FrameType] = {}
    for frame in filter(is_own, _frames()):
        name = frame.f_code.co_qualname.replace(".<locals>", "")
        while f"{name}." in scopes:
            name += "'"
        scopes[f"{name}."] = frame
    return list(scopes.items())


def _within(prefix: str, names: Collection[str]) -> set[str]:
    rests = (name[len(prefix) :] for name in names if name.startswith(prefix))
    return {rest for rest in rests if "." not in rest}


def _functions_of(space: dict[str, Any]) -> Iterator[CodeType]:
    """Yield the code of the functions and methods that are defined in some globals."""
    for value in list(space.values()):
        for member in vars(value).values() if issubclass(type(value), type) else [value]:
            if type(member) is types.FunctionType and member.__globals__ is space:
                yield member.__code__


def _constants(code: CodeType) -> Iterator[object]:
    yield code.co_code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _constants(constant)
        elif not isinstance(constant, frozenset):  # Its order follows the hash seed.
            yield constant
