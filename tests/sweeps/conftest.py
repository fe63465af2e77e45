import json
from collections import Counter
from pathlib import Path

import pytest

from tests.scripts.forks import Outcome

TRAINING = Path(__file__).with_name("training.py").read_text()


class Project:
    """A folder with a sweep's script, to launch under `onward` or as plain Python."""

    def __init__(self, lab, name, files):
        self.lab, self.folder = lab, lab.folder / name
        for file, text in {"training.py": TRAINING, **files}.items():
            lab.write(f"{name}/{file}", text)

    def place(self, *faults):
        for fault in faults:
            (self.folder / fault).touch()

    def python(self, *arguments, code=0):
        """Run `train.py` with no supervisor, and return all output so far."""
        outcome = Outcome(self.folder)
        assert outcome.launch(*arguments) == code, outcome.output
        return outcome.output

    def onward(self, *words, code=0):
        home, self.lab.folder = self.lab.folder, self.folder
        launched = self.lab.onward(*words)
        self.lab.folder = home
        (self.folder / "supervisor").write_text(str(launched.process.pid))
        return launched.finish(code)

    @property
    def report(self):
        return json.loads((self.folder / "report.json").read_text())

    @property
    def redone(self):
        """The steps that were trained more than once."""
        counts = Counter((self.folder / "steps").read_text().splitlines())
        return sorted(step for step, count in counts.items() if count > 1)

    @property
    def runs(self):
        """Each numbered folder's state and step."""
        files = sorted(self.folder.glob("runs/train/*/run.json"))
        records = [json.loads(file.read_text()) for file in files]
        return [(record["state"], record["step"]) for record in records]


@pytest.fixture
def project(lab):
    return lambda name, files: Project(lab, name, files)
