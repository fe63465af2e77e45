"""Exit code 0 means that every step was trained, whatever the script does to the contrary."""

import pytest

import onward
from tests.faults.harness import events

HEADER = """\
import contextlib, os, signal, sys, torch, onward
run = onward.start()
model = run.prepare(torch.nn.Linear(1, 1))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
run.track(model=model, optimizer=optimizer)
train = run.loader(torch.ones(8, 1), 1)
val = run.loader(torch.ones(1, 1), 1, training=False)

def at(step, times=1):
    # True for the first few times that the run comes to this step.
    marks = [f"mark-{step}-{run.rank}-{n}" for n in range(times)]
    mark = next((mark for mark in marks if not os.path.exists(mark)), None)
    return run.step == step and mark and not open(mark, "w").close()

def update(x):
    run.update(optimizer, lambda x: model(x).square().mean(), x)
"""


def script(lab, body):
    return lab.write("train.py", HEADER + lab.write("body.py", body).read_text())


def test_nothing_that_the_script_catches_drops_a_step_and_no_kill_drops_a_sample(lab):
    body = """
        def loss(x):
            if at(5, times=5):
                os.kill(os.getpid(), signal.SIGKILL)
            return model(x).mean()

        def one_pass():
            try:
                for x in train:
                    if at(10):
                        raise OSError
                    if at(29):
                        model.bias.data.fill_(torch.inf)
                    with contextlib.suppress(BaseException):
                        run.update(optimizer, loss, x)
                    if at(20):
                        os._exit(0)
            finally:
                return

        signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
        for epoch in run.epochs(6):
            one_pass()
            if run.step == 40:
                os.kill(os.getpid(), signal.SIGTERM)
        print("trained", run.step)
    """
    output = lab.onward("run", "--dir", "run", script(lab, body)).finish(75)

    assert "saved at step 40" in output
    assert "the script's own handler is not called" in output
    assert output.count("restart at step 5: killed by SIGKILL") == 5
    assert not events(lab.folder / "run", "out_of_memory")
    assert "the script has caught it" in output
    assert "restart at step 29: model/bias turned non-finite" in output
    assert "trained" not in output.replace("untrained", "")


@pytest.mark.slow
def test_a_bug_at_the_third_step_of_every_process_fails_with_its_traceback(lab):
    body = """
        for step in run.steps(40):
            os.environ["STEPS"] = os.environ.get("STEPS", "") + "."
            assert len(os.environ["STEPS"]) < 3
    """
    output = lab.onward("run", "--save-every", "1step", script(lab, body)).finish(1)

    assert "failed at step 6 after 3 tries: AssertionError" in output
    assert output.count("Traceback") == 1


@pytest.mark.slow
@pytest.mark.parametrize("options", [["--nproc", "2"], ["--max-restarts", "0"]])
def test_a_validation_that_always_fails_leaves_its_pass_saved(lab, options):
    body = """
        for epoch in run.epochs(3):
            for x in train:
                update(x)
            run.evaluate(lambda x: x.mean() + 1 // (run.epoch - run.world_size + 1), val)
    """
    output = lab.onward("run", "--dir", "run", *options, script(lab, body)).finish(1)

    assert "ZeroDivisionError" in output
    assert onward.load(lab.folder / "run").step == (16 if "--nproc" in options else 8)


@pytest.mark.slow
def test_an_exit_is_a_break_only_in_the_loop_and_of_the_scripts_own_accord(lab):
    body = """
        try:
            for step in run.steps(30):
                if at(4):
                    raise OSError
                if at(12):
                    signal.signal(signal.SIGUSR1, lambda *_: sys.exit(0))
                    os.kill(os.getpid(), signal.SIGUSR1)
                if step == 20:
                    sys.exit(0)
        except OSError:
            sys.exit(0)
    """
    output = lab.onward("run", "--dir", "run", script(lab, body)).finish(75)
    assert "restart at step 4" in output
    assert "finished at step 21" in lab.onward("resume", "run").finish()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("before", "inside", "code"),
    [
        ("signal.signal(15, lambda *_: sys.exit(0)); os.kill(os.getpid(), 15)", "pass", 75),
        ("", "raise OSError", 1),
    ],
)
def test_plain_python_exits_with_0_only_if_it_has_finished(lab, before, inside, code):
    body = f"""
        log = open("log", "w")
        log.write("flushed at exit")
        {before}
        with contextlib.suppress(OSError):
            for step in run.steps(9):
                {inside}
    """
    lab.python(script(lab, body)).finish(code)
    assert (lab.folder / "log").read_text() == "flushed at exit"
