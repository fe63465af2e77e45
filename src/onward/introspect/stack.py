"""Reads and writes a running frame's stack, to which Python itself gives no access."""

import ctypes
import functools
import sys
from collections.abc import Mapping
from types import FrameType
from typing import Any

from onward.introspect.bytecode import flow_of

WORD = ctypes.sizeof(ctypes.c_void_p)
_VERSIONS = ((3, 11), (3, 12), (3, 13), (3, 14))
# From Python 3.14 on, the lowest bits mark a pointer as borrowed or, if both are set, as a number.
_TAG_BITS = 3


@functools.cache
def can_read_stacks() -> bool:
    """Tell whether this Python lays its frames out as expected, by trying it on one."""
    if sys.implementation.name != "cpython" or sys.version_info[:2] not in _VERSIONS:
        return False
    iterator = iter("a")
    for _ in iterator if _locals_offset() else ():
        frame = sys._getframe()
        slots = flow_of(frame.f_code).loop_slots(frame.f_lasti)
        return [_slot(frame, n).value & ~_TAG_BITS for n in slots] == [id(iterator)]
    return False


def iterators_of(frame: FrameType) -> list[Any]:
    """Return the iterators of a frame's open `for` statements, outermost first.

    The frame must be in a call or suspended, and not in the act of dropping an iterator.
    """
    return list(_read(frame, flow_of(frame.f_code).loop_slots(frame.f_lasti)).values())


def operands_of(frame: FrameType) -> dict[int, Any]:
    """Return the values that wait for the frame's call to return, by their slots."""
    return _read(frame, flow_of(frame.f_code).operand_slots(frame.f_lasti))


def set_operands(frame: FrameType, values: Mapping[int, Any]) -> None:
    """Replace some of the values that `operands_of` returns. The old ones are never freed."""
    for number in values.keys() & operands_of(frame).keys():
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(values[number]))
        _slot(frame, number).value = id(values[number])


def _read(frame: FrameType, slots: list[int]) -> dict[int, Any]:
    words = {number: _slot(frame, number).value for number in slots}
    return {
        number: ctypes.cast(word & ~_TAG_BITS, ctypes.py_object).value
        for number, word in words.items()
        if word > _TAG_BITS and word & _TAG_BITS != _TAG_BITS
    }


def _slot(frame: FrameType, number: int) -> ctypes.c_size_t:
    """Return a word of the stack, which follows the frame's variables."""
    code = frame.f_code
    variables = len({*code.co_varnames, *code.co_cellvars}) + len(code.co_freevars)
    offset = _locals_offset() + (variables + number) * WORD
    return ctypes.c_size_t.from_address(_frame_data(frame) + offset)


def _frame_data(frame: FrameType) -> int:
    return ctypes.c_size_t.from_address(id(frame) + object.__basicsize__ + WORD).value


@functools.cache
def _locals_offset() -> int:
    """Find where a frame's locals begin, by looking for the first one of this frame."""
    marker = object()
    words = (ctypes.c_size_t * 12).from_address(_frame_data(sys._getframe()))
    addresses = [word & ~_TAG_BITS for word in words]
    return addresses.index(id(marker)) * WORD if id(marker) in addresses else 0
