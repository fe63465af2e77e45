"""Imports a script and calls one of its functions with the config, for `SCRIPT.py:FUNCTION`."""

import importlib.util
import inspect
import os
import sys
import types
from collections.abc import Callable
from pathlib import Path

from onward.config.tree import Config
from onward.errors import UsageError, suggestion
from onward.protocol.messages import ConfigRequest
from onward.worker.connection import SupervisorConnection


def call_function(script: str, name: str, supervisor: SupervisorConnection) -> None:
    """Call the function with the config, which a later `onward.start` makes `run.config`."""
    config = supervisor.ask(ConfigRequest()).config
    function = load_function(Path(script).absolute(), script, name)
    supervisor.config = config
    function(config)


def load_function(file: Path, script: str, name: str) -> Callable[[Config], object]:
    """Import `file` in the place of `script`, and return a function that takes the config alone."""
    return _find_function(_import(file, Path(script)), name, script)


def _import(file: Path, script: Path) -> types.ModuleType:
    """Import the file under the script's name, so that its `__main__` block does not run."""
    # A script deep in a project imports the project's modules from the working folder.
    sys.path[:0] = dict.fromkeys([str(script.resolve().parent), os.getcwd()])
    name = "__onward_script__" if script.stem in sys.modules else script.stem
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    # Not through the loader, whose cached bytecode can miss an edit made within the same second.
    exec(compile(file.read_bytes(), file, "exec", dont_inherit=True), vars(module))
    return module


def _find_function(module: types.ModuleType, name: str, script: str) -> Callable[[Config], object]:
    function: Callable[[Config], object] | None = getattr(module, name, None)
    if not callable(function):
        known = [key for key, value in vars(module).items() if callable(value)]
        raise UsageError(f"{script} has no function {name!r}.{suggestion(name, known)}")
    try:
        inspect.signature(function, follow_wrapped=False).bind(Config())
    except TypeError:
        raise UsageError(
            f"{name}{inspect.signature(function)} in {script} cannot be called with the config "
            f"alone. Define it as {name}(config), or run the script without :{name}."
        ) from None
    return function
