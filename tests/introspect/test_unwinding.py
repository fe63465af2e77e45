"""This depends on bytecode. It needs only pytest, so try it on each new Python:

PYTHONPATH=src python -m pytest --noconftest tests/introspect
"""

import contextlib
import gc
import itertools
import signal
import textwrap

import pytest

from onward.introspect.unwinding import Caller


class Loop:
    """Stands in for `run.epochs(3)`, and notes how each turn through it has ended."""

    def __init__(self):
        self.endings = []

    def __iter__(self):
        caller = Caller()
        try:
            yield from range(3)
        except GeneratorExit:
            self.endings.append(caller.cause_of_closing().name.lower())
            raise
        self.endings.append("finished")


class Bar:
    """Wraps as tqdm does: a generator with a `finally`, in an object that outlives the loop."""

    def __init__(self, items):
        self.items, self.closed = items, False

    def __iter__(self):
        try:
            for item in self.items:  # noqa: UP028
                yield item
        finally:
            self.closed = True


def failing_bar(items):
    for item in items:
        yield item
        raise BrokenPipeError


def delegate(items):
    yield from items


def fail(kind=ValueError):
    raise kind


def failing_items():
    yield 0
    raise OSError


NAMES = {
    "Bar": Bar,
    "contextlib": contextlib,
    "delegate": delegate,
    "fail": fail,
    "failing_bar": failing_bar,
    "failing_items": failing_items,
    "itertools": itertools,
    "signal": signal,
}

WRAPPERS = [
    "loop",
    "enumerate(loop)",
    "zip(loop, range(9))",
    "itertools.islice(loop, 9)",
    "Bar(loop)",
    "enumerate(Bar(loop))",
    "delegate(loop)",
    "(turn for turn in loop)",
]

BREAKS = [
    "break",
    "if turn: break",
    "with contextlib.nullcontext(): break",
    "try: break\nfinally: done = True",
    "try: fail()\nexcept ValueError: break",
    "for inner in range(2): pass\nelse: break",
    "while True: break\nbreak",
]

RETURNS = [
    "return",
    "return 1",
    "return turn",
    "return str(turn), [turn]",
    "for inner in range(2): return inner",
    "with contextlib.nullcontext(): return turn",
    "try: return turn\nfinally: done = True",
    "try: fail()\nexcept ValueError as error: return str(error)",
]

FAILURES = [
    "raise ValueError",
    "raise KeyboardInterrupt",
    "raise SystemExit(0)",
    "raise GeneratorExit",
    "fail()",
    "fail(kind=MemoryError)",
    "fail(*[StopIteration])",
    "signal.default_int_handler(2, None)",
    "1 / len([])",
    "{}[turn]",
    "[][0] = 1",
    "turn.missing",
    "turn.missing = 1",
    "missing",
    "early = late\nlate = 1",
    "a, b, c = [turn]",
    "None < 1",
    "-None",
    "f'{turn:wrong}'",
    "assert turn is None",
    "from signal import missing",
    "del never_set",
    "for inner in None: pass",
    "for inner in failing_items(): pass",
    "for inner in range(2): fail()",
    "[fail() for inner in range(2)]",
    "with None: pass",
    "with contextlib.nullcontext(): fail()",
    "try: fail()\nfinally: done = True",
    "try: fail()\nexcept KeyError: break",
    "try: fail()\nexcept ValueError: raise",
    "try: fail()\nexcept ValueError as error: raise KeyError from error",
    "try: break\nfinally: fail()",
]

# Each place compiles a loop, and unwinds it, in its own way.
PLACES = {
    "module": "{0}",
    "function": "def main():\n{1}\nmain()",
    "closure": "def main():\n{1}\n    lambda: turn\nmain()",
    "try": "try:\n{1}\nexcept BaseException:\n    raise",
    "with": "def main():\n  with contextlib.nullcontext():\n{1}\nmain()",
}
IN_FUNCTIONS = ["function", "closure", "with"]
# Python specialises bytecode that has run a few times.
REPEATS = 10


