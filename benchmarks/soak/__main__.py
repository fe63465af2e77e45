"""Throws random faults at runs of one and of two ranks, and checks that they leave no trace.

The seed decides the faults, their order and their delays. Where a delay ends inside a step is up
to the machine. Each fault waits until the run has passed the step of the one before, as accidents
would: crashes and hangs that repeat at one spot are by design taken for a bug.
"""

import argparse
import contextlib
import multiprocessing
import os
import random
import re
import shutil
import sys
import tempfile
import time
import traceback
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor, as_completed
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

from benchmarks.gauntlet import family
from benchmarks.soak.faults import FAULTS, Effect, Fault, damage, deal, edit
from benchmarks.soak.subject import PATIENCE, Failed, Setup, Subject

SETUPS = (
    Setup(ranks=1, lanes=1, save_every="5steps", workers=2, persistent=False),
    Setup(ranks=2, lanes=2, save_every="5steps", workers=1, persistent=True),
    Setup(ranks=1, lanes=2, save_every="1epoch", workers=2, persistent=True),
    Setup(ranks=2, lanes=2, save_every="1epoch", workers=1, persistent=False),
)
_SHARED_MEMORY = Path("/dev/shm")
_FEWEST_FAULTS = 25  # for every kind to occur
_LONGEST_DELAY = 0.02  # seconds; a few steps
_REPORT_EVERY = 250  # faults
# Descriptors that a process may open late, or hold for a moment.
_SPARE_DESCRIPTORS = 4
_TRUE_CAUSE = re.compile("^killed by SIGKILL|^segmentation fault|^hang |DataLoader worker")

# The name of each fault that a run has come through, with the seconds that this took.
Thrown = list[tuple[str, float]]


def soak(subject: Subject, faults: list[Fault], rng: random.Random, thrown: Thrown) -> None:
    descriptors: dict[psutil.Process, list[int]] = defaultdict(list)
    subject.launch()
    subject.wait_until(lambda: len(subject.places) == subject.setup.ranks, "the first step")
    for number, fault in enumerate(faults, 1):
        for process in (subject.supervisor, *subject.templates()):
            with contextlib.suppress(psutil.NoSuchProcess):  # The next wait will tell of that.
                count = process.num_fds()
                descriptors[process].append(count)
        time.sleep(rng.uniform(0, _LONGEST_DELAY))
        began = time.monotonic()
        try:
            _throw(subject, fault, random.Random(rng.random()), is_last=number == len(faults))
        except Failed as failure:
            raise Failed(f"after fault {number}, {fault.name}: {failure}") from None
        thrown.append((fault.name, time.monotonic() - began))
        subject.stalled_for = max(subject.stalled_for - 1, 0)
        if number % _REPORT_EVERY == 0:
            print(f"{subject.setup}: {number} of {len(faults)}", file=sys.stderr, flush=True)
    for process, counts in descriptors.items():
        if min(counts[-3:]) > max(counts[:3]) + _SPARE_DESCRIPTORS:
            raise Failed(f"process {process.pid} gathered descriptors over its restarts: {counts}")
    damaged = sum(fault.strike is damage for fault in faults)
    if (noticed := len(subject.events("damaged_checkpoint"))) != damaged:
        raise Failed(f"{damaged} checkpoints were damaged, but the journal has {noticed}")
    if any(fault.strike is edit for fault in faults) and not subject.events("source_changed"):
        raise Failed("the script was edited, but the journal does not say so")
    if used := [folder for folder in subject.vacated if any(folder.iterdir())]:
        raise Failed(f"the run has written into {used[0]}, after it was moved from there")
    if b"did not match the attempt before" in (subject.folder / "output").read_bytes():
        raise Failed("redone steps did not match")


def _throw(subject: Subject, fault: Fault, rng: random.Random, is_last: bool) -> None:
    """Strike, and wait until the run is past the fault."""
    subject.read_trail()
    before = dict(subject.places)
    fault.strike(subject, rng)
    subject.read_trail()
    struck = subject.furthest
    if is_last:
        subject.epochs, subject.stalled_for = struck.epoch + 2, 0
    if fault.effect is Effect.EXIT:
        subject.launch()
    if is_last:
        return subject.expect_exit(0)

    def is_past() -> bool:
        places = subject.places
        if all(places[rank].pid != place.pid for rank, place in before.items()):
            return min(place.step for place in places.values()) > subject.lost_at + 1
        if fault.effect is Effect.PERHAPS_RESTART:
            return subject.furthest.epoch > struck.epoch + 1
        return fault.effect is Effect.NONE and subject.furthest.step > struck.step + 1

    subject.wait_until(is_past, "progress")
    return subject.expect_no_orphans()


