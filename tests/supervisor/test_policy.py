import pytest

from onward.protocol.status import Phase
from onward.supervisor.failures import Failure, should_restart
from onward.supervisor.watchdog import learned_limit


def failures(spots):
    """One letter a failure; a capital is a planned restart."""
    return [Failure("", 0, (signature,), planned=signature.isupper()) for signature in spots]


@pytest.mark.parametrize(
    ("spots", "max_restarts", "restart"),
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
def test_only_tries_that_get_no_further_use_the_budget(spots, max_restarts, restart):
    assert should_restart(failures(spots), max_restarts) == restart


def test_a_failure_that_no_restart_cures_gets_none():
    assert not should_restart([Failure("", 0, (), exit_code=2)], 99)


def test_the_hang_limit_is_patient_with_whatever_may_be_slow_but_alive():
    usual = learned_limit(Phase.STEP, 0.1, is_known=True, busy=False, hangs=0)
    assert usual == 30
    assert learned_limit(Phase.STEP, 50, is_known=True, busy=False, hangs=0) == 500
    for phase, is_known, busy, hangs in [
        (Phase.STEP, False, False, 0),
        (Phase.STEP, True, True, 0),
        (Phase.STEP, True, False, 1),
        (Phase.SCRIPT, True, False, 0),
        (Phase.STARTUP, True, False, 0),
    ]:
        assert learned_limit(phase, 0.1, is_known, busy, hangs) >= 4 * usual
