from onward.jobs.lifetimes import Lifetimes
from onward.supervisor.failures import Failure, should_restart


def tries(seconds):
    """How many tries a program gets that dies after these times, one after the other."""
    lifetimes, history = Lifetimes(), []
    for lifetime in seconds:
        history.append(Failure("killed by SIGKILL", 0, (lifetimes.like(lifetime),)))
        if not should_restart(history, 2):
            break
    return len(history)


def test_only_failures_after_much_the_same_time_are_repeats():
    assert tries([2, 20, 50, 4]) == 3
    assert tries([3600, 3500, 3800, 3600]) == 3
    assert tries([3600, 900, 20_000, 3500, 7000, 100]) == 6


def test_the_restarts_have_an_end_whatever_the_times():
    assert tries([600 + number * 1237 % 3000 for number in range(1000)]) < 30
