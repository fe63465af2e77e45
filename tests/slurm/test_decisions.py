import math
import signal
from dataclasses import replace

import pytest

from onward.slurm.commands import JobStatus, SlurmError, parse_status
from onward.slurm.requeue import RequeueDecision, StopFacts, decide_requeue
from onward.slurm.watch import StopCause, cause_to_stop, stop_time

RUNNING = JobStatus(began=1000, ends=11000)
TERM, USR1 = StopFacts(signals={signal.SIGTERM}), StopFacts(signals={signal.SIGUSR1})
TIMED = replace(TERM, cause=StopCause.TIME_LIMIT)


def ended(at, **facts):
    return replace(RUNNING, state="COMPLETING", ends=at, **facts)


def test_squeue_is_understood():
    assert parse_status("RUNNING  None  1000  11000  N/A  0  1  1 \n") == replace(
        RUNNING, reason="None"
    )
    assert parse_status("COMPLETING Job was held 1000 NONE 1005 2 0 0") == JobStatus(
        "COMPLETING", "Job was held", 1000, None, 1005, 2, is_batch=False, may_requeue=False
    )
    with pytest.raises(SlurmError, match="squeue printed ''"):
        parse_status("")


def test_the_save_begins_ahead_of_the_end_but_a_short_job_keeps_half_its_time():
    assert stop_time(RUNNING, grace=30) == 11000 - 120
    assert stop_time(RUNNING, grace=600) == 11000 - 690
    assert stop_time(replace(RUNNING, ends=1060), grace=30) == 1030
    assert stop_time(JobStatus(), grace=30) == math.inf


@pytest.mark.parametrize(
    ("status", "now", "cause"),
    [
        (RUNNING, 10879, None),
        (RUNNING, 10880, StopCause.TIME_LIMIT),
        (replace(RUNNING, preempted=2000), 2001, StopCause.PREEMPTION),
        (replace(RUNNING, preempted=900), 2001, None),  # in an earlier turn
        (replace(RUNNING, state="SUSPENDED"), 2000, None),
        (ended(2000), 2001, StopCause.JOB_ENDED),
    ],
)
def test_when_to_stop(status, now, cause):
    assert cause_to_stop(status, 30, now) == cause


@pytest.mark.parametrize(
    ("stop", "status", "now", "cause"),
    [
        (TIMED, RUNNING, 10900, StopCause.TIME_LIMIT),
        (TIMED, replace(RUNNING, ends=99000), 10900, StopCause.TIME_LIMIT),  # extended too late
        (TIMED, ended(11000, reason="TimeLimit"), 11010, StopCause.TIME_LIMIT),  # a slow save
        (TERM, RUNNING, 10400, StopCause.TIME_LIMIT),  # --signal=TERM@600
        (USR1, RUNNING, 2000, "SIGUSR1"),
        (TERM, replace(RUNNING, preempted=2000, ends=2300), 2005, StopCause.PREEMPTION),
        (TERM, ended(2000, preempted=2000), 2005, StopCause.PREEMPTION),  # PreemptMode=CANCEL
        (replace(TIMED, idle_turns=1), RUNNING, 10900, StopCause.TIME_LIMIT),
    ],
)
def test_what_requeues(stop, status, now, cause):
    assert decide_requeue(stop, status, 0, now) == RequeueDecision(True, cause)


@pytest.mark.parametrize(
    ("stop", "status", "now", "told"),
    [
        (TERM, ended(2000), 2005, ""),  # scancel
        (TIMED, ended(10890), 10900, ""),  # scancel during the save
        (TERM, ended(2030, preempted=2000), 2035, ""),  # scancel during the grace time
        (TERM, RUNNING, 2000, ""),  # kill, or scancel of the step
        (StopFacts(), RUNNING, 10800, ""),  # --time-limit
        (replace(TIMED, by_user=True), RUNNING, 10900, ""),
        (TIMED, replace(RUNNING, is_batch=False), 10900, ""),
        (TERM, ended(2000, preempted=2000, turn=1), 2005, "already"),
        (TIMED, replace(RUNNING, may_requeue=False), 10900, "--requeue"),
        (replace(TIMED, at_terminal=True), RUNNING, 10900, "terminal"),
        (replace(TIMED, idle_turns=2), RUNNING, 10900, "no step saved"),
    ],
)
def test_what_does_not(stop, status, now, told):
    decision = decide_requeue(stop, status, 0, now)
    assert not decision.requeue
    assert told in decision.why
    assert bool(told) == bool(decision.why)


def test_a_faulty_device_requeues_a_few_times_and_sigusr2_like_sigusr1():
    def decision(status=RUNNING, **facts):
        return decide_requeue(StopFacts(**facts), status, 0, 2000)

    assert decision(cause=StopCause.DEVICE, faulty_turns=2).requeue
    assert not decision(ended(1999), cause=StopCause.DEVICE).requeue
    given_up = decision(cause=StopCause.DEVICE, faulty_turns=3)
    assert not given_up.requeue and "--exclude" in given_up.why
    assert decision(signals={signal.SIGUSR2}) == RequeueDecision(True, "SIGUSR2")
