"""Several processes on one machine."""

import contextlib
import json
import re
import socket

import pytest
import torch

import onward
from tests.faults.conftest import VICTIM, Victim
from tests.faults.harness import Lab, events

# 26 samples in batches of 8 end with a batch of 2, which leaves lanes and ranks empty.
FOUR_LANES = ["--lanes", "4", "--set", "+samples=26"]


def shared(victim):
    """The outcome without `run.state`, which is each rank's own."""
    return victim.outcome() | {"run.state": None}


@pytest.fixture(scope="module")
def on_one_process(tmp_path_factory):
    with contextlib.closing(Lab(tmp_path_factory.mktemp("one"))) as lab:
        (calm := Victim(lab)).run(*FOUR_LANES).finish()
        return shared(calm)


@pytest.mark.system
def test_four_ranks_with_kills_and_a_hang_end_as_one_process_does(victim, on_one_process):
    faults = {
        "forward 1 @3": "kill()",
        "backward 2 @1": "raise KeyError('first')",
        "validation 0 2 @2": "kill()",
        "forward 6 @2": "time.sleep(999)",
        "bottom 1 @0": "kill()",
        "before @0": "print('listening', [c.laddr.ip for c in __import__('psutil').Process()"
        ".net_connections() if c.status == 'LISTEN'])",
    }
    output = victim.run(*FOUR_LANES, "--nproc", "4", "--hang-timeout", "8s", faults=faults).finish()

    assert shared(victim) == on_one_process
    failures = events(victim.folder, "failure")
    assert [failure["rank"] for failure in failures] == [3, 1, 2, 2, 0]
    assert "rank 1: KeyError: 'first'" in output
    assert "rank 2: hang in a step" in output
    assert failures[3]["report"].count("Process ") == 4
    assert [attempt["warm"] for attempt in events(victim.folder, "attempt")] == [False] + [True] * 5
    assert set(eval(re.search(r"listening (.*)", output)[1])) == {"127.0.0.1"}
    sizes = [path.stat().st_size for path in sorted(victim.folder.glob("checkpoints/*12/*.safet*"))]
    assert len(sizes) == 4
    assert max(sizes[:3]) < sizes[3] / 2, "only rank 0's file holds the replicated state"


@pytest.mark.slow
def test_a_run_changes_its_process_count_and_ends_under_torchrun(victim, on_one_process):
    stop = "kill(signal.SIGTERM)"
    in_validation = {"validation 0 2 @2": f"{stop}; time.sleep(1.1)", "validation 0 4": "kill()"}
    victim.run(*FOUR_LANES, "--nproc", "3", faults=in_validation).finish(75)
    assert onward.load(victim.folder).step == 4
    assert events(victim.folder, "stopped")[0]["cause"] == "a signal"
    assert not (victim.lab.folder / "run-marks" / "validation 0 4").exists(), "it did not wait"
    output = victim.run(*FOUR_LANES, faults={"forward 6": stop}).finish(75)
    assert "the number of processes has changed from 3 to 1" in output

    victim.lab.write("config.yml", f"{{samples: 26, onward: {{dir: '{victim.folder}'}}}}")
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"port {port}" in victim.run("--nproc", "2", "--port", port).finish(2)
    victim.lab.python(*torchrun, f"--master-port={port}", VICTIM).finish()
    assert shared(victim) == on_one_process


@pytest.mark.system
def test_fifty_kills_of_either_rank_in_two_jobs_at_once(lab):
    calm, killed = Victim(lab, "calm"), Victim(lab)
    faults = {
        f"{['forward', 'backward', 'updated'][n % 3]} {n} @{n % 2}": "kill()" for n in range(50)
    }
    launches = [
        v.run("--nproc", "2", faults=f, epochs=13) for v, f in [(calm, {}), (killed, faults)]
    ]
    for launched in launches:
        launched.finish()

    assert [failure["rank"] for failure in events(killed.folder, "failure")] == [0, 1] * 25
    assert killed.outcome() == calm.outcome()


