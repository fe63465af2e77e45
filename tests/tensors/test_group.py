import contextlib
import pickle

import psutil
import pytest
import torch.distributed as dist

from onward.tensors.distributed.group import DistributedGroup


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
