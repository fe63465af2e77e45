"""Runs whole scripts in processes of their own, forked from one that has imported torch already.

A launch then takes a fraction of a second, so that a test can kill a script at every step.
"""

import json
import multiprocessing
import os
import re
import signal
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

from tests.device import default_device

HEADER = """\
import collections, copy, itertools, os, random, sys
import numpy, torch
from torch import nn
import onward
from tests.scripts.forks import fault, report

run = onward.start(dir="run", **{settings})
data = torch.utils.data.TensorDataset(torch.randn(16, 4), torch.randn(16, 1))
model = run.prepare(nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Dropout(0.2), nn.Linear(6, 1)))
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
train = run.loader(data, 4, shuffle=True)
run.track(model=model, optimizer=optimizer)


def step(batch, scale=1.0):
    fault(run.step)
    return run.update(optimizer, lambda b: (model(b[0]) - b[1]).square().mean() * scale, batch).loss

"""
_LONGEST = 300  # seconds
_QUIET = re.compile(r"onward: (run folder|since step \d+: \d+ redone steps? matched$)")

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    ["torch._dynamo", "onward.worker.start", "onward.worker.boot", "torchmetrics", __name__]
)


def fault(point):
    """Die here, once, if the test has asked for that. All that was saved is on disk first."""
    from onward.worker.start import flush_current_run

    if Path(f"kill-{point}").exists():
        os.unlink(f"kill-{point}")
        flush_current_run()
        os.kill(os.getpid(), signal.SIGKILL)


def report(*values):
    """Write the script's results, with every bit of each tensor or module."""

    def plain(value):
        return value.state_dict() if hasattr(value, "state_dict") else value.tolist()

    Path("report.json").write_text(json.dumps(values, default=plain))


def _main(folder, arguments):
    from onward.worker.boot import _run_script
    from onward.worker.start import end_current_run

    os.chdir(folder)
    output = os.open("output", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)
    multiprocessing.process._parent_process = None  # It is to pass for a main process.
    multiprocessing.set_start_method("fork", force=True)
    sys.argv = ["train.py", *arguments]
    sys.modules["torch"].set_num_threads(1)
    try:
        _run_script()
    finally:
        end_current_run()


@dataclass
class Outcome:
    folder: Path
    launches: int = 0

    @property
    def output(self):
        return (self.folder / "output").read_text()

    @property
    def report(self):
        return json.loads((self.folder / "report.json").read_text())

    @property
    def warnings(self):
        lines = self.output.splitlines()
        return [line for line in lines if line.startswith("onward:") and not _QUIET.match(line)]

    def events(self, name):
        lines = (self.folder / "run/journal.jsonl").read_text().splitlines()
        return [entry for entry in map(json.loads, lines) if entry["event"] == name]

    def launch(self, *arguments):
        """Launch the script once, and return its exit code."""
        process = _context.Process(target=_main, args=(str(self.folder), arguments))
        process.start()
        process.join(_LONGEST)
        process.kill()
        self.launches += 1
        return process.exitcode

    def finish(self, *arguments):
        """Launch the script until it is no longer killed."""
        while (code := self.launch(*arguments)) == -signal.SIGKILL:
            assert self.launches < 100, self.output
        assert code == 0, self.output
        return self


class Scripts:
    def __init__(self, root):
        self._root, self._count = root, 0

    def write(self, body, kills=(), **settings):
        self._count += 1
        folder = self._root / str(self._count)
        folder.mkdir()
        settings = {"save_every": "1steps", "tensorboard": False, **settings}
        settings.setdefault("device", default_device())
        (folder / "train.py").write_text(HEADER.format(settings=settings) + textwrap.dedent(body))
        for point in kills:
            (folder / f"kill-{point}").touch()
        return Outcome(folder)

    def run(self, body, kills=(), **settings):
        return self.write(body, kills, **settings).finish()

    def assert_exact(self, body, kills=(2, 4, 7, 9), **settings):
        """Check that the kills leave no trace, and that Onward has nothing to warn of."""
        calm, killed = self.run(body, **settings), self.run(body, kills, **settings)
        assert killed.launches == len(kills) + 1, killed.output
        assert killed.report == calm.report, killed.output
        assert not calm.warnings + killed.warnings, calm.output + killed.output
        return calm, killed
