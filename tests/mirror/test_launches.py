"""`--mirror` with real launches, signals and servers."""

import json
import os
import shutil
import signal
import sys

import pytest

from onward.errors import OnwardError, UsageError
from onward.mirror.connect import folder_of, open_bucket
from onward.mirror.lease import parse_head
from tests.adapters.trials import lay_out
from tests.faults.harness import PATIENCE, events, read_lines, wait_for
from tests.faults.s3_server import KEY, SECRET

# It saves once for each step that the file `allowed` lets it make, and keeps two checkpoints.
PROGRAM = """
    import json, pathlib, signal, sys, time

    out, allowed = pathlib.Path("out"), pathlib.Path(sys.argv[1])
    out.mkdir(exist_ok=True)
    steps = json.loads(pathlib.Path(sys.argv[2]).read_text()) if sys.argv[2:] else []

    def save():
        steps.append(len(steps) + 1)
        (out / f"step-{len(steps)}.json").write_text(json.dumps(steps))
        (out / f"step-{len(steps) - 2}.json").unlink(missing_ok=True)

    signal.signal(signal.SIGTERM, lambda *_: (save(), sys.exit(1)))
    print("began at", len(steps), flush=True)
    while len(steps) < 9:
        save() if len(steps) < len(allowed.read_text()) else time.sleep(0.02)
"""
# `onward`, with a lease of seconds.
HURRIED = """
    from onward.cli.main import main
    from onward.mirror import lease

    lease.RENEW_EVERY, lease.LASTS = 0.2, 3
    main()
"""


class Machines:
    """Launches the same command in the folders of several machines."""

    def __init__(self, lab, url):
        self._lab, self._url = lab, url
        self._program, self._onward = lab.write("train.py", PROGRAM), lab.write("o.py", HURRIED)
        self.allow(0)

    def allow(self, steps):
        self._lab.write("allowed", "x" * steps)

    def launch(self, name, *options):
        (home := self._lab.folder / name).mkdir(exist_ok=True)
        launched = self._lab.launch(
            *("env", "-C", home, sys.executable, self._onward, "run", "--mirror", self._url),
            *("--checkpoints", "out/*.json", "--resume-with", "{checkpoint}", *options),
            *("--", sys.executable, self._program, self._lab.folder / "allowed"),
        )
        launched.run = home / "runs/train/000"
        return launched

    def train(self, launched, step):
        self.allow(step)
        file = f"out/step-{step}.json"
        launched.wait_until(lambda: file in [e["file"] for e in events(launched.run, "mirrored")])


def shown(lab, run):
    return json.loads(lab.onward("show", "--json", run).finish())


def test_a_program_goes_on_from_machine_to_machine(lab, url):
    machines = Machines(lab, url)
    killed = machines.launch("a")
    machines.train(killed, 2)
    assert "is in use by process" in machines.launch("rival").finish(2)
    assert not (lab.folder / "rival/runs").exists()
    assert shown(lab, url)["state"] == "running"
    killed.end()

    stopped = machines.launch("b")
    stopped.wait_for_output("began at 2")
    stopped.process.terminate()
    stopped.finish(75)

    machines.allow(9)
    assert "began at 3" in machines.launch("c").finish()
    assert json.loads((lab.folder / "c/out/step-9.json").read_text()) == list(range(1, 10))
    facts = shown(lab, url)
    assert (facts["state"], facts["path"]) == ("finished", url)
    kinds = [incident["kind"] for incident in facts["incidents"]]
    assert kinds == ["died", "fetched", "stopped", "fetched"]
    bucket = open_bucket(url)
    keys = bucket.sizes("files")
    assert sorted(key.partition("@")[0] for key in keys if "program/" in key) == [
        "files/program/out/step-8.json",
        "files/program/out/step-9.json",
    ]
    stored = b"".join(part for key in keys for part in bucket.get(key))
    stored += bucket.read("head").content
    assert KEY.encode() not in stored and SECRET.encode() not in stored


