"""Puts one workload through the same faults on Onward and on its peers, and prints what happened.

docs/gauntlet.md gives the method and each peer's settings.
"""

import argparse
import contextlib
import multiprocessing
import sys
import tempfile
from collections.abc import Mapping
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.gauntlet.faults import FAULTS, UNDISTURBED, Fault, Missed
from benchmarks.gauntlet.job import ALL_TOOLS, TOOLS, VARIANTS
from benchmarks.gauntlet.trial import Outcome, outcome_of

_FAULTS = [name for name in FAULTS if name not in UNDISTURBED.values()]
# The columns and the rows of each table.
_TABLES = ((TOOLS, _FAULTS), (VARIANTS, ["kill", "sigterm"]))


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


def print_table(
    tools: list[str], faults: list[str], outcomes: Mapping[tuple[str, str], Outcome | Missed]
) -> None:
    print(f"| Fault | {' | '.join(ALL_TOOLS[tool].title for tool in tools)} |")
    print("|---" * (len(tools) + 1) + "|")
    for name in faults:
        fault, calm = FAULTS[name], _reference(name)
        row = [describe(outcomes[tool, name], outcomes[tool, calm], fault) for tool in tools]
        print(f"| {fault.title} | {' | '.join(row)} |")
    print()


def _reference(fault: str) -> str:
    return UNDISTURBED[FAULTS[fault].ranks]


def main(words: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tools", nargs="+", choices=ALL_TOOLS, default=list(ALL_TOOLS))
    parser.add_argument("--faults", nargs="+", choices=_FAULTS, default=_FAULTS)
    parser.add_argument("--jobs", type=int, default=2, help="trials at a time; default 2")
    parser.add_argument("--dir", type=Path, help="keep the trials here, and reuse finished ones")
    options = parser.parse_args(words)
    if options.jobs < 1:
        parser.error(f"--jobs is {options.jobs}; expected at least 1.")
    tables = [
        ([t for t in tools if t in options.tools], [f for f in faults if f in options.faults])
        for tools, faults in _TABLES
    ]
    tables = [table for table in tables if all(table)]
    if not tables:
        parser.error(f"These tools meet only these faults: {', '.join(_TABLES[1][1])}.")
    cells = [(tool, name) for tools, faults in tables for name in faults for tool in tools]
    calm = list(dict.fromkeys((tool, _reference(name)) for tool, name in cells))
    for tool in options.tools:
        ALL_TOOLS[tool].preload()
    with contextlib.ExitStack() as stack:
        root = Path(options.dir or stack.enter_context(tempfile.TemporaryDirectory())).resolve()
        fork = multiprocessing.get_context("fork")
        pool = stack.enter_context(ProcessPoolExecutor(options.jobs, fork))
        futures = {cell: pool.submit(outcome_of, *cell, root) for cell in calm + cells}
        outcomes = {cell: future.result() for cell, future in futures.items()}
    for tools, faults in tables:
        print_table(tools, faults, outcomes)
    # Without a sound undisturbed run, a column says nothing about its tool.
    references = [outcomes[cell] for cell in calm]
    return 0 if all(isinstance(each, Outcome) and each.finished for each in references) else 1


if __name__ == "__main__":
    sys.exit(main())
