"""Made `run/` and `expected.json` beside this file, with Onward 0.1.

They stand for the runs that users have on disk, so they are never made again. If a change fails
their test, mend the change. For a new format, copy this folder and keep both.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import onward

HERE = Path(__file__).resolve().parent
# With a name for the command that is no path on this machine.
ONWARD = "import sys; from onward.cli.main import main; sys.argv[0] = 'onward'; main()"


def launch(project, name, exit_code, **environment):
    words = ["run", "--dir", name, "--seed", "7", "--set", "+lr=0.05", "train.py"]
    environment = {**os.environ, "OMP_NUM_THREADS": "1", **environment}
    done = subprocess.run([sys.executable, "-c", ONWARD, *words], cwd=project, env=environment)
    assert done.returncode == exit_code
    return project / name


def outcome(run):
    state = onward.load(run)
    return {name: tensor.tolist() for name, tensor in state["model"].items()}


def edit(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields, indent=2) + "\n")


def neutralise(run, project):
    """Take out whatever tells of the machine that made the run."""
    for pattern in ("*.json", "*.jsonl", "*.log"):
        for path in run.rglob(pattern):
            path.write_text(path.read_text().replace(str(project), "/project"))
    edit(run / "run.json", host="host")
    record = run / "source/launch-001/launch.json"
    kept = ("launch", "time", "command", "cwd", "script", "git", "source")
    blanks = {key: type(value)() for key, value in json.loads(record.read_text()).items()}
    edit(record, **{key: blank for key, blank in blanks.items() if key not in kept})
    (run / ".lock").unlink()


def main():
    if (HERE / "run").exists():
        sys.exit("The stored run exists, and must stay as it is.")
    with tempfile.TemporaryDirectory() as folder:
        project = Path(folder).resolve()
        shutil.copy(HERE / "train.py", project)
        whole, stopped = launch(project, "whole", 0), launch(project, "run", 75, STOP_AT="6")
        expected = {
            "stopped": outcome(stopped),
            "finished": outcome(whole),
            "order": json.loads((whole / "order.json").read_text()),
        }
        (HERE / "expected.json").write_text(json.dumps(expected) + "\n")
        neutralise(stopped, project)
        shutil.copytree(stopped, HERE / "run")


if __name__ == "__main__":
    main()
