"""What one process can check of the parts that serve several."""

import copy
import pickle

import pytest
import torch
from torch import nn

from onward.errors import UsageError
from onward.state.file import StateFile
from onward.tensors.distributed.replica import options_for


def test_each_wrapper_gets_its_own_options():
    options = {"find_unused_parameters": True, "blocks": [], "reshard_after_forward": False}
    assert list(options_for("ddp", options)) == ["find_unused_parameters"]
    assert list(options_for("fsdp", options)) == ["blocks", "reshard_after_forward"]


def test_a_misspelt_option_is_found_on_one_process(start):
    with pytest.raises(UsageError, match="Did you mean 'find_unused_parameters'"):
        start().prepare(nn.Linear(1, 1), find_unused_params=True)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_state_file_goes_to_another_rank_as_a_copy_on_the_cpu(device):
    view = torch.arange(100_000, device=device)[5:7]
    sent = pickle.dumps(StateFile({}, {"view": view}, []))
    assert len(sent) < 10_000
    assert torch.equal(pickle.loads(sent).tensors["view"], torch.tensor([5, 6]))


def test_a_sharded_layer_may_be_followed_by_one_that_works_in_place(start):
    run = start(strategy="fsdp")
    layers = [nn.Linear(4, 4), nn.ReLU(inplace=True), nn.Linear(4, 4), nn.ReLU(inplace=True)]
    plain, tokens = copy.deepcopy(nn.Sequential(*layers)), torch.randn(2, 3, 4)
    sharded = run.prepare(nn.Sequential(*layers))
    for model in (plain, sharded):
        model(tokens).sum().backward()
    assert torch.equal(sharded[0].weight.grad.full_tensor(), plain[0].weight.grad)


@pytest.mark.parametrize(("lanes", "threads"), [(1, 8), (4, 2), (16, 1)])
def test_the_threads_follow_the_lanes_on_one_process_too(start, monkeypatch, lanes, threads):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 8)
    monkeypatch.setattr(torch, "set_num_threads", (chosen := []).append)
    start(lanes=lanes)
    assert chosen == [threads]
