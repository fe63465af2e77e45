"""The core as a trainer with a loop of its own drives it: with no generator of Onward's."""

import collections
import contextlib
import sys
from pathlib import Path

import pytest
import torch

import onward
from onward.loop.core import EndReason, Scope
from onward.loop.loader import Pass, state_of
from onward.worker.run import core_of
from onward.worker.start import end_current_run
from tests.loop.workload import Noisy, loss_of, network, outcome


class Interrupted(Exception):
    pass


class Stream(torch.utils.data.IterableDataset):
    """Resumes by its own state, which runs ahead with whoever reads it."""

    def __init__(self):
        self.done = 0

    def __iter__(self):
        while self.done < 20:
            self.done += 1
            yield torch.full((6,), self.done / 20), self.done % 3, self.done
        self.done = 0

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]


def set_up(run, data):
    model = run.prepare(network())
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    run.track(model=model, optimizer=optimizer)
    return optimizer, loss_of(model), run.loader(data, 4, shuffle=isinstance(data, Noisy))


def fit_reading_ahead(run, data, fail_at=None):
    """Keeps three batches in hand, as a trainer does that accumulates or prefetches."""
    optimizer, loss_fn, train = set_up(run, data)
    core, loader = core_of(run), state_of(train)
    if not core.begin_loop():
        return
    while core.begin_epoch(2):
        batches = Pass(loader)
        assert batches.begin()
        ahead = collections.deque(batches.fetch_ahead() for _ in range(3))
        while batches.request_step() and ahead[0]:
            issued = batches.consume(ahead.popleft())
            ahead.append(batches.fetch_ahead())
            core.begin_step(owner=batches)
            if run.step == fail_at:
                core.end_loop(EndReason.ERROR)
                raise Interrupted
            run.update(optimizer, loss_fn, loader.hand_out(issued))
            core.end_step()
        batches.close()
        core.end_epoch()
    core.end_loop(EndReason.FINISHED)


@pytest.mark.parametrize("data", [Noisy, Stream])
def test_a_trainer_that_reads_ahead_resumes_at_every_step_to_the_bits_of_run_epochs(
    start, tmp_path, data
):
    run = start(dir=tmp_path / "plain")
    optimizer, loss_fn, train = set_up(run, data())
    for _ in run.epochs(2):
        for batch in train:
            run.update(optimizer, loss_fn, batch)
    assert run.step == 10

    for step in [*range(1, 10), None]:
        run = start(save_every="1steps")
        with pytest.raises(Interrupted) if step else contextlib.nullcontext():
            fit_reading_ahead(run, data(), fail_at=step)
    end_current_run()
    assert outcome(tmp_path / "run") == outcome(tmp_path / "plain")


@pytest.mark.parametrize(
    ("reason", "goes_on_from"),
    [(EndReason.FINISHED, 3), (EndReason.BREAK, None), (EndReason.ERROR, 2)],
)
def test_the_reason_for_a_loops_end_decides_how_it_goes_on(start, reason, goes_on_from):
    core = core_of(start(save_every="2steps"))
    core.begin_loop()
    for _ in range(3):
        core.safe_point()
        core.begin_step(owner=core)
        core.end_step()
    core.end_loop(reason)
    assert core.scope == Scope.OUTSIDE

    core = core_of(start(save_every="2steps"))
    loop = core.begin_loop()
    assert (core.position.step if loop else None) == goes_on_from
    core.finish_resume()


def test_a_step_runs_through_at_most_sixteen_files(start):
    run = start()
    optimizer, loss_fn, train = set_up(run, Noisy(400))
    package = str(Path(onward.__file__).parent)
    files = collections.defaultdict(set)

    def note(frame, event, argument):
        if event == "call" and frame.f_code.co_filename.startswith(package):
            files[core.position.step].add(frame.f_code.co_filename.removeprefix(package))

    core = core_of(run)
    sys.setprofile(note)
    try:
        for _ in run.epochs(1):
            for batch in train:
                run.update(optimizer, loss_fn, batch)
    finally:
        sys.setprofile(None)
    # Some steps also take a snapshot, or hand their metrics over.
    plain = [seen for seen in files.values() if not any("store" in name for name in seen)]
    usual = sorted(plain, key=len)[len(plain) // 2]
    assert "/step/update.py" in usual
    assert len(usual) <= 16, " ".join(sorted(usual))
