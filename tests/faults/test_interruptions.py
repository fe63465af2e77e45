import os
import re
import signal
import sys

import pexpect
import psutil
import pytest

import onward
from tests.faults.conftest import Victim
from tests.faults.harness import events, is_gone, read_lines, wait_for


def steps_begun(output):
    return [int(step) for step in re.findall(r"^step (\d+)", output, re.M)]


@pytest.mark.slow
@pytest.mark.parametrize("options", [[], ["--save-every", "1step", "--set", "workers=2"]])
def test_a_kill_at_every_position_leaves_no_trace(victim, undisturbed, options):
    output = victim.run(*options, faults={"*": "kill()"}).finish()

    assert victim.outcome() == undisturbed
    marks = [path.name for path in victim.folder.with_name("run-marks").iterdir()]
    kinds = {"before", "top", "forward", "backward", "updated", "validation", "bottom", "snapshot"}
    assert {mark.split()[0] for mark in marks} == {*kinds, "after"}
    assert len(marks) > 50
    assert output.count("killed by SIGKILL; lost") == len(marks)
    assert [attempt["warm"] for attempt in events(victim.folder, "attempt")].count(False) == 1
    assert not events(victim.folder, "out_of_memory")
    # After "backward" and "updated", at least the step in flight has left its loss.
    assert len(re.findall(r"; lost .*; \d+ redone steps? matched", output)) >= 2 * 12
    assert [row["step"] for row in read_lines(victim.folder / "metrics.jsonl")] == [*range(13)]


@pytest.mark.slow
def test_each_kind_of_crash_is_named_and_leaves_no_trace(victim, undisturbed):
    faults = {
        # This would hang a plain fork: OpenMP's threads do not come along.
        "import": "torch.set_num_threads(2); torch.ones(1 << 20).sum(); torch.set_num_threads(1)",
        "forward 1": "import ctypes; ctypes.string_at(0)",
        "backward 3": "os.abort()",
        "updated 5": "raise KeyError('once')",
        "sample 7": "kill()",
        "sample 9": "raise OSError('a passing fault')",
        "updated 9": "os._exit(0)",
        "updated 10": "os.kill(os.getppid(), signal.SIGKILL); time.sleep(60)",
    }
    output = victim.run(faults=faults, workers=2).finish()

    assert victim.outcome() == undisturbed
    assert re.search(
        r"restart at step 1: segmentation fault .*; lost \d steps? and [\d.]+ s", output
    )
    for cause in (
        "abort",
        "KeyError: 'once' (victim.py:",
        "DataLoader worker",
        "before the last save",
    ):
        assert cause in output
    assert "Traceback" not in output
    assert "skipped" not in output
    logs = "".join(path.read_text() for path in (victim.folder / "logs").iterdir())
    assert "in string_at" in logs
    assert "Traceback" in logs
    assert steps_begun(logs).count(11) == 1


@pytest.mark.slow
def test_where_a_fork_is_unsafe_restarts_are_cold_and_say_why(victim, undisturbed):
    thread = "threading.Thread(target=time.sleep, args=[999], name='uploader', daemon=True).start()"
    output = victim.run(
        faults={"import": f"import threading; {thread}", "forward 6": "kill()"}
    ).finish()

    assert victim.outcome() == undisturbed
    assert output.count("restarts will be cold") == 1
    assert "'uploader'" in output
    assert [attempt["warm"] for attempt in events(victim.folder, "attempt")] == [False, False]


@pytest.mark.slow
def test_the_whole_job_is_killed_and_a_second_launch_is_refused(victim, undisturbed):
    first = victim.run(faults={"forward 6": "pause('never')"}, workers=2)
    first.wait_for_output("paused")
    first.wait_until(lambda: events(victim.folder, "checkpoint"))

    refusal = victim.run().finish(2)
    assert f"in use by process {first.process.pid}" in refusal

    processes = first.descendants()
    assert len(processes) >= 5
    first.process.kill()
    wait_for(lambda: all(map(is_gone, processes)), "the end of every process")

    output = victim.run().finish()
    assert steps_begun(output)[0] == 4
    assert victim.outcome() == undisturbed


