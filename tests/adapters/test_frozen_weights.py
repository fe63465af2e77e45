"""Frozen weights are copied into a snapshot's memory once, and again only if they change."""

import torch
from torch import nn

from onward.state.file import Buffer, StoredStateFile
from onward.worker.run import core_of


def test_a_frozen_weight_is_copied_only_when_it_has_changed(start, tmp_path):
    run = start()
    model = nn.Linear(1024, 512)
    model.weight.requires_grad_(False)
    run.track(model=model)
    state, slot = core_of(run).state, tmp_path / "slot"
    state.tracked.freeze(is_new=True)
    state.trusts_frozen = True
    (file,) = state.files().values()
    slot.write_bytes(bytes(file.layout.size))
    buffer = Buffer(slot)
    buffer.fill(file)

    def refill():
        buffer.fill(*state.files().values())
        stored = StoredStateFile(slot)
        return stored.tensor("model/weight").clone(), stored.tensor("model/bias").clone()

    with slot.open("r+b") as raw:  # A mark that a copy would wipe out.
        raw.seek(file.layout.offsets["model/weight"])
        raw.write(bytes(4))
    model.bias.data += 1
    weight, bias = refill()
    assert weight[0, 0] == 0 != model.weight[0, 0]
    assert torch.equal(bias, model.bias)

    model.weight.data *= 0.99  # as a moving average does, unseen by the tensor's version
    assert torch.equal(refill()[0], model.weight)
