import signal
from pathlib import Path

import pytest
import torch

import onward
from tests.faults.harness import events, is_gone, wait_for

EXAMPLE = Path(__file__).parents[2] / "examples" / "shards"

SCRIPT = """
    import os, signal, time
    from pathlib import Path
    import torch
    import onward

    run = onward.start()

    def once(name):
        mark = Path(f"{name}.mark")
        return "FAULTS" in os.environ and not mark.exists() and mark.touch() is None

    def load(shard):
        if shard == 2 and once("load"):
            os.kill(os.getpid(), signal.SIGKILL)
        return torch.arange(10.0).view(-1, 1) + 10 * shard

    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            info = torch.utils.data.get_worker_info()
            for index in range(info.id, 40, info.num_workers):
                if index == 27 and once("stream"):
                    os.kill(os.getpid(), signal.SIGKILL)
                yield torch.rand(1) + index

    model = run.prepare(torch.nn.Sequential(torch.nn.Linear(2, 8), torch.nn.Dropout()))
    optimizer = torch.optim.Adam(model.parameters())
    shards = run.loader(onward.Shards(range(4), load), 4, shuffle=True, num_workers=2)
    stream = run.loader(Stream(), 4, num_workers=2)
    run.track(model=model, optimizer=optimizer)

    for epoch in run.epochs(2):
        for pair in zip(shards, stream):
            run.update(optimizer, lambda rows: model(rows).square().mean(), torch.cat(pair, 1))
            if run.step == 12 and once("step"):
                os.kill(os.getpid(), signal.SIGKILL)
            if run.step == 15 and once("stop"):
                print("waiting", flush=True)
                while not Path("go").exists():
                    time.sleep(0.01)
"""


@pytest.mark.slow
def test_killed_holders_and_workers_and_a_stop_leave_no_trace(lab):
    script = lab.write("script.py", SCRIPT)
    words = ("run", "--device", "cpu", "--save-every", "1step", "--dir")
    calm = lab.onward(*words, "calm", script)
    launch = lab.onward(*words, "run", script, FAULTS="1")
    launch.wait_for_output("waiting")
    processes = launch.descendants()
    launch.process.send_signal(signal.SIGTERM)
    launch.wait_for_output("SIGTERM")
    lab.write("go", "")
    output = launch.finish(75)
    wait_for(lambda: all(map(is_gone, processes)), "the end of every worker")
    lab.onward(*words, "run", script).finish()
    calm.finish()

    assert "The loader worker that holds the shard 2 has ended unexpectedly" in output
    assert len(events(lab.folder / "run", "attempt")) == 5
    ours, theirs = (onward.load(lab.folder / name)["model"] for name in ("run", "calm"))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def test_the_example_learns(lab):
    lab.python(EXAMPLE / "make_corpus.py", "corpus", "--shards", 4, "--bytes", 12_000).finish()
    output = lab.onward("run", "--device", "cpu", EXAMPLE / "train.py").finish()

    assert float(output.split("epoch 2: ")[1].split()[0]) < 6  # Guessing takes 8 bits per byte.
