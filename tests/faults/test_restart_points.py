"""Where a restart goes on from: the loop, the device's first use, `start`, or a new launch."""

import json
import re
import shutil
import subprocess
import textwrap
from pathlib import Path

import pytest

from tests.faults.harness import events

HEADER = """\
import ctypes, fcntl, json, os, signal, sys, tempfile, threading, time
import psutil, torch, torch.distributed as dist
import onward
from torch import nn

def passed(place):
    with open(f"passed-{os.environ.get('RANK', 0)}", "a") as file:
        print(place, file=file)

def once(name):
    return not os.path.exists(name) and not open(name, "w").close()

def build(width=1):
    global model, optimizer
    model = run.prepare(nn.Sequential(nn.Dropout(0.3), nn.Linear(3, width)))
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    run.track(model=model, optimizer=optimizer)

def train(faults={}, **options):
    global loader
    loader = run.loader(torch.randn(16, 3), 4, shuffle=True, **options)
    passed("loop")
    for epoch in run.epochs(3):
        for x in loader:
            is_due = run.step in faults and not run.rank and not os.getenv("CALM")
            if is_due and once(f"at-{run.step}"):
                faults[run.step]()
            run.update(optimizer, lambda x: model(x).square().mean(), x)
    if not run.rank:
        json.dump([p.tolist() for p in model.parameters()], open("weights.json", "w"))

def start(**settings):
    global run
    passed("imports")
    run = onward.start(save_every="1step", **settings)
    passed("start")

kill = lambda: os.kill(os.getpid(), signal.SIGKILL)
fail = lambda: 1 / 0
"""


def launch(lab, body, *options, **variables):
    for old in lab.folder.glob("passed-*"):
        old.unlink()
    return lab.onward(
        "run", *options, lab.write("train.py", HEADER + textwrap.dedent(body)), **variables
    )


def passed(lab, rank=0):
    return (lab.folder / f"passed-{rank}").read_text().split()


def weights(lab):
    return json.loads((lab.folder / "weights.json").read_text())


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    if not shutil.which("cc"):
        pytest.skip("building the stand-in for the driver needs a C compiler")
    built, source = (
        tmp_path_factory.mktemp("driver") / "libcuda.so.1",
        Path(__file__).with_name("driver.c"),
    )
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", built, source], check=True
    )
    return str(built)


@pytest.mark.slow
def test_the_set_up_runs_once_whatever_ends_the_attempts(lab, driver):
    body = """
        import tqdm
        from functools import partial
        ctypes.CDLL(os.environ["DRIVER"])  # Loading it starts nothing.
        torch.set_num_threads(2)
        start()
        torch.ones(1 << 20).sum()
        list(tqdm.trange(3))  # It leaves a thread and a lock behind.
        source = open(__file__, "rb", buffering=0)
        build(width=30_000)  # so that a fork's weights fill whole pages

        def end(spare):
            spare.kill()
            while spare.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.01)

        def once_there_is_a_spare(fault):
            me = psutil.Process()
            while not (spares := [p for p in me.parent().children() if p != me]):
                time.sleep(0.01)
            fault(spares[0])
            kill()

        def kill_with_lock():
            tqdm.tqdm.get_lock().acquire()
            source.read(5)
            kill()

        spared = {n: partial(once_there_is_a_spare, f) for n, f in [(6, id), (7, end)]}
        train({0: kill_with_lock, 3: fail, 5: os.abort, **spared, 9: kill_with_lock})
        list(tqdm.trange(3))
        assert torch.ones(1 << 20).sum() and torch.get_num_threads() == 2
        assert source.read(6) == b"import"
        from onward.worker.run import core_of
        print("paced for", core_of(run).attempt.resume_point.interruptions.count)
    """
    assert "paced for 0" in launch(lab, body, CALM="1", DRIVER=driver).finish()
    calm = weights(lab)
    output = launch(lab, body, DRIVER=driver).finish()

    assert "with 6 restarts" in output and "paced for 6" in output
    assert passed(lab) == ["imports", "start", "loop"]
    assert weights(lab) == calm


