"""`--notify` with real launches."""

import os
import signal
import socket
import subprocess
import sys

import pytest

from onward.config.settings import Settings, tidy
from onward.errors import UsageError
from onward.runs.record import Command
from onward.runs.secrets import Blanker, References
from onward.worker.start import end_current_run
from tests.faults.harness import PATIENCE, read_lines, wait_for
from tests.faults.s3_server import free_ports

RECORD = "sh -c 'cat >> events'"
# It tells when it has been called, and records the event once it is let go.
HELD = "sh -c 'touch called; until [ -e go ]; do sleep 0.02; done; cat >> events'"
HOOK = "https://chat.invalid/hooks/purple-otter"
WAITING = ["sh", "-c", "echo began; exec sleep 600"]


def told(folder, last):
    """The events, once this one has come."""
    wait_for(lambda: last in [each["event"] for each in read_lines(folder / "events")])
    return read_lines(folder / "events")


def run(lab, notify, *program, options=(), **variables):
    words = ["run", "--dir", "run", "--notify", notify, *options, "--", *program]
    return lab.onward(*words, **variables)


def test_restarts_make_one_call_and_the_finish_another(lab):
    dies_twice = 'echo >> lives; [ "$(wc -l < lives)" -gt 2 ] || kill -9 $$'
    lab.write("record", '#!/bin/sh\ncat >> events; printf "%s|" "$@" > arguments').chmod(0o755)

    output = run(lab, "./record $HOME 'a b' ; *", "sh", "-c", dies_twice).finish()

    restart, finish = told(lab.folder, "finished")
    assert (restart["event"], restart["count"], restart["exit_code"]) == ("restart", 2, None)
    assert "SIGKILL" in restart["cause"] and "2 restarts; the last" in restart["text"]
    assert (finish["restarts"], finish["exit_code"], finish["cause"]) == (2, 0, None)
    assert (finish["run"], finish["host"]) == (str(lab.folder / "run"), socket.gethostname())
    wait_for(lambda: (lab.folder / "arguments").read_text() == "$HOME|a b|;|*|")
    assert "ignores" not in output and "will need" not in output


@pytest.mark.slow
def test_the_last_call_outlives_the_exit_and_a_signal_to_every_process(lab):
    launched = run(lab, HELD, *WAITING)
    launched.wait_for_output("began")
    caller = launched.helper("onward.notify.caller")
    caller.terminate()
    launched.process.terminate()
    wait_for((lab.folder / "called").exists)
    for process in caller.children():
        process.terminate()

    assert launched.finish(75).count("--notify") == 1

    lab.write("go", "")
    (stop,) = told(lab.folder, "stopped")
    assert (stop["cause"], stop["exit_code"]) == ("SIGTERM", 75)


def test_a_container_ends_only_after_the_last_call(lab):
    unshare = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc"]
    if subprocess.run([*unshare, "true"], capture_output=True).returncode:
        pytest.skip("a container needs root")
    slow = "sh -c 'sleep 1.5; cat >> events'"

    lab.launch(*unshare, sys.executable, "-m", "onward", "run", "--notify", slow, "true").finish()

    assert [each["event"] for each in read_lines(lab.folder / "events")] == ["finished"]


def test_a_killed_launch_is_reported(lab):
    launched = run(lab, RECORD, *WAITING)
    launched.wait_for_output("began")

    os.killpg(launched.process.pid, signal.SIGKILL)

    assert told(lab.folder, "failed")[0]["cause"] == "the launch itself has died"


def test_a_killed_caller_is_replaced(lab):
    launched = run(lab, RECORD, *WAITING)
    launched.wait_for_output("began")
    (caller := launched.helper("onward.notify.caller")).kill()
    wait_for(lambda: not caller.is_running())

    launched.process.terminate()

    assert len(told(lab.folder, "stopped")) == 1


def test_a_launch_that_cannot_begin_is_reported(lab):
    run(lab, RECORD, "true", options=["--mirror", f"file://{lab.folder}/no/disk"]).finish(2)

    (failure,) = told(lab.folder, "failed")
    assert (failure["run"], failure["exit_code"]) == (None, 2)
    assert "Cannot use the mirror" in failure["cause"]


@pytest.mark.parametrize("command", ["no-such-program", "false"])
def test_a_broken_command_is_named_once_and_harms_nothing(lab, command):
    dies_once = "[ -e lived ] || { touch lived; kill -9 $$; }"

    output = run(lab, command, "sh", "-c", dies_once, PBS_JOBID="1").finish()

    assert output.count(f"--notify: {command} ") == 1


