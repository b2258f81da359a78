"""The examples in the manual and in docstrings."""

import doctest
import importlib
import multiprocessing
import pkgutil
import re
import sys
import types
from pathlib import Path

import pytest
from PIL import Image

import shardpipes

ROOT = Path(__file__).parents[2]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"(<!-- not run -->\s*)?^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)


@pytest.fixture
def forking():
    """Workers that start anew, as they do from Python 3.14 on, cannot import a page."""
    before = multiprocessing.get_start_method()
    multiprocessing.set_start_method("fork", force=True)
    yield
    multiprocessing.set_start_method(before, force=True)


@pytest.mark.parametrize(
    "page", [p for p in PAGES if "```python" in p.read_text()], ids=lambda p: p.name
)
def test_the_examples_of_a_page_run(page, tmp_path, monkeypatch, forking):
    monkeypatch.chdir(tmp_path)
    script = types.ModuleType("manual")  # so that what a page defines can be pickled
    monkeypatch.setitem(sys.modules, "manual", script)
    text, names = page.read_text(), vars(script)
    for block in BLOCK.finditer(text):
        code = compile("\n" * text.count("\n", 0, block.start(2)) + block[2], page, "exec")
        if not block[1]:
            exec(code, names)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.DOTALL)
    broken = []
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)", prose):
        file = page.parent / (target or page.name)
        if not file.exists() or (anchor and anchor not in anchors(file)):
            broken.append(f"{target}#{anchor}")
    assert broken == []


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_the_architecture_page_names_every_folder():
    folders = {path.parent.relative_to(ROOT / "pipes") for path in ROOT.glob("pipes/*/**/*.py")}
    text = (ROOT / "docs" / "architecture.md").read_text()
    assert [folder for folder in folders if f"`{folder}/`" not in text] == []


def test_the_example_of_the_readme_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for number in range(260):
        (folder := tmp_path / "imagenet" / "train" / str(number % 2)).mkdir(
            parents=True, exist_ok=True
        )
        Image.new("RGB", (32, 24), (number % 256, 0, 0)).save(folder / f"{number}.jpg")
    code, names = BLOCK.search((ROOT / "README.md").read_text())[2], {}
    for full, small in [("range(90)", "range(2)"), ("(500)", "(2)"), ("workers=8", "workers=2")]:
        assert full in code
        code = code.replace(full, small)
    exec(code, names)
    assert names["batch"]["image"].shape == (256, 3, 224, 224) and len(names["loader"]) == 2


def test_the_examples_in_docstrings_run(tmp_path, monkeypatch):
    names = [module.name for module in pkgutil.walk_packages(shardpipes.__path__, "shardpipes.")]
    names = [name for name in names if ".frameworks." not in name]  # tests/frameworks runs these
    modules = [importlib.import_module(name) for name in names if "__main__" not in name]
    results = []
    for module in modules:
        (folder := tmp_path / module.__name__).mkdir()
        monkeypatch.chdir(folder)
        results.append(doctest.testmod(module))
    assert sum(result.failed for result in results) == 0
    assert sum(result.attempted for result in results) > 0