@pytest.mark.slow
def test_the_whole_job_is_killed_in_the_middle_of_a_write(victim, undisturbed):
    options = ["--save-every", "1step", "--set", "ballast=8000000"]
    first = victim.run(*options, faults={"after": "pause('never')"})
    checkpoints = victim.folder / "checkpoints"

    def is_frozen_in_mid_write():
        if not (events(victim.folder, "checkpoint") and list(checkpoints.glob(".incoming*/*"))):
            return False
        first.process.send_signal(signal.SIGSTOP)
        wait_for(lambda: psutil.Process(first.process.pid).status() == psutil.STATUS_STOPPED)
        if list(checkpoints.glob(".incoming*/*")):
            return True
        first.process.send_signal(signal.SIGCONT)
        return False

    first.wait_until(is_frozen_in_mid_write)
    first.end()
    victim.run(*options).finish()
    assert victim.outcome() | {"tripwire": undisturbed["tripwire"]} == undisturbed
    assert all(path.name.startswith("step-") for path in checkpoints.iterdir())


@pytest.mark.slow
def test_stop_signals_save_and_repeat_no_step(victim, undisturbed):
    def to_everyone(launched, number):
        for process in [launched.process, *launched.descendants()]:
            process.send_signal(number)

    def to_the_group(launched, number):
        os.killpg(launched.process.pid, number)

    done = []
    for step, send, number, code in [
        (1, to_everyone, signal.SIGTERM, 75),
        (3, to_the_group, signal.SIGINT, 130),
    ]:
        launched = victim.run(faults={f"forward {step}": f"pause('go{step}')"}, workers=2)
        launched.wait_for_output("paused")
        send(launched, number)
        launched.wait_for_output("stopping")
        victim.lab.write(f"go{step}", "")
        output = launched.finish(code)
        assert f"saved at step {step + 1}" in output
        assert "restart" not in output
        done += steps_begun(output)
    done += steps_begun(victim.run(faults={"backward 5": "kill(signal.SIGUSR1)"}).finish(75))
    done += steps_begun(victim.plain(faults={"updated 8": "kill(signal.SIGTERM)"}).finish(75))
    done += steps_begun(victim.lab.onward("resume", victim.folder).finish())

    assert done == [*range(12)]
    assert victim.outcome() == undisturbed


@pytest.mark.slow
def test_a_stop_does_not_wait_for_a_long_validation(victim, undisturbed):
    faults = {
        "validation 0 0": "kill(signal.SIGTERM); time.sleep(1.1)",
        "validation 0 4": "pause()",
    }
    first = victim.run(faults=faults).finish(75)
    second = victim.run().finish()

    assert steps_begun(first + second) == [*range(12)]
    assert victim.outcome() == undisturbed


def test_a_second_ctrl_c_ends_it_at_once_and_a_time_limit_stops_it(victim):
    launched = victim.run(faults={"forward 2": "pause('never')"})
    launched.wait_for_output("paused")
    processes = launched.descendants()
    launched.process.send_signal(signal.SIGINT)
    launched.wait_for_output("second Ctrl-C")
    launched.process.send_signal(signal.SIGINT)
    launched.finish(130)
    assert all(map(is_gone, processes))

    assert "time limit" in victim.run("--time-limit", "0.5s", epochs=10**6).finish(75)


def test_a_bug_that_comes_back_fails_after_three_tries(victim):
    output = victim.run(faults={"updated 6!": "print('try'); 1 / 0", "forward 2": "kill()"}).finish(
        1
    )

    assert output.count("try\n") == 3
    assert output.count("Traceback") == 1
    assert 'victim.py", line' in output
    assert "onward/loop" not in output
    assert "onward replay run --step 6" in output
    assert events(victim.folder, "checkpoint")[-1]["step"] >= 4


@pytest.mark.parametrize(
    ("text", "code", "tries", "shown"),
    [
        ("import no_such_module", 1, 3, "ModuleNotFoundError"),
        ("import argparse; argparse.ArgumentParser().parse_args(['-x'])", 2, 1, "unrecognized"),
        ("raise SystemExit(3)", 1, 3, "exit code 3"),
    ],
)
def test_a_bug_before_the_first_step(lab, text, code, tries, shown):
    output = lab.onward("run", lab.write("bug.py", f"print('try')\n{text}")).finish(code)

    assert output.count("try\n") == tries
    assert output.count("Traceback") == (shown == "ModuleNotFoundError")
    assert shown in output
    assert "<string>" not in output