@pytest.mark.parametrize(
    ("mode", "places"),
    [("early", "imports start loop start loop"), ("cold", "imports start loop imports start loop")],
)
@pytest.mark.slow
def test_the_setting_limits_how_late_a_restart_is_forked(lab, mode, places):
    output = launch(lab, "start(); build(); train({2: kill})", "--restart", mode).finish()

    assert passed(lab) == places.split()
    assert "slower" not in output


@pytest.mark.slow
def test_a_restart_goes_on_from_before_an_obstacle_and_names_what_took_its_time(lab):
    body = """
        start()
        time.sleep(0.6)
        build()
        passed("built")
        log = open("log.txt", "w")
        if not once("first"):
            time.sleep(3.1)
        train({2: kill})
    """
    output = launch(lab, body).finish()

    assert passed(lab) == ["imports", "start", "built", "loop", "built", "loop"]
    assert re.search(r"lost \d steps? and [\d.]+ s \(.*[\d.]+ s for the set-up", output)
    assert f"as the script opens {lab.folder}/log.txt for writing before its loop" in output


def test_a_set_up_that_may_have_been_undone_or_is_under_suspicion_runs_again(lab):
    body = """
        start()
        build()

        def kill_template():
            os.kill(os.getppid(), signal.SIGKILL)
            time.sleep(300)  # It has forked this attempt, which is ended with it.

        def fail_in_folder():
            assert os.path.exists(folder)
            fail()

        with tempfile.TemporaryDirectory() as folder:
            train({1: kill, 2: kill_template, 4: fail_in_folder, 6: fail_in_folder})
        if once("after"):
            kill()
    """
    output = launch(lab, body).finish()

    assert "with 5 restarts" in output and "AssertionError" not in output
    assert passed(lab).count("start") == 5  # All but the first restart have gone back to it.


def test_a_failure_that_repeats_goes_back_to_the_earlier_template(lab):
    body = """
        start()
        build()
        maker = os.getpid()  # as a library that refuses to work in a fork
        optimizer.register_step_pre_hook(lambda *_: None if os.getpid() == maker else fail())
        train({2: kill})
    """
    output = launch(lab, body).finish()

    assert "with 3 restarts" in output
    assert passed(lab) == ["imports", "start", "loop", "start", "loop"]


@pytest.mark.slow
def test_two_ranks_go_on_from_before_they_have_met(lab):
    body = """
        torch.manual_seed(int(os.environ["RANK"]))
        start()
        assert dist.is_initialized() and dist.get_world_size() == 2
        assert dist.get_rank() == run.rank
        passed("data")
        dist.barrier()
        passed("barrier")
        build()
        train({2: kill, 7: fail})
    """
    launch(lab, body, "--nproc", 2, "--restart", "early", CALM="1").finish()
    calm = weights(lab)
    launch(lab, body, "--nproc", 2).finish()

    assert (
        passed(lab, 0) == passed(lab, 1) == ["imports", "start", "data", *["barrier", "loop"] * 3]
    )
    assert weights(lab) == calm


@pytest.mark.slow
def test_ranks_may_take_turns_with_the_device_and_their_children_keep_their_rank(lab):
    body = """
        start()
        if not (child := os.fork()):
            dist.group.WORLD  # It cannot meet the others, but is still told of them.
            os._exit(not dist.is_initialized())
        assert not os.waitpid(child, 0)[1]
        with open(__file__) as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            run.prepare(nn.ReLU())
        build()
        train()
    """
    assert "restart" not in launch(lab, body, "--nproc", 2).finish()


def test_clean_up_that_begins_after_the_template_counts_too(lab):
    body = """
        start()
        os.mkdir("cache")
        time.sleep(0.6)
        build()
        log = open("log.txt", "w")  # So the last template is that of `build`.
        try:
            train({2: fail})
        finally:
            os.rmdir("cache")
    """
    assert "with 1 restart" in launch(lab, body).finish()


