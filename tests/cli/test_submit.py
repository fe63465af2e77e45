import json
import os
import shlex
import signal
import subprocess

import click
import pytest
from click.testing import CliRunner

from onward.cli import run, submit
from onward.errors import OnwardError, UsageError
from onward.slurm.submit import slurm_time


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (tmp_path / "train.py").write_text("def main(config): pass\nmain({})\n")
    (tmp_path / "more.yml").write_text("lr: 1\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{tmp_path}:/bin")


def call(*words):
    return CliRunner().invoke(submit.command, words, catch_exceptions=False).stdout


def directives(*words):
    lines = call("--dry-run", *words).splitlines()
    return [line.removeprefix("#SBATCH ") for line in lines if line.startswith("#SBATCH ")]


def launch_of(arguments):
    with run.command.make_context("run", list(arguments)) as context:
        return run.launch_of(**context.params)


def sbatch(tmp_path, script):
    (tmp_path / "sbatch").write_text(f"#!/bin/sh\n{script}\n")
    (tmp_path / "sbatch").chmod(0o755)


def test_the_options_of_sbatch_become_directives(tmp_path):
    more = ["--sbatch=--mail-type=END", "--sbatch", "exclusive", "--sbatch", "-w a[1-2]"]
    assert directives("-t", "1h30m", "--nodes", "2:4", "-p", "gpu", *more, "train.py") == [
        "--ntasks-per-node=1",
        "--open-mode=append",
        "--requeue",
        "--job-name=train",
        f"--chdir={tmp_path}",
        "--nodes=2-4",
        "--time=1:30:00",
        "--partition=gpu",
        "--mail-type=END",
        "--exclusive",
        '-w "a[1-2]"',
    ]
    (tmp_path / "wide.yml").write_text("onward: {nodes: 3}")
    assert "--nodes=3" in directives("-c", "wide.yml", "train.py")
    assert "--requeue" not in directives("--sbatch=--no-requeue", "train.py")
    assert r'--job-name="a \"b\" \\ #c"' in directives("--name", r'a "b" \ #c', "train.py")


@pytest.mark.parametrize(
    "line",
    [
        "--nodes 2 --no-tensorboard --deterministic -c more.yml --set lr=2 --set +a=- train.py",
        """--name '$(x) "y"' train.py --time 5 --dry-run -- "it's" '' '*'""",
        "train.py:main --seed 1 --name wide -- --own",
        "--checkpoints '*.pt' --resume-with '--ckpt {checkpoint}' -- sh -c 'a\n#SBATCH b'",
    ],
)
def test_the_job_runs_what_onward_run_would(line, monkeypatch):
    monkeypatch.setattr("time.time", lambda: 1.0)  # A function's command says when it was typed.
    script = call("--dry-run", "--mem", "4G", *shlex.split(line))
    words = shlex.split(script.partition("\nsrun ")[2])
    assert launch_of(words[words.index("run") + 1 :]) == launch_of(shlex.split(line))


def test_slurms_times_keep_their_meaning():
    for text in ("90", "1:30", "4:00:00", "2-12", "1-0:30:00", "UNLIMITED"):
        assert slurm_time(text) == text
    assert [slurm_time(text) for text in ("61s", "2d")] == ["0:02:00", "48:00:00"]


@pytest.mark.parametrize(
    ("words", "told"),
    [
        (["--time", "1.5", "train.py"], "expected minutes"),
        (["--time", "soon", "train.py"], "expected minutes"),
        (["--nodes", "0", "train.py"], "--nodes is '0'"),
        (["--keep", "few", "train.py"], "--keep is 'few'"),
        (["--partition", "a\nrm b", "train.py"], "one line"),
        (["--sbatch", "--wrap=x", "train.py"], "cannot take --wrap"),
        (["--sbatch", "; x", "train.py"], "expected one option"),
        (["--node-rank", "0", "train.py"], "Leave --node-rank out"),
        (["--array", "0-3", "--dir", "a", "train.py"], "Every task"),
        (["--output", "logs/%j.out", "train.py"], "Make the folder"),
        (["trian.py"], "Did you mean 'train.py'"),
    ],
)
def test_mistakes_are_found_before_the_queue(words, told):
    with pytest.raises(UsageError, match=told):
        call(*words)


