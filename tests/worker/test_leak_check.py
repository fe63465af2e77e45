"""Open3D ends a process with 1 if any of its memory, such as a batch's, is still held at exit."""

import weakref

import pytest
import torch

from onward.worker.start import end_current_run


def test_a_finished_run_holds_no_batch(start):
    def train(run):
        net = torch.nn.Linear(2, 1)
        optimizer = torch.optim.SGD(net.parameters(), 0.1)
        run.track(net=net, optimizer=optimizer)
        loaders = [run.loader(torch.ones(4, 2), 2, training=flag) for flag in (True, False)]
        for _ in run.epochs(1):
            for batch in loaders[0]:
                run.update(optimizer, lambda x: net(x).mean(), batch)
                batches.append(weakref.ref(batch))
            batches.extend(weakref.ref(batch) for batch in loaders[1])

    batches, run = [], start()
    train(run)
    end_current_run()
    assert [batch() for batch in batches] == [None] * 4


@pytest.mark.slow
def test_what_the_script_and_its_model_hold_is_freed_after_its_own_exit_handlers(lab):
    lab.write("open3d.py", "")
    script = """
        import atexit, os, open3d, torch, onward

        class Memory:
            def __del__(self, write=os.write):
                write(1, b"freed\\n")

        atexit.register(lambda: print("handled", type(net).__name__))
        run = onward.start()
        net = torch.nn.Linear(2, 1)
        run.track(net=net)
        for _ in run.steps(1):
            net.last = Memory()
    """
    output = lab.onward("run", lab.write("train.py", script)).finish()
    assert 0 <= output.find("handled Linear") < output.find("freed"), output
