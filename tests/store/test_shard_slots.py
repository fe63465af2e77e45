"""One machine's shards of the snapshots that are spread over several."""

import pytest

from onward.runs.paths import rank_file
from onward.store.shard_slots import ShardSlots
from onward.store.slots import Snapshot
from onward.store.snapshots import Poisoned
from tests.store.test_snapshots import fill, state_file

NAME = rank_file(1)


def take(shards, step, finite=True, checksums=None, publish=True):
    content = state_file(step, finite)
    fill(claimed := shards.claim({NAME: len(content)}), {NAME: content})
    if publish:
        shards.publish(Snapshot(step, 0, 100.0 - step, checksums={NAME: checksums or {}}))
    return claimed, {name.step for name in shards.held()}


def test_the_newest_sound_snapshot_outlives_whatever_befalls_the_next():
    shards = ShardSlots()
    assert [take(shards, step)[1] for step in (1, 2, 3)] == [{1}, {1, 2}, {2, 3}]
    assert take(shards, 4, publish=False)[1] == {3}
    assert take(shards, 5, finite=False)[1] == {3}
    with pytest.raises(Poisoned, match="before step 5"):
        take(shards, 6)

    (kept,) = shards.held()
    assert shards.go_on_from(kept)[NAME].read_bytes() == state_file(3)
    assert take(shards, 4)[1] == {3, 4}
    shards.go_on_from(kept)
    assert shards.held() == {kept}, "the steps after it are done again"
    assert shards.go_on_from(None) == {} and not shards.held()


def test_a_torn_snapshot_is_dropped_and_its_tensor_is_named():
    shards = ShardSlots()
    take(shards, 1)
    assert take(shards, 2, checksums={"weight": 0})[1] == {1}
    assert take(shards, 3)[0].tears == ({"weight"},)