def compare(subject: Subject) -> None:
    """With a run that meets no fault, on one process and without loader workers."""
    setup = replace(subject.setup, ranks=1, workers=0, save_every="10m")
    calm = Subject(subject.folder / "undisturbed", setup, subject.hang_timeout)
    calm.epochs = subject.epochs
    calm.launch()
    calm.expect_exit(0, PATIENCE + 2 * calm.epochs)
    if subject.weights != dict.fromkeys(range(subject.setup.ranks), calm.weights[0]):
        raise Failed(f"the ranks' weights are {subject.weights}; expected {calm.weights[0]}")
    if len({(each.run / "metrics.jsonl").read_bytes() for each in (subject, calm)}) > 1:
        raise Failed("metrics.jsonl differs from the undisturbed run's")


def expect_no_litter(subject: Subject, older: set[Path]) -> None:
    """Onward's own shared memory has no name, and ends with the processes that hold it."""
    left = [*subject.folder.glob("tmp/pymp-*"), *subject.folder.glob("tmp/onward-*")]
    for path in set(_SHARED_MEMORY.iterdir()) - older:
        if (maker := re.match(r"torch_(\d+)_", path.name)) and int(maker[1]) in subject.pids:
            left.insert(0, path)
    if left:
        raise Failed(f"the weights are right, but {len(left)} files are left, such as {left[0]}")


def expect_true_causes(subject: Subject) -> None:
    """Each failure is put down to what struck, and not to what followed from that."""
    causes = [event["cause"] for event in subject.events("failure")]
    if wrong := [cause for cause in causes if not _TRUE_CAUSE.search(cause)]:
        raise Failed(f"the weights are right, but {len(wrong)} causes are not, such as {wrong[0]}")


@dataclass(frozen=True)
class Result:
    thrown: Thrown
    restarts: int
    steps: int
    trouble: str | None


def result_of(setup: Setup, faults: list[Fault], seed: float, hang_timeout: float) -> Result:
    """Needs a process to itself, since it ends every child that is left."""
    family.adopt_orphans()
    subject = Subject(Path(tempfile.mkdtemp(prefix="soak-")), setup, hang_timeout)
    older, trouble = set(_SHARED_MEMORY.iterdir()), None
    thrown: Thrown = []
    try:
        soak(subject, faults, random.Random(seed), thrown)
        compare(subject)
        expect_no_litter(subject, older)
        expect_true_causes(subject)
    except Failed as failure:
        trouble = f"FAILED {failure}; see {subject.folder}"
    except Exception as error:  # The other runs go on, and are still reported.
        traceback.print_exc()
        trouble = f"FAILED in the soak itself, with {error!r}; see {subject.folder}"
    finally:
        family.end_all()
    result = Result(thrown, len(subject.events("restart")), subject.furthest.step + 1, trouble)
    if not trouble:
        shutil.rmtree(subject.folder)
    return result


def main(words: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=1000, help="how many in all; default 1000")
    parser.add_argument("--runs", type=int, default=4, choices=range(1, len(SETUPS) + 1))
    parser.add_argument("--jobs", type=int, default=2, help="runs at a time; default 2")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--hang-timeout", type=float, default=2, metavar="SECONDS")
    options = parser.parse_args(words)
    if options.faults < _FEWEST_FAULTS:
        parser.error(f"--faults is {options.faults}; expected at least {_FEWEST_FAULTS}.")
    if options.jobs < 1:
        parser.error(f"--jobs is {options.jobs}; expected at least 1.")
    rng, began = random.Random(options.seed), time.monotonic()
    hands = deal(options.faults, options.runs, rng)
    results = []
    print("| Run | Faults | Restarts | Steps | Result |\n|---|---|---|---|---|", flush=True)
    fork = multiprocessing.get_context("fork")
    with ProcessPoolExecutor(options.jobs, fork, family.die_with_parent) as pool:
        futures = {
            pool.submit(result_of, setup, faults, rng.random(), options.hang_timeout): setup
            for setup, faults in zip(SETUPS, hands, strict=False)
        }
        for future in as_completed(futures):
            results.append(result := future.result())
            counts = f"{len(result.thrown)} | {result.restarts} | {result.steps}"
            verdict = result.trouble or "same weights, nothing left over"
            print(f"| {futures[future]} | {counts} | {verdict} |", flush=True)
    thrown = [each for result in results for each in result.thrown]
    print("\n| Fault | Count | Mean seconds to get past it |\n|---|---|---|")
    for fault in FAULTS:
        times = [seconds for name, seconds in thrown if name == fault.name]
        print(f"| {fault.name} | {len(times)} | {sum(times) / max(len(times), 1):.2f} |")
    cpu, took = sum(os.times()[:4]), time.monotonic() - began
    print(f"\n{len(thrown)} faults with seed {options.seed}, {took:.0f} s, {cpu:.0f} CPU-seconds")
    return 1 if any(result.trouble for result in results) else 0


if __name__ == "__main__":
    sys.exit(main())