@pytest.fixture(autouse=True)
def small_heap():
    """Each verdict searches the heap, and there are thousands of them here."""
    gc.freeze()
    yield
    gc.unfreeze()


def endings(source, place):
    """How the loop in `source` ended, and whether an exception came out."""
    source = PLACES[place].format(source, textwrap.indent(source, "    "))
    code, found = compile(source, "script", "exec"), set()
    for _ in range(REPEATS):
        loop, raised = Loop(), False
        names = {**NAMES, "loop": loop}
        try:
            exec(code, names)
        except BaseException:
            raised = True
        found.add((*loop.endings, raised))
    return found


def misjudged(bodies, place, expected):
    loops = [
        f"for turn in {wrapper}:\n{textwrap.indent(body, '    ')}"
        for wrapper, body in itertools.product(WRAPPERS, bodies)
    ]
    return {loop: found for loop in loops if (found := endings(loop, place)) != {expected}}


@pytest.mark.parametrize("place", PLACES)
def test_break_leaves_a_loop_on_purpose(place):
    assert not misjudged(BREAKS, place, ("break", False))


@pytest.mark.parametrize("place", IN_FUNCTIONS)
def test_return_leaves_a_loop_on_purpose(place):
    assert not misjudged(RETURNS, place, ("break", False))


@pytest.mark.parametrize("place", PLACES)
def test_any_exception_tears_a_loop_down(place):
    assert not misjudged(FAILURES, place, ("exception", True))


@pytest.mark.parametrize("place", PLACES)
def test_a_handled_exception_does_not_end_a_loop(place):
    assert not misjudged(["try: fail()\nexcept ValueError: continue"], place, ("finished", False))


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize(
    "wrapper",
    [
        "itertools.islice(loop, 2)",
        "zip(range(2), loop)",
        "zip(loop, range(2))",
        "itertools.takewhile(lambda turn: turn < 1, loop)",
        "Bar(itertools.islice(loop, 2))",
    ],
)
def test_a_wrapper_that_ends_early_is_not_taken_for_an_exception(wrapper, place):
    assert endings(f"for turn in {wrapper}: pass", place) == {("unknown", False)}


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize(
    "drop",
    [
        "del held",
        "held = None",
        "held, other = None, turn",
        "held = None; other = turn",
        "held.close()",
        "cell = lambda: held\nheld = None",
        "box = [held]\ndel held\nbox.clear()",
    ],
)
def test_a_held_iterator_that_is_dropped_is_not_taken_for_an_exception(drop, place):
    source = f"held = iter(loop)\nfor turn in held: break\n{drop}"
    assert endings(source, place) == {("unknown", False)}


@pytest.mark.parametrize(("body", "raised"), [("break", False), ("fail()", True)])
def test_an_iterator_that_is_held_beyond_its_function_is_never_a_certain_break(body, raised):
    source = f"held = enumerate(loop)\nfor turn in held: {body}"
    assert endings(source, "function") == {("unknown", raised)}


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("wrapper", ["failing_bar(loop)", "zip(loop, failing_items())"])
def test_an_exception_in_a_wrapper_tears_the_loop_down(wrapper, place):
    assert endings(f"for turn in {wrapper}: pass", place) == {("exception", True)}


def test_an_exception_that_the_script_has_kept_does_not_turn_a_break_into_a_failure():
    body = "try: fail()\nexcept ValueError as error: kept = error\nbreak"
    assert not misjudged([body], "function", ("break", False))


def test_the_site_is_the_for_statement_outside_any_wrapper():
    def turns():
        yield Caller()

    code = compile("\n\nfor caller in Bar(delegate(turns())): pass", "train.py", "exec")
    exec(code, names := {**NAMES, "turns": turns})

    assert names["caller"].site == ("train.py", 3)
