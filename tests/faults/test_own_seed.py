"""The script's own seed, under the supervisor."""

import pytest

import onward
from tests.faults.harness import events

SCRIPT = """
    import os, random, signal, torch, onward

    random.seed(3)  # A fork seeds this generator anew.
    run = onward.start(device="cpu")
    first = random.random()
    torch.manual_seed(5 + run.rank)
    model = run.prepare(torch.nn.Sequential(torch.nn.Linear(1, 4), torch.nn.Dropout()))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    train = run.loader(torch.arange(16.0)[:, None] / 16, 4, shuffle=True)
    run.track(model=model, optimizer=optimizer)
    if run.rank == 0:
        next(iter(train))
    for epoch in run.epochs(2):
        torch.manual_seed(100 * epoch + run.rank)
        for batch in train:
            run.update(optimizer, lambda x: model(x + first).square().mean(), batch)
            if run.step == 5:
                run.save()
            if run.step == 6 and run.rank == 1 and not (run.dir / "killed").exists():
                (run.dir / "killed").touch()
                os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.mark.slow
def test_seed_plus_rank_gives_on_two_ranks_with_a_kill_what_plain_python_gives(lab):
    script = lab.write("train.py", SCRIPT)
    lab.write("config.yml", "onward: {dir: alone, lanes: 2}")
    lab.python(script).finish()
    output = lab.onward("run", "--dir", "two", "--nproc", "2", script).finish()

    assert len(events(lab.folder / "two", "failure")) == 1
    assert "the script now sets" not in output
    alone, two = (onward.load(lab.folder / name)["model"] for name in ("alone", "two"))
    assert two["0.weight"].tolist() == alone["0.weight"].tolist()
