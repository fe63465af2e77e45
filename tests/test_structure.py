"""Rules of the layout that import-linter cannot state."""

import ast
import dataclasses
import graphlib
from pathlib import Path

import onward
from onward.loop.position import Cursor, Position

PACKAGE = Path(onward.__file__).parent
TREES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts): ast.parse(path.read_text())
    for path in PACKAGE.rglob("*.py")
    if path.name != "__init__.py"
}


def imports_of(tree):
    """Also those inside functions and under TYPE_CHECKING."""
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            yield from (node.module, *(f"{node.module}.{name.name}" for name in node.names))
        elif isinstance(node, ast.Import):
            yield from (name.name for name in node.names)


def test_no_modules_import_each_other_in_a_circle():
    graph = {name: set(imports_of(tree)) & TREES.keys() for name, tree in TREES.items()}
    order = list(graphlib.TopologicalSorter(graph).static_order())
    assert order.index("onward.loop.core") < order.index("onward.worker.run")


def test_the_core_alone_writes_the_position():
    fields = {field.name for kind in (Position, Cursor) for field in dataclasses.fields(kind)}
    writers = {
        name
        for name, tree in TREES.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
        if node.attr in fields and ast.unparse(node.value).endswith(("position", "cursor"))
    }
    assert writers == {"onward.loop.core"}
