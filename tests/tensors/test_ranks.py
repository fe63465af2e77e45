"""What one process can check of the parts that serve several."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy

from onward.errors import UsageError
from onward.state.file import StateFile
from onward.tensors.distributed.group import choose_backend
from onward.tensors.distributed.replica import options_for
from onward.worker.run import core_of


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


@pytest.mark.parametrize(
    ("precision", "first_format", "own_policy", "gathered"),
    [
        ("bf16", 2, False, torch.bfloat16),
        ("fp16", 2, False, torch.float16),
        ("bf16", 2, True, torch.float32),
        ("bf16", 1, False, torch.float32),
    ],
)
def test_sharded_weights_are_gathered_narrow_so_that_autocast_keeps_no_copy(
    start, precision, first_format, own_policy, gathered
):
    run = start(strategy="fsdp", precision=precision)
    core_of(run).attempt.first_format = first_format
    block = nn.Sequential(nn.LayerNorm(4), nn.Linear(4, 5), nn.BatchNorm1d(5))
    options = {"mp_policy": MixedPrecisionPolicy()} if own_policy else {}
    model = run.prepare(nn.Sequential(block, nn.Linear(5, 1)), **options)
    seen, saved = [], []
    block.register_forward_hook(lambda _, inputs, __: seen.append(inputs[0].dtype))
    block[1].register_forward_hook(lambda layer, *_: seen.append(layer.weight.dtype))
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        loss = model(torch.randn(3, 4)).sum()

    (weight,) = [tensor for tensor in saved if tensor.shape == (4, 5)]
    is_held = weight.untyped_storage().nbytes() > 0
    assert (seen, is_held) == ([gathered, torch.float32], gathered == torch.float32)
    loss.backward()
    assert {p.grad.dtype for p in model.parameters()} == {torch.float32}


def test_offloaded_shards_get_a_backend_for_the_cpu_and_other_runs_the_plain_name():
    cuda = torch.device("cuda")
    assert choose_backend("auto", cuda, is_sharded=True) == "cpu:gloo,cuda:nccl"
    assert choose_backend("auto", cuda) == "nccl"
