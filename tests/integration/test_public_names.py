"""Every public function and method is documented with its arguments and an example."""

import importlib
import importlib.metadata
import inspect
import pkgutil
import re
from pathlib import Path

import pytest

import shardpipes as sp
from shardpipes import extend, recipes

MODULES = ["shardpipes", *(f"shardpipes.{n}" for n in ("augment", "extend", "testing", "writing"))]
RECIPES = [each.name for each in pkgutil.iter_modules(recipes.__path__) if each.name[0] != "_"]
MODULES += [f"shardpipes.recipes.{name}" for name in RECIPES]
ROOT = Path(__file__).parents[2]


def methods_of(cls):
    for name, method in inspect.getmembers(cls, inspect.isfunction):
        if method.__module__.startswith("shardpipes") and name[0] != "_":
            yield name, method


def public():
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            value = getattr(module, name)
            yield f"{module.__name__}.{name}", value
            # What a subclass defines has its example in the class that it extends.
            if inspect.isclass(value) and module is not extend:
                extended = (
                    dict(methods_of(extend.Decoder)) if issubclass(value, extend.Decoder) else {}
                )
                yield from ((f"{name}.{n}", m) for n, m in methods_of(value) if n not in extended)


NAMES = {
    name: value
    for name, value in public()
    if callable(value) and not (inspect.isclass(value) and issubclass(value, Exception))
}


@pytest.mark.parametrize("name", NAMES)
def test_a_public_name_has_its_arguments_and_an_example(name):
    value = NAMES[name]
    text = inspect.getdoc(value) or ""
    assert ">>>" in text
    made_by_us = value in (sp.Pipe, sp.Shard)
    arguments = [] if made_by_us else inspect.signature(value).parameters
    assert [a for a in arguments if a != "self" and not re.search(rf"\b{a}\b", text)] == []


@pytest.mark.parametrize("name", extend.__all__)
def test_the_methods_for_extensions_are_documented(name):
    methods = methods_of(getattr(extend, name))
    assert [n for n, m in methods if m.__name__ == n and not inspect.getdoc(m)] == []


def test_the_table_of_recipes_lists_them_all():
    text = (ROOT / "docs/recipes.md").read_text()
    assert sorted(re.findall(r"^\| \[`(\w+)`\]\(#", text, re.MULTILINE)) == RECIPES


def test_recipes_import_only_public_modules():
    def imported(name):
        text = (ROOT / f"recipes/{name}.py").read_text()
        return set(re.findall(r"^ *(?:from|import) (shardpipes\S*|\.\S*)", text, re.MULTILINE))

    assert [name for name in RECIPES if imported(name) - {*MODULES}] == []


def test_the_version_is_that_of_the_installed_package():
    assert sp.__version__ == importlib.metadata.version("shardpipes")