@pytest.mark.slow
def test_a_finished_run_trains_nothing_and_goes_on_with_more_epochs(victim, undisturbed):
    victim.run(epochs=2).finish()
    before = victim.outcome()
    assert steps_begun(victim.run(epochs=2).finish()) == []
    assert victim.outcome() == before

    output = victim.lab.onward("resume", victim.folder, "--set", "epochs=3").finish()
    assert "epochs: 2 -> 3" in output
    assert steps_begun(output) == [8, 9, 10, 11]
    assert victim.outcome() == undisturbed


def test_the_script_sees_what_it_would_under_python(lab):
    lab.write("tools/neighbour.py", "")
    script = """
        import os, sys, neighbour, __main__
        print(sys.argv, os.getcwd(), __name__, __file__, __main__.__dict__ is globals(), sys.path)
    """
    lab.write("tools/look.py", script)
    words = ["tools/look.py", "--seed", "a b", "--", "-c", "é"]
    expected = lab.python(*words).finish()

    assert expected in lab.onward("run", *words).finish()
    assert expected in (lab.folder / "runs/look/000/logs/attempt-001.log").read_text()


@pytest.mark.slow
def test_on_a_terminal_there_is_a_bar_and_a_debugger_is_no_hang(lab):
    script = """
        import time, onward
        data = open("data.txt", "rb", buffering=0)
        run = onward.start(dir="here", hang_timeout="3s")
        line = data.read()
        for step in run.steps(10**6):
            time.sleep(0.01)
            if open("go").read():
                breakpoint()
                break
    """
    lab.write("data.txt", "first")
    lab.write("go", "")
    words = ["-m", "onward", "run", str(lab.write("look.py", script))]
    environment = {**os.environ, "TERM": "xterm"}
    with pexpect.spawn(
        sys.executable, words, cwd=lab.folder, timeout=200, env=environment
    ) as shell:
        shell.expect(r"% +step [\d,]+/1,000,000, [\d.]+ steps/s, .* left")
        os.kill(
            max(psutil.Process(shell.pid).children(recursive=True), key=depth).pid, signal.SIGKILL
        )
        shell.expect("restart at step")
        lab.write("go", "now")
        shell.expect_exact("(Pdb)")
        shell.sendline("time.sleep(4.5); print(line * 2)")
        shell.expect("firstfirst")
        shell.sendline("continue")
        shell.expect("finished")
        shell.expect(pexpect.EOF)
        assert shell.wait() == 0
    # A busy machine may add a stall of its own, which is rightly a hang.
    failures = events(lab.folder / "here", "failure")
    assert [failure["kind"] for failure in failures].count("killed") == 1
    assert not any("pdb.py" in failure["report"] for failure in failures)
    assert "\x1b" not in "".join(p.read_text() for p in (lab.folder / "here/logs").iterdir())
    assert not (lab.folder / "runs").exists()


def depth(process):
    return len(process.parents())


def test_an_exception_that_the_script_swallows_does_not_finish_the_run(lab):
    script = """
        import os, onward
        run = onward.start()
        try:
            for step in run.steps(9):
                if step == 4 and not os.path.exists("once"):
                    open("once", "w").close()
                    raise OSError
        except OSError:
            pass
    """
    output = lab.onward("run", lab.write("careless.py", script)).finish()
    assert "To end a loop early, use break" in output
    assert "finished at step 9" in output


def test_what_a_program_starts_in_a_session_of_its_own_ends_too(lab):
    script = """
        import subprocess, time
        print("stray", subprocess.Popen(["sleep", "999"], start_new_session=True).pid)
        time.sleep(999)
    """
    launched = lab.onward("run", lab.write("parent.py", script))

    def strays(count):
        found = re.findall(r"stray (\d+)\n", launched.output)
        return len(found) == count and psutil.Process(int(found[-1]))

    first = launched.wait_until(lambda: strays(1))
    first.parent().kill()
    second = launched.wait_until(lambda: strays(2))
    wait_for(lambda: is_gone(first))
    launched.process.kill()
    wait_for(lambda: is_gone(second))


@pytest.mark.system
def test_a_compiled_deterministic_run_resumes_exactly_under_plain_keys(lab):
    calm, killed = Victim(lab, "calm"), Victim(lab)
    faults = {"before!": "assert torch.are_deterministic_algorithms_enabled()"}
    calm.run("--deterministic", faults=faults, compile=True, samples=32).finish()
    faults["backward 6"] = "kill()"
    killed.run("--deterministic", faults=faults, compile=True, samples=32).finish()

    assert killed.outcome() == calm.outcome()
    assert "0.weight" in onward.load(killed.folder)["model"]
