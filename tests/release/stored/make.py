"""Makes `runs/` with the code of Onward 0.1, which it takes from git.

    python -m tests.release.stored.make [KIND ...]

Each kind runs twice: undisturbed, for `expected.json`, and up to a stop. With no KIND it makes all.
"""

import contextlib
import json
import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from tests.faults.harness import Lab
from tests.release import released, stored

SCRIPTS = Path(__file__).with_name("scripts")
# With a name for the command that is no path on this machine. Only the release runs this line.
ONWARD = "import sys; from onward.cli.main import main; sys.argv[0] = 'onward'; main()"


@dataclass(frozen=True)
class Kind:
    command: str
    files: str  # of `scripts/`, beside work.py
    model: str | None = "model"  # the weights' key in `onward.load`, if that reads the run
    stop_at: int = 8  # in Onward's loop a step, in the middle of the second epoch
    stops_itself: bool = True
    unsaved: tuple[str, ...] = ()  # metrics that the stop spoils, as 0.1 saves too little for them


def script(name, options="", **fields):
    return Kind(f"run --seed 7 --device cpu {options} {name}", f"{name} task.py", **fields)


def program(command, files, stop_at, model=None):
    return Kind(command, files, model, stop_at, stops_itself=False)


KINDS = {
    "stream": script("stream.py"),
    "shards": script("shards.py"),
    "two_ranks": script("ranks.py", "--nproc 2"),
    "fsdp": script("ranks.py", "--nproc 2 --strategy fsdp"),
    "own_seed": script("own_seed.py", unsaved=("total_1",)),
    "decisions": script("decisions.py"),
    "tensorflow": Kind("run --seed 7 --device cpu with_keras.py", "with_keras.py"),
    "program": program(
        "run --checkpoints 'out/*.ckpt' --resume-with '--ckpt {checkpoint}' "
        "-- BASE=100 python program.py --epochs 4",
        "program.py files.py",
        stop_at=3,
    ),
    "trainer": script("with_trainer.py", model="net"),
    "function": Kind("run --device cpu function.py:main --batch-size 6", "function.py task.py"),
    "ritm": program(
        "run --device cpu ritm.py:main --exp-name first --batch-size 6",
        "ritm.py",
        stop_at=2,
        model="state_dict",
    ),
    "cycle": program("cycle -c dcm_net.json -s", "run.py files.py dcm_net.json", stop_at=3),
    "splits": program(
        "splits --n_reps 2 --shuffle --seed 7 "
        "-- python xlm.py --data_path corpus --dump_path dumped --exp_name mlm",
        "xlm.py files.py corpus",
        stop_at=2,
    ),
    "pipeline": Kind(
        "pipeline torch -c scans.yml --seed 7 --device cpu", "scans.py scans.yml", "net"
    ),
}


def launch(kind, project, source, stops):
    project.mkdir(parents=True)
    for name in ("work.py", *kind.files.split()):
        copy = shutil.copytree if (SCRIPTS / name).is_dir() else shutil.copy
        copy(SCRIPTS / name, project / name)
    command, *words = shlex.split(kind.command)
    environment = {**stored.ENVIRONMENT, "PYTHONPATH": str(source), "FAULTS": "1"}
    environment |= {"PYTHONDONTWRITEBYTECODE": "1", "STOP_AT": str(kind.stop_at) if stops else ""}
    with contextlib.closing(Lab(project)) as lab:
        launched = lab.python("-c", ONWARD, command, "--dir", "run", *words, **environment)
        if stops and not kind.stops_itself:
            launched.wait_for_output("waiting to be stopped")
            launched.process.send_signal(signal.SIGTERM)
        launched.finish(75 if stops else 0)


def ask(command, run):
    words = [sys.executable, "-c", ONWARD, command, run, "--json"]
    return json.loads(subprocess.check_output(words))


