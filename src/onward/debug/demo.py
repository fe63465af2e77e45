"""Runs one script undisturbed, under kills and under a memory cap, for `onward demo`."""

import contextlib
import hashlib
import json
import math
import os
import signal
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from safetensors import safe_open

from onward.debug.scratch_run import QuietDisplay
from onward.errors import FAILED, FINISHED, OnwardError
from onward.format import Event, FailedBy, JobKind
from onward.runs.find import new_run_folder
from onward.runs.journal import read_journal
from onward.runs.launch import Launch
from onward.runs.lines import read_entries
from onward.runs.paths import STATE_FILE, RunPaths
from onward.runs.record import Command
from onward.store.select import choose_checkpoint
from onward.supervisor.output import ProgressReport
from onward.supervisor.supervisor import supervise
from onward.supervisor.task import Program, Task

EPOCHS, BATCH_SIZE, KILLS = 2, 8, 5
# Elsewhere the kernel does not hold a process to RLIMIT_DATA.
CAN_CAP = sys.platform == "linux"

_SCRIPT = Path(__file__).with_name("demo_training") / "train.py"
# A CUDA build of torch would otherwise start the GPU's driver, whose memory counts to the cap.
_ENVIRONMENT = {"CUDA_VISIBLE_DEVICES": ""}
# Of what the forward passes took: too little for the largest batches, and ample for one sample.
_SHARE_OF_MEMORY = 0.9


@dataclass(frozen=True)
class Kill:
    """Records where a kill struck, and what it cost."""

    step: int
    steps_lost: int
    seconds_lost: float


@dataclass(frozen=True)
class DemoResult:
    """Holds what a finished run has left in its folder."""

    dir: Path
    seconds: float
    losses: list[float]
    weights: str  # the SHA-256 of the last checkpoint's weights
    kills: list[Kill]
    allocator_failures: int
    split_batches: int
    samples: int
    samples_trained: int  # those that were in exactly one update of each epoch
    idle_memory: int
    busiest_memory: int

    @property
    def tight_cap(self) -> int:
        """Return a memory cap under which this run's largest batches would not have fitted."""
        return self.idle_memory + int(_SHARE_OF_MEMORY * (self.busiest_memory - self.idle_memory))


class Demo:
    """Trains `demo_training/train.py` in a new numbered folder for each call."""

    def __init__(
        self, folder: Path, functions: int, on_status: Callable[[ProgressReport], None]
    ) -> None:
        self._folder, self._on_status = folder, on_status
        self._config = {"functions": functions, "batch_size": BATCH_SIZE, "epochs": EPOCHS}
        self.steps = EPOCHS * math.ceil(functions / BATCH_SIZE)

    def undisturbed(self) -> DemoResult:
        """Train with no fault."""
        return self._train(new_run_folder(self._folder, "undisturbed"), self._on_status)

    def killed(self, on_kill: Callable[[Kill], None]) -> DemoResult:
        """Train, and kill the worker from outside at whatever point of a step it has come to."""
        folder = new_run_folder(self._folder, "killed")
        due = [self.steps * number // (KILLS + 1) for number in range(1, KILLS + 1)]
        told = 0
        last_victim, last_step = None, -1

        def on_status(status: ProgressReport) -> None:
            nonlocal told, last_victim, last_step
            self._on_status(status)
            for kill in _kills(folder)[told:]:
                on_kill(kill)
                told += 1
            # Each kill is to strike further on than the one before.
            if due and max(due[0], last_step + 2) <= status.step < self.steps - 1:
                worker = int((folder / "worker.pid").read_text())
                if worker != last_victim:
                    last_victim, last_step = worker, status.step
                    del due[0]
                    with contextlib.suppress(ProcessLookupError):
                        os.kill(worker, signal.SIGKILL)

        result = self._train(folder, on_status)
        for kill in result.kills[told:]:
            on_kill(kill)
        return result

    def capped(self, cap: int) -> DemoResult:
        """Train with the worker's memory capped at so many bytes."""
        folder = new_run_folder(self._folder, "capped")
        return self._train(folder, self._on_status, memory_cap=cap)

    def _train(
        self, folder: Path, on_status: Callable[[ProgressReport], None], **settings: object
    ) -> DemoResult:
        began = time.monotonic()
        command = Command(JobKind.SCRIPT, [str(_SCRIPT)], os.getcwd())
        # No config file is read: those in the working folder are meant for the user's scripts.
        launch = Launch(command, _SCRIPT, self._config).with_flags({**settings, "dir": folder})
        program = replace(Program.for_script(command.words, command.cwd), environment=_ENVIRONMENT)
        display = QuietDisplay(on_status)
        code = supervise(launch, display, lambda supervisor: supervisor.run(Task(program)))
        if code == FAILED:
            raise OnwardError(f"The demo's run has failed:\n{display.last_output()}")
        if code != FINISHED:
            print(display.last_output(), file=sys.stderr)
            raise SystemExit(code)
        return _read_result(folder, time.monotonic() - began)


def _read_result(folder: Path, seconds: float) -> DemoResult:
    paths = RunPaths(folder)
    notes = json.loads((folder / "notes.json").read_text())
    events = list(read_journal(paths.journal))
    return DemoResult(
        dir=folder,
        seconds=round(seconds, 2),
        losses=[row["train/loss"] for row in read_entries(paths.metrics) if "train/loss" in row],
        weights=_hash_weights(choose_checkpoint(folder)[0]),
        kills=_kills(folder),
        allocator_failures=sum(entry["event"] == Event.OUT_OF_MEMORY for entry in events),
        split_batches=len({entry["step"] for entry in events if entry["event"] == Event.SPLIT}),
        samples=len(notes["uses"]),
        samples_trained=notes["uses"].count(EPOCHS),
        idle_memory=notes["idle"],
        busiest_memory=notes["busiest"],
    )


def problems(undisturbed: DemoResult, killed: DemoResult, capped: DemoResult | None) -> list[str]:
    """List the demo's claims that these runs do not bear out."""
    found = []
    if not killed.kills:
        found.append("The second run was over before a kill could strike. Raise --functions.")
    if killed.weights != undisturbed.weights:
        found.append("The killed run has ended with other weights than the undisturbed one.")
    for result in filter(None, (undisturbed, killed, capped)):
        if missed := result.samples - result.samples_trained:
            found.append(
                f"{result.dir.name}: {missed:,} of {result.samples:,} samples were not trained "
                "on exactly once in each epoch."
            )
    return found


def _kills(folder: Path) -> list[Kill]:
    """Return the kills from which the run has come back so far."""
    kills, was_killed = [], False
    for entry in read_journal(RunPaths(folder).journal):
        if entry["event"] == Event.FAILURE:
            was_killed = entry["kind"] == FailedBy.KILLED
        elif entry["event"] == Event.RESTART and was_killed:
            steps = entry["steps_lost"]
            kills.append(Kill(entry["step"] + steps, steps, entry["seconds_lost"]))
    return kills


def _hash_weights(checkpoint: Path) -> str:
    digest = hashlib.sha256()
    with safe_open(checkpoint / STATE_FILE, "numpy") as file:
        for name in sorted(file.keys()):
            if name.startswith("model/"):
                digest.update(file.get_tensor(name).tobytes())
    return digest.hexdigest()
