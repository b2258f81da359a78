"""Imports run one way, also those inside functions and those for type checking."""

import ast
import graphlib
import importlib.util
import re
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


def test_recipes_and_tests_import_only_public_modules():
    """Tests of inner mechanisms are in `inner/`, so that the others survive a redesign."""
    found, tests = list(modules()), Path(__file__).parents[1]
    known = {name for name, _, _ in found}
    public = re.compile(
        r"shardpipes(\.(augment|errors|extend|testing|writing|(frameworks|recipes)(\..*)?))?"
    )
    files = [(package, path) for _, package, path in found if "recipes" in package]
    files += [("", path) for path in tests.rglob("test_*.py") if path.parent.name != "inner"]
    inner = {
        (path.name, name)
        for package, path in files
        for name in set(imported(package, path, known)) & known
        if not public.fullmatch(name)
    }
    assert len(files) > 100 and not inner