@pytest.mark.system
def test_of_two_machines_one_goes_on_and_a_frozen_holder_ends_when_it_wakes(lab, url):
    machines = Machines(lab, url)
    both = [machines.launch("a"), machines.launch("b")]
    loser = wait_for(lambda: next((each for each in both if each.process.poll() is not None), None))
    assert "is in use by process" in loser.finish(2)
    (frozen,) = set(both) - {loser}
    machines.train(frozen, 1)
    frozen.process.send_signal(signal.SIGSTOP)

    successor = machines.launch("c")
    successor.wait_for_output("began at 1")
    machines.train(successor, 3)
    frozen.process.send_signal(signal.SIGCONT)

    assert "has taken over the run" in frozen.finish(1)
    assert parse_head(open_bucket(url).read("head"), url).pid == successor.process.pid
    successor.end()
    machines.launch("d").wait_for_output("began at 3")


def wait_out_an_outage(lab, url, take_away, bring_back):
    machines = Machines(lab, url)
    launched = machines.launch("a")
    machines.train(launched, 1)
    take_away()
    machines.allow(9)
    launched.wait_until((lab.folder / "a/out/step-9.json").exists)
    launched.wait_for_output("cannot update the mirror")
    assert "it cannot be updated" in " ".join(lab.onward("show", launched.run).finish().split())
    assert launched.process.poll() is None
    assert "mirror" in machines.launch("b").finish(1 if url.startswith("s3") else 2)
    bring_back()

    output = launched.finish()

    assert output.count("cannot update the mirror") == output.count("works again") == 1
    assert "began at 9" in machines.launch("b").finish()


def test_a_finished_run_waits_for_a_disk_that_is_away(lab, folder_url):
    disk, away = folder_of(folder_url).parent, lab.folder / "away"

    wait_out_an_outage(lab, folder_url, lambda: disk.rename(away), lambda: away.rename(disk))


@pytest.mark.system
def test_a_finished_run_waits_for_a_server_that_is_killed(lab, s3_url, s3_server):
    wait_out_an_outage(lab, s3_url, s3_server.stop, s3_server.start)


def test_a_run_that_is_stopped_in_an_outage_says_what_the_mirror_lacks(lab, folder_url):
    machines = Machines(lab, folder_url)
    launched = machines.launch("a", "--grace", "0.5s")
    machines.train(launched, 1)
    shutil.move(folder_of(folder_url).parent, lab.folder / "away")
    machines.allow(9)
    launched.wait_until((lab.folder / "a/out/step-9.json").exists)

    launched.process.terminate()

    assert "lacks the run's last state" in launched.finish(75)


@pytest.mark.parametrize(("target", "is_named"), [("'best.pt'", True), ("run.dir / 'b.pt'", False)])
def test_a_script_is_told_of_files_that_stay_behind(lab, folder_url, target, is_named):
    text = f"raise SystemExit\nimport onward\nrun = onward.start()\ntorch.save(0, {target})"
    words = ["run", "--mirror", folder_url, "--", sys.executable, lab.write("train.py", text)]

    launched = lab.onward(*words)

    launched.process.wait(PATIENCE)
    assert ("writes with torch.save is mirrored only" in launched.output) == is_named


def test_a_launch_without_a_mirror_imports_nothing_of_it(lab):
    output = lab.python("-X", "importtime", "-m", "onward", "run", "--", "true").finish()

    assert "onward.supervisor.supervisor" in output
    assert "onward.mirror" not in output and "obstore" not in output


def test_a_script_without_a_supervisor_is_not_left_to_think_that_it_has_a_mirror(start, folder_url):
    with pytest.raises(UsageError, match="Launch the script with `onward run`"):
        start(mirror=folder_url)


