import json
import shutil
import threading

import pytest
import torch
from click.shell_completion import ShellComplete
from click.testing import CliRunner

import onward
from onward.cli import export
from onward.cli.verify import command
from onward.store.audit import audit
from onward.worker.start import end_current_run


def verify(*words):
    result = CliRunner().invoke(
        command, [*map(str, words), "--json"], catch_exceptions=False, standalone_mode=False
    )
    report = json.loads(result.stdout)
    assert result.return_value == (0 if report["sound"] else 1)
    return {found["name"]: found["damage"] for found in report["checkpoints"]}


@pytest.fixture
def checkpoints(start):
    run = start(save_every="1step", keep="all")
    run.track(model=torch.nn.Linear(2, 2))
    for _ in run.steps(3):
        run.save("kept")
    return run.dir / "checkpoints"


def test_each_kind_of_damage_is_named(checkpoints):
    assert list(verify("run").values()) == [None] * 4
    flipped = checkpoints / "step-000000001/state.safetensors"
    flipped.write_bytes(flipped.read_bytes()[:-1] + b"!")
    (checkpoints / "step-000000002/state.safetensors").write_bytes(b"cut")
    (checkpoints / "kept/manifest.json").unlink()
    shutil.rmtree(checkpoints / "step-000000003")
    (checkpoints / ".incoming-0").mkdir()
    (checkpoints / ".incoming-0/state.safetensors").write_bytes(b"half")
    found = verify("run")
    assert "has 3 bytes" in found.pop("step-000000002")
    assert found == {
        "step-000000001": "state.safetensors does not match its checksum",
        "kept": "manifest.json is missing",
        "checkpoints": "the run was saved at step 3, but that checkpoint is gone",
    }
    assert list(verify(flipped.parent)) == ["step-000000001"]


def test_verify_and_export_find_and_complete_runs_under_any_root(start):
    run = start(dir=None, root="logs", name="wide")
    run.track(model=torch.nn.Linear(2, 2))
    list(run.steps(1))
    end_current_run()
    assert verify("wide", "--root", "logs") == {"step-000000001": None}
    export.command(["wide", "a.pt", "--root", "logs"], standalone_mode=False)
    assert list(onward.load("a.pt")) == ["weight", "bias"]
    for each in command, export.command:
        completer = ShellComplete(each, {}, "onward", "_COMPLETE")
        found = completer.get_completions(["--root", "logs"], "00")
        assert [item.value for item in found] == ["000_wide"]


def test_other_tools_files_are_refused(tmp_path):
    torch.save({}, tmp_path / "a.pth")
    with pytest.raises(onward.UsageError, match="no checksums"):
        verify(tmp_path / "a.pth")


def test_the_command_exits_1_and_imports_no_torch(checkpoints, lab):
    (checkpoints / "kept/state.safetensors").unlink()
    output = lab.python("-X", "importtime", "-m", "onward", "verify", "run").finish(1)
    assert "DAMAGED: state.safetensors is missing" in output and "3 sound, 1 damaged" in output
    assert " torch\n" not in output and " click\n" in output


def test_a_run_that_prunes_and_replaces_meanwhile_is_sound(start):
    run = start(save_every="1step", keep=1)
    run.track(model=torch.nn.Linear(300, 300))
    findings, done = [], threading.Event()

    def watch():
        while not done.is_set():
            findings.extend(audit(run.dir))

    (watcher := threading.Thread(target=watch)).start()
    try:
        for _ in run.steps(30):
            run.save("best")
    finally:
        done.set()
        watcher.join()
    assert len({finding.step for finding in findings}) > 5
    assert not [finding for finding in findings if finding.damage]
