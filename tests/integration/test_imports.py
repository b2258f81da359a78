"""Imports run one way, also those inside functions and those for type checking."""

import ast
import graphlib
import importlib.util
from pathlib import Path

import shardpipes as sp
import shardpipes.recipes


def modules():
    for package in (sp, shardpipes.recipes):
        root = Path(package.__file__).parent
        for path in root.rglob("*.py"):
            parts = [package.__name__, *path.relative_to(root).with_suffix("").parts]
            yield ".".join(parts).removesuffix(".__init__"), ".".join(parts[:-1]), path


def imported(package, path, known):
    for statement in ast.walk(ast.parse(path.read_text())):
        if isinstance(statement, ast.Import):
            yield from (alias.name for alias in statement.names)
        elif isinstance(statement, ast.ImportFrom):
            name = "." * statement.level + (statement.module or "")
            base = importlib.util.resolve_name(name, package)
            for alias in statement.names:
                yield module if (module := f"{base}.{alias.name}") in known else base


def test_no_module_is_part_of_an_import_cycle():
    found = list(modules())
    known = {name for name, _, _ in found}
    graph = {name: set(imported(package, path, known)) & known for name, package, path in found}
    order = list(graphlib.TopologicalSorter(graph).static_order())
    assert order.index("shardpipes.stages.node") < order.index("shardpipes.pipe")
