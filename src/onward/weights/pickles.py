"""Reads a pickle as data. Nothing that it names is imported or called.

A name on the short list below leads to a function of ours that builds a plain value. Any other
name stays text, and an object made with it becomes a `StandIn` that holds its attributes.
"""

import argparse
import collections
import datetime
import pickle
import types
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, ClassVar

import numpy

Builders = Mapping[str, Callable[..., Any]]


class Reference(str):
    """The dotted name of a class or a function."""


class StandIn(dict[Any, Any]):
    """An object of a class that was not imported. Its attributes are keys, too."""

    def __init__(self, pickled_class: str, pickled_args: Any = ()) -> None:
        self.pickled_class = pickled_class
        self.pickled_args = pickled_args
        self.pickled_items: list[Any] = []  # if the class is a kind of list

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name not in self:
            raise AttributeError(f"This stand-in for a pickled object has no {name!r}.")
        return self[name]

    def __hash__(self) -> int:  # type: ignore[override]
        return id(self)  # The original may be a key, as an enum's member can.

    def __repr__(self) -> str:
        return f"<{self.pickled_class} {super().__repr__()}>"

    def append(self, item: Any) -> None:
        self.pickled_items.append(item)

    def extend(self, items: list[Any]) -> None:
        self.pickled_items += items


def _of_items(kind: Callable[..., Any]) -> Callable[..., Any]:
    def build(items: Any = (), *options: Any) -> Any:
        # Given a number or a range, some of these would fill the memory.
        if not isinstance(items, list | tuple | dict | bytes):
            raise ValueError(f"it makes a container of a {type(items).__name__}")
        return kind(items, *options)

    return build


def _default_dict(factory: Any = None) -> Any:
    factories = {f"builtins.{kind.__name__}": kind for kind in (list, dict, set, int, float, str)}
    return collections.defaultdict(factories.get(factory))


def _bytes(data: Any) -> bytes:
    """Old protocols hold bytes as text."""
    return data.encode("latin-1") if isinstance(data, str) else bytes(memoryview(data))


def _array(data: Any, dtype: Any, shape: Any, order: Any = "C") -> Any:
    if not isinstance(dtype, numpy.dtype):
        raise ValueError("it holds an array with no type")
    if dtype.hasobject:
        return numpy.fromiter(_of_items(list)(data), dtype).reshape(shape)
    flat = numpy.frombuffer(_bytes(data), dtype) if dtype.itemsize else numpy.zeros(1, dtype)
    return flat.reshape(shape, order=order).copy(order)


def _dtype(code: str, state: Any) -> Any:
    """Built anew, since NumPy's own `__setstate__` trusts its input with raw pointers."""
    _, order, subarray, names, fields, size = state[:6]
    if subarray:
        return numpy.dtype(subarray)
    if names:
        formats, offsets = ([fields[name][part] for name in names] for part in (0, 1))
        return numpy.dtype(
            {"names": names, "formats": formats, "offsets": offsets, "itemsize": size}
        )
    if code in ("M8", "m8") and (unit := _bytes(state[8][1][0]).decode()) != "generic":
        code += f"[{state[8][1][1]}{unit}]"
    return numpy.dtype("O" if code.startswith("O") else order + code)


_BUILDERS: Builders = {
    **{f"builtins.{k.__name__}": _of_items(k) for k in (set, frozenset, list, tuple, dict)},
    **{f"builtins.{kind.__name__}": kind for kind in (complex, range, slice)},
    "builtins.bytes": lambda data=b"": _bytes(data),
    "builtins.bytearray": lambda data=b"", encoding=None: bytearray(_bytes(data)),
    "_codecs.encode": lambda text, encoding: _bytes(text),
    "copyreg._reconstructor": lambda kind, base, state: StandIn(kind, (state,) if state else ()),
    "collections.OrderedDict": _of_items(collections.OrderedDict),
    "collections.Counter": _of_items(collections.Counter),
    "collections.deque": _of_items(collections.deque),
    "collections.defaultdict": _default_dict,
    "argparse.Namespace": argparse.Namespace,
    "types.SimpleNamespace": types.SimpleNamespace,
    **{f"pathlib.{name}": Path for name in ("Path", "PosixPath", "PurePosixPath")},
    "datetime.date": datetime.date,
    "datetime.datetime": datetime.datetime,
    "datetime.timedelta": datetime.timedelta,
    "datetime.timezone": datetime.timezone,
    "numpy.core.multiarray.scalar": lambda dtype, data: _array(data, dtype, ())[()],
    "numpy.core.numeric._frombuffer": _array,
}
_RENAMED = {
    "__builtin__": "builtins",
    "copy_reg": "copyreg",
    "pathlib._local": "pathlib",
    "numpy._core.multiarray": "numpy.core.multiarray",
    "numpy._core.numeric": "numpy.core.numeric",
}


