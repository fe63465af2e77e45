"""This depends on CPython's internals. It needs only pytest, so try it on each new Python:

PYTHONPATH=src python -m pytest --noconftest tests/introspect
"""

import itertools
import sys
import textwrap
import weakref

import pytest

from onward.introspect import stack, variables
from onward.introspect.bytecode import flow_of
from onward.introspect.iterators import Chain, is_supported
from onward.introspect.variables import Variables


def run(source, /, **names):
    """Run a script in globals of its own, and return them."""
    space = {"__name__": "__main__", "itertools": itertools, **names}
    exec(compile(textwrap.dedent(source), "script.py", "exec"), space)
    return space


def as_ours(function):
    """Make a function pass for Onward's, whose frames are not the script's."""
    function.__code__ = function.__code__.replace(co_filename=variables.OUR_FOLDER + "loader.py")
    return function


def test_this_python_is_supported():
    assert is_supported()


def test_an_unknown_python_is_not_touched(monkeypatch):
    monkeypatch.setattr(sys, "version_info", (3, 99, 0))
    assert not stack.can_read_stacks.__wrapped__()


LIVENESS = """
    def use():
        return by_function
    def body():
        by_closure = by_handler = after = dead = total = in_comprehension = 1
        def inner():
            return by_closure
        for item in look():
            dead = item
            try:
                total += dead + sum([in_comprehension for _ in "a"])
            except ValueError:
                print(by_handler)
        return after, inner
    by_function = dead_global = later = only_in_comprehension = 1
    [only_in_comprehension for _ in "a"]
    body()
    dead_global = later
"""


def test_only_variables_that_can_be_read_again_count():
    seen = []

    @as_ours
    def look():
        for item in range(2):
            seen.append(set(Variables().read()))
            yield item

    run(LIVENESS, look=look)
    live = {"by_closure", "by_handler", "after", "total", "in_comprehension", "inner"}
    for names in seen:
        assert {name[5:] for name in names if name.startswith("body.")} == live
        assert {"by_function", "later"} <= names
        assert not {"dead_global", "only_in_comprehension"} & names


def test_locals_closures_and_globals_are_written():
    @as_ours
    def look():
        Variables().write({"body.plain": 2, "body.shared": 3, "body.unbound": 4, "outer": 5})
        yield

    space = run(
        """
        def body():
            plain = shared = 0
            for _ in look():
                if plain > 9:
                    unbound = 0
            return plain, (lambda: shared)(), unbound, outer
        outer = 0
        result = body()
        """,
        look=look,
    )
    assert space["result"] == (2, 3, 4, 5)


def test_reading_keeps_no_dead_value_alive():
    class Large:
        pass

    @as_ours
    def look():
        Variables().read()

    space = run(
        """
        def body():
            large = Large()
            reference = weakref.ref(large)
            look()
            large = None
            return reference()
        def with_locals(given=1):
            arguments = locals()
            look()
            return arguments["given"]
        result = body(), with_locals()
        """,
        look=look,
        Large=Large,
        weakref=weakref,
    )
    assert space["result"] == (None, 1)


LOOPS = [
    "for index, item in enumerate(source, 7): seen.append((index, item))",
    "for item in itertools.islice(source, 8): seen.append(item)",
    "for item, number in zip(source, itertools.count(3, 2)): seen.append((item, number))",
    "for index, item in wrapped(enumerate(source)): seen.append((index, item))",
    "for index, item in delegated(enumerate(source)): seen.append((index, item))",
    "for index in range(2, 12): seen.append((index, next(source)))",
    "for word in list('abcdefghij'):\n with open(os.devnull): seen.append(word * next(source))",
]


@pytest.mark.parametrize("in_function", [False, True])
@pytest.mark.parametrize("loop", LOOPS)
def test_a_for_statement_goes_on_from_its_saved_count(loop, in_function):
    saved = {}

    @as_ours
    def source(found, first):
        for item in range(first, 10):
            chains = [Chain(each, is_replayed=True) for _, each in found.iterators()]
            assert not any(chain.obstacle for chain in chains)
            if item == 6 and not first:
                saved.update(counts=[chain.counts() for chain in chains], values=found.read())
                saved.update(operands=found.read_operands(), site=found.site())
            elif item == 6:
                assert not variables.is_elsewhere(found.site(), saved["site"])
                for chain, counts in zip(chains, saved["counts"], strict=True):
                    chain.set_counts(counts)
                plain = [
                    {n: v for n, v in o.items() if type(v) in (int, str)} for o in saved["operands"]
                ]
                found.write_operands(plain, saved["site"])
            del chains
            yield item

    body = f"source = make(Variables(), first)\n{loop}"
    if in_function:
        body = f"def body():\n{textwrap.indent(body, ' ')}\nbody()"
    helpers = "import os\ndef wrapped(items):\n for item in items: yield item\n"
    helpers += "def delegated(items):\n yield from items\n"

    def launch(first):
        names = {"make": source, "Variables": Variables, "first": first, "seen": []}
        return run(helpers + body, **names)["seen"]

    whole, rest = [launch(first) for first in (0, 6)]
    assert rest == whole[6:] != []


@pytest.mark.parametrize(
    ("request_", "is_gathering"),
    [
        ("for item in source: pass", False),
        ("while next(source, None): pass", False),
        ("for item in (each for each in source): pass", False),
        ("items = list(itertools.islice(source, 90))", True),
        ("items = [next(source) for _ in range(90)]", True),
        ("items = tuple(each for each in source)", True),
    ],
)
def test_a_request_that_gathers_items_is_told_from_a_plain_one(request_, is_gathering):
    answers, sites, found = set(), set(), Variables()

    @as_ours
    def source():
        for item in range(1, 99):  # so often that Python optimises the call
            answers.add(variables.is_gathering())
            sites.add(repr(found.site()))
            yield item

    run(request_, source=source())
    assert answers == {is_gathering} and len(sites) == 1


def test_a_suspended_generator_is_an_obstacle_only_if_it_remembers_something():
    @as_ours
    def loader():
        yield from range(3)

    def forever(make):
        while True:
            yield from make()

    def counting(make):
        for epoch in itertools.count():
            for item in make():
                yield epoch, item

    obstacles = []
    for iterator in (forever(loader), counting(loader), itertools.cycle(loader())):
        next(iterator)
        obstacles.append(Chain(iterator, is_replayed=False).obstacle)
    assert obstacles == [None, "the generator counting", "itertools.cycle"]


def test_only_a_manager_that_may_swallow_an_error_keeps_a_variable_live():
    def body(torch, quietly):
        with torch.no_grad(), torch.autocast("cpu", dtype=torch.half):
            logits = 1
        with quietly(), torch.no_grad():
            before = 1
        with torch.no_grad(), quietly():
            after = 1
        return logits, before, after

    assert flow_of(body.__code__).live(0) == {"torch", "quietly", "before", "after"}


def test_code_that_was_analysed_ahead_is_not_analysed_again():
    source = """
        def main():
            total = 0
            ahead()
            for batch in range(1):
                total += look()
            return total
        misses = main()
    """

    @as_ours
    def look():
        before = flow_of.cache_info().misses
        Variables().read()
        return flow_of.cache_info().misses - before

    flow_of.cache_clear()
    assert run(source, ahead=lambda: None, look=look)["misses"] > 0
    flow_of.cache_clear()
    assert run(source, ahead=variables.analyse_ahead, look=look)["misses"] == 0
