"""Runs the scripts in `scripts/` plainly and attached, each launch a fork with its imports done."""

import gc
import importlib
import json
import multiprocessing
import os
import re
import runpy
import shutil
import signal
import sys
import traceback
from dataclasses import dataclass
from pathlib import Path

from tests.scripts.forks import Outcome, _context

SCRIPTS = Path(__file__).parent / "scripts"
_EXPECTED = re.compile("finished before|code that is no script")


def _serve(connection, modules):
    multiprocessing.process._parent_process = None  # The forks are to pass for main processes.
    multiprocessing.current_process()._config["daemon"] = False
    multiprocessing.current_process().name = "MainProcess"
    multiprocessing.set_start_method("fork", force=True)
    os.environ |= {"HF_HUB_OFFLINE": "1", "TOKENIZERS_PARALLELISM": "false"}
    sys.modules["torch"].set_num_threads(1)
    for name in modules:
        importlib.import_module(name)
    gc.freeze()
    while request := connection.recv():
        if not (pid := os.fork()):
            os._exit(_launch(*request))
        connection.send(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))


def _launch(folder, settings):
    from onward.worker.start import end_current_run, flush_current_run, start

    os.chdir(folder)
    os.setpgid(0, 0)
    sys.modules["torch"].set_num_threads(1)  # Or a device's threads would race to renew its pool.
    output = os.open("output", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)
    sys.argv[:], sys.path[0] = ["train.py"], str(folder)
    try:
        hooks = importlib.import_module("hooks")
        if settings is not None:
            hooks.attach, hooks.flush = start(dir="run", **settings).attach, flush_current_run
        runpy.run_path("train.py", run_name="__main__")
        end_current_run()
    except SystemExit as exit:
        return exit.code
    except BaseException:
        traceback.print_exc()
        return 1
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
    return 0


def lay_out(folder, script, options, kills=()):
    """Put a script and its options into a folder. `kills` has the events to die at, or "all"."""
    folder.mkdir(parents=True, exist_ok=True)
    shutil.copy(SCRIPTS / script, folder / "train.py")
    shutil.copy(SCRIPTS / "hooks.py", folder)
    (folder / "options.json").write_text(json.dumps({**options, "kills": kills}))
    return Outcome(folder)


@dataclass
class Trial(Outcome):
    connection: object = None
    settings: dict | None = None

    def launch(self):
        self.connection.send((self.folder, self.settings))
        self.launches += 1
        return self.connection.recv()

    def finish(self):
        while (code := self.launch()) == -signal.SIGKILL:
            assert self.launches < 100
        assert code == 0, self.output[-2000:]
        return self

    def lines(self, name):
        return (self.folder / name).read_text().splitlines()


class Trials:
    """Launches one script with various options."""

    def __init__(self, root, script, modules):
        self._root, self._script, self._count = root, script, 0
        self._connection, theirs = _context.Pipe()
        self._server = _context.Process(target=_serve, args=(theirs, modules), daemon=True)
        self._server.start()
        theirs.close()

    def prepare(self, options, kills=(), settings=None):
        self._count += 1
        folder = lay_out(self._root / str(self._count), self._script, options, kills).folder
        return Trial(folder, connection=self._connection, settings=settings)

    def plain(self, **options):
        return self.prepare(options).finish()

    def attached(self, kills=(), settings=(), **options):
        settings = {"save_every": "1steps", "tensorboard": False, **dict(settings)}
        return self.prepare(options, kills, settings)

    def assert_exact(self, kills, as_plain=True, **options):
        """Check that kills leave no trace, against plain Python or else an undisturbed run."""
        calm = self.plain(**options) if as_plain else self.attached(**options).finish()
        killed = self.attached(kills, **options).finish()
        assert killed.launches > (3 if kills == "all" else len(kills)), killed.output
        assert [line for line in killed.warnings if not _EXPECTED.search(line)] == []
        assert killed.report == calm.report
        return calm, killed

    def close(self):
        self._connection.send(None)
        self._server.join()
