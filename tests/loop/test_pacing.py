import math

import pytest

from onward.loop.pacing import Pacing
from onward.protocol.messages import Interruptions

CALM = Interruptions()


def pauses(costs, earlier=CALM):
    pacing = Pacing()
    return [pacing.pause_after(cost, earlier) for cost in costs]


def test_snapshots_take_a_hundredth_of_a_calm_run_after_an_early_second_one():
    assert pauses([0.1] * 4) == pytest.approx([0.9, 9.9, 9.9, 9.9])


def test_one_slow_snapshot_does_not_put_off_the_next_but_two_do():
    assert pauses([2, 0.1, 3, 0.1, 3, 3])[1:] == pytest.approx([9.9, 9.9, 9.9, 9.9, 297])


@pytest.mark.parametrize(
    ("between", "pause"),
    [(10**6, 990), (10**4, math.sqrt(2 * 10 * 10**4)), (100, 90)],
    ids=["rare", "frequent", "too frequent"],
)
def test_interruptions_shorten_the_pause_until_snapshots_take_a_tenth(between, pause):
    assert pauses([10, 10], Interruptions(4, 4 * between)) == pytest.approx([pause] * 2, rel=1e-3)
