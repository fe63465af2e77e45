"""The watchdog's limits, on a real status page and a clock that the test moves."""

import math
from types import SimpleNamespace

import pytest

from onward.protocol.status import Phase, WorkerStatus
from onward.supervisor import watchdog as module
from onward.supervisor.watchdog import Watchdog, learned_limit
from onward.tensors import readout
from onward.tensors.distributed import mesh


class Bench:
    """A watchdog over ranks that have joined, are past their warm-up, and use no CPU."""

    def __init__(self, clock, ranks):
        self.clock, self.watchdog = clock, Watchdog()
        self.workers = [
            SimpleNamespace(
                status=WorkerStatus(phase=Phase.STEP, steps_here=10),
                pid=1,
                will_join=True,
                may_fit=False,
                relay=SimpleNamespace(heard_at=0.0),
                processes=list,
            )
            for _ in range(ranks)
        ]
        self.status = self.workers[0].status

    def seconds_until_overdue(self, timeout=None, saving=False, most=4000):
        """Give one sign of life and then none. None if that is still fine after `most` seconds."""
        self.status.heartbeat += 1
        self.watchdog.tick(self.workers, timeout, saving)
        for seconds in range(1, most + 1):
            if self.tick(1, timeout, saving):
                return seconds
        return None

    def tick(self, seconds, timeout=None, saving=False):
        self.clock.now += seconds
        self.watchdog.tick(self.workers, timeout, saving)
        return self.watchdog.is_overdue


@pytest.fixture
def bench(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return lambda ranks=1: Bench(clock, ranks)


@pytest.mark.parametrize(
    ("phase", "steps_here", "timeout", "limit"),
    [
        (Phase.STEP, 10, None, 30),
        (Phase.STEP, 0, None, 300),  # The first steps may compile.
        (Phase.VALIDATION, 10, None, 300),  # So may the first batches of validation.
        (Phase.SCRIPT, 10, None, 1800),
        (Phase.STEP, 10, 5, 5),
        (Phase.STARTUP, 0, 5, 1800),  # Imports are not held to a step's timeout.
        (Phase.DONE, 10, 5, 30),  # Nor is Python's shutdown.
    ],
)
def test_each_phase_has_its_limit(bench, phase, steps_here, timeout, limit):
    watched = bench()
    watched.status.phase, watched.status.steps_here = phase, steps_here
    assert watched.seconds_until_overdue(timeout) == limit + 1


def test_an_infinite_timeout_turns_it_off(bench):
    assert bench().seconds_until_overdue(math.inf) is None


def test_a_slow_step_that_ended_well_raises_the_limit_for_later_attempts_too(bench):
    watched = bench()
    assert watched.seconds_until_overdue(most=20) is None
    assert watched.seconds_until_overdue() == 201
    watched.watchdog.reset()
    assert watched.seconds_until_overdue() == 201


def test_a_sign_of_life_from_one_rank_counts_for_all(bench):
    watched = bench(ranks=2)
    for _ in range(20):
        watched.workers[1].status.heartbeat += 1
        assert not watched.tick(1, timeout=5)
    assert watched.seconds_until_overdue(timeout=5) == 6


def test_waiting_for_a_busy_disk_is_no_hang_but_only_in_a_save(bench):
    watched = bench()
    assert watched.seconds_until_overdue(timeout=5, saving=True) == 6
    watched.status.phase = Phase.SAVE
    assert watched.seconds_until_overdue(timeout=5, saving=True) is None
    assert watched.seconds_until_overdue(timeout=5, saving=False) == 6


def test_time_in_which_the_supervisor_was_suspended_does_not_count(bench):
    watched = bench()
    assert watched.seconds_until_overdue(timeout=5, most=1) is None
    assert not watched.tick(3600, timeout=5)


def test_a_plain_program_is_timed_only_on_request_and_by_its_output(bench):
    watched = bench()
    (program,) = watched.workers
    program.pid, program.will_join, program.status.phase = None, False, Phase.STARTUP
    assert watched.seconds_until_overdue() is None
    program.relay.heard_at += 1
    assert watched.seconds_until_overdue(timeout=5) == 6


def test_a_script_has_time_to_come_to_its_trainer(bench):
    watched = bench()
    (script,) = watched.workers
    script.pid, script.will_join, script.may_fit = None, False, True
    script.status.phase = Phase.STARTUP
    assert watched.seconds_until_overdue(timeout=5) > 1000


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


def test_a_spinning_wait_for_the_gpu_does_not_count_as_computing(bench):
    for awaits_device, limit in [(False, 150), (True, 30)]:
        watched = bench()
        spinning = SimpleNamespace(cpu_times=lambda clock=watched.clock: [clock.now])
        watched.workers[0].processes = lambda process=spinning: [process]
        watched.status.awaits_device = awaits_device
        assert limit < watched.seconds_until_overdue() <= limit + 1


@pytest.mark.parametrize(
    ("places", "culprit", "only_waits"),
    [(["device", "script", "ranks"], 1, False), (["ranks", "device", "device"], 1, True)],
)
def test_a_rank_that_waits_for_its_gpu_is_blamed_only_if_none_is_stuck_in_its_own_code(
    bench, monkeypatch, places, culprit, only_waits
):
    files = {"device": readout.__file__, "script": __file__, "ranks": mesh.__file__}
    watched = bench(len(places))
    for rank, (worker, place) in enumerate(zip(watched.workers, places, strict=True)):
        worker.status.awaits_device = place == "device"
        watched.workers[rank] = type("Worker", (), vars(worker) | {"file": files[place]})
    monkeypatch.setattr(module, "_status", lambda worker: "running")
    monkeypatch.setattr(module, "_main_stacks", lambda w, _: f'Current thread\n  File "{w.file}"')
    assert watched.seconds_until_overdue()

    hang = watched.watchdog.examine(watched.workers)
    assert (hang.worker, hang.only_waits) == (watched.workers[culprit], only_waits)
    assert ("GPU" in hang.cause) == only_waits
