"""The short soak. `python -m benchmarks.soak` is the long one."""

import random
import sys
from pathlib import Path

import pytest

from benchmarks.gauntlet.trial import surviving
from benchmarks.soak.faults import FAULTS, Effect, deal

ROOT = Path(__file__).parents[2]


@pytest.mark.system
@pytest.mark.timeout(900)
@pytest.mark.skipif(sys.platform != "linux", reason="the soak adopts orphans as only Linux can")
def test_random_faults_of_every_kind_leave_no_trace(lab):
    soak = [sys.executable, "-m", "benchmarks.soak", "--faults=25", "--runs=2", "--hang-timeout=5"]
    launched = lab.launch("env", "--chdir", ROOT, *soak)
    launched.process.wait()  # It launches many runs, and so takes longer than `finish` waits.
    output = launched.finish()

    assert output.count("same weights, nothing left over") == 2
    assert "25 faults" in output
    assert "| 0 |" not in output


@pytest.mark.parametrize(("count", "runs"), [(25, 4), (30, 2), (1000, 4)])
def test_a_seed_decides_the_faults_and_deals_every_kind(count, runs):
    hands = deal(count, runs, random.Random(1))

    assert hands == deal(count, runs, random.Random(1)) != deal(count, runs, random.Random(2))
    assert sum(map(len, hands)) == count
    assert {fault for hand in hands for fault in hand} == set(FAULTS)
    assert all(hand[-1].effect is Effect.EXIT for hand in hands)


def test_the_gauntlet_counts_only_updates_that_are_in_the_last_weights():
    made = [(0, 1), (1, 1), (0, 2), (1, 2), (0, 3), (0, 2)]
    updates = [{"rank": rank, "number": n, "at": at} for at, (rank, n) in enumerate(made)]

    assert [update["at"] for update in surviving(updates)] == [0, 1, 3, 5]
