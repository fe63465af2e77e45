import pytest

from onward.supervisor.failures import Failure, should_restart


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
