"""When the command of `--notify` is called, and what is said of one that goes wrong."""

import queue

import psutil
import pytest

from onward.notify.caller import Message, Timing, call, calls
from tests.faults.harness import is_gone, wait_for


def inbox_of(*events):
    inbox = queue.Queue()
    for event in events:
        inbox.put(Message([], ".", "host", event))
    return inbox


def test_a_burst_is_one_call_and_an_end_does_not_lose_it():
    found = calls(inbox_of(None, "restart", "restart", None, "restart", "failed"), Timing())

    assert [(each.event, each.count) for each in found] == [("restart", 3), ("failed", 1)]


def test_a_burst_that_is_over_is_called_for_while_the_run_goes_on():
    inbox = inbox_of("restart", "restart")
    found = calls(inbox, Timing(quiet=0.01))
    assert next(found).count == 2

    inbox.put(Message([], ".", "host", "restart"))
    inbox.put(None)

    assert [(each.event, each.count) for each in found] == [("restart", 1), ("failed", 1)]


@pytest.mark.parametrize(
    ("first", "last", "called", "due"),
    [(1000, 1005, 0, 1015), (1000, 1299, 0, 1300), (1000, 1005, 990, 1050)],
)
def test_restarts_are_called_for_when_quiet_or_long_but_not_often(first, last, called, due):
    assert Timing().due(first, last, called) == due


@pytest.mark.parametrize(
    ("words", "trouble"),
    [
        (["true"], None),
        (["sh", "-c", "echo a; echo no route >&2; exit 7"], "exited with 7 (no route)"),
        (["sh", "-c", "kill -9 $$"], "was killed by signal 9"),
        (["sh", "-c", "head -c 9000 /dev/zero; exit 1"], "exited with 1"),
        (["yes"], "was killed for writing over 1"),
        (["./none"], "cannot be run (No such file or directory)"),
    ],
)
def test_a_command_that_goes_wrong_is_put_into_words(words, trouble, tmp_path):
    found = call(Message(words, str(tmp_path), "host"), limit=400)

    assert found == trouble or (words == ["yes"] and found.startswith(trouble))


def test_a_command_that_hangs_is_killed_with_what_it_has_started(tmp_path):
    words, pid = ["sh", "-c", "sleep 600 & echo $! > pid; wait"], tmp_path / "pid"

    def killed():
        assert "had not ended" in call(Message(words, str(tmp_path), "host"), limit=0.3)
        return pid.exists() and pid.read_text()

    child = int(wait_for(killed))

    wait_for(lambda: all(is_gone(each) for each in psutil.process_iter() if each.pid == child))
