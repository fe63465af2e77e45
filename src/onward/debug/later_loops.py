"""Tells from a script's source whether another loop of the run may follow the one that has ended.

It goes by the names of the functions that are called, and so is a guess.
"""

import ast
import contextlib
import functools
import sys
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from types import FrameType

from onward.introspect.frames import is_own_file

# Those of `Run`, and those of the trainers that are built on them.
_LOOP_METHODS = {"epochs", "steps"}
_TRAINER_METHODS = {"train", "fit"}
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


def may_loop_again(frames: Sequence[FrameType]) -> bool:
    """Tell whether the rest of any of these frames may enter a loop. They stand at a loop's end."""
    files = {frame.f_code.co_filename for frame in frames}
    for module in list(sys.modules.values()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if isinstance(file, str) and file.endswith(".py") and is_own_file(file):
            files.add(file)
    names = _functions_with_loops([_parse(file) for file in files])
    return any(
        _may_follow(_parse(frame.f_code.co_filename), frame.f_lineno, names) for frame in frames
    )


@functools.cache
def _parse(file: str) -> ast.Module:
    with contextlib.suppress(OSError, SyntaxError, ValueError):
        return ast.parse(Path(file).read_bytes())
    return ast.Module([], [])


def _functions_with_loops(modules: Sequence[ast.Module]) -> set[str]:
    """Return the names of the functions that enter a loop, themselves or through others."""
    functions = [
        (node.name, set(_called(node)))
        for module in modules
        for node in ast.walk(module)
        if isinstance(node, _FUNCTIONS)
    ]
    names = {f".{name}" for name in _LOOP_METHODS | _TRAINER_METHODS}
    while more := {name for name, calls in functions if calls & names} - names:
        names |= more | {f".{name}" for name in more}
    return names


def _called(tree: ast.AST) -> Iterator[str]:
    """Yield the name of each function that is called. That of a method begins with a dot."""
    for node in ast.walk(tree):
        match node:
            case ast.Call(func=ast.Name(id=name)):
                yield name
            case ast.Call(func=ast.Attribute(value=owner, attr=name)):
                # Modules have a `train` too, and scikit-learn's models a `fit`.
                text = ast.unparse(owner).lower()
                if name not in _TRAINER_METHODS or text == "self" or "train" in text:
                    yield f".{name}"


def _may_follow(module: ast.Module, line: int, names: Collection[str]) -> bool:
    """Tell whether a function comes to this line again, or to a call of one of `names` after it."""
    path = _statements_around(module, line)
    for depth, (statement, later) in enumerate(reversed(path)):
        if isinstance(statement, _FUNCTIONS):
            return False
        if depth:
            is_repeated = isinstance(statement, ast.For | ast.While)
        else:
            is_repeated = not isinstance(statement, ast.For) and _repeats(statement, names)
        to_run = [each for each in later if not isinstance(each, (*_FUNCTIONS, ast.ClassDef))]
        if is_repeated or any(name in names for each in to_run for name in _called(each)):
            return True
    return False


def _repeats(statement: ast.stmt, names: Collection[str]) -> bool:
    has_comprehension = any(isinstance(node, ast.comprehension) for node in ast.walk(statement))
    return has_comprehension or sum(name in names for name in _called(statement)) > 1


def _statements_around(node: ast.AST, line: int) -> list[tuple[ast.stmt, list[ast.stmt]]]:
    """List the statements that hold a line, outermost first, each with those after it."""
    parts = [node, *getattr(node, "handlers", ()), *getattr(node, "cases", ())]
    blocks = (getattr(part, key, []) for part in parts for key in ("body", "orelse", "finalbody"))
    for block in blocks:
        for place, statement in enumerate(block):
            if statement.lineno <= line <= statement.end_lineno:
                return [(statement, block[place + 1 :]), *_statements_around(statement, line)]
    return []
