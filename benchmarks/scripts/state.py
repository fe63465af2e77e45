"""Saves and restores a large state, on Onward or with its peers, and reports the times as JSON."""

import json
import os
import signal
import sys
import time
import warnings
from pathlib import Path

import numpy
import torch

ROUNDS = 3
loop, mebibytes, tensors = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])


def build():
    return torch.nn.ParameterList(torch.ones((mebibytes << 18) // tensors) for _ in range(tensors))


def report(**facts):
    print(json.dumps(facts), flush=True)


def timed(work):
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def on_onward():
    import onward

    run = onward.start(keep=1)
    run.track(model=run.prepare(build()))
    # In the middle of an epoch, a resume restores the state twice.
    train = run.loader(range(2 * ROUNDS + 4), 1)
    last = time.perf_counter()
    for _ in run.epochs(1):
        for _ in train:
            gap, step = time.perf_counter() - last, run.step
            is_back = Path(f"killed-{step}").exists()
            while step and not (run.dir / f"checkpoints/step-{step:09}").exists():
                time.sleep(0.002)
            if is_back:
                report(restore=gap)
            elif 2 < step <= 2 + ROUNDS:  # Both slots have been used by now.
                report(pause=gap, durable=time.perf_counter() - last)
            if step == 2 + ROUNDS:
                report(resting=True)
                time.sleep(1)
            if step > 3 + ROUNDS and not is_back:
                Path(f"killed-{step}").touch()
                os.kill(os.getpid(), signal.SIGKILL)
            time.sleep(0.5)  # for the pruning of the checkpoint before
            run.save()
            last = time.perf_counter()


def peers():
    model = build()
    torch.optim.SGD(model.parameters())  # A training script has imported what this does.
    report(resting=True)
    time.sleep(1)
    state = model.state_dict()
    sources = [tensor.numpy() for tensor in state.values()]
    targets = [numpy.ones_like(source) for source in sources]

    def save():
        with open("state.pt", "wb") as file:
            torch.save(state, file)
            file.flush()
            os.fsync(file.fileno())

    for _ in range(ROUNDS):
        Path("state.pt").unlink(missing_ok=True)
        report(copy=timed(lambda: list(map(numpy.copyto, targets, sources))), durable=timed(save))
        report(restore=timed(lambda: torch.load("state.pt")))
    staged(state)


def staged(state):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

    warnings.simplefilter("ignore")
    # The stager keeps its buffers. Pinning them, or staging on a stream, would need a GPU.
    options = StagingOptions(
        use_pinned_memory=False, use_async_staging=False, use_non_blocking_copy=False
    )
    stager = DefaultStager(options)
    for _ in range(ROUNDS + 1):
        began = time.perf_counter()
        future = dcp.async_save(state, checkpoint_id="dcp", async_stager=stager, no_dist=True)
        report(pause=time.perf_counter() - began)
        future.result()


on_onward() if loop == "onward" else peers()
