"""Pins what run folders and random draws depend on. The expectations here only ever grow.

`release/stored_names.txt` has a line for each string in `onward.format`. After a rename in Python
its left column follows; its right column is released, and never changes.
"""

import ast
import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path

import pytest

import onward.format
from onward.format import COMMAND, MANIFEST_FIELDS, RECORD, Event, Fields, Seed
from onward.runs.record import Command, Record
from onward.store.checkpoints import Manifest
from onward.tensors.seeds import stream

TESTS = Path(__file__).parent
PINNED = set((TESTS / "release/stored_names.txt").read_text().splitlines())

# The first seed of each stream, in a run with the seed 7.
FIRST_SEEDS = {
    "start": 1859682877165720354,
    "epoch": 1163051256251125541,
    "step": 7514891495846366382,
    "update": 7155822864111873556,
    "after update": 1352090219851058647,
    "after": 7662806573394570332,
    "after loop": 4958173529076868381,
    "forward": 1953356870253183342,
    "forward between steps": 2764576367646194172,
    "order": 3446258359418265237,
    "samples": 8220565124335974298,
    "shard": 2695952287981483588,
    "held generator": 6490560520084002207,
    "split test": 4958809897048526945,
    "own": 5998990831040617133,
    "tensorflow": 522928449687345475,
}

# The calls that write to the journal, and which of their arguments is the event.
JOURNAL_CALLS = {"journal.write": 0, "log_event": 0, "record_decision": 0, "append_event": 1}


def constants(holder):
    return {name: value for name, value in vars(holder).items() if name.isupper()}


def stored_names():
    """A line for each string in the module: its Python name, and then the string."""

    def lines(where, value):
        if isinstance(value, str):
            yield f"{where} {json.dumps(value)}"
        elif isinstance(value, Fields):
            for attribute, key in value._keys.items():
                yield from lines(f"{where}.{attribute}", key)
        elif isinstance(value, Mapping):
            for key, inner in value.items():
                yield from lines(where, key)
                yield from lines(f"{where}.{key}", inner)
        elif isinstance(value, tuple):
            for number, item in enumerate(value):
                yield from lines(f"{where}.{number}", item)
        elif isinstance(value, type):
            for name, item in constants(value).items():
                yield from lines(f"{where}.{name}", item)

    public = {name: value for name, value in vars(onward.format).items() if name[0] != "_"}
    return [line for name, value in public.items() for line in lines(name, value)]


def test_no_released_string_has_changed():
    assert sorted(PINNED - set(stored_names())) == []


def test_every_string_is_pinned():
    new = [line for line in stored_names() if line not in PINNED]
    assert not new, "Add to tests/release/stored_names.txt:\n" + "\n".join(new)


def test_each_seed_stream_begins_as_released():
    assert {name: stream(7, name) for name in constants(Seed).values()} == FIRST_SEEDS


@pytest.mark.parametrize(
    ("kind", "fields"), [(Record, RECORD), (Command, COMMAND), (Manifest, MANIFEST_FIELDS)]
)
def test_every_attribute_has_a_stored_key(kind, fields):
    assert list(fields._keys) == [field.name for field in dataclasses.fields(kind)]


def events_written(tree):
    """The text of each event that a module passes to the journal, where its source tells."""
    texts = {
        ast.unparse(node.targets[0]): node.value.value
        for node in tree.body
        if isinstance(node, ast.Assign) and isinstance(node.value, ast.Constant)
    }
    texts |= {f"Event.{name}": event for name, event in constants(Event).items()}
    for call in (node for node in ast.walk(tree) if isinstance(node, ast.Call)):
        for ending, index in JOURNAL_CALLS.items():
            if ast.unparse(call.func).endswith(ending) and len(call.args) > index:
                event = call.args[index]
                if isinstance(event, ast.Constant):
                    yield event.value
                elif ast.unparse(event) in texts:
                    yield texts[ast.unparse(event)]


def test_the_source_journals_only_events_that_are_named():
    sources = Path(onward.format.__file__).parent.rglob("*.py")
    written = {event for path in sources for event in events_written(ast.parse(path.read_text()))}

    assert {Event.LAUNCH, Event.CHECKPOINT, Event.FAILURE, Event.REQUEUE} <= written
    assert written <= set(constants(Event).values())


def test_the_docs_list_every_event():
    text = (TESTS.parent / "docs/formats.md").read_text().partition("## Journal events")[2]
    assert [event for event in constants(Event).values() if f"`{event}`" not in text] == []
