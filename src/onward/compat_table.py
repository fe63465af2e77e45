"""Names everything that the core takes from `compat/`, and loads it on demand.

No other module outside that folder mentions it, so the folder can be deleted. Its commands are
then gone, and `SCRIPT.py:FUNCTION` works without RITM's flags and keys.
"""

import pkgutil
from pathlib import Path
from typing import Any

from onward.format import JobKind

# Subcommands of `onward`, each a `click.Command`.
COMMANDS = {
    "cycle": "onward.compat.dcm_net.cli:command",
    "splits": "onward.compat.xlm.cli:command",
    "pipeline": "onward.compat.open3d.cli:command",
}

# Their jobs, each a `jobs.kinds.Job`.
JOBS = {
    JobKind.CYCLE: "onward.compat.dcm_net.job",
    JobKind.SPLITS: "onward.compat.xlm.job",
    JobKind.PIPELINE: "onward.compat.open3d.job",
}

# What replaces the core's handling of `SCRIPT.py:FUNCTION`: on the command line
# (`cli.launching.FunctionLauncher`), in the supervisor (`jobs.script`) and in the worker
# (`worker.function.call_function`).
FUNCTION_LAUNCHER = "onward.compat.ritm.cli:RitmLauncher"
FUNCTION_JOB = "onward.compat.ritm.job"
FUNCTION_CALL = "onward.compat.ritm.call:call_function"


def is_installed() -> bool:
    """Return whether `compat/` is there. A folder that holds only stale bytecode does not count."""
    return (Path(__file__).with_name("compat") / "__init__.py").is_file()


def load(name: str) -> Any:
    """Import and return one of the names above, or return None if `compat/` is not installed."""
    return pkgutil.resolve_name(name) if is_installed() else None
