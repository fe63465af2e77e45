"""Saves and restores a large state, on Onward or with its peers, and reports the times as JSON."""

import json
import os
import shutil
import signal
import sys
import time
import warnings
from pathlib import Path

import numpy
import torch

SAMPLES = 7
SAVES, RESTORES = 2 + SAMPLES, 1 + SAMPLES  # The first of each are to warm up.
PATIENCE = 120  # seconds
side, turns, tensors, mebibytes = sys.argv[1], Path(sys.argv[2]), *map(int, sys.argv[3:])
other = "peers" if side == "onward" else "onward"


def wait_for(path):
    deadline = time.monotonic() + PATIENCE
    while not path.exists():
        assert time.monotonic() < deadline and not (turns / f"ended-{other}").exists(), path
        time.sleep(0.002)


def begin_turn(number):
    """Wait until the other side is idle. Onward goes first, once the peers are set up."""
    wait_for(turns / f"{other}-{number - (side == 'onward')}")


def end_turn(number):
    time.sleep(0.3)  # for what goes on in the background, such as freeing the files before
    (turns / f"{side}-{number}").touch()


def report(number=None, **facts):
    if number is None or number in range(SAVES - SAMPLES, SAVES) or number > SAVES:
        print(json.dumps(facts), flush=True)


def report_memory():
    report(resting=True)
    wait_for(turns / f"measured-{side}")


def build():
    model = torch.nn.ParameterList(torch.ones(mebibytes << 18) for _ in range(tensors))
    return model, torch.optim.AdamW(model.parameters())


def first_step(model, optimizer):
    for weight in model:
        weight.grad = torch.ones_like(weight)
        optimizer.step()
        weight.grad = None


def large_tensors(model, optimizer):
    moments = [value for state in optimizer.state.values() for value in state.values()]
    return [tensor.detach() for tensor in (*model, *moments) if tensor.dim()]


def report_restore(number, began, model, optimizer):
    restored = time.perf_counter()
    state = large_tensors(model, optimizer)
    for tensor in state:
        tensor.add_(1)
    assert len(state) == 3 * tensors
    report(number, restore=restored - began, written=time.perf_counter() - began)


def on_onward():
    import onward

    run = onward.start(keep=1, save_every="1h")
    model, optimizer = build()
    run.track(model=model, optimizer=optimizer)
    # In the middle of an epoch, a resume restores the state twice.
    train = run.loader(range(SAVES + RESTORES + 2), 1)
    # A restart may fork at the loop's entry. The clock is in the environment, which is no state.
    os.register_at_fork(after_in_child=start_clock)
    start_clock()
    for _ in run.epochs(1):
        for _ in train:
            began, step = float(os.environ["BEGAN"]), run.step
            paused = time.perf_counter()
            if step == 0:
                first_step(model, optimizer)
            elif Path(f"killed-{step}").exists():
                report_restore(step - 1, began, model, optimizer)
            else:
                wait_for(run.dir / f"checkpoints/step-{step:09}")
                if step <= SAVES:
                    report(step - 1, pause=paused - began, durable=time.perf_counter() - began)
                else:
                    Path(f"killed-{step}").touch()
                    time.sleep(0.3)  # as in `end_turn`
                    os.kill(os.getpid(), signal.SIGKILL)
            if step == SAVES:
                report_memory()
            if step:
                end_turn(step - 1)
            if step == SAVES + RESTORES:
                wait_for(turns / f"ended-{other}")
                return
            begin_turn(step)
            run.save()
            start_clock()


def start_clock():
    os.environ["BEGAN"] = repr(time.perf_counter())


def peers():
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

    warnings.simplefilter("ignore")
    model, optimizer = build()
    first_step(model, optimizer)
    report_memory()
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    sources = [tensor.numpy() for tensor in large_tensors(model, optimizer)]
    targets = [numpy.ones_like(source) for source in sources]
    # It keeps its buffers. Pinning them needs a GPU, and only a writing process needs them shared.
    options = StagingOptions(
        use_pinned_memory=False,
        use_shared_memory=False,
        use_async_staging=True,
        use_non_blocking_copy=False,
    )
    stager = DefaultStager(options)
    end_turn(-1)
    for number in range(SAVES):
        begin_turn(number)
        began = time.perf_counter()
        for target, source in zip(targets, sources, strict=True):
            numpy.copyto(target, source)
        report(number, copy=time.perf_counter() - began)

        began, times = time.perf_counter(), {}
        saving = dcp.async_save(state, checkpoint_id="dcp", async_stager=stager, no_dist=True)
        times["dcp returned"] = time.perf_counter() - began
        saving.staging_completion.result()
        times["dcp staged"] = time.perf_counter() - began
        saving.upload_completion.result()
        times["dcp durable"] = time.perf_counter() - began
        report(number, **times)

        began = time.perf_counter()
        with open("new.pt", "wb") as file:
            torch.save(state, file)
            file.flush()
            os.fsync(file.fileno())
        report(number, durable=time.perf_counter() - began)
        os.replace("new.pt", "state.pt")
        shutil.rmtree("dcp")
        end_turn(number)
    stager.close()
    for number in range(SAVES, SAVES + RESTORES):
        begin_turn(number)
        if not os.fork():
            load(number)
        assert os.wait()[1] == 0
        end_turn(number)


def load(number):
    model, optimizer = build()
    began = time.perf_counter()
    state = torch.load("state.pt", mmap=True)
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    report_restore(number, began, model, optimizer)
    os._exit(0)


on_onward() if side == "onward" else peers()
