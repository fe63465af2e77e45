"""Whatever stalls or strikes, a stop ends the launch, with the newest state on disk."""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys

import psutil
import pytest

import onward
from tests.faults.harness import PATIENCE, events, wait_for

_PTRACE_SEIZE = 0x4206
WAITING = ("--", "sh", "-c", "echo $$ >pid; echo ready; while :; do sleep 0.05; done")


@contextlib.contextmanager
def unread(lab, *words, stream="stdout"):
    """A launch with one stream, or both, in a pipe that nobody reads until the test does."""
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    if stream == "both":
        streams["stderr"] = subprocess.STDOUT
    command = [sys.executable, "-m", "onward", "run", "--dir", "run", *words]
    with subprocess.Popen(command, cwd=lab.folder, stdin=subprocess.DEVNULL, **streams) as process:
        try:
            yield process
        finally:
            process.kill()


@contextlib.contextmanager
def never_reported_dead(pid):
    """To its parent, a process whose tracer does not wait for it is like one in state D."""
    if ctypes.CDLL(None).ptrace(_PTRACE_SEIZE, pid, 0, 0):
        pytest.skip("tracing is not allowed here")
    try:
        yield
    finally:
        os.kill(pid, signal.SIGKILL)
        while not os.WIFSIGNALED(os.waitpid(pid, 0)[1]):
            pass


@pytest.mark.parametrize(("stream", "program"), [("stdout", "yes"), ("both", "yes >&2")])
def test_a_stalled_reader_does_not_hold_up_the_time_limit(lab, stream, program):
    with unread(lab, "--time-limit", "0.5s", "--", "sh", "-c", program, stream=stream) as process:
        assert process.wait(PATIENCE) == 75
        assert stream == "both" or b"the last output was not read" in process.stderr.read()
    assert events(lab.folder / "run", "stopped")[0]["cause"] == "the time limit"


def test_a_program_gets_to_its_end_past_a_stalled_reader_who_then_misses_nothing(lab):
    with unread(lab, "--", "seq", "60000") as process:
        wait_for(lambda: events(lab.folder / "run", "finished"))
        assert process.stdout.read().split() == [b"%d" % n for n in range(1, 60001)]
        assert process.wait(PATIENCE) == 0


@pytest.mark.parametrize(
    ("number", "name"),
    [(signal.SIGXCPU, "SIGXCPU"), (signal.SIGQUIT, "SIGQUIT"), (40, "signal 40")],
)
def test_any_signal_that_would_end_the_supervisor_is_a_stop(lab, number, name):
    launched = lab.launch(
        "env", "--default-signal", sys.executable, "-m", "onward", "run", *WAITING
    )
    launched.wait_for_output("ready")
    launched.process.send_signal(number)
    assert f"stopping for {name}" in launched.finish(75)


def test_sigusr2_is_passed_on_and_an_ignored_signal_stays_ignored(lab):
    program = "trap 'echo saving; exit' USR2; echo ready; while :; do sleep 0.05; done"
    launched = lab.launch("nohup", sys.executable, "-m", "onward", "run", "--", "sh", "-c", program)
    launched.wait_for_output("ready")
    launched.process.send_signal(signal.SIGHUP)
    launched.process.send_signal(signal.SIGUSR2)
    output = launched.finish(75)
    assert "stopping for SIGUSR2" in output
    assert "saving" in output


def test_a_stop_leaves_behind_a_program_that_outlives_sigkill(lab):
    launched = lab.onward("run", "--grace", "0.1s", *WAITING)
    launched.wait_for_output("ready")
    with never_reported_dead(int((lab.folder / "pid").read_text())):
        launched.process.terminate()
        assert "after SIGKILL, and is left behind" in launched.finish(75)


@pytest.mark.slow
def test_the_state_goes_to_disk_before_a_stuck_worker_is_waited_for(victim):
    # With --resume-at epoch, the first snapshot is taken whatever the machine's speed.
    options = ("--save-every", "1h", "--resume-at", "epoch", "--hang-timeout", "8s")
    launched = victim.run(*options, faults={"forward 9": "print('pid', os.getpid()); pause('no')"})
    launched.wait_for_output("paused")
    worker = psutil.Process(int(launched.output.partition("pid ")[2].split()[0]))
    with never_reported_dead(worker.pid):
        failures = events(victim.folder, "failure")
        assert not events(victim.folder, "checkpoint")
        worker.kill()
        launched.wait_until(lambda: events(victim.folder, "checkpoint"))
        assert events(victim.folder, "failure") == failures, "it still waits for the worker"
        launched.process.terminate()
        assert "left behind" in launched.finish(75)


@pytest.mark.slow
def test_a_stop_waits_only_the_grace_period_for_a_worker_that_no_signal_reaches(victim):
    faults = {"forward 5": "print('stopping myself'); kill(signal.SIGSTOP)"}
    launched = victim.run("--hang-timeout", "1h", "--grace", "1s", faults=faults)
    launched.wait_for_output("stopping myself")
    launched.process.terminate()
    assert "stopped and saved at step" in launched.finish(75)


def test_sigusr2_to_every_process_saves_that_very_step(victim):
    launched = victim.run(faults={"forward 2": "pause()"}, workers=1)
    launched.wait_for_output("paused")
    for process in [launched.process, *launched.descendants()]:
        process.send_signal(signal.SIGUSR2)
    launched.wait_for_output("stopping for SIGUSR2")
    victim.lab.write("go", "")
    assert "restart" not in launched.finish(75)
    assert onward.load(victim.folder).step == 3
