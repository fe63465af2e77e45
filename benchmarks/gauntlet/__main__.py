"""Puts one workload through the same faults on Onward and on its peers, and prints what happened.

docs/gauntlet.md gives the method and each peer's settings.
"""

import argparse
import contextlib
import multiprocessing
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.gauntlet.faults import FAULTS, UNDISTURBED, Fault, Missed
from benchmarks.gauntlet.job import TOOLS
from benchmarks.gauntlet.trial import Outcome, outcome_of


def describe(outcome: Outcome | Missed, undisturbed: Outcome | Missed, fault: Fault) -> str:
    if isinstance(outcome, Missed):
        return f"not run: {outcome}"
    codes = ", then ".join("killed" if code < 0 else f"exit {code}" for code in outcome.exit_codes)
    if not outcome.finished:
        return f"**failed**; {codes}"
    if not outcome.finite:
        weights = "**NaN in the model**"
    elif fault.changes_training or isinstance(undisturbed, Missed):
        weights = "finished"
    else:
        weights = "same" if outcome.weights == undisturbed.weights else "**other weights**"
    return f"{weights}; {outcome.repeated} repeated, {outcome.lost} lost; {codes}"


def main(words: list[str] | None = None) -> int:
    faults = [name for name in FAULTS if name not in UNDISTURBED.values()]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tools", nargs="+", choices=TOOLS, default=list(TOOLS))
    parser.add_argument("--faults", nargs="+", choices=faults, default=faults)
    parser.add_argument("--jobs", type=int, default=2, help="trials at a time; default 2")
    parser.add_argument("--dir", type=Path, help="keep the trials here, and reuse finished ones")
    options = parser.parse_args(words)
    if options.jobs < 1:
        parser.error(f"--jobs is {options.jobs}; expected at least 1.")
    for tool in options.tools:
        TOOLS[tool].preload()
    references = {name: UNDISTURBED[FAULTS[name].ranks] for name in options.faults}
    names = [*dict.fromkeys(references.values()), *references]
    with contextlib.ExitStack() as stack:
        root = Path(options.dir or stack.enter_context(tempfile.TemporaryDirectory())).resolve()
        fork = multiprocessing.get_context("fork")
        pool = stack.enter_context(ProcessPoolExecutor(options.jobs, fork))
        cells = [(tool, name) for name in names for tool in options.tools]
        futures = {cell: pool.submit(outcome_of, *cell, root) for cell in cells}
        outcomes = {cell: future.result() for cell, future in futures.items()}
    print(f"| Fault | {' | '.join(TOOLS[tool].title for tool in options.tools)} |")
    print("|---" * (len(options.tools) + 1) + "|")
    for name, reference in references.items():
        fault = FAULTS[name]
        row = [describe(outcomes[t, name], outcomes[t, reference], fault) for t in options.tools]
        print(f"| {fault.title} | {' | '.join(row)} |")
    # Without a sound undisturbed run, a column says nothing about its tool.
    calm = [outcomes[tool, name] for tool, name in cells if name in references.values()]
    return 0 if all(isinstance(each, Outcome) and each.finished for each in calm) else 1


if __name__ == "__main__":
    sys.exit(main())
