import pytest

from onward.config.tree import changes
from onward.runs.stages import config_at


def journal(step, old, new):
    return [
        {"event": "changed", "step": step, "key": key, "old": repr(was), "new": repr(now)}
        for key, was, now in changes(old, new)
    ]


SHAPES = [
    {},
    {"a": None},
    {"a": {}},
    {"a": "it's\n1"},
    {"a": [1, -float("inf")]},
    {"a": {"b": 1, "c": {"d": True}}},
    {"a": {"b": 1.0}, "e": 2},
    {"a": [{"size": 1}]},
    {"a": [{"size": 1}, {"size": 2}, {"size": 3, "on": False}]},
]


@pytest.mark.parametrize("new", SHAPES)
def test_any_change_is_undone_before_its_step_and_holds_from_there(new):
    for old in SHAPES:
        events = journal(5, old, new)
        assert changes(config_at(new, events, 4)[0], old) == []
        assert config_at(new, events, 5) == (new, [])


def test_only_the_settings_that_shape_a_step_wait_for_theirs():
    new = {"onward": {"precision": "bf16", "time_limit": "1h"}}
    assert config_at(new, journal(5, {}, new), 0)[0] == {"onward": {"time_limit": "1h"}}


def test_the_scripts_own_changes_are_not_the_configs():
    events = journal(5, {"start": {"keep": 1}, "optimizer/lr": 1}, {"optimizer/lr": 2})
    assert config_at({"lr": 2}, events, 0) == ({"lr": 2}, [])
