"""Every command answers a path that it cannot use with one line and exit 2, and makes nothing."""

import os
import sys

import pytest

import onward
from onward.cli.main import main
from onward.worker.start import end_current_run

LONG, URL = "a" * 300, "s3://bucket/run"
OTHER_URL = "ftp://localhost/run"  # for the commands that would read a mirror at the first
WRITERS = [
    "run --dir {} -- true",
    "run --root {} -- true",
    "run --set +EXPS_PATH={} -- true",
    "run --dir {} train.py",
    "fork run --dir {}",
    "demo --root {} --json",
    "report run -o {}/page.html",
    "export run {}/model.pt",
]
READERS = [
    *(f"{name} {{}}" for name in ("show", "logs", "stop", "verify", "resume", "report", "config")),
    "diff run {}",
    "replay {} --step 0",
    "fork {}",
    "export {} model.pt",
    "ls --root {}",
    "resume --root {}",
    "show 0 --root {}",
    "run {}.py",
    "check {}.py",
    "submit --dry-run {}.py",
    "run -c {} train.py",
    "splits {}",
    "cycle -c {}",
    "pipeline torch -c {}",
]


@pytest.fixture
def refusal(monkeypatch, capfd):
    def call(command):
        monkeypatch.setattr(sys, "argv", ["onward", *command.split()])
        capfd.readouterr()
        with pytest.raises(SystemExit) as ended:
            main()
        lines = capfd.readouterr().err.splitlines()
        assert (ended.value.code, len(lines)) == (2, 1), (command, lines)
        return lines[0]

    return call


@pytest.fixture
def project(start, tmp_path):
    import torch

    run = start()
    run.track(model=torch.nn.Linear(1, 1))
    for _ in run.steps(1):
        pass
    end_current_run()
    (tmp_path / "train.py").touch()
    (tmp_path / "file").touch()
    (tmp_path / "circle").symlink_to("circle")
    return tmp_path


@pytest.mark.parametrize("path", [URL, LONG, "a/" * 2100 + "a", "file/run", "circle/run"], ids=len)
def test_a_path_that_cannot_be(project, refusal, path):
    before = sorted(os.listdir())
    for command in WRITERS + READERS:
        line = refusal(command.format(OTHER_URL if path == URL and command in READERS else path))
        assert path != URL or command not in WRITERS or "--mirror" in line, command
    assert sorted(os.listdir()) == before


def test_a_url_is_refused_wherever_a_folder_is_named(project, refusal, start, monkeypatch):
    for command in (
        "ls --root gs://b",
        "show 0 --root az://b",
        "submit --dry-run --dir gs://b train.py",
    ):
        assert "--mirror" in refusal(command)
    for name in ("dir", "root"):
        with pytest.raises(onward.UsageError, match="--mirror"):
            start(**{"dir": None, name: URL})
    monkeypatch.setenv("EXPS_PATH", URL)
    assert "--mirror" in refusal("ls")


def test_a_deleted_working_folder(project, refusal, start):
    os.mkdir("gone")
    os.chdir("gone")
    os.rmdir("../gone")
    for command in [*WRITERS, *READERS, "ls", f"run --dir {project}/new -- true"]:
        refusal(command.format("somewhere"))
    with pytest.raises(onward.UsageError, match="working folder has been deleted"):
        start()


def test_no_permission(project, lab):
    (project / "shut").mkdir(0)
    (project / "run").chmod(0o555)
    (project / "run/.lock").chmod(0o444)
    # Root may write anywhere, unless it gives that up.
    drop = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"] if not os.geteuid() else []
    for words in ("run --dir shut/new -- true", "run --dir run -- true", "verify shut/run"):
        output = lab.launch(*drop, sys.executable, "-m", "onward", *words.split()).finish(2)
        assert len(output.splitlines()) == 1
