"""The processes that a script starts, and what it shares with them."""

import signal

import pytest

from tests.faults.harness import events
from tests.faults.test_restart_points import launch, weights


def test_a_script_ends_its_children_and_its_iterators_without_ending_the_run(lab):
    body = """
        import library, multiprocessing
        start()
        unclosed = library.Pool()

        def end_a_child():
            is_up = multiprocessing.Event()
            child = multiprocessing.Process(target=lambda: (is_up.set(), time.sleep(600)))
            child.start()
            is_up.wait()
            os.kill(child.pid, signal.SIGUSR1)
            child.terminate()
            child.join()
            print("ended with", child.exitcode)

        end_a_child()
        for _ in range(20):  # Some workers get the signal just as they are born.
            with multiprocessing.Pool(2) as pool:
                pool.map(abs, range(2))
        build()
        train({3: kill, 5: end_a_child})
        held = [iter(run.loader(range(8), 2, num_workers=1, training=t)) for t in (True, False)]
        list(map(next, held))
    """
    lab.write("library.py", "import os\nclass Pool:\n def __del__(self): os.write(1, b'closed')")

    output = launch(lab, body).finish()

    assert "closed" in output
    assert output.count(f"ended with {-signal.SIGTERM}") == output.count("ended with") >= 2
    assert "stopping" not in output and "Traceback" not in output


@pytest.mark.slow
def test_a_stop_that_takes_a_data_sets_server_away_skips_no_sample(lab):
    body = """
        import multiprocessing
        start()
        rows = multiprocessing.Manager().list(torch.randn(16, 3).tolist())

        class Served:
            def __len__(self):
                return 16

            def __getitem__(self, index):
                if run.step == 6 and not os.getenv("CALM") and once("signalled"):
                    (server,) = multiprocessing.active_children()
                    os.kill(os.getpid(), signal.SIGTERM)
                    server.terminate()
                    server.join()
                return torch.tensor(rows[index])

        build()
        loader = run.loader(Served(), 4)
        for epoch in run.epochs(3):
            for x in loader:
                run.update(optimizer, lambda x: model(x).square().mean(), x)
        json.dump([p.tolist() for p in model.parameters()], open("weights.json", "w"))
    """
    launch(lab, body, "--dir", "calm", CALM="1").finish()
    expected = weights(lab)

    launch(lab, body, "--dir", "run").finish(75)
    launch(lab, body, "--dir", "run").finish()

    assert weights(lab) == expected and not events(lab.folder / "run", "unreadable_sample")


@pytest.mark.slow
def test_a_lock_from_before_the_start_is_free_again_after_a_kill(lab):
    body = """
        import multiprocessing
        lock = multiprocessing.Lock()
        start()
        build()

        def take(then):
            assert lock.acquire(block=False)
            then()

        faults = {2: lambda: take(kill), 4: lambda: take(kill)}
        train(faults)
        take(list)
    """
    for restart in ("warm", "early"):
        for mark in lab.folder.glob("at-*"):
            mark.unlink()
        launch(lab, body, "--restart", restart, "--dir", restart).finish()

        assert [e["kind"] for e in events(lab.folder / restart, "failure")] == ["killed"] * 2


def test_a_stop_waits_only_so_long_for_what_the_script_ends_after_its_loop(lab):
    body = """
        import atexit, multiprocessing
        start()
        atexit.register(print, "cleaned up")
        multiprocessing.Process(target=signal.pause).start()
        threading.Thread(target=threading.Event().wait, name="writer").start()
        build()
        train({3: lambda: os.kill(os.getpid(), signal.SIGTERM)})
    """
    output = launch(lab, body, "--grace", "0.5s", "--hang-timeout", "1h").finish(75)

    assert "the script's writer goes on" in output and output.count("cleaned up") == 1