def test_all_ranks_act_together_on_one_ranks_bad_steps(victim):
    faults = {
        "forward 1 @1!": "spoil['factor'] = float('nan')",
        "forward 5 @1!": "len(indices) > 2 and torch.empty(1 << 50)",
        "sample 9!": "raise OSError('unreadable')",
        "updated 2 @1": "run.save()",
        "after!": "print([run.rank, model[0].weight.sum().item(), [*run.state['order'].values()]])",
    }
    output = victim.run("--nproc", "2", "--keep", "all", faults=faults).finish()

    (_, weights, first), (_, others, second) = sorted(
        map(json.loads, re.findall(r"\[\d, .*\]", output))
    )
    assert weights == others
    assert sorted(i for piece in first + second for i in piece) == sorted([*{*range(30)} - {9}] * 3)
    assert output.count("skipped: an update of step 1") == 1
    assert output.count("rank 1: memory ran out") == 1
    assert onward.load(victim.folder, step=3).step == 3


SHAPES = """
    import copy, json, torch, onward
    from torch import nn

    run = onward.start(lanes=4, nproc=int(__import__("sys").argv[1]))

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.used, self.unused, self.drop = nn.Linear(3, 3), nn.Linear(3, 3), nn.Dropout()
            self.table, self.scale = nn.Embedding(9, 3, sparse=True), 1.0
        def forward(self, x):
            return self.scale * self.drop(self.used(x)) + self.table(x[:, 0].abs().long())

    maker = run.prepare(Net())
    critic = run.prepare(nn.Sequential(nn.Linear(3, 1), nn.BatchNorm1d(1)), blocks=[])
    both = nn.ModuleDict({"maker": maker, "critic": critic})
    both.load_state_dict(both.state_dict())
    assert dict(both.named_parameters()).keys() <= both.state_dict().keys()
    assert [name for name, _ in critic.named_modules()] == ["", "0", "1"]
    assert len(critic) == len(list(critic.children())) == 2
    if run.rank == 0:
        critic.eval()(torch.zeros(1, 3))  # No backward pass follows.
        critic.train()
    maker.scale, offset = 2.0, nn.Parameter(torch.zeros(1, dtype=torch.cfloat))
    first = torch.optim.SGD([*maker.parameters(), offset], lr=0.05)
    second = torch.optim.Adam(critic.parameters())
    run.track(maker=maker, critic=critic, offset=offset, first=first, second=second)
    data = torch.randn(24, 3)

    class Experts(nn.Sequential):
        def forward(self, x):
            return self[run.step % 2](x)

    experts = run.prepare(Experts(nn.Linear(3, 1), nn.Linear(3, 1)), find_unused_parameters=True)
    third = torch.optim.Adam(experts.parameters())
    run.track(experts=experts, third=third)
    train = run.loader(data, batch_size=12, shuffle=True)
    for epoch in run.epochs(2):
        for batch in train:
            judge = lambda x: (critic(maker(x).detach()) - critic(x)).square().mean()
            run.update(second, judge, batch, count=lambda x: (x > 0).sum(), clip=1.0)
            run.update(first, lambda x: (critic(maker(x)) - offset - 1j).abs().mean(), batch)
            second.zero_grad()
            for lane in (lanes := run.lanes(batch)):
                (critic(lane).exp().mean() / len(lanes)).backward()
            second.step()
    for step in run.steps(3):
        run.update(third, lambda x: experts(x).square().mean(), data)
    val = run.loader(data[:9], 4, training=False)
    seen = run.evaluate(lambda x: (critic(x).mean(), {}, x), val)
    assert torch.equal(seen.outputs, data[:9])
    assert list(copy.deepcopy(critic).state_dict()) == list(critic.state_dict())
    print(type(critic).__mro__[1].__name__)
"""


