"""Runs a script as `python script.py` would, and tells the supervisor how it ended."""

import builtins
import os
import sys
import types
from importlib.machinery import SourceFileLoader

from onward import compat_table
from onward.protocol.target import split_target
from onward.worker.connection import supervisor_connection
from onward.worker.function import call_function


def main() -> None:
    """Run the script or its function. This is the entry point of a worker process.

    The arguments are the script's path, which may end with `:FUNCTION`, and the script's own.
    """
    supervisor = supervisor_connection()
    assert supervisor
    supervisor.booted = True
    del sys.argv[0]
    sys.argv[0], function = split_target(sys.argv[0])
    if function:
        call = compat_table.load(compat_table.FUNCTION_CALL) or call_function
        supervisor.run(lambda: call(sys.argv[0], function, supervisor))
    else:
        supervisor.run(_run_script)


def _run_script() -> None:
    path = os.path.abspath(sys.argv[0])
    if not sys.flags.safe_path:
        sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
    module = types.ModuleType("__main__")
    loader = SourceFileLoader("__main__", path)
    vars(module).update(__file__=path, __cached__=None, __loader__=loader, __builtins__=builtins)
    sys.modules["__main__"] = module
    exec(compile(loader.get_data(path), path, "exec", dont_inherit=True), vars(module))
