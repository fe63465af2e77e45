"""What `--deterministic` cannot cure is named. `tests/device` has what needs a device."""

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode

from onward.errors import FAILED
from onward.loop.kernels import has_own_dropout
from onward.worker.crash import explain


def test_an_operation_with_no_repeatable_kernel_is_not_tried_again(start):
    start(deterministic=True)
    try:
        with pytest.raises(RuntimeError) as raised:
            torch.zeros(2).put_(torch.tensor([0, 0]), torch.ones(2))
    finally:
        torch.use_deterministic_algorithms(False)
    crash = explain(raised.value, training=True, resuming=False)
    assert crash.exit_code == FAILED and "warn_only=True" in crash.report


def test_only_a_stacked_recurrent_layer_on_cuda_has_dropout_of_its_own():
    def on_cuda(layer):
        with FakeTensorMode():
            layer.weight_ih_l0 = nn.Parameter(torch.empty(6, 2, device="cuda"), False)
        return layer

    assert has_own_dropout(on_cuda(nn.GRU(2, 2, num_layers=2, dropout=0.1)))
    assert not has_own_dropout(on_cuda(nn.GRU(2, 2, num_layers=2)))
    assert not has_own_dropout(nn.GRU(2, 2, num_layers=2, dropout=0.1))