@pytest.mark.slow
def test_awkward_models_give_the_same_bits_on_one_and_two_processes(lab):
    script, runs = lab.write("shapes.py", SHAPES), [Victim(lab, "one"), Victim(lab, "two")]
    launches = [lab.onward("run", "--dir", v.folder, script, n + 1) for n, v in enumerate(runs)]

    assert "DistributedDataParallel" not in launches[0].finish()
    assert launches[1].finish().count("DistributedDataParallel") == 2
    assert runs[0].outcome() == runs[1].outcome()
    assert not events(runs[1].folder, "failure")


def test_a_hand_written_loop_that_validates_on_rank_0_resumes_exactly(lab):
    script = """
        import os, torch, onward
        from torch import nn

        run = onward.start()
        model = run.prepare(nn.Sequential(nn.Linear(3, 8), nn.Dropout(), nn.Linear(8, 1)))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        run.track(model=model, optimizer=optimizer)
        train = run.loader(torch.randn(8, 3), batch_size=4)
        for epoch in run.epochs(2):
            for batch in train:
                optimizer.zero_grad()
                model(batch).square().mean().backward()
                optimizer.step()
                if run.step == 2 and run.rank == 1:
                    with open("weights", "a") as file:
                        print(model[0].weight.tolist(), file=file)
                    if len(open("weights").readlines()) == 1:
                        os.kill(os.getpid(), 9)
            if run.rank == 0:
                model(torch.ones(1, 3))
    """
    output = lab.onward("run", "--nproc", "2", lab.write("hand.py", script)).finish()

    before, after = (lab.folder / "weights").read_text().splitlines()
    assert before == after
    assert "differs between the ranks" not in output


def test_what_cannot_work_on_several_ranks_is_explained(lab):
    script = """
        import torch, onward
        from torch import nn

        run = onward.start()
        model = run.prepare(nn.Sequential(nn.Linear(3, 1), nn.BatchNorm1d(1)))
        for module, options in [(nn.LazyLinear(1), {}), (nn.Linear(1, 1), {"static_graph": True})]:
            try:
                run.prepare(module, **options)
            except onward.UsageError as error:
                print(error)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        run.track(model=model, optimizer=optimizer)
        train = run.loader(torch.randn(8, 3), batch_size=4)
        for epoch in run.epochs(3):
            for batch in train:
                optimizer.zero_grad()
                model[0](batch).square().mean().backward()  # past DDP
                optimizer.step()
            if epoch == 1 and run.rank == 0:
                run.evaluate(lambda batch: model(batch).mean(), train)
    """
    output = lab.onward("run", "--nproc", "2", lab.write("wrong.py", script)).finish(2)

    assert "weight of LazyLinear has no shape yet" in output
    assert "cannot take static_graph" in output
    assert output.count("model/0.weight differs between the ranks") == 1
    assert "The ranks have taken different ways" in output
    assert "Traceback" not in output


@pytest.mark.slow
def test_fsdp_resumes_exactly_and_loads_on_another_process_count(lab, on_one_process):
    options = [*FOUR_LANES, "--strategy", "fsdp", "--keep", "all"]
    calm, killed = Victim(lab, "calm"), Victim(lab)
    launched = calm.run(*options, "--nproc", "3", "--best", "val/loss:min")
    faults = {"backward 2 @1": "kill()", "validation 1 4 @0": "kill()", "updated 9 @2": "kill()"}
    killed.run(*options, "--nproc", "3", faults=faults).finish()
    launched.finish()
    assert killed.outcome() == calm.outcome()
    assert onward.load(calm.folder, name="best")["model"]["0.weight"].shape == (12, 6)

    whole = onward.load(calm.folder)["model"]
    for name in ("step-000000012", "step-000000008"):
        (killed.folder / "checkpoints" / name / "rank-0002.safetensors").unlink()
    assert "going on from step 4" in killed.run(*options, "--nproc", "2").finish()
    torch.testing.assert_close(onward.load(killed.folder)["model"]["4.weight"], whole["4.weight"])
    rows = [json.loads(line) for line in calm.outcome()["metrics"].splitlines()]
    plain = [json.loads(line) for line in on_one_process["metrics"].splitlines()]
    # Step 3 has stand-ins, and the later ones show its gradient. Its own loss rests on running
    # statistics, and so on a bias that Adam moves by rounding noise alone.
    ours, theirs = ([some[n]["train/loss"] for n in (0, 1, 2, 4, 5)] for some in (rows, plain))
    assert ours == pytest.approx(theirs, rel=1e-4)


