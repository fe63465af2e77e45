"""What a frame's code can still do from the instruction at which it stands."""

import bisect
import dis
import functools
import inspect
import itertools
import sys
from collections import Counter
from collections.abc import Iterator
from types import CodeType

_ENDS = {"RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE"}
_ALWAYS_JUMPS = {"JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT"}
_GLOBAL_READS = {"LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"}
# Up to Python 3.11 these are functions, but they run at once, where they stand.
_COMPREHENSIONS = {"<listcomp>", "<setcomp>", "<dictcomp>"}
_EMPTY_CONTAINERS = {"BUILD_LIST", "BUILD_SET", "BUILD_MAP"}
# After a call of one of these, any variable may be read.
_REFLECTION = {"locals", "globals", "eval", "exec"}
# Context managers that let every exception through. Any other might swallow one, and so skip an
# assignment in its block.
_NEVER_SWALLOW = {"no_grad", "enable_grad", "set_grad_enabled", "inference_mode", "autocast"}
EVERYTHING = "*"


class Flow:
    """The control flow of one code object. Offsets are those of `frame.f_lasti`."""

    def __init__(self, code: CodeType) -> None:
        bytecode = dis.Bytecode(code)
        self._code, self._steps = code, list(bytecode)
        self._offsets = [step.offset for step in self._steps]
        # By instruction: the handler that an exception goes to, and the stack's depth there.
        self._handlers: dict[int, tuple[int, int]] = {}
        for entry in bytecode.exception_entries:  # type: ignore[attr-defined]
            handler = self._index(entry.target), entry.depth + entry.lasti + 1
            covered = range(self._index(entry.start), self._index(entry.end - 1) + 1)
            self._handlers |= dict.fromkeys(covered, handler)

    def instruction(self, offset: int) -> int:
        """Return the number of the instruction at an offset, however it has been optimised."""
        index = self._index(offset)
        # Python 3.11 makes a call in either of two instructions, depending on how often it has run.
        return index + 1 if self._steps[index].opname == "PRECALL" else index

    def place(self, offset: int) -> int:
        """Return a number for a place in the source. A `while` has its condition compiled twice."""
        step = self._steps[self.instruction(offset)]
        return self._places[step.opname, step.positions]

    def live(self, offset: int) -> frozenset[str]:
        """Return the variables that may be read from here on, before they are next assigned.

        For a function those are its locals; for a module, the globals that its own code reads.
        """
        return self._live[self.instruction(offset)]

    def is_handled(self, offset: int) -> bool:
        """Tell whether an exception here goes to a `with`, a `finally` or an `except`."""
        return self.instruction(offset) in self._handlers

    def loop_slots(self, offset: int) -> list[int]:
        """Return the stack slots of the iterators that are being iterated over, outermost first."""
        index = self.instruction(offset)
        depth, loops = self._stacks.get(index, (0, ()))
        slots = [slot for slot, _ in loops]
        return [*slots, depth - 2] if self._steps[index].opname == "SEND" else slots

    def operand_slots(self, offset: int) -> list[int]:
        """Return the stack slots of values that wait for a call, as `a` does in `a += f()`."""
        index = self.instruction(offset)
        if not self._steps[index].opname.startswith("CALL") or index + 1 not in self._stacks:
            return []
        loops = self.loop_slots(offset)
        return [slot for slot in range(self._stacks[index + 1][0] - 1) if slot not in loops]

    def is_iterating(self, offset: int) -> bool:
        """Tell whether the frame is asking its innermost loop's iterator for an item."""
        return self._steps[self.instruction(offset)].opname in ("FOR_ITER", "SEND")

    def is_gathering(self, offset: int) -> bool:
        """Tell whether items that the frame has asked for may wait where no variable holds them.

        They do in a comprehension, and in any call but that of `next`, as in `list(islice(...))`.
        """
        index = self.instruction(offset)
        depth, loops = self._stacks.get(index, (0, ()))
        if self._code.co_name in _COMPREHENSIONS:
            return True
        if any(self._is_inlined_comprehension(header) for _, header in loops):
            return True
        if self.is_iterating(offset):
            return False
        below = self._stacks.get(index + 1, (depth, ()))[0] - 1  # the depth under the call
        while index and self._stacks.get(index, (0, ()))[0] > below:
            index -= 1
        return "next" not in (self._steps[index].argval, self._steps[index + 1].argval)

    @functools.cached_property
    def assigned_in_loops(self) -> frozenset[str]:
        """The variables that are assigned somewhere inside a loop."""
        return frozenset(
            name
            for index, step in enumerate(self._steps)
            if "JUMP_BACKWARD" in step.opname
            for inner in self._steps[self._index(step.argval) : index]
            for name in self._effect(inner)[1]
        )

    @functools.cached_property
    def _places(self) -> dict[tuple[str, object], int]:
        return {(step.opname, step.positions): n for n, step in enumerate(self._steps)}

    def _is_inlined_comprehension(self, header: int) -> bool:
        before = [step.opname for step in self._steps[max(header - 3, 0) : header]]
        begins_empty = "SWAP" in before and not _EMPTY_CONTAINERS.isdisjoint(before)
        return begins_empty or self._steps[header + 1].opname in ("LIST_APPEND", "SET_ADD")

    def _index(self, offset: int) -> int:
        return max(bisect.bisect_right(self._offsets, offset) - 1, 0)

    def _successors(self, index: int) -> Iterator[tuple[int, bool]]:
        """Yield the instructions that may come next, and whether a jump leads to each."""
        step = self._steps[index]
        if step.opcode in dis.hasjrel or step.opcode in dis.hasjabs:
            yield self._index(step.argval), True
        falls_through = step.opname not in _ENDS and step.opname not in _ALWAYS_JUMPS
        if falls_through and index + 1 < len(self._steps):
            yield index + 1, False

    def _ways_on_after_swallowing(self) -> set[int]:
        """Return the instructions that follow if torch's grad mode or autocast swallows an error.

        They never do. Otherwise logits that are assigned in such a block would count as live.
        """
        found, seen = set(), set()
        for first, (handler, depth) in sorted(self._handlers.items()):
            operations = [step.opname for step in self._steps[handler : handler + 5]]
            if handler in seen or operations[1:2] != ["WITH_EXCEPT_START"]:
                continue
            seen.add(handler)
            # The manager's expression begins where the stack held neither its `__exit__`, which
            # from Python 3.14 takes two slots, nor the two that the handler is given.
            base, start = depth - (4 if sys.version_info >= (3, 14) else 3), first - 1
            while start and self._stacks.get(start, (0, ()))[0] > base:
                start -= 1
            names = [step.argval for step in self._steps[start:first] if step.opcode in dis.hasname]
            if any(name in _NEVER_SWALLOW for name in names):
                jump = next(n for n, name in enumerate(operations) if "JUMP" in name)
                found.add(self._index(self._steps[handler + jump].argval))
        return found

    def _effect(self, step: dis.Instruction) -> tuple[set[str], set[str]]:
        """Return the variables that an instruction reads, and those that it assigns."""
        is_function = bool(self._code.co_flags & inspect.CO_OPTIMIZED)
        operation, value = step.opname, step.argval
        if isinstance(value, CodeType) and value.co_name in _COMPREHENSIONS:
            return set(value.co_freevars if is_function else _global_reads(value)), set()
        if operation in _GLOBAL_READS and value in _REFLECTION:
            return {EVERYTHING}, set()
        kinds = ("_FAST", "_DEREF") if is_function else ("_NAME", "_GLOBAL")
        if not any(kind in operation for kind in kinds):
            return set(), set()
        names = value if isinstance(value, tuple) else (value,)
        if operation == "STORE_FAST_LOAD_FAST":
            return {names[1]} - {names[0]}, {names[0]}
        # `del` counts as a read, since the variable has to exist.
        return (set(), set(names)) if operation.startswith("STORE") else (set(names), set())

    @functools.cached_property
    def _live(self) -> list[frozenset[str]]:
        """Solve the usual backward data flow problem, exception handlers included."""
        effects = list(map(self._effect, self._steps))
        unreached = self._ways_on_after_swallowing()
        following = [
            [to for to, _ in self._successors(index) if to not in unreached]
            for index in range(len(self._steps))
        ]
        live: list[frozenset[str]] = [frozenset()] * (len(self._steps))
        has_grown = True
        while has_grown:
            has_grown = False
            for index in reversed(range(len(live))):
                reads, writes = effects[index]
                first, *others = [live[to] for to in following[index]] or [frozenset()]
                names = first.union(*others) if others else first
                if reads or writes:
                    names = (names - writes) | reads
                if index in self._handlers:
                    names |= live[self._handlers[index][0]]
                has_grown |= len(names) > len(live[index])
                live[index] = names
        return live

    @functools.cached_property
    def _stacks(self) -> dict[int, tuple[int, tuple[tuple[int, int], ...]]]:
        """By instruction: the stack's depth before it, and each open loop's slot and header."""
        stacks: dict[int, tuple[int, tuple[tuple[int, int], ...]]] = {}
        waiting: list[tuple[int, int, tuple[tuple[int, int], ...]]] = [(0, 0, ())]
        while waiting:
            index, depth, loops = waiting.pop()
            if index in stacks:
                continue
            step = self._steps[index]
            loops = tuple(loop for loop in loops if loop[0] < depth)
            if step.opname == "FOR_ITER":
                loops = (*(loop for loop in loops if loop[0] < depth - 1), (depth - 1, index))
            stacks[index] = depth, loops
            if index in self._handlers:
                handler, handler_depth = self._handlers[index]
                kept = tuple(loop for loop in loops if loop[0] < handler_depth - 1)
                waiting.append((handler, handler_depth, kept))
            for to, jump in self._successors(index):
                effect = dis.stack_effect(step.opcode, step.arg, jump=jump)
                # A generator is resumed with a value, which older versions leave out of the count.
                effect = 1 if step.opname == "RETURN_GENERATOR" else effect
                waiting.append((to, depth + effect, loops))
        return stacks


