"""One tool's launches in one folder."""

import contextlib
import signal
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import psutil

from benchmarks.gauntlet import course, family

PATIENCE = 600  # seconds; a launch that takes longer is taken to hang for good
_SCRIPTS = Path(__file__).with_name("scripts")
# `python -m onward`, except that the process can die as `faults.die_in_next_save` has it.
_ONWARD = (
    "import runpy, signal; signal.signal(signal.SIGXFSZ, signal.SIG_DFL); "
    "runpy.run_module('onward', run_name='__main__')"
)


@dataclass(frozen=True)
class Tool:
    title: str
    script: str
    under_torchrun: bool = True


TOOLS = {
    "onward": Tool("Onward", "with_onward.py", under_torchrun=False),
    "lightning": Tool("Lightning", "with_lightning.py"),
    "accelerate": Tool("Accelerate", "with_accelerate.py"),
    "ignite": Tool("Ignite", "with_ignite.py"),
    "plain": Tool("Plain loop", "plain.py"),
}


class Job:
    def __init__(self, tool: Tool, fault: str, ranks: int, folder: Path) -> None:
        self.tool, self.folder, self.disk = tool, folder, folder / course.DISK
        self._fault, self._ranks = fault, ranks
        self._launches = 0
        self.disk.mkdir(parents=True)
        (folder / course.TRAIL).touch()

    def launch(self) -> None:
        self._launches += 1
        # Lightning writes to a temporary file and moves it, which is atomic only within one disk.
        (temporary := self.disk / "tmp").mkdir(exist_ok=True)
        variables = {
            course.VARIABLE: self._fault,
            "TORCHELASTIC_ENABLE_FILE_TIMER": "1",
            "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
        }
        with (self.folder / "output").open("ab") as output:
            self.launched = subprocess.Popen(
                [sys.executable, *self._launcher(), _SCRIPTS / self.tool.script],
                cwd=self.folder,
                env=family.environment(temporary) | variables,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )

    def _launcher(self) -> list[str]:
        if not self.tool.under_torchrun:
            options = [f"--dir={course.DISK / 'run'}", f"--hang-timeout={course.HANG_TIMEOUT}s"]
            return ["-c", _ONWARD, "run", f"--nproc={self._ranks}", *options]
        # They meet in a file, since torchrun's TCP store would listen on every interface.
        return [
            *("-m", "torch.distributed.run", f"--nproc-per-node={self._ranks}"),
            *("--max-restarts=2", "--log-dir=torchrun", "--local-addr=127.0.0.1"),
            *("--rdzv-backend=c10d", "--rdzv-conf=store_type=file", f"--rdzv-id={self._launches}"),
            f"--rdzv-endpoint={self.folder / f'rendezvous-{self._launches}'}",
        ]

    def processes(self) -> list[psutil.Process]:
        with contextlib.suppress(psutil.NoSuchProcess):
            if self.launched.poll() is None:
                first = psutil.Process(self.launched.pid)
                return [first, *family.children(first, recursive=True)]
        return []

    def kill(self) -> None:
        processes = self.processes()
        family.send(processes, signal.SIGSTOP)  # so that none sees another die
        family.send(processes, signal.SIGKILL)
        family.wait_for(lambda: not any(map(family.is_alive, processes)), PATIENCE)