class _Reader(pickle._Unpickler):
    """Python's own reader, with every instruction that would call something replaced.

    Not the one written in C: there they cannot be replaced, and one flipped bit in an index makes
    it allocate gigabytes.
    """

    stack: list[Any]
    memo: dict[int, Any]
    read: Callable[[int], bytes]

    def __init__(
        self,
        file: Any,
        builders: Builders,
        constants: Mapping[str, Any],
        stored: Callable[[Any], Any],
    ) -> None:
        super().__init__(file, encoding="latin-1")
        self._builders, self._constants = {**_BUILDERS, **builders}, constants
        self._stored = stored

    def persistent_load(self, key: Any) -> Any:
        return self._stored(key)

    def find_class(self, module: str, name: str) -> Any:
        dotted = f"{_RENAMED.get(module, module)}.{name}"
        return self._constants.get(dotted, Reference(dotted))

    def get_extension(self, code: int) -> None:
        raise ValueError("it uses a pickle extension code")

    def _make(self, maker: Any, args: Any) -> Any:
        if not isinstance(maker, Reference | StandIn) or not isinstance(args, tuple | list):
            raise ValueError("it calls what is no function")
        if isinstance(maker, StandIn):
            return StandIn(maker.pickled_class, args)
        if maker.startswith("torch._tensor._rebuild_from_type"):
            return self._make(args[0], args[2])  # A subclass of Tensor: its plain values will do.
        return self._builders[maker](*args) if maker in self._builders else StandIn(maker, args)

    def _instantiate(self, maker: Any, args: Any) -> None:
        self.stack.append(self._make(maker, args))

    def _call(self) -> None:
        args = self.stack.pop()
        self.stack[-1] = self._make(self.stack[-1], args)

    def _call_with_keywords(self) -> None:
        keywords = self.stack.pop()
        self._call()
        self._fill(self.stack[-1], keywords)

    def _set_state(self) -> None:
        state = self.stack.pop()
        target = self.stack[-1]
        kind = target.pickled_class if isinstance(target, StandIn) else None
        if kind == "numpy.dtype":
            self._replace(target, _dtype(target.pickled_args[0], state))
        elif kind == "numpy.core.multiarray._reconstruct":
            _, shape, dtype, fortran, data = state
            self._replace(target, _array(data, dtype, shape, "F" if fortran else "C"))
        else:
            self._fill(target, state)

    def _fill(self, target: Any, state: Any) -> None:
        # With `__slots__`, the state is a pair: the ordinary attributes, and the slots.
        is_pair = isinstance(state, tuple) and len(state) == 2 and isinstance(state[1], dict)
        if is_pair and isinstance(state[0], dict | None):
            state = {**(state[0] or {}), **state[1]}
        if isinstance(target, StandIn):
            target.update(state if isinstance(state, dict) else {"state": state})
        elif isinstance(target, collections.OrderedDict):
            vars(target).update({key: state[key] for key in ["_metadata"] if key in state})
        elif isinstance(target, argparse.Namespace | types.SimpleNamespace):
            vars(target).update(state)
        else:
            raise ValueError(f"it gives a state to a {type(target).__name__}")

    def _replace(self, old: Any, new: Any) -> None:
        """The pickle has noted the unfinished object already, to refer to it later."""
        self.stack[-1] = new
        for key in reversed(self.memo):
            if self.memo[key] is old:
                self.memo[key] = new
                break

    def _bytearray(self) -> None:
        """The original allocates whatever length the file claims."""
        self.stack.append(bytearray(self.read(int.from_bytes(self.read(8), "little"))))

    dispatch: ClassVar[dict[int, Any]] = {
        **pickle._Unpickler.dispatch,
        pickle.REDUCE[0]: _call,
        pickle.NEWOBJ[0]: _call,
        pickle.NEWOBJ_EX[0]: _call_with_keywords,
        pickle.BUILD[0]: _set_state,
        pickle.BYTEARRAY8[0]: _bytearray,
    }


def read_pickle(
    file: Any, builders: Builders, constants: Mapping[str, Any], stored: Callable[[Any], Any]
) -> Any:
    """The next pickle in a file. `stored` gives what the pickle keeps outside itself.

    A damaged pickle may raise any exception.
    """
    return _Reader(file, builders, constants, stored).load()
