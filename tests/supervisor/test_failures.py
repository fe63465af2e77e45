import pytest

from onward.protocol.messages import Forking
from onward.supervisor.failures import MOST_KILLS, Failure, following, safe_forking, should_restart


def failures(signatures):
    """One letter a failure; a capital is a planned restart."""
    return [Failure("", 0, (signature,), planned=signature.isupper()) for signature in signatures]


@pytest.mark.parametrize(
    ("signatures", "max_restarts", "restart"),
    [
        ("a", 2, True),
        ("aa", 2, True),
        ("aaa", 2, False),
        ("aabbccdd", 2, True),
        ("abab", 2, False),
        ("a", 0, False),
        ("ABC", 0, True),
        ("AA", 0, False),
    ],
)
def test_only_tries_that_get_no_further_use_the_budget(signatures, max_restarts, restart):
    assert should_restart(failures(signatures), max_restarts) == restart


def test_a_failure_that_no_restart_cures_gets_none():
    assert not should_restart([Failure("", 0, (), exit_code=2)], 99)


def test_kills_from_outside_leave_the_budget_alone_but_have_an_end():
    kill, bug = Failure("", 5, (5, "kill"), from_outside=True), Failure("", 5, (5, "bug"))

    assert should_restart([kill] * (MOST_KILLS - 1), 1)
    assert not should_restart([kill] * MOST_KILLS, 2)
    assert should_restart([bug, kill, kill, kill, bug], 2)
    assert not should_restart([bug, kill, bug, kill, bug], 2)
    assert not should_restart([kill], 0)


@pytest.mark.parametrize(
    ("steps_made", "faults", "restart"),
    [
        ([1, 1, 1], "aaa", False),
        ([900, 2, 3], "aaa", False),
        ([12, 12, 12], "aaa", False),
        ([1, 1, 1], "aba", True),
        ([1, 1, 40], "aaa", True),
        ([5, 9, 7, 12], "aaaa", True),
        ([500] * 9, "a" * 9, True),
    ],
)
def test_a_fault_that_comes_back_soon_after_each_restart_is_a_bug(steps_made, faults, restart):
    last = None
    for step, (made, fault) in enumerate(zip(steps_made, faults, strict=True)):
        failure = Failure("", step, (step,), training=True, fault=(fault,), steps_made=made)
        last = following(last, failure)
    assert should_restart([last], 2) == restart


@pytest.mark.parametrize(
    ("history", "max_restarts", "forking"),
    [
        ("a", 2, Forking.WARM),
        ("aa", 5, Forking.EARLY),
        ("a", 1, Forking.EARLY),
        ("kkk", 2, Forking.WARM),
        ("s", 2, Forking.EARLY),
        ("ks", 2, Forking.EARLY),
        ("ss", 5, Forking.COLD),
        ("s", 1, Forking.COLD),
    ],
)
def test_a_template_is_given_up_once_it_may_be_at_fault(history, max_restarts, forking):
    """k is a kill from outside, s a failure in the set-up, and a one in the loop."""
    history = [Failure("", 0, (c,), training=c != "s", from_outside=c == "k") for c in history]
    assert safe_forking(history, max_restarts) == forking
