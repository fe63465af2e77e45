"""One tool meets one fault, and what came of it is read from the script's trail."""

import contextlib
import json
import shutil
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from benchmarks.gauntlet import course, family
from benchmarks.gauntlet.faults import FAULTS, Fault, Missed
from benchmarks.gauntlet.job import ALL_TOOLS, PATIENCE, Job


@dataclass(frozen=True)
class Outcome:
    exit_codes: list[int]  # of each launch; negative for a signal
    weights: str | None  # a digest, if the script came to its end
    finite: bool
    steps: int
    repeated: int
    lost: int

    @property
    def finished(self) -> bool:
        return self.weights is not None and self.exit_codes[-1] == 0


def outcome_of(tool: str, fault: str, root: Path) -> Outcome | Missed:
    folder = root / tool / fault
    if (record := folder / "outcome.json").exists():
        return Outcome(**json.loads(record.read_text()))
    shutil.rmtree(folder, ignore_errors=True)
    try:
        outcome = _trial(tool, fault, folder)
    except Missed as missed:
        return missed
    record.write_text(json.dumps(asdict(outcome)))
    print(f"{tool}, {fault}: {outcome}", file=sys.stderr, flush=True)
    return outcome


def _trial(tool: str, name: str, folder: Path) -> Outcome:
    """Needs a process to itself, since it ends every child that is left."""
    fault = FAULTS[name]
    job = Job(ALL_TOOLS[tool], name, fault.ranks, folder)
    family.adopt_orphans()
    with _small_disk(job.disk) if fault.small_disk else contextlib.nullcontext():
        codes = [_launch(job, fault)]
        if codes[0] and fault.before_relaunch:
            fault.before_relaunch(job)
            codes.append(_launch(job, fault))
    if not all((folder / cue.passed).exists() for cue in list(fault.strikes)[:1]):
        raise Missed("the script did not get as far as the fault")
    if fault.confirm:
        fault.confirm(job)
    updates = course.read_trail(folder, "update")
    kept = surviving(updates)
    end = [{"weights": None, "finite": False}, *course.read_trail(folder, "end")][-1]
    steps, made = (sum(update["rank"] == 0 for update in each) for each in (kept, updates))
    trained = {tuple(sample) for update in kept for sample in update["samples"]}
    lost = course.SAMPLES * course.EPOCHS - len(trained)
    return Outcome(codes, end["weights"], end["finite"], steps, made - steps, lost)


def surviving(updates: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The updates that are in the last weights: one that is made again voids all from it on."""
    kept: list[dict[str, Any]] = []
    for new in updates:
        kept = [old for old in kept if old["rank"] != new["rank"] or old["number"] < new["number"]]
        kept.append(new)
    return kept


def _launch(job: Job, fault: Fault) -> int:
    waiting = {str(cue.passed): strike for cue, strike in fault.strikes.items()}

    def is_over() -> bool:
        for cue in course.read_trail(job.folder, "cue"):
            if not (passed := job.folder / cue["name"]).exists():
                worker = next(process for process in job.processes() if process.pid == cue["pid"])
                waiting[cue["name"]](job, worker)
                passed.touch()
        return not job.launched.is_alive()

    job.launch()
    try:
        if not family.wait_for(is_over, PATIENCE, pause=0.1):
            job.kill()
        job.launched.join()
        return job.launched.exitcode
    finally:
        family.end_all()


@contextlib.contextmanager
def _small_disk(folder: Path) -> Iterator[None]:
    mount = ["mount", "-t", "tmpfs", "-o", "size=16m", "tmpfs", folder]
    if subprocess.run(mount, capture_output=True).returncode:
        raise Missed("mounting a small disk needs root")
    try:
        yield
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)
