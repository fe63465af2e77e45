"""Noticing the first use of CUDA and of the process group, with torch's own functions."""

import contextlib

import pytest
import torch
import torch.distributed as dist

from onward.tensors.first_use import FirstUse


class Used(Exception):
    pass


@pytest.fixture
def watch():
    def use():
        first_use.close()
        raise Used

    first_use = FirstUse(use)
    with contextlib.closing(first_use):
        yield first_use


@pytest.mark.skipif(torch.cuda.is_available(), reason="another test may have started CUDA")
@pytest.mark.parametrize(
    "use",
    [
        lambda: torch.ones(1, device="cuda"),
        lambda: torch.nn.Linear(1, 1).cuda(),
        lambda: torch.ones(1).pin_memory(),
        lambda: torch.cuda.current_device(),
        lambda: torch.cuda.get_rng_state(),
        lambda: torch.cuda.mem_get_info(0),
        lambda: torch.cuda.memory_summary(0),
        lambda: torch.cuda.reset_peak_memory_stats(0),
    ],
)
def test_any_use_of_cuda_is_noticed_but_no_question(watch, use):
    watch.watch_device(torch.cuda)
    torch.cuda.is_available(), torch.cuda.device_count(), torch.device("cuda")

    with pytest.raises(Used):
        use()
    assert not torch.cuda.memory_stats(0)  # The watch has ended.
    assert "pin_memory" not in vars(torch.Tensor)


@pytest.mark.parametrize(
    "use", [dist.barrier, dist.new_group, dist.get_backend, lambda: dist.group.WORLD]
)
def test_any_use_of_the_group_is_noticed_but_no_question(watch, use):
    watch.watch_group((2, 3))
    assert dist.is_initialized() and (dist.get_rank(), dist.get_world_size()) == (2, 3)
    assert list(torch.utils.data.DistributedSampler(range(3), shuffle=False)) == [2]

    with pytest.raises(Used):
        use()
    assert not dist.is_initialized()


def test_a_library_that_makes_the_group_is_noticed(watch):
    watch.watch_group()
    assert not dist.is_initialized()

    with pytest.raises(Used):
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
