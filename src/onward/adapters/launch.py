"""Prepares the process of `onward run SCRIPT.py` for a script that leaves its loop to a library.

Such a script never calls `onward.start`, so three things are done for it. Each library's trainer
gets its adapter as it is imported. The generators that the script has not seeded get the run's
seed, so that every launch splits its data alike. And the process becomes the template as soon as
the imports are done, since by the time of the fit a GPU is in use and no fork would work.
"""

import ast
import importlib
import importlib.abc
import random
import sys
from collections.abc import Callable, Iterator, Sequence
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from onward.adapters.libraries import LIBRARIES, Routing, patch
from onward.protocol.target import calls_fit, calls_start
from onward.worker import trials
from onward.worker.connection import supervisor_connection

_BY_MODULE = {library.module: library for library in LIBRARIES}
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda)
_CALL = f"__import__('sys').modules[{__name__!r}].after_imports()"


class _Script:
    seed = 0
    is_seeded = False
    has_offered = False  # to be the template


def take_part(seed: int) -> Callable[[ast.Module], None]:
    """Watch for the libraries, and return a function that prepares the script's syntax tree."""
    _Script.seed, Routing.takes_all = seed, True
    sys.meta_path.insert(0, _Finder())
    return mark_ends_of_imports


class _Finder(importlib.abc.MetaPathFinder):
    """Finds a trainer's module as Python would, and patches it once it has been run."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _BY_MODULE and name not in trials.ADAPTERS:
            return None
        others = [finder for finder in sys.meta_path if finder is not self]
        spec = next(filter(None, (each.find_spec(name, path, target) for each in others)), None)
        loader: Any = spec and spec.loader
        if loader:
            execute = loader.exec_module

            def execute_and_patch(module: ModuleType) -> None:
                execute(module)
                if module.__name__ != name:  # A zip file has one loader for all its modules.
                    return
                if name in trials.ADAPTERS:
                    importlib.import_module(trials.ADAPTERS[name]).patch()
                else:
                    patch(_BY_MODULE[name])
                    _seed_if_it_fits()

            loader.exec_module = execute_and_patch
        return spec


def mark_ends_of_imports(tree: ast.Module) -> None:
    """Call `after_imports` wherever the script's top level goes from importing to working.

    Calls of the standard library, as between two imports to set a variable or a path, are no work.
    """
    standard = {
        (alias.asname or alias.name).partition(".")[0]
        for node in ast.walk(tree)
        if isinstance(node, ast.Import | ast.ImportFrom)
        for alias in node.names
        if (getattr(node, "module", None) or alias.name).partition(".")[0]
        in sys.stdlib_module_names
    } | {"print", "str", "int"}
    body, has_imported = [], False
    for statement in tree.body:
        nodes = list(_run_at_once(statement))
        called = {_first_name(node.func) for node in nodes if isinstance(node, ast.Call)}
        if has_imported and not called <= standard:
            call = ast.parse(_CALL).body[0]
            for node in ast.walk(call):
                ast.copy_location(node, statement)
            body.append(call)
            has_imported = False
        body.append(statement)
        has_imported |= any(isinstance(node, ast.Import | ast.ImportFrom) for node in nodes)
    tree.body = body


def _run_at_once(node: ast.AST) -> Iterator[ast.AST]:
    if not isinstance(node, _DEFINITIONS):
        yield node
        for child in ast.iter_child_nodes(node):
            yield from _run_at_once(child)


def _first_name(node: ast.AST) -> str | None:
    return next((each.id for each in ast.walk(node) if isinstance(each, ast.Name)), None)


def after_imports() -> None:
    """Become the template, if a trainer has been imported and the script looks like using it."""
    supervisor = supervisor_connection()
    if _Script.has_offered or not supervisor or not Routing.patched or not _seed_if_it_fits():
        return
    from onward.worker.start import current_run, fork_early  # Only now, as it imports torch.

    _Script.has_offered = True
    if supervisor.is_this_process and not current_run():
        libraries = [library for library in LIBRARIES if library in Routing.patched]
        adapters = [importlib.import_module(library.adapter) for library in libraries]
        fork_early(supervisor, adapters[0].FIT.framework())
        adapters[0].FIT.seed_if_unseeded(_Script.seed)  # Before the fork, it would rule that out.


def _seed_if_it_fits() -> bool:
    """Seed what is unseeded, and return True, if the script seems to fit with no `start`."""
    from onward.introspect.frames import is_own_file

    files = [
        getattr(module, "__dict__", {}).get("__file__") for module in sys.modules.copy().values()
    ]
    own = [Path(file) for file in files if isinstance(file, str) and is_own_file(file)]
    if not any(map(calls_fit, own)) or any(map(calls_start, own)):
        return False
    if not _Script.is_seeded:
        _Script.is_seeded = True
        _seed_the_unseeded()
    return True


def _seed_the_unseeded() -> None:
    import numpy
    import torch

    from onward.format import GeneratorLibrary, Seed
    from onward.tensors.seed_watch import WATCH
    from onward.tensors.seeds import seed_for_numpy, stream

    seeded, seed = WATCH.look(), stream(_Script.seed, Seed.START)
    if GeneratorLibrary.TORCH not in seeded:
        torch.manual_seed(seed_for_numpy(seed + 1))  # Libraries pass it on where 32 bits must do.
    if GeneratorLibrary.NUMPY not in seeded:
        numpy.random.seed(seed_for_numpy(seed))
    if GeneratorLibrary.PYTHON not in seeded:
        random.seed(seed)
