import contextlib
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import psutil
import pytest
import torch.distributed as dist

from onward.tensors.distributed.group import DistributedGroup
from onward.tensors.distributed.mesh import Mesh


@pytest.fixture
def group(monkeypatch):
    for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        monkeypatch.setenv(variable, "elsewhere")
    with contextlib.closing(DistributedGroup(0, 1, "", "gloo", False, b"key")) as group:
        yield group


def test_one_rank_listens_on_loopback_alone(group):
    sockets = psutil.Process().net_connections("tcp")
    assert {each.laddr.ip for each in sockets if not each.raddr} == {"127.0.0.1"}


def test_a_message_that_was_changed_on_its_way_is_not_unpickled(group, monkeypatch):
    for value in ("short", "long" * 500):
        assert group.exchange(value, "a test") == [value]

    def spoil(received, own, group):
        received.copy_(own)[40] ^= 1

    monkeypatch.setattr(dist, "all_to_all_single", spoil)
    monkeypatch.setattr(pickle, "loads", pytest.fail)
    with pytest.raises(dist.DistError, match="does not come from"):
        group.exchange("short", "a test")


def meshes(ranks, change=lambda rank, value: value):
    """Connect ranks that are threads. `change` alters what one of them is told."""
    barrier, values = threading.Barrier(ranks, timeout=60), [None] * ranks

    def exchange(rank, value):
        values[rank] = value
        barrier.wait()
        found = [change(rank, each) for each in values]
        barrier.wait()
        return found

    with ThreadPoolExecutor(ranks) as pool:
        return list(pool.map(lambda r: Mesh.connect(r, partial(exchange, r), 60), range(ranks)))


def test_a_mesh_gives_the_messages_in_the_order_of_the_ranks_and_notices_a_lost_one():
    connected = meshes(4)
    with ThreadPoolExecutor(4) as pool:
        received = list(pool.map(Mesh.swap, connected, [b"aa", b"bb", b"cc", b"dd"]))
    assert list(map(b"".join, received)) == [b"aabbccdd"] * 4
    for mesh in connected[1:]:
        mesh.close()
    with contextlib.closing(connected[0]), pytest.raises(dist.DistError, match="Another rank"):
        connected[0].swap(b"aa")


def test_there_is_no_mesh_if_one_rank_is_on_another_machine():
    def elsewhere(rank, value):
        return f"{value}-absent" if rank == 2 and isinstance(value, str) else value

    assert meshes(3, elsewhere) == [None] * 3
