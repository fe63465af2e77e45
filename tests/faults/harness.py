"""Real launches of `onward`, for the tests that need real processes, signals and files."""

import contextlib
import json
import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil

PATIENCE = 400  # seconds; only a broken test waits this long
MISMATCH = "did not match the attempt before"


def wait_for(condition, what="the condition"):
    """Poll until `condition()` is true, and return its value."""
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, f"{what} never came"
        time.sleep(0.01)
    return value


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def read_lines(path):
    """The whole entries of a JSON-lines file, which may be growing."""
    text = path.read_text() if path.exists() else ""
    return [json.loads(line) for line in text.splitlines(keepends=True) if line.endswith("\n")]


def events(folder, *names):
    return [entry for entry in read_lines(folder / "journal.jsonl") if entry["event"] in names]


class Launched:
    """One command in the background. Its two output streams are in `output`."""

    def __init__(self, words, cwd, log, env):
        self._log = log
        with log.open("wb") as file:
            self.process = subprocess.Popen(
                [str(word) for word in words],
                cwd=cwd,
                env={**os.environ, "OMP_NUM_THREADS": "1", **env},
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    @property
    def output(self):
        return self._log.read_text(errors="replace")

    def descendants(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            return psutil.Process(self.process.pid).children(recursive=True)
        return []

    def helper(self, mark):
        """The live descendant whose command line has this text, such as the reaper; or None."""
        for process in self.descendants():
            with contextlib.suppress(psutil.NoSuchProcess):
                if mark in " ".join(process.cmdline()):
                    return process
        return None

    def wait_until(self, condition):
        def met():
            ended = self.process.poll() is not None
            value = condition()
            assert value or not ended, f"it ended with {self.process.returncode}:\n{self.output}"
            return value

        return wait_for(met)

    def wait_for_output(self, text):
        self.wait_until(lambda: text in self.output)

    def finish(self, code=0):
        """Wait for the end, check the exit code, and return the output."""
        found = self.process.wait(PATIENCE)
        assert found == code, f"exit code {found} instead of {code}:\n{self.output}"
        return self.output

    def end(self):
        if self.process.poll() is None:
            for process in [psutil.Process(self.process.pid), *self.descendants()]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            self.process.wait()


class Lab:
    """A folder to launch commands in. Whatever is still running at the end of a test is ended."""

    def __init__(self, folder: Path):
        self.folder = folder
        self.enter = None  # a control group for the commands to run in
        self.expects_mismatch = False  # Otherwise redone steps that differ fail the test.
        self._launched = []

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))
        return path

    def launch(self, *words, **env):
        log = self.folder / f"launch-{len(self._launched)}.out"
        if self.enter:
            words = ["sh", "-c", 'echo $$ > "$0" && exec "$@"', self.enter / "cgroup.procs", *words]
        self._launched.append(Launched(words, self.folder, log, env))
        return self._launched[-1]

    def python(self, *words, **env):
        return self.launch(sys.executable, *words, **env)

    def onward(self, *words, **env):
        return self.python("-m", "onward", *words, **env)

    def close(self):
        for launched in self._launched:
            launched.end()
        for launched in self._launched:
            assert self.expects_mismatch or MISMATCH not in launched.output, launched.output
