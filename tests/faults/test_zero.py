"""`ZeroRedundancyOptimizer`, of whose state each rank holds a share."""

import re

import pytest

import onward
from tests.faults.harness import events
from tests.faults.hosts import Loopback

SCRIPT = """
import os, sys, torch, onward
from torch.distributed.optim import ZeroRedundancyOptimizer

run = onward.start(save_every="2steps")
def build():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Linear(8, 1))
    model.register_buffer("graph", torch.eye(4).to_sparse_csr())
    return run.prepare(model)
model, twin = build(), build()
zero = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.01)
adam = torch.optim.Adam(twin.parameters(), lr=0.01)
run.track(model=model, twin=twin, zero=zero, adam=adam)
train = run.loader(torch.randn(32, 4), 4)
for epoch in run.epochs(int(sys.argv[1])):
    for batch in train:
        if run.step == 5 and run.rank == 1 and not os.path.exists("killed"):
            open("killed", "w").close()
            os.kill(os.getpid(), 9)
        run.update(zero, lambda x: model(x).square().mean(), batch)
        run.update(adam, lambda x: twin(x).square().mean(), batch)
print("same", all(map(torch.equal, model.parameters(), twin.parameters())))
"""


@pytest.mark.slow
def test_it_goes_on_as_its_plain_twin_does_also_on_another_number_of_ranks(lab):
    lab.write("zero.py", SCRIPT)
    for ranks, epochs in [("2", "1"), ("3", "2")]:
        flags = ["--dir", "run", "--nproc", ranks, "--lanes", "4"]
        output = lab.onward("run", *flags, "zero.py", epochs).finish()
        assert set(re.findall(r"same (True|False)", output)) == {"True"}
    saved = onward.load(lab.folder / "run")
    assert sorted(saved["zero"]["state"]) == [0, 1, 2, 3]
    assert saved["zero"]["state"][3]["step"] == 16


@pytest.mark.system
def test_each_machine_restarts_from_the_shares_in_its_own_memory(lab):
    hosts, words = Loopback(lab), ["--dir", "run", "--save-every", "1h", "zero.py", "1"]
    lab.write("zero.py", SCRIPT.replace("torch.randn(32, 4), 4", "torch.randn(32, 4), 2"))
    for launched in [hosts.onward(number, 2, *words) for number in (0, 1)]:
        assert "same True" in launched.finish()
    restart, checkpoint = events(lab.folder / "run", "restart", "checkpoint")
    assert 0 < restart["step"] <= 5 < checkpoint["step"]