def test_the_script_goes_to_sbatch_without_the_variables_of_a_surrounding_job(
    tmp_path, monkeypatch
):
    sbatch(tmp_path, "cat > given; env > variables; echo '812;cluster'")
    for name in ("SLURM_JOB_ID", "SLURM_CPU_BIND", "SLURM_CONF"):
        monkeypatch.setenv(name, "1")
    printed = json.loads(call("--json", "train.py"))
    assert printed == {"job": "812", "script": (tmp_path / "given").read_text()}
    variables = (tmp_path / "variables").read_text().splitlines()
    assert [line for line in variables if line.startswith("SLURM_")] == ["SLURM_CONF=1"]
    assert json.loads(call("--json", "--dry-run", "train.py")) == {**printed, "job": None}
    assert not os.path.exists("runs")


def test_a_missing_or_refusing_sbatch_is_an_error(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(OnwardError, match="--dry-run"):
        call("train.py")
    sbatch(tmp_path, "exit 1")
    with pytest.raises(OnwardError, match="sbatch has failed"):
        call("train.py")


def test_no_option_of_sbatch_hides_one_of_onward_run():
    options = [each for each in submit.command.params if isinstance(each, click.Option)]
    spellings = [spelling for option in options for spelling in option.opts]
    assert len(set(spellings)) == len(spellings)


def test_device_ids_is_another_spelling_of_gpus():
    assert launch_of(["--device_ids", "2,3", "train.py"]) == launch_of(["--gpus=2,3", "train.py"])
    with pytest.raises(UsageError, match="commas"):
        launch_of(["--device_ids", "2", "3", "train.py"])


def run_script(tmp_path, script, srun, **variables):
    """Start a batch script, with a shell script in the place of srun."""
    (tmp_path / "srun").write_text(f"#!/bin/sh\n{srun}\n")
    (tmp_path / "srun").chmod(0o755)
    environment = {"PATH": os.environ["PATH"], **variables}
    return subprocess.Popen(["bash", "-c", script], env=environment, stdout=subprocess.PIPE)


def test_secrets_reach_the_job_by_its_environment_and_not_by_its_script(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", {"PATH": os.environ["PATH"], "HF_TOKEN": "MADEUP-hub"})
    sbatch(tmp_path, "cat > given; env | grep MADEUP > variables; echo 812")
    words = ["MY_TOKEN=MADEUP'$x\"", "true", "it's=MADEUP-hub", "", "--password", "MADEUP"]
    call("--sbatch=--export=A=1,B_TOKEN=MADEUP-b", "--", *words)
    script = (tmp_path / "given").read_text()
    variables = dict(line.split("=") for line in (tmp_path / "variables").read_text().splitlines())

    assert "MADEUP" not in script
    assert "--export=A=1,B_TOKEN,MY_TOKEN,HF_TOKEN,ONWARD_SECRET_PASSWORD\n" in script
    assert variables["B_TOKEN"] == "MADEUP-b"
    with run_script(tmp_path, script, 'printf "%s\\n" "$@"', **variables) as job:
        assert job.stdout.read().decode().splitlines()[-len(words) :] == words


@pytest.mark.parametrize(("ending", "code"), [('echo 0 > "$ONWARD_EXIT_FILE"', 0), (":", 3)])
def test_the_script_passes_a_warning_on_and_exits_as_the_run_does(tmp_path, ending, code):
    srun = f"""
        trap 'echo warned; {ending}; exit 3' USR1
        echo ready
        for _ in $(seq 3000); do sleep 0.02; done
    """
    with run_script(tmp_path, call("--dry-run", "train.py"), srun) as job:
        assert job.stdout.readline() == b"ready\n"
        job.send_signal(signal.SIGTERM)
        job.send_signal(signal.SIGUSR1)
        assert job.stdout.readline() == b"warned\n"
        assert job.wait() == code


def test_a_signal_that_srun_would_not_pass_on_is_sent_to_the_run_itself():
    for asked, given in [("B:TERM@90", "TERM@90"), ("RB:15", "R:15"), ("B:USR1@9", "B:USR1@9")]:
        assert f"--signal={given}" in directives(f"--sbatch=--signal={asked}", "train.py")
