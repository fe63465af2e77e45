"""Reads a pickle as data, without torch. Nothing that it names is imported or called.

The caller's `Rules` lead some names to functions that build plain values. Any other name stays
text, and an object made with it becomes a `StandIn` that holds its attributes.

`torch.load(weights_only=True)` cannot do this job, even when it is given inert classes. It refuses
subclasses of dict and list, and pickle protocols from 4 on. It cannot list the classes in a file
from before PyTorch 1.6. And the supervisor must not import torch.
"""

import argparse
import collections
import pickle
import types
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

# The first pickle of a file that torch wrote before version 1.6 holds only this number.
LEGACY_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")


class Reference(str):
    """Holds the dotted name of a class or a function."""


class StandIn(dict[Any, Any]):
    """Stands for an object of a class that was not imported. Its attributes are keys, too."""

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


@dataclass(frozen=True)
class Rules:
    """Says which dotted names in a pickle lead to real values. With none, all are stand-ins."""

    # Called in place of the name, with the pickle's arguments.
    builders: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    # For objects that can be built only once their state has come: called with the pickle's
    # arguments, as a tuple, and that state.
    late_builders: Mapping[str, Callable[[Any, Any], Any]] = field(default_factory=dict)
    # Values that are pickled by name, such as `torch.float32`.
    constants: Mapping[str, Any] = field(default_factory=dict)


_RENAMED = {
    "__builtin__": "builtins",
    "copy_reg": "copyreg",
    "pathlib._local": "pathlib",
    "numpy._core.multiarray": "numpy.core.multiarray",
    "numpy._core.numeric": "numpy.core.numeric",
}


class _Reader(pickle._Unpickler):
    """Runs Python's own reader, with every instruction that would call something replaced.

    In the reader written in C they cannot be replaced, and one flipped bit in an index makes it
    allocate gigabytes.
    """

    stack: list[Any]
    memo: dict[int, Any]
    read: Callable[[int], bytes]

    def __init__(self, file: Any, rules: Rules, stored: Callable[[Any], Any]) -> None:
        super().__init__(file, encoding="latin-1")
        self._rules, self._stored = rules, stored

    def persistent_load(self, key: Any) -> Any:
        return self._stored(key)

    def find_class(self, module: str, name: str) -> Any:
        dotted = f"{_RENAMED.get(module, module)}.{name}"
        return self._rules.constants.get(dotted, Reference(dotted))

    def get_extension(self, code: int) -> None:
        raise ValueError("it uses a pickle extension code")

    def _make(self, maker: Any, args: Any) -> Any:
        if not isinstance(maker, Reference | StandIn) or not isinstance(args, tuple | list):
            raise ValueError("it calls what is no function")
        if isinstance(maker, StandIn):
            return StandIn(maker.pickled_class, args)
        if maker.startswith("torch._tensor._rebuild_from_type"):
            return self._make(args[0], args[2])  # A subclass of Tensor: its plain values will do.
        build = self._rules.builders.get(maker)
        return build(*args) if build else StandIn(maker, args)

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
        if isinstance(target, StandIn) and target.pickled_class in self._rules.late_builders:
            build = self._rules.late_builders[target.pickled_class]
            self._replace(target, build(target.pickled_args, state))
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
        """Swap a stand-in for the finished object, also where the pickle will refer back to it."""
        self.stack[-1] = new
        for key in reversed(self.memo):
            if self.memo[key] is old:
                self.memo[key] = new
                break

    def _bytearray(self) -> None:
        """Read a bytearray without first allocating whatever length the file claims."""
        self.stack.append(bytearray(self.read(int.from_bytes(self.read(8), "little"))))

    dispatch: ClassVar[dict[int, Any]] = {
        **pickle._Unpickler.dispatch,
        pickle.REDUCE[0]: _call,
        pickle.NEWOBJ[0]: _call,
        pickle.NEWOBJ_EX[0]: _call_with_keywords,
        pickle.BUILD[0]: _set_state,
        pickle.BYTEARRAY8[0]: _bytearray,
    }


def _leave_unread(key: Any) -> StandIn:
    return StandIn("stored outside the pickle", key)


def read_pickle(
    file: Any, rules: Rules | None = None, stored: Callable[[Any], Any] = _leave_unread
) -> Any:
    """Read the next pickle in a file. A damaged one may raise any exception.

    `stored` is given each key under which the pickle keeps data outside itself, as torch does for
    a tensor's storage, and returns that data.
    """
    return _Reader(file, rules or Rules(), stored).load()


def skip_legacy_preamble(file: Any) -> None:
    """Skip the pickles that begin torch's old format: magic number, version and machine."""
    for _ in range(3):
        read_pickle(file)