@functools.lru_cache(maxsize=256)
def flow_of(code: CodeType) -> Flow:
    return Flow(code)


@functools.lru_cache(maxsize=4096)
def read_by_functions(code: CodeType) -> frozenset[str]:
    """Return the globals that this code, if it is a function's, or any function within it reads."""
    is_called_later = code.co_flags & inspect.CO_OPTIMIZED
    names = set(_global_reads(code)) if is_called_later else set()
    for inner in _nested(code):
        if is_called_later or inner.co_name not in _COMPREHENSIONS:
            names |= read_by_functions(inner)
        else:
            names.update(*map(read_by_functions, _nested(inner)))
    return frozenset(names)


@functools.lru_cache(maxsize=256)
def read_by_closures(code: CodeType) -> frozenset[str]:
    """Return the locals of this code that a function within it may read, whenever it is called."""
    names: set[str] = set()
    for inner in _nested(code):
        names |= read_by_closures(inner) & set(inner.co_freevars)
        if inner.co_name not in _COMPREHENSIONS:
            names |= flow_of(inner).live(0) & set(inner.co_freevars)
    return frozenset(names)


@functools.lru_cache(maxsize=256)
def only_appended_to(code: CodeType) -> frozenset[str]:
    """Return the variables that this code assigns once, and uses for nothing but `append`."""
    appended: set[str] = set()
    used: set[str] = set()
    stores: Counter[str] = Counter()
    codes = [code]
    for inner in codes:
        codes += _nested(inner)
        for step, following in itertools.pairwise(dis.get_instructions(inner)):
            if not any(kind in step.opname for kind in ("_FAST", "_DEREF", "_NAME", "_GLOBAL")):
                continue
            if isinstance(step.argval, tuple):
                used.update(step.argval)
            elif step.opname.startswith("STORE"):
                stores[step.argval] += 1
            elif following.opname in ("LOAD_ATTR", "LOAD_METHOD") and following.argval == "append":
                appended.add(step.argval)
            else:
                used.add(step.argval)
    if used & {*_REFLECTION, "vars"}:
        return frozenset()
    names = appended - used - flow_of(code).assigned_in_loops
    return frozenset(name for name in names if stores[name] == 1)


def _nested(code: CodeType) -> list[CodeType]:
    return [constant for constant in code.co_consts if isinstance(constant, CodeType)]


def _global_reads(code: CodeType) -> Iterator[str]:
    yield from (step.argval for step in dis.get_instructions(code) if step.opname in _GLOBAL_READS)
    for inner in _nested(code):
        yield from _global_reads(inner)