def expectations(kind, whole, stopped):
    def weights(project):
        return kind.model and stored.weights_in(project / "run", kind.model)

    story, done = ask("show", stopped / "run"), stored.work_in(stopped)
    checkpoints = ask("verify", stopped / "run")["checkpoints"] if kind.stops_itself else []
    assert not kind.stops_itself or story["step"] == kind.stop_at
    metrics = stored.metrics_in(whole / "run")
    return {
        "model": kind.model,
        "stopped": {
            "step": story["step"],
            "epoch": story["epoch"],
            "incidents": sorted({each["kind"] for each in story["incidents"]}),
            "checkpoints": sorted(each["name"] for each in checkpoints),
            "weights": weights(stopped),
        },
        "modified": {
            str(path.relative_to(stopped)): path.stat().st_mtime_ns
            for path in sorted(stopped.rglob("*"))
            if path.suffix in (".pth", ".ckpt")
        },
        "left": {
            name: [line for line in lines if line not in done[name]]
            for name, lines in stored.work_in(whole).items()
        },
        "finished": {
            "weights": weights(whole),
            "metrics": {k: v for k, v in metrics.items() if k.split()[0] not in kind.unsaved},
        },
    }


def tidy(project):
    """Take out what a resume has no use for, and the scripts, of which the run has copies."""
    for pattern in ("work-*", "launch-*.out", "shard-*.txt", "run/.lock"):
        for path in project.glob(pattern):
            path.unlink()
    for copy in (project / stored.SOURCE).iterdir():
        (project / copy.name).unlink()


def edit(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields, indent=2) + "\n")


def neutralise(project, source):
    """Take out whatever tells of the machine that made the run."""
    stand_ins = {project: stored.PLACEHOLDER, source: "/onward", sys.executable: "python"}
    stand_ins |= {sys.prefix: "/environment", sys.base_prefix + "/lib": "/python/lib"}
    for path in stored.text_files(project):
        text = path.read_text()
        for real, stand_in in stand_ins.items():
            text = text.replace(str(real), stand_in)
        path.write_text(text)
    edit(project / "run/run.json", host="host")
    record = project / "run/source/launch-001/launch.json"
    kept = ("launch", "time", "command", "cwd", "script", "source")
    blanks = {key: type(value)() for key, value in json.loads(record.read_text()).items()}
    edit(record, **{key: blank for key, blank in blanks.items() if key not in kept})

    traces = [source.parent, released.PROJECT, Path.home(), sys.prefix, socket.gethostname()]
    trace = re.compile("|".join(rf"(?<![\w\\]){re.escape(str(each))}\b" for each in traces))
    for path in filter(Path.is_file, project.rglob("*")):
        # Only runs of text, as a short host name would also turn up among random bytes.
        for text in re.findall(rb"[ -~]{8,}", path.read_bytes()):
            assert not trace.search(text.decode()), f"{path} tells of this machine: {text}"


def make(name, source):
    kind, whole, stopped = KINDS[name], *(source.parent / name / x for x in ("whole", "stopped"))
    launch(kind, whole, source, stops=False)
    launch(kind, stopped, source, stops=True)
    expected = expectations(kind, whole, stopped)
    entries = ",\n".join(f'  "{key}": {json.dumps(value)}' for key, value in expected.items())
    (stopped / "expected.json").write_text(f"{{\n{entries}\n}}\n")
    tidy(stopped)
    neutralise(stopped, source)
    shutil.rmtree(stored.RUNS / name, ignore_errors=True)
    shutil.copytree(stopped, stored.RUNS / name)


def main(*names):
    if unknown := set(names) - KINDS.keys():
        sys.exit(f"Unknown: {', '.join(sorted(unknown))}. The kinds are {', '.join(KINDS)}.")
    if source := os.environ.get("RELEASED_SOURCE"):
        assert Path(stored.onward.__file__).is_relative_to(source)
        for name in names or KINDS:
            make(name, Path(source))
            print(f"made {name}", flush=True)
        return
    # Once more, in a process whose `onward` is the release, so that it also reads the results.
    with tempfile.TemporaryDirectory() as folder:
        source = str(released.export(Path(folder).resolve()))
        environment = {**os.environ, "PYTHONPATH": source, "RELEASED_SOURCE": source}
        words = [sys.executable, "-m", __spec__.name, *names]
        sys.exit(subprocess.run(words, cwd=released.PROJECT, env=environment).returncode)


if __name__ == "__main__":
    main(*sys.argv[1:])
