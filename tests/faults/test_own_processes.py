"""The deaths of the reaper, the writer and loader workers, and the supervisor as process 1."""

import signal
import subprocess
import sys

import psutil
import pytest

from tests.faults.harness import events, is_gone, wait_for

REAPER, WRITER = "onward-reaper", "onward.store.writer"


def kill_with_its_reaper(launched):
    processes, reaper = launched.descendants(), launched.helper(REAPER)
    reaper.suspend()
    launched.process.kill()
    reaper.kill()
    wait_for(lambda: all(map(is_gone, processes)), "the end of every process")


def test_a_killed_reaper_is_replaced_by_one_that_knows_the_workers(lab):
    # A process in a session of its own is one that only the reaper can find.
    launched = lab.onward("run", "--", "sh", "-c", "setsid sleep 998 & echo ready; exec sleep 999")
    launched.wait_for_output("ready")
    for _ in range(2):
        reaper = launched.wait_until(lambda: launched.helper(REAPER))
        reaper.kill()
        wait_for(lambda reaper=reaper: is_gone(reaper))
    launched.wait_until(lambda: launched.helper(REAPER))
    processes = launched.descendants()
    assert len(processes) == 3
    launched.process.kill()
    wait_for(lambda: all(map(is_gone, processes)), "the end of every process")


def test_a_program_ends_even_if_the_supervisor_and_the_reaper_die_at_once(lab):
    launched = lab.onward(
        "run", "--", "sh", "-c", "sleep 999 & echo ready; wait", TMPDIR=str(lab.folder)
    )
    launched.wait_for_output("ready")
    kill_with_its_reaper(launched)


@pytest.mark.slow
def test_a_run_outlives_its_writer_and_its_attempt_does_not_outlive_the_rest(victim, undisturbed):
    faults = {"forward 5": "pause()", "after": "pause('never')"}
    launched = victim.run(faults=faults)
    launched.wait_for_output("paused until go")
    launched.wait_until(lambda: events(victim.folder, "checkpoint"))
    launched.helper(WRITER).kill()
    victim.lab.write("go", "")
    launched.wait_for_output("paused until never")
    launched.wait_until(lambda: events(victim.folder, "checkpoint")[-1]["step"] == 12)
    assert not events(victim.folder, "failure", "save_failed")
    assert victim.outcome()["model"] == undisturbed["model"]

    kill_with_its_reaper(launched)


def test_as_process_1_it_reaps_orphans_and_passes_on_a_stop(lab):
    unshare = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc"]
    if subprocess.run([*unshare, "true"], capture_output=True).returncode:
        pytest.skip("a process namespace needs root")
    program = "sh -c 'sleep 997 & sleep 997 &'; echo ready; exec sleep 999"
    launched = lab.launch(
        *unshare, sys.executable, "-m", "onward", "run", "--", "sh", "-c", program
    )
    launched.wait_for_output("ready")
    (init,) = psutil.Process(launched.process.pid).children()

    def orphans():
        found = [child for child in init.children() if child.name() == "sleep"]
        return len(found) == 2 and found

    for orphan in (killed := launched.wait_until(orphans)):
        orphan.kill()
    launched.wait_until(lambda: not any(orphan.is_running() for orphan in killed))
    init.send_signal(signal.SIGINT)
    assert "ended at once" not in launched.finish(130)


CATCHING = """
    import multiprocessing, os, time, torch, onward
    run = onward.start()
    model = run.prepare(torch.nn.Linear(1, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    run.track(model=model, optimizer=optimizer)
    train, updates = run.loader(torch.ones(12, 1), 2, num_workers=1), 0

    def fail_once(*steps):
        if run.step in steps and run.rank == 1 and not os.path.exists(f"at-{run.step}"):
            open(f"at-{run.step}", "w").close()
            if run.step == 9:
                raise KeyError
            multiprocessing.active_children()[0].kill()
            time.sleep(999)  # Torch's handler raises here.

    for epoch in run.epochs(2):
        try:
            for batch in train:
                fail_once(1, 2, 3, 9)
                try:
                    fail_once(7)
                    run.update(optimizer, lambda x: model(x).mean(), batch)
                    updates += 1
                except RuntimeError:
                    pass
        except Exception:
            pass
        run.evaluate(lambda x: model(x).mean(), run.loader(torch.ones(2, 1), 2, training=False))
    print("updates", updates)
"""


@pytest.mark.slow
def test_a_rank_that_catches_the_kill_of_its_loader_worker_restarts_for_that_kill(lab):
    script = lab.write("catching.py", CATCHING)
    output = lab.onward("run", "--dir", "run", "--nproc", "2", script).finish()

    assert output.count("updates 12") == 2
    *kills, own = (failure["cause"] for failure in events(lab.folder / "run", "failure"))
    assert ["DataLoader worker" in cause for cause in kills] == [True] * 4
    assert "the script has caught it" in own