def test_no_token_is_stored_or_told_and_a_resume_can_do_without_it(lab):
    command = f"sh -c 'cat >> events; echo $0 is down; exit 1' {HOOK}"
    lab.write("project/job.sh", f'onward run --notify "{command}"')
    fails = ["sh", "-c", "echo RuntimeError: $MY_TOKEN; exit 3"]
    options, token = ["--max-restarts", "0"], {"MY_TOKEN": "abc123xyz789", "PBS_JOBID": "1"}

    def stored():
        files = [lab.folder / "events", *(lab.folder / "run").rglob("*")]
        return b"".join(file.read_bytes() for file in files if file.is_file())

    assert "<redacted> is down" in run(lab, command, *fails, options=options, **token).finish(1)
    (lab.folder / "run/source/launch-001/files/project/job.sh").stat()
    without = lab.onward("resume", "run", **token).finish(1)
    again = lab.onward("resume", "run", ONWARD_SECRET_NOTIFY=command, **token).finish(1)

    assert "going on without --notify" in without and "ONWARD_SECRET_NOTIFY" in without
    assert "going on without" not in again and "changed since" not in without + again
    assert len(told(lab.folder, "failed")) == 2
    assert b"otter" not in stored() and b"abc123" not in stored()


def test_the_batch_script_holds_no_token(lab):
    output = lab.onward("submit", "--dry-run", "--notify", f"curl {HOOK}", "--", "true").finish()

    assert '--notify="${ONWARD_SECRET_NOTIFY:?}"' in output and "otter" not in output


@pytest.mark.parametrize(
    ("command", "is_kept"),
    [
        ("./tell", True),
        (f"python {__file__} --loud", True),
        ("curl -fsS --json @- ${oc.env:WEBHOOK}", True),
        ("ntfy publish otter", False),
        ("curl -ume:otter ${oc.env:WEBHOOK}", False),
    ],
)
def test_a_command_is_stored_only_if_it_has_no_room_for_a_secret(command, is_kept):
    references, tree = References({}), {"onward": {"notify": command}, "notify": "me and you"}
    references.learn(Command("program", ["true"], "."), tree)

    assert (references.in_config(tree) == tree) == is_kept
    assert "otter" not in str(references.in_words([f"--notify={command}", "--notify", command]))


@pytest.mark.parametrize(
    "source",
    [f'onward.start(notify="curl {HOOK}")', "notify: >-\n  curl ntfy.invalid/otter"],
)
def test_an_address_in_a_script_or_a_config_is_blanked(source):
    blanked = Blanker().text(f"{source}\n# See https://docs.invalid/page")

    assert "otter" not in blanked and "docs.invalid/page" in blanked


@pytest.mark.parametrize("wrong", [f"curl '{HOOK}", "", ["curl", HOOK], True])
def test_a_wrong_command_is_refused_without_quoting_it(wrong):
    with pytest.raises(UsageError, match="--notify is no command") as refusal:
        Settings.of(tidy({"notify": wrong}))

    assert "otter" not in str(refusal.value)


def test_a_script_without_a_supervisor_reports_its_end(start, tmp_path):
    started = start(notify=f"{RECORD} {HOOK}")
    for _ in started.steps(3):
        pass

    end_current_run()

    (finish,) = told(tmp_path, "finished")
    assert (finish["step"], finish["exit_code"]) == (3, 0)
    assert "otter" not in (tmp_path / "run/run.json").read_text()


SWEEP = """
    import os, sys, onward

    for number in range(2):
        run = onward.start(device="cpu", notify="sh -c 'cat >> events'")
        for _ in run.steps(4):
            if (number, run.step, run.rank) == (1, 2, 0) and not os.path.exists("died"):
                open("died", "w").close()
                raise ValueError("once")
"""


@pytest.mark.slow
def test_a_scripts_keyword_makes_one_call_for_all_its_runs_and_ranks(lab):
    lab.onward("run", "--nproc", "2", lab.write("sweep.py", SWEEP)).finish()

    restart, finish = told(lab.folder, "finished")
    assert (restart["step"], restart["count"]) == (2, 1) and "ValueError: once" in restart["cause"]
    assert "finished 2 runs" in finish["text"]


@pytest.mark.slow
def test_a_script_without_a_supervisor_reports_its_error_and_check_reports_nothing(lab):
    script = lab.write("one.py", SWEEP.replace("range(2)", "[1]"))
    lab.python(script).finish(1)
    (failure,) = told(lab.folder, "failed")
    assert "ValueError: once" in failure["cause"]

    lab.onward("check", "--notify", RECORD, script).process.wait(PATIENCE)

    assert read_lines(lab.folder / "events") == [failure]


@pytest.mark.system
def test_several_machines_make_one_call(lab):
    place = ["--nodes", "2", "--host", "127.0.0.1", "--port", *free_ports(1)]
    both = [run(lab, RECORD, "true", options=[*place, "--node-rank", rank]) for rank in (0, 1)]

    for launched in both:
        launched.finish()

    assert len(told(lab.folder, "finished")) == 1