SCRIPT = """
    import os, time
    import torch, onward

    run = onward.start(dir="chosen")
    model = run.prepare(torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout()))
    optimizer = torch.optim.Adam(model.parameters())
    run.track(model=model, optimizer=optimizer)
    train = run.loader(torch.arange(160.0).view(40, 4) / 100, batch_size=4, shuffle=True)
    for stage in range(2):
        for epoch in run.epochs(2):
            for batch in train:
                run.update(optimizer, lambda batch: model(batch).square().mean(), batch)
                if run.step == int(os.environ.get("HANG_AT", -1)):
                    time.sleep(600)
        run.save("best")
        print("stage", stage, model[0].weight.sum().item(), flush=True)
"""


@pytest.mark.system
def test_a_script_goes_on_to_the_same_bits_and_is_read_through_its_url(lab, s3_url, start):
    import torch

    import onward

    script = lab.write("train.py", SCRIPT)

    def launch(name, *options, **variables):
        (home := lab.folder / name).mkdir()
        words = ["-m", "onward", "run", "--device", "cpu", "--save-every", "3steps", *options]
        return lab.launch("env", "-C", home, sys.executable, *words, script, **variables)

    def stages(output):
        return [line for line in output.splitlines() if line.startswith("stage")]

    expected = stages(launch("plain").finish())
    killed = launch("a", "--mirror", s3_url, HANG_AT="29")
    killed.wait_until(
        lambda: 27 in [e["step"] for e in events(lab.folder / "a/chosen", "mirrored")]
    )
    killed.end()

    output = launch("b", "--mirror", s3_url).finish()

    assert "fetched the run at step 27" in output and stages(output) == expected
    plain, resumed = lab.folder / "plain/chosen", lab.folder / "b/chosen"
    assert read_lines(resumed / "metrics.jsonl") == read_lines(plain / "metrics.jsonl")
    assert os.listdir(lab.folder / "b") == ["chosen"]
    for choice in ("", ":best", ":step-39"):
        ours, theirs = onward.load(s3_url + choice), onward.load(f"{plain}{choice}")
        torch.testing.assert_close(ours["model"], theirs["model"], rtol=0, atol=0)
        assert ours.path == f"{s3_url}/checkpoints/{theirs.path.name}"
    here, there = shown(lab, resumed), shown(lab, s3_url)
    assert here["mirror"]["step"] == 40
    for key in ("state", "metrics", "checkpoints", "warnings"):
        assert there[key] == here[key]
    lab.onward("report", s3_url).finish()
    verified = lab.onward("verify", s3_url).finish()
    assert "0 damaged" in verified and f"{s3_url}: " in verified
    assert f"in {s3_url}/checkpoints/" in lab.onward("export", s3_url, "model.pt").finish()
    weights = onward.load(plain)["model"]
    torch.testing.assert_close(dict(torch.load(lab.folder / "model.pt")), dict(weights))
    with pytest.raises(OnwardError, match=s3_url) as refusal:
        onward.load(s3_url, name="absent")
    assert "onward-" not in str(refusal.value)
    run = start(weights=s3_url)
    model = run.prepare(torch.nn.Sequential(torch.nn.Linear(4, 8)))
    assert torch.equal(model[0].weight, weights["0.weight"])


BEST_AT_END = {"eval_strategy": "steps", "eval_steps": 2, "save_strategy": "steps", "save_steps": 2}
BEST_AT_END |= {"load_best_model_at_end": True}


@pytest.mark.system
@pytest.mark.parametrize(
    ("script", "options", "pattern"),
    [
        ("with_lightning.py", {}, "*.ckpt"),
        ("with_transformers.py", {"arguments": BEST_AT_END}, "checkpoint-*/model.safetensors"),
    ],
)
def test_a_trainers_best_checkpoint_comes_back(lab, folder_url, script, options, pattern):
    home = lab.folder / "home"

    def launch():
        lay_out(home, script, options)
        words = ["-m", "onward", "run", "--mirror", folder_url, "train.py"]
        output = lab.launch("env", "-C", home, sys.executable, *words, HF_HUB_OFFLINE="1").finish()
        return output, {path: path.read_bytes() for path in home.rglob(pattern)}

    _, before = launch()
    shutil.rmtree(home)

    output, after = launch()

    assert "fetched the run" in output and after and after.items() <= before.items()
