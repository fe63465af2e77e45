"""One tool's launches in one folder."""

import contextlib
import importlib
import multiprocessing
import os
import signal
import sys
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

from benchmarks.gauntlet import course, family

PATIENCE = 600  # seconds; a launch that takes longer is taken to hang for good
_SCRIPTS = Path(__file__).with_name("scripts")
_EVERY_PEERS_IMPORTS = ("torch.distributed.run", "torch._dynamo", "torchdata.stateful_dataloader")
# On the path of Onward's processes, so that its writer can die as `faults.die_in_next_save` has it.
_SITE = Path(__file__).with_name("site")


@dataclass(frozen=True)
class Tool:
    title: str
    script: str
    imports: tuple[str, ...] = ()
    under_torchrun: bool = True
    save_every: int = course.SAVE_EVERY  # steps

    def preload(self) -> None:
        """Import here, once, what would take each of a peer's many launches most of its time."""
        os.environ["OMP_NUM_THREADS"] = "1"
        if self.under_torchrun:
            for name in (*_EVERY_PEERS_IMPORTS, *self.imports):
                importlib.import_module(name)


TOOLS = {
    "onward": Tool("Onward", "with_onward.py", under_torchrun=False),
    "lightning": Tool("Lightning", "with_lightning.py", ("lightning",)),
    "accelerate": Tool("Accelerate", "with_accelerate.py", ("accelerate",)),
    # Ignite resumes exactly only from an epoch's end.
    "ignite": Tool("Ignite", "with_ignite.py", ("ignite",), save_every=course.STEPS_PER_EPOCH),
    "plain": Tool("Plain loop", "plain.py"),
}
# The same tools at the other interval, for a second table.
VARIANTS = {
    "onward-by-epoch": replace(
        TOOLS["onward"], title="Onward, each epoch (its default)", save_every=course.STEPS_PER_EPOCH
    ),
    "ignite-by-steps": replace(
        TOOLS["ignite"], title="Ignite, every 4 steps", save_every=course.SAVE_EVERY
    ),
}
ALL_TOOLS = TOOLS | VARIANTS


class Job:
    def __init__(self, tool: Tool, fault: str, ranks: int, folder: Path) -> None:
        self.tool, self.folder, self.disk = tool, folder, folder / course.DISK
        self._fault, self._ranks = fault, ranks
        self._launches = 0
        self.disk.mkdir(parents=True)
        (folder / course.TRAIL).touch()

    def launch(self) -> None:
        self._launches += 1
        self.launched = multiprocessing.get_context("fork").Process(target=self._become_launcher)
        self.launched.start()

    def _become_launcher(self) -> None:
        os.setsid()
        os.chdir(self.folder)
        output = os.open("output", os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o644)
        os.dup2(output, 1)
        os.dup2(output, 2)
        # Lightning writes to a temporary file and moves it, which is atomic only within one disk.
        (temporary := self.disk / "tmp").mkdir(exist_ok=True)
        tempfile.tempdir = None
        os.environ.update(family.environment(temporary), **{course.VARIABLE: self._fault})
        os.environ[course.SAVE_VARIABLE] = str(self.tool.save_every)
        script = str(_SCRIPTS / self.tool.script)
        if self.tool.under_torchrun:
            self._torchrun(script)
        else:
            options = [f"--dir={course.DISK / 'run'}", f"--hang-timeout={course.HANG_TIMEOUT}s"]
            if self.tool.save_every != course.STEPS_PER_EPOCH:
                options.append(f"--save-every={self.tool.save_every}steps")
            os.environ["PYTHONPATH"] += f"{os.pathsep}{_SITE}"
            words = ["-m", "onward", "run", f"--nproc={self._ranks}", *options, script]
            os.execv(sys.executable, [sys.executable, *words])

    def _torchrun(self, script: str) -> None:
        from torch.distributed import run

        os.environ.update(
            TORCHELASTIC_ENABLE_FILE_TIMER="1", TORCH_DISABLE_SHARE_RDZV_TCP_STORE="1"
        )
        options = {
            "nproc-per-node": self._ranks,
            "max-restarts": 2,
            "start-method": "fork",
            "log-dir": "torchrun",
            "local-addr": "127.0.0.1",
            # They meet in a file, since torchrun's TCP store would listen on every interface.
            "rdzv-backend": "c10d",
            "rdzv-conf": "store_type=file",
            "rdzv-endpoint": self.folder / f"rendezvous-{self._launches}",
            "rdzv-id": self._launches,
        }
        run.main([*(f"--{name}={value}" for name, value in options.items()), "--run-path", script])

    def processes(self) -> list[psutil.Process]:
        with contextlib.suppress(psutil.NoSuchProcess):
            if self.launched.is_alive():
                first = psutil.Process(self.launched.pid)
                return [first, *family.children(first, recursive=True)]
        return []

    def kill(self) -> None:
        processes = self.processes()
        family.send(processes, signal.SIGSTOP)  # so that none sees another die
        family.send(processes, signal.SIGKILL)
        family.wait_for(lambda: not any(map(family.is_alive, processes)), PATIENCE)
