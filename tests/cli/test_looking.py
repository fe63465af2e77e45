"""`onward ls`, `show`, `logs`, `diff`, `stop`, `report` and completion."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time

import click
import pexpect
import pytest
import torch
from click.testing import CliRunner
from rich.cells import cell_len

from onward.cli.main import onward
from onward.config.layers import dump
from onward.errors import UsageError
from onward.runs.logs import LogReader
from onward.runs.provenance import record_launch
from onward.runs.record import Command, Parent
from onward.worker.start import end_current_run
from tests.report.folders import event, make_run


def call(*words):
    result = CliRunner().invoke(onward, words, standalone_mode=False, catch_exceptions=False)
    return result.stdout


def as_json(*words):
    return json.loads(call(*words, "--json"), parse_constant=pytest.fail)


def names(*words):
    return [run["name"] for run in as_json("ls", *words)]


@pytest.fixture
def runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("EXPS_PATH", raising=False)
    root, old = tmp_path / "runs", time.time() - 5 * 86400
    first = make_run(
        root / "net/000_base",
        rows=[{"step": 9, "val/loss": 0.75, "train/loss": 0.5}, {"step": 10, "val/loss": 0.7}],
        events=[
            event("failure", step=4, cause="Error: \x1b[2J[red]", report="the frames"),
            event("restart", step=2, steps_lost=2, seconds_lost=1.5),
        ],
        config={"lr": 0.1, "clip": float("inf"), "same": 1},
        best={"metric": "val/loss", "value": 0.7, "step": 10},
        seconds={"training": 6, "repeated": 2},
        step=10,
        restarts=1,
    )
    second = make_run(
        root / "net/001_名前",
        config={"lr": "0.1", "same": 1},
        state="running",
        host="elsewhere",
        step=25,
        last_step=100,
        saved_step=20,
        created=old,
        updated=old,
    )
    return first, second


def test_ls_has_a_column_for_each_key_that_differs(runs):
    titles, base, other = (line.split() for line in call("ls").splitlines())
    assert (titles[-3:], base[-2:], other[-2:]) == (
        ["UPDATED", "lr", "clip"],
        ["0.1", "inf"],
        ['"0.1"', "-"],
    )
    assert [run["config"] for run in as_json("ls")] == [{"lr": 0.1, "clip": "inf"}, {"lr": "0.1"}]
    assert call("ls", "base").split()[7] == "UPDATED" and "lr" not in call("ls", "base")


def test_ls_compares_values_and_shows_no_secret(runs):
    for number, run in enumerate(runs):
        config = {
            "net": {"layers": [{"size": number}], "note": f"a: b\n\x1b[2J{number}", "on": True},
            "api_key": f"hunter2hunter{number}",
            "onward": {"name": str(number), "seed": number},
        }
        run.config.write_text(dump(config))
    with runs[0].config.open("a") as file:
        file.write("# edited\nbase: &size 1.0e-3\nlr: *size\n")
    with runs[1].config.open("a") as file:
        file.write("base: 0.001\nlr: 1e-3\n")
    make_run(runs[0].root.with_name("002_torn")).config.write_text("a: [")

    assert [run["config"] for run in as_json("ls")][1:] == [
        {"net.layers.0.size": 1, "net.note": "a: b\n\x1b[2J1", "onward.seed": 1},
        {},
    ]
    assert len(call("ls").splitlines()) == 4 and "\x1b" not in call("ls")


def test_show_names_a_forks_parent(runs):
    parent = Parent(str(runs[0].root), 1.7e9, 7)
    make_run(runs[0].root.with_name("002"), parent=parent, step=4)
    assert "net/000_base, forked at step 7; it has yet to replay" in call("show", "2")
    assert as_json("show", "2")["parent"] == {"name": "net/000_base", **vars(parent)}
    assert as_json("show", "0")["parent"] is None


def test_ls_tells_state_progress_and_best(runs):
    _, base, other = (line.split() for line in call("ls").splitlines())
    assert base[:7] == ["net/000_base", "finished", "10", "0.5", "val/loss", "0.7", "1"]
    assert other[:9] == ["net/001_名前", "dead", "25/100", "25%", "-", "-", "0", "5", "d"]


def test_ls_filters_and_sorts(runs, tmp_path):
    base, other = names()
    assert names("--state", "dead") == names("n*1") == [other]
    assert names("--since", "2d") == names("base") == [base]
    assert names("--sort", "step", "-r", "-n", "1") == [other]
    assert names("--sort", "best", "-r") == [base, other]
    assert names("nothing") == []
    make_run(tmp_path / "spot" / "one")
    assert names("spot") == ["spot/one"]
    with pytest.raises(UsageError, match="--since is 'soon'"):
        call("ls", "--since", "soon")


def test_show_tells_each_incident_and_the_time(runs):
    text = call("show", "base")
    assert r"Error: \x1b[2J[red]; lost 2 steps, 1.50 s" in text
    assert "repeated work 2.00 s 25.0%" in " ".join(text.split())
    assert "the frames" not in text and "the frames" in call("show", "base", "--all")
    assert as_json("show", "0")["config"]["clip"] == "inf"
    assert "dead without notice" in call("show") and "lost 5 steps" in call("show")


def test_an_unchanged_program_has_no_steps_and_only_runs(runs, tmp_path):
    make_run(
        tmp_path / "runs/tool/000_job",
        events=[
            event("failure", step=0, rank=0, cause="exit code 3"),
            event("restart", step=0, steps_lost=0, seconds_lost=2),
        ],
        command=Command("program", ["./tool"], "/"),
        seconds={"starting": 60},
    )
    text = " ".join(call("show", "job").split())
    assert "kind unchanged program" in text and "running 1 min" in text
    assert "restart exit code 3; lost 2.00 s" in text and "step" not in text.split("folder")[0]
    assert call("ls", "job").splitlines()[1].split()[2] == "-"


def test_rank_0_is_named_only_if_there_are_others(runs, tmp_path):
    paths = make_run(tmp_path / "runs/net/002_two", events=[event("failure", rank=0, cause="x")])
    assert "rank 0" not in call("show", "two")
    paths.log(1, 1).touch()
    assert "rank 0: x" in call("show", "two")


def test_show_reads_limits_and_skips_from_a_real_checkpoint(start):
    class Samples(torch.utils.data.Dataset):
        def __len__(self):
            return 8

        def __getitem__(self, index):
            if index == 5:
                raise OSError("torn")
            return torch.ones(2)

    def loss_fn(batch):
        if len(batch) > 3:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return model(batch).mean()

    run = start()
    model = run.prepare(torch.nn.Linear(2, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    train = run.loader(Samples(), 4, cost=lambda sample: 1)
    run.track(model=model, optimizer=optimizer)
    for _ in run.epochs(2):
        for batch in train:
            run.update(optimizer, loss_fn, batch)
    end_current_run()

    facts = as_json("show", "run")
    assert [limit["failed"] for limit in facts["memory_limits"].values()] == [4]
    assert facts["skipped_samples"] == {"train": {"5": 2}}
    assert {"out of memory", "skipped sample"} == {i["kind"] for i in facts["incidents"]}
    assert "1 sample of train skipped 2 times: index 5" in call("show", "run")

    os.truncate(run.dir / "checkpoints/step-000000004/state.safetensors", 100)
    facts = as_json("show", "run")
    assert [bool(checkpoint["damage"]) for checkpoint in facts["checkpoints"]] == [False, True]
    assert facts["skipped_samples"] == {"train": {"5": 1}}


def launch(paths, folder, source):
    (folder / "train.py").write_text(source)
    record_launch(paths, 1, folder / "train.py", ["train.py"], "")
    return paths.source / "launch-001" / "launch.json"


def test_diff(runs, tmp_path):
    assert as_json("diff", "0", "1")["source"] is None
    launch(runs[0], tmp_path, "a = 1\n")
    record = launch(runs[1], tmp_path, "a = 2\n")
    facts = json.loads(record.read_text())
    facts["packages"]["torch"] = "0.1"
    record.write_text(json.dumps(facts))

    found = as_json("diff", "0", "1")
    assert found["config"] == {"lr": {"a": 0.1, "b": "0.1"}, "clip": {"a": "inf"}}
    assert list(found["packages"]) == ["torch"]
    assert found["results"]["last train/loss"] == {"a": 0.5}
    assert "-a = 1\n+a = 2" in call("diff", "0", "1")
    assert call("diff", "0", "0").count("the same") == 4


@pytest.mark.parametrize(
    "content", [b"", b"\x00\xff{[", b'{"event": "failure", "step": []}\n', None]
)
def test_every_command_copes_with_any_one_damaged_file(runs, tmp_path, content):
    paths = runs[0]
    paths.log(1).write_text("a line\n")
    record = launch(paths, tmp_path, "")
    for path in (paths.record, paths.config, paths.metrics, paths.journal, paths.log(1), record):
        sound = path.read_bytes()
        path.unlink() if content is None else path.write_bytes(content)
        run = str(paths.root)
        assert "net/001" in call("ls")
        assert "net/000_base" in call("show", run)
        assert "Results" in call("diff", run, "1")
        assert as_json("report", run)["runs"] == ["net/000_base"]
        assert "a line" in call("logs", run) or path == paths.log(1)
        path.write_bytes(sound)


def test_logs(runs):
    paths = runs[0]
    paths.log(1).write_bytes(b"\x1b[31mred\x1b[0m\x1b[2J\n1%\r100%\r\n")
    paths.log(2).write_bytes(b"again\ntorn \xff")
    paths.log(2, rank=1).write_bytes(b"other\n")
    assert call("logs", "0") == "red\n100%\n--- attempt 2 ---\nagain\ntorn \ufffd\n"
    assert call("logs", "0", "-f") == call("logs", "0")
    assert call("logs", "0", "--attempt", "1", "-n", "1") == "100%\n"
    assert as_json("logs", "0", "--rank", "1") == {"attempt": 2, "rank": 1, "text": "other"}
    with pytest.raises(UsageError, match="from 1 to 2"):
        call("logs", "0", "--attempt", "3")
    with pytest.raises(UsageError, match="rank 2"):
        call("logs", "0", "--rank", "2")


def test_a_half_written_line_waits_for_its_end(runs):
    reader, log = LogReader(runs[0], 0, None), runs[0].log(1)
    log.write_text("one\ntw")
    assert list(reader.read(more_to_come=True)) == [(1, "one")]
    log.write_text("one\ntwo\n")
    assert list(reader.read(more_to_come=True)) == [(1, "two")]


def test_stop_without_waiting(runs):
    assert "not running" in call("stop", "0")
    assert not runs[0].stop_request.exists()
    make_run(runs[0].root, state="running", host=socket.gethostname(), pid=os.getpid())
    assert as_json("stop", "0", "--no-wait")["was_running"]
    assert runs[0].stop_request.exists()


def test_a_misspelt_command_gets_a_suggestion():
    with pytest.raises(click.UsageError, match="Did you mean 'show'"):
        call("shwo")


def on_terminal(*words, **variables):
    env = {key: value for key, value in os.environ.items() if key not in ("NO_COLOR", "COLUMNS")}
    env |= {"TERM": "xterm", "PYTHONUTF8": "1", **variables}
    with pexpect.spawn(
        sys.executable, ["-m", "onward", *words], env=env, dimensions=(24, 44), timeout=200
    ) as terminal:
        return terminal.read().decode()


def test_a_narrow_terminal_with_and_without_colour(runs):
    coloured, plain = on_terminal("ls"), on_terminal("show", "0", NO_COLOR="1")
    assert "\x1b[32mfinished" in coloured and "\x1b" not in plain + call("ls")
    assert "lost 2 steps, 1.50 s" in " ".join(plain.split())
    assert max(map(cell_len, click.unstyle(coloured + plain).splitlines())) <= 44


def test_looking_imports_no_torch_and_changes_nothing(runs):
    program = """
import sys
from onward.cli.main import onward
for words in ["ls"], ["show"], ["logs"], ["diff", "0", "1"], ["report"]:
    onward(words, standalone_mode=False)
assert "torch" not in sys.modules
"""

    def files():
        return {path: path.stat().st_mtime_ns for path in runs[0].root.parent.rglob("*")}

    before = files()
    subprocess.run(
        [sys.executable, "-c", program], check=True, env=os.environ | {"PYTHONIOENCODING": "ascii"}
    )
    assert files() == before


@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
def test_bash_completes_runs(runs, tmp_path):
    program = tmp_path / "onward"
    program.write_text(f'#!/bin/sh\nexec "{sys.executable}" -m onward "$@"\n')
    program.chmod(0o755)
    script = """eval "$(./onward completion bash)"
        COMP_WORDS=(onward show net/000) COMP_CWORD=2
        _onward_completion ./onward
        echo "${COMPREPLY[@]}"
    """
    assert subprocess.check_output(["bash", "-c", script], text=True) == "net/000_base\n"