@pytest.mark.slow
def test_an_unchanged_torchrun_script_is_restarted_on_all_ranks(lab):
    script = """
        import os, pathlib, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        if dist.get_rank() == 1 and not pathlib.Path("once").exists():
            pathlib.Path("once").touch()
            os.abort()
        total = torch.tensor(int(os.environ["LOCAL_RANK"]) + 1)
        dist.all_reduce(total)
        print(f"total {total.item()}")
        port, sockets = int(os.environ["MASTER_PORT"]), __import__("psutil").net_connections()
        print(f"store { {s.laddr.ip for s in sockets if not s.raddr and s.laddr.port == port} }")
    """
    output = lab.onward("run", "--nproc", "2", lab.write("plain.py", script)).finish()

    assert output.count("total 3") == 2
    assert output.count("store {'127.0.0.1'}") == 2
    assert "rank 1: abort" in output


@pytest.mark.slow
def test_a_script_that_makes_its_own_process_group_listens_on_loopback_alone(lab):
    script = """
        import psutil, torch.distributed as dist, onward
        dist.init_process_group("gloo")
        onward.start()
        family = [(supervisor := psutil.Process().parent()), *supervisor.children(recursive=True)]
        sockets = [each for process in family for each in process.net_connections()]
        print(f"listening { {each.laddr.ip for each in sockets if not each.raddr} }")
        dist.barrier()
    """
    output = lab.onward("run", "--nproc", "2", lab.write("own.py", script)).finish()

    assert output.count("listening {'127.0.0.1'}") == 2


@pytest.mark.parametrize("strategy", ["ddp", pytest.param("fsdp", marks=pytest.mark.system)])
@pytest.mark.slow
def test_a_split_on_one_rank_has_all_test_the_loss_once_and_changes_no_bit(lab, strategy):
    script = """
        import torch, onward
        from torch import nn
        from onward.worker.run import core_of

        run = onward.start()
        data = torch.utils.data.TensorDataset(torch.randn(32, 4), torch.randn(32, 4))
        layers = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 4))
        model = run.prepare(layers, blocks=[layers[0]])  # The root has weights of its own.
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        run.track(model=model, optimizer=optimizer)
        train = run.loader(data, 16)
        if run.dir.name == "untested":
            core_of(run).skips.split_findings["training train optimizer"] = ""

        def loss_fn(batch):
            if run.rank == 1 and len(batch[0]) > 4:
                raise MemoryError
            logits = model(batch[0]) @ batch[1].T
            return nn.functional.cross_entropy(logits, torch.arange(len(logits)))

        for epoch in run.epochs(2):
            for batch in train:
                result = run.update(optimizer, loss_fn, batch)
        print("last loss", result.loss.hex())
    """
    path, options = lab.write("split.py", script), ["--nproc", "2", "--strategy", strategy]
    tested, untested = (
        lab.onward("run", *options, "--dir", name, path).finish() for name in ("tested", "untested")
    )

    assert [e["verdict"] for e in events(lab.folder / "tested", "split_tested")] == ["differs"]
    assert tested.count("does not add up") == 2  # at once, and in the last lines
    losses = [re.findall("last loss (.+)", one)[0] for one in (tested, untested)]
    assert losses[0] == losses[1]
