"""Runs a script as `python script.py` would, and tells the supervisor how it ended."""

import ast
import atexit
import builtins
import gc
import importlib
import os
import sys
import types
from collections.abc import Callable
from importlib.machinery import SourceFileLoader

from onward import compat_table
from onward.protocol.messages import ADAPTER_VARIABLE
from onward.protocol.target import split_target
from onward.worker.connection import SupervisorConnection, supervisor_connection
from onward.worker.function import call_function
from onward.worker.open_files import write_out_open_files


def main() -> None:
    """Run the script or its function. This is the entry point of a worker process.

    The arguments are the script's path, which may end with `:FUNCTION`, and the script's own.
    """
    supervisor = supervisor_connection()
    assert supervisor
    supervisor.booted = True
    # These come first, so that they run after the script's own.
    atexit.register(_free_script_first)
    atexit.register(_free_for_leak_check, supervisor)
    atexit.register(_write_out_if_forked, supervisor)
    del sys.argv[0]
    sys.argv[0], function = split_target(sys.argv[0])
    adapt = None
    if seed := os.environ.pop(ADAPTER_VARIABLE, None):
        adapt = importlib.import_module("onward.adapters.launch").take_part(int(seed))
    if function:
        call = compat_table.load(compat_table.FUNCTION_CALL) or call_function
        supervisor.run(lambda: call(sys.argv[0], function, supervisor))
    else:
        supervisor.run(lambda: _run_script(adapt))


def _write_out_if_forked(supervisor: SupervisorConnection) -> None:
    if (supervisor.core or supervisor.is_fork) and supervisor.is_this_process:
        write_out_open_files()


def _free_script_first() -> None:
    """Have the script's objects freed while the modules that their `__del__` uses are whole.

    A template's frozen objects are never collected. So Python frees them only as it empties the
    modules, from the last in `sys.modules` to the first.
    """
    sys.modules["__main__"] = sys.modules.pop("__main__")


def _free_for_leak_check(supervisor: SupervisorConnection) -> None:
    """Free the script's objects, if a library will look for leaks as the process exits.

    Open3D turns the exit code into 1 if any of its memory is still held. Without Onward the
    interpreter frees it in time, but the run and the template's frozen objects hold on to the
    script's. Other scripts are spared the collection, which takes a second.
    """
    if "open3d" not in sys.modules or not supervisor.core:
        return
    from onward.worker.start import forget_current_run  # Only now, as it imports torch.

    forget_current_run()
    supervisor.core = None
    if vars(script := sys.modules["__main__"]) is not globals():
        vars(script).clear()
    gc.unfreeze()
    gc.collect()


def _run_script(adapt: Callable[[ast.Module], None] | None = None) -> None:
    """Run the script as `__main__`, once `adapt` has added to its syntax tree."""
    path = os.path.abspath(sys.argv[0])
    if not sys.flags.safe_path:
        sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
    module = types.ModuleType("__main__")
    loader = SourceFileLoader("__main__", path)
    vars(module).update(__file__=path, __cached__=None, __loader__=loader, __builtins__=builtins)
    sys.modules["__main__"] = module
    tree = compile(loader.get_data(path), path, "exec", ast.PyCF_ONLY_AST, dont_inherit=True)
    assert isinstance(tree, ast.Module)
    if adapt:
        adapt(tree)
    exec(compile(tree, path, "exec", dont_inherit=True), vars(module))