def test_a_script_that_has_come_to_no_loop_reads_its_own_checkpoint_again(lab):
    body = """
        start()
        is_resumed = os.path.exists("checkpoint")
        time.sleep(0.6)
        build()
        passed(is_resumed)
        if once("checkpoint"):
            kill()
    """
    launch(lab, body).finish()

    assert passed(lab) == ["imports", "start", "False", "start", "True"]


@pytest.mark.slow
def test_a_driver_that_is_started_before_the_run_rules_out_forks(lab, driver):
    body = """
        driver = ctypes.CDLL(os.environ["DRIVER"])
        driver.cuInit(0)  # as an import may, unknown to torch
        start()
        assert not driver.cuInit(0)
        build()
        train({2: kill})
    """
    output = launch(lab, body, DRIVER=driver).finish()

    assert "restarts will be cold, and so slower: the script starts the CUDA driver" in output
    assert "with 1 restart" in output


@pytest.mark.slow
def test_forks_that_fail_before_the_loop_for_no_known_reason_are_given_up(lab, driver):
    body = """
        driver = ctypes.CDLL(os.environ["DRIVER"])
        driver.cuInit(0)
        start()
        assert not driver.cuInit(0)
        build()
        train({2: kill})
    """
    unknown = lab.folder / "other.so"
    unknown.write_bytes(Path(driver).read_bytes().replace(b"libcuda.so.1", b"libelse.so.1"))
    output = launch(lab, body, "--dir", "run", DRIVER=str(unknown)).finish()

    assert "with 3 restarts" in output
    assert [e["warm"] for e in events(lab.folder / "run", "attempt")] == [False, True, False, False]


@pytest.mark.system
def test_a_restart_takes_its_kernels_from_the_compile_cache(lab):
    body = """
        start()
        model = run.prepare(nn.Linear(3, 1))
        model.forward = torch.compile(lambda x: nn.functional.linear(x, model.weight))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        run.track(model=model, optimizer=optimizer)
        train({2: kill})
        print("in the cache:", dict(torch._dynamo.utils.counters["aot_autograd"]))
    """
    output = launch(lab, body).finish()

    assert "autograd_cache_hit" in output and "autograd_cache_miss" not in output


def test_no_attempt_begins_while_a_process_of_the_last_one_holds_a_device(lab):
    body = """
        start()
        device = open(__file__)
        fcntl.flock(device, fcntl.LOCK_EX | fcntl.LOCK_NB)
        build()

        def kill_with_large_child():
            reader, writer = os.pipe()
            if not os.fork():
                memory = b"x" * (1 << 28)  # It takes a while to die.
                os.write(writer, b"!")
                time.sleep(300)
            os.read(reader, 1)
            kill()

        train({2: kill_with_large_child, 4: kill_with_large_child})
    """
    output = launch(lab, body, "--restart", "early").finish()

    assert "with 2 restarts" in output and "BlockingIOError" not in output


@pytest.mark.slow
def test_a_template_gives_way_when_the_run_needs_its_memory(control_group, lab):
    body = """
        start()
        table = torch.ones(100 << 20)  # 400 MiB of 1,536, which the template goes on holding
        build()

        def grow():
            global table
            table, template = None, psutil.Process(os.getppid())
            more = torch.ones(100 << 20)
            while template.memory_info().rss > 100 << 20:
                time.sleep(0.01)
            torch.ones(150 << 20)
            sys.exit(3)

        train({1: kill, 3: grow})
    """
    lab.enter = control_group
    output = launch(lab, body, "--variables", "off").finish()

    assert "restart at step 3: exit code 3" in output and "with 2 restarts" in output
    assert passed(lab).count("start") == 2


def test_a_folder_that_is_in_the_way_of_a_resume_is_explained(lab):
    body = """
        start()
        build()
        for epoch in run.epochs(1):
            os.mkdir("epoch")
            for index in run.steps(9):
                if index == 3 and once("killed"):
                    kill()
    """
    assert "exist_ok=True" in launch(lab, body, "--max-restarts", "1").finish(1)
