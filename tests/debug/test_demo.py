from dataclasses import replace
from pathlib import Path

from onward.debug.demo import DemoResult, Kill, problems
from onward.debug.demo_story import sparkline

CALM = DemoResult(Path("001_calm"), 1.0, [5.0, 2.0], "abc", [], 0, 0, 100, 100, 1000, 2000)
KILLED = replace(CALM, kills=[Kill(5, 1, 0.1)])


def test_equal_weights_and_every_sample_are_no_problem():
    assert problems(CALM, KILLED, replace(CALM, weights="rounded otherwise")) == []
    assert problems(CALM, KILLED, None) == []


def test_other_weights_are_a_problem():
    assert "other weights" in problems(CALM, replace(KILLED, weights="abd"), CALM)[0]


def test_a_lost_sample_is_a_problem():
    assert "1 of 100 samples" in problems(CALM, KILLED, replace(CALM, samples_trained=99))[0]


def test_a_run_that_no_kill_struck_proves_nothing():
    assert "before a kill" in problems(CALM, CALM, CALM)[0]


def test_the_cap_lies_between_what_was_measured():
    assert CALM.idle_memory < CALM.tight_cap < CALM.busiest_memory


def test_a_sparkline_spans_its_values():
    assert sparkline([3.0, 2.0, 1.0], "abc") == "cba"
    assert sparkline([1.0, 1.0], "abc") == "aa"
