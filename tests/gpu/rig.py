"""What a case works with: a folder, a device, a size, and launches that end by a deadline."""

import json
import os
import time
from pathlib import Path

from tests.faults.harness import MISMATCH, Lab

ROOT = Path(__file__).parents[2]
SCRIPTS = Path(__file__).with_name("scripts")


class Skipped(Exception):
    """A case cannot run here, for this reason."""


class Rig:
    """Launches the scripts, each in a folder of its own, with Onward from `src/`."""

    def __init__(self, folder, device, size, deadline):
        self.folder, self.device, self.size = folder, device, size
        self._deadline, self._launched = deadline, []

    def python(self, name, *words, trial=(), **variables):
        """Launch Python in the new folder `name`. The script finds `trial` in `trial.OPTIONS`."""
        self._check_time()
        (folder := self.folder / name).mkdir(parents=True)
        paths = [ROOT / "src", ROOT, *filter(None, [os.getenv("PYTHONPATH")])]
        launched = Lab(folder).python(
            *words,
            PYTHONPATH=os.pathsep.join(map(str, paths)),
            TRIAL=json.dumps({"device": self.device, "size": self.size, **dict(trial)}),
            HF_HUB_OFFLINE="1",
            **variables,
        )
        launched.folder = folder
        self._launched.append(launched)
        return launched

    def onward(self, name, script, *flags, trial=(), **variables):
        words = ["-m", "onward", "run", "--dir", "run", "--keep", "1", *flags, SCRIPTS / script]
        return self.python(name, *words, trial=trial, **variables)

    def until(self, launched, condition):
        """Poll until `condition()` is true, and return its value."""
        return launched.wait_until(lambda: condition() or self._check_time())

    def finish(self, launched):
        """Wait for a good end, and return the output."""
        while launched.process.poll() is None:
            self._check_time()
            time.sleep(0.05)
        output = launched.finish()
        assert MISMATCH not in output, f"redone steps {MISMATCH}"
        return output

    def _check_time(self):
        if time.monotonic() > self._deadline:
            raise TimeoutError("out of time")

    def close(self):
        for launched in self._launched:
            launched.end()
