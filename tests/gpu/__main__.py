"""Runs Onward on a GPU, and prints a table. It installs nothing, and needs no network.

The cases run side by side first. Then one fills the device, and last the figures are taken with
nothing else running. Each stage has a deadline, so one that hangs costs only its own rows.
"""

import argparse
import contextlib
import importlib.util
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests import device as simulation

# Onward's own needs, but for those that only configs with references and reports have.
_PACKAGES = "torch click numpy PIL psutil rich safetensors tensorboard xxhash yaml".split()  # noqa: SIM905
_PROBE = """\
import json, platform, sys, torch
module = torch.get_device_module(sys.argv[1])
if module.is_available():
    card = module.get_device_properties(0) if sys.argv[1] != "cpu" else None
    name = f"{card.name if card else 'CPU'}, torch {torch.__version__}"
    print(json.dumps([f"{name}, Python {platform.python_version()}", card and card.total_memory]))
"""
_STAGE_ENDS = 0.5, 0.62, 1.0  # as shares of the time
_MEMORY_OF_A_CASE = 8 << 30  # with room for the test that takes two thirds of the device
_SHOWN = 1200  # characters of a failure's output


def parse(words):
    parser = argparse.ArgumentParser("python -m tests.gpu", description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu", "sim"], default="cuda")
    parser.add_argument("--size", choices=["full", "tiny"], default="full")
    parser.add_argument("--seconds", type=float, default=465, help="after which it gives up")
    parser.add_argument("--jobs", type=int, help="cases at a time; default: by cores and memory")
    parser.add_argument("--logs", type=Path, help="where the output of failed cases goes")
    parser.add_argument("only", nargs="*", help="run only the rows that have one of these words")
    return parser.parse_args(words)


def find_device(device):
    """Return the device in words, and its memory. This process never imports torch."""
    if missing := [name for name in _PACKAGES if not importlib.util.find_spec(name)]:
        sys.exit(f"{sys.executable} lacks {', '.join(missing)}. Name another with PYTHON=.")
    if device == "sim":
        simulation.install()
    command = [sys.executable, "-c", _PROBE, device]
    probe = subprocess.run(command, capture_output=True, text=True, timeout=120)
    if probe.returncode or not probe.stdout:
        why = probe.stderr.strip().rpartition("\n")[2] or "torch finds no CUDA device"
        sys.exit(f"No GPU, so nothing was tested: {why}")
    return json.loads(probe.stdout.splitlines()[-1])


class Table:
    """Runs cases, prints each row as it comes, and keeps the output of those that fail."""

    def __init__(self, options, scratch):
        self._options, self._scratch = options, scratch
        self.failures = []
        print("| Case | | Result (95% interval) | Seconds |\n|---|---|---|---|", flush=True)

    def run(self, name, case, deadline):
        from tests.gpu.rig import Rig, Skipped  # Not before `find_device`: it needs psutil.

        folder, began = Path(tempfile.mkdtemp(dir=self._scratch)), time.monotonic()

        def row(name, verdict, result):
            line = f"| {name} | {verdict} | {result} | {time.monotonic() - began:.0f} |\n"
            print(line, end="", flush=True)

        rig = Rig(folder, self._options.device, self._options.size, deadline)
        try:
            with contextlib.closing(rig):
                if isinstance(found := case(rig), str):
                    row(name, "passed", found)
                else:
                    for figure, value in found:
                        row(f"{name}: {figure}", "measured", value)
        except Skipped as reason:
            row(name, "skipped", reason)
        except Exception as error:
            row(name, "**FAILED**", (str(error) or repr(error)).splitlines()[0].rstrip(":")[:200])
            logs = sorted(folder.glob("*/*.out"), key=os.path.getmtime)
            self.failures.append((name, "".join(log.read_text(errors="replace") for log in logs)))
        shutil.rmtree(folder, ignore_errors=True)

    def tell_failures(self):
        folder = self._options.logs or Path(tempfile.mkdtemp(prefix="onward-gpu-logs-"))
        folder.mkdir(parents=True, exist_ok=True)
        parts = [(f"\n## {name}\n\n", output) for name, output in self.failures]
        (folder / "failures.txt").write_text("".join(title + output for title, output in parts))
        for title, output in parts[:4]:
            print(title + output[-_SHOWN:])
        print(f"\nAll their output is in {folder / 'failures.txt'}")


def main(words=None):
    began, options = time.monotonic(), parse(words)
    machine, memory = find_device(options.device)
    from tests.gpu.cases import ALONE, SHARING
    from tests.gpu.figures import FIGURES

    def chosen(cases):
        words = [word.lower() for word in options.only] or [""]
        return {name: cases[name] for name in cases if any(w in name.lower() for w in words)}

    stages = [chosen(cases) for cases in (SHARING, ALONE, FIGURES)]
    if not any(stages):
        sys.exit(f"No row has any of the words {', '.join(options.only)}.")
    cores = len(os.sched_getaffinity(0))
    jobs = options.jobs or max(1, min(cores // 2, (memory or 1 << 40) // _MEMORY_OF_A_CASE))
    print(f"{machine}; size {options.size}\n", flush=True)
    with tempfile.TemporaryDirectory(prefix="onward-gpu-") as scratch:
        table = Table(options, scratch)
        for cases, share in zip(stages, _STAGE_ENDS, strict=True):
            deadline = began + options.seconds * (1 if options.only else share)
            with ThreadPoolExecutor(jobs if cases is stages[0] else 1) as pool:
                list(pool.map(table.run, cases, cases.values(), [deadline] * len(cases)))
    if table.failures:
        table.tell_failures()
    print(f"\n{len(table.failures)} failed, in {time.monotonic() - began:.0f} s")
    return bool(table.failures)


if __name__ == "__main__":
    sys.exit(main())
