import os
import signal
import time

import pytest
from torch.utils.data import get_worker_info

from onward.data.workers import Workers
from onward.worker.crash import explain


def hang_up(pid):
    if pid:
        os.kill(pid, signal.SIGKILL)
    raise ConnectionResetError


class HangsUp:
    """Arrives as a tensor does whose worker is killed just as it hands the memory over."""

    def __init__(self, dies):
        self.dies = dies

    def __reduce__(self):
        return hang_up, (os.getpid() if self.dies else None,)


class Fetcher:
    dataset = None

    def __getitem__(self, dies):
        return HangsUp(dies)


@pytest.fixture
def unnoticed_by_torch(monkeypatch):
    """Torch names the worker only if the news of its death comes before the broken connection."""
    monkeypatch.setattr("torch.utils.data._utils.signal_handling._error_if_any_worker_fails", int)
    monkeypatch.setattr("multiprocessing.process.BaseProcess.is_alive", lambda _: True)


@pytest.mark.parametrize("persistent", [False, True])
def test_a_connection_that_breaks_with_its_worker_names_the_worker(unnoticed_by_torch, persistent):
    workers = Workers(Fetcher(), {"num_workers": 1, "persistent_workers": persistent})
    with pytest.raises(RuntimeError, match=r"DataLoader worker \(pid \d+\) is killed by .*Killed"):
        list(workers.read([True]))
    workers.close()


def test_an_error_with_every_worker_alive_stays_as_it_is():
    with pytest.raises(ConnectionResetError):
        list(Workers(Fetcher(), {"num_workers": 1}).read([False]))


@pytest.mark.parametrize("is_stream", [False, True])
def test_the_kill_of_another_loaders_worker_is_not_blamed_on_a_sample(start, is_stream):
    class Pids:
        def __len__(self):
            return 1

        def __getitem__(self, index):
            return os.getpid()

    class Killing(Pids):
        def __getitem__(self, index):
            if victims:
                os.kill(victims.pop(), signal.SIGKILL)
                time.sleep(60)  # until torch's signal handler raises
            return 0

    run = start()
    train = run.loader(Pids(), 1, num_workers=1, persistent_workers=True)
    other = map(Killing().__getitem__, range(2)) if is_stream else Killing()
    val = run.loader(other, 1, training=False, name="val")
    victims = [int(batch) for batch in train]
    with pytest.raises(RuntimeError, match="DataLoader worker"):
        list(val)


def test_a_workers_seed_follows_the_position(start, tmp_path):
    class Seeds:
        def __len__(self):
            return 3

        def __getitem__(self, index):
            return get_worker_info().seed

    def seeds(workers):
        run = start(dir=tmp_path / str(workers))
        train = run.loader(Seeds(), 1, num_workers=workers)
        return [int(seed) for _ in run.epochs(2) for seed in train]

    assert len(set(by_one := seeds(1))) == 6
    assert seeds(2) == by_one


def test_a_clean_up_that_fails_over_the_death_does_not_hide_it():
    error = KeyError("thread")
    error.__context__ = RuntimeError("DataLoader worker (pid 7) is killed by signal: Killed.")
    crash = explain(error, training=True, resuming=False)

    assert "DataLoader worker (pid 7)" in crash.cause
    assert "KeyError" in crash.report
