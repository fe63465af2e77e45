import json
import shutil
import subprocess
from importlib import metadata

import pytest

from onward.runs import provenance as provenance
from onward.runs.paths import RunPaths
from onward.runs.provenance import LaunchPaths, record_launch


class Project:
    def __init__(self, folder):
        self.folder = folder
        self.run = RunPaths(folder / "runs/train/000")

    def write(self, *names, content="x = 1\n"):
        for name in names:
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / name).write_text(content)

    def launch(self, number=0, *arguments):
        command = ["train.py", *arguments]
        return record_launch(self.run, number, self.folder / "train.py", command, "lr: 0.1\n")

    def record(self):
        return json.loads(LaunchPaths.of(self.run, 0).record.read_text())

    def copied(self):
        top = LaunchPaths.of(self.run, 0).files
        return sorted(str(path.relative_to(top)) for path in top.rglob("*") if path.is_file())

    def all_stored(self):
        return "".join(path.read_text() for path in self.run.source.rglob("*") if path.is_file())

    def git(self, *arguments):
        identity = ["-c", "user.name=A", "-c", "user.email=a@example.invalid"]
        return subprocess.check_output(["git", *identity, *arguments], text=True).strip()


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    project = Project(tmp_path)
    project.write("train.py", content="import json\nfrom nets.point import Net\n")
    project.write("nets/point.py", content="from . import layers\n")
    project.write("nets/layers.py")
    return project


def test_a_launch_is_recorded(project):
    assert project.launch(0, "--fast") == []
    record = project.record()
    assert record["command"] == ["train.py", "--fast"]
    assert record["packages"]["pyyaml"] == metadata.version("PyYAML")
    assert record["hardware"]["memory_bytes"] > 0
    assert LaunchPaths.of(project.run, 0).config.read_text() == "lr: 0.1\n"


def test_only_the_projects_own_source_is_copied(project):
    own = ["config.yml", "data/reader.py", "tools/prepare.sh", "version_2/net.py"]
    project.write("logs/version_0/hparams.yaml", "logs/version_0/config.yaml")
    project.write(*own, ".env", "secrets.yml", "key.json", "data/labels.yml", "data/scan.ply")
    project.write("env/pyvenv.cfg", "env/lib/site.py", "old/run.json", "old/source/train.py")
    project.write("huge.py", content="#" * (provenance.MAX_FILE_BYTES + 1))
    (project.folder / "loop").symlink_to(project.folder)
    project.launch()
    assert project.copied() == sorted([*own, "nets/layers.py", "nets/point.py", "train.py"])


def test_in_the_home_folder_only_what_the_script_imports_is_copied(project, monkeypatch):
    monkeypatch.setenv("HOME", str(project.folder))
    project.write("taxes.py", "other_project/train.py")
    project.launch()
    assert project.copied() == ["nets/layers.py", "nets/point.py", "train.py"]


def test_in_a_huge_project_the_imported_modules_come_first(project, monkeypatch):
    monkeypatch.setattr(provenance, "MAX_FILES", 4)
    project.write("a.py", "b.py", "c.py")
    project.launch()
    assert project.copied() == ["a.py", "nets/layers.py", "nets/point.py", "train.py"]
    assert project.record()["source"]["complete"] is False


def test_changes_are_counted_from_the_launch_before(project):
    project.launch(0)
    assert project.launch(1) == []
    project.write("nets/point.py", "new.py", content="x = 2\n")
    (project.folder / "nets/layers.py").unlink()
    assert project.launch(3) == ["nets/layers.py", "nets/point.py", "new.py"]
    assert project.launch(4) == []


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_the_commit_and_diff_are_recorded_without_credentials(project):
    project.write(".env", "deploy/.env.prod")
    project.git("init", "--quiet", "--initial-branch=trunk")
    project.git("remote", "add", "origin", "https://me:hunter2@example.invalid/a.git?t=hunter2")
    project.git("add", "--force", ".")
    project.git("commit", "--quiet", "--message=Begin")
    project.write(".env", "deploy/.env.prod", content="PASSWORD=hunter2\n")
    project.write("nets/layers.py", content="x = 2\n")
    project.launch()

    assert project.record()["git"] == {
        "commit": project.git("rev-parse", "HEAD"),
        "branch": "trunk",
        "remotes": {"origin": "https://example.invalid/a.git"},
    }
    assert "-x = 1\n+x = 2\n" in LaunchPaths.of(project.run, 0).diff.read_text()
    assert "hunter2" not in project.all_stored()


def test_secrets_from_the_environment_are_not_stored(project, monkeypatch):
    monkeypatch.setenv("HUB_TOKEN", "made-up-token")
    monkeypatch.setenv("DATABASE", "sql://me:made-up-password@db")
    monkeypatch.setenv("ANYTHING", "made-up-other")
    project.launch(0, "--token=made-up-token", "sql://me:made-up-password@db")
    assert project.record()["command"][1:] == ["--token=<redacted>", "sql://me:<redacted>@db"]
    assert "made-up" not in project.all_stored()


def test_git_and_nvidia_smi_are_optional(project, monkeypatch):
    monkeypatch.setenv("PATH", str(project.folder / "nothing"))
    project.launch()
    assert (project.record()["git"], project.record()["hardware"]["gpus"]) == (None, [])


def test_a_failure_is_a_warning(project, caplog):
    project.write("runs/train/000/source")
    assert project.launch() == []
    assert "is incomplete" in caplog.text
