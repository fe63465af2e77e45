"""Files that are edited while a launch lives are named, journalled and copied."""

from onward.format import JobKind, RunState
from onward.runs.folder import RunFolder
from onward.runs.launch import Launch
from onward.runs.record import Command
from tests.faults.harness import events, wait_for


def test_edits_are_reported_at_a_restart_and_at_the_end(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path / "site")
    (package := tmp_path / "site/tiles-1.0.dist-info").mkdir(parents=True)
    for name in ("train.py", "late.py", "same.py", "gone.py", "sizes.json"):
        (tmp_path / name).write_text("1\n")
    (root := tmp_path / "run").mkdir()
    command, said = Command(JobKind.SCRIPT, ["train.py", "--sizes=sizes.json"], str(tmp_path)), []
    folder = RunFolder(root, Launch(command, tmp_path / "train.py", {}), said.append)
    wait_for((root / "source/launch-001/launch.json").exists)

    (tmp_path / "train.py").write_text("2\n")
    (tmp_path / "same.py").write_text("1\n")
    (tmp_path / "gone.py").unlink()
    folder.sources.look()
    wait_for(lambda: said)
    (tmp_path / "late.py").write_text("2\n")
    (tmp_path / "sizes.json").write_text("2\n")
    package.rename(package.with_name("tiles-2.0.dist-info"))
    folder.close(RunState.FINISHED)

    first, *later = [event["files"] for event in events(root, "source_changed")]
    assert first == ["train.py"]
    assert {name for files in later for name in files} == {
        "late.py",
        str(tmp_path / "sizes.json"),
        "the version of tiles",
    }
    assert said[0].startswith("changed during this launch: train.py;")
    assert (root / "source/launch-001/files/train.py").read_text() == "1\n"
    assert (root / "source/launch-001/edit-001/train.py").read_text() == "2\n"
