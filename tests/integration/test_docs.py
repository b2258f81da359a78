"""The examples in the manual and in docstrings."""

import doctest
import importlib
import multiprocessing
import os
import pkgutil
import re
import subprocess
import sys
import types
from pathlib import Path

import pytest
from support import downloads

import shardpipes

ROOT = Path(__file__).parents[2]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md"))]
BLOCK = re.compile(r"(?:<!-- ([^\n]*) -->\s*)?^```(python|sh)\n(.*?)^```", re.DOTALL | re.MULTILINE)


def name_of(page):
    return str(page.relative_to(ROOT))


def run_examples(page, frameworks):
    """A comment before a block says what to do with it. Without one, only Python is run."""
    text, names = page.read_text(), vars(sys.modules["manual"])
    for block in BLOCK.finditer(text):
        comment, language, source = block.groups("")
        if language == "sh":
            if comment == "run":
                path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
                subprocess.run(["bash", "-ec", source], check=True, env=os.environ | {"PATH": path})
            continue
        code = compile("\n" * text.count("\n", 0, block.start(3)) + source, page, "exec")
        if not comment or (frameworks and comment == "needs frameworks"):
            exec(code, names)
        elif comment.startswith("file: "):
            Path(comment.removeprefix("file: ")).write_text(source)
        else:
            assert comment in ("needs frameworks", "needs a GPU", "needs a service")


@pytest.fixture
def forking():
    """Workers that start anew, as they do from Python 3.14 on, cannot import a page."""
    before = multiprocessing.get_start_method()
    multiprocessing.set_start_method("fork", force=True)
    yield
    multiprocessing.set_start_method(before, force=True)


@pytest.fixture
def script(tmp_path, monkeypatch, forking):
    """An empty folder, and a module from which what a page defines can be pickled."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "manual", types.ModuleType("manual"))


@pytest.mark.parametrize("page", [p for p in PAGES if "```python" in p.read_text()], ids=name_of)
def test_the_examples_of_a_page_run(page, script):
    if page.name == "recipes.md":
        downloads.write()
    run_examples(page, frameworks=False)
    if page.name == "tutorial.md":
        assert Path("run.log").read_text() == Path("whole.log").read_text() != ""


def test_the_example_of_the_readme_runs_as_a_script(script, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    run_examples(ROOT / "README.md", frameworks=False)
    printed = subprocess.check_output([sys.executable, "example.py"], text=True)
    assert printed == "torch.Size([32, 3, 64, 64])\n" * 8


@pytest.mark.frameworks
def test_the_examples_of_the_frameworks_run(script):
    run_examples(ROOT / "docs/training.md", frameworks=True)


@pytest.mark.parametrize("page", PAGES, ids=name_of)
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
    text = (ROOT / "docs/contributing/architecture.md").read_text()
    assert [folder for folder in folders if f"`{folder}/`" not in text] == []


def test_the_reference_has_every_public_name():
    text = "".join(page.read_text() for page in ROOT.glob("docs/reference/*.rst"))
    recipes = [f"recipes.{path.stem}" for path in ROOT.glob("recipes/[!_]*.py")]
    listed = re.findall(r":: shardpipes\.([\w.]+)", text)
    assert {*shardpipes.__all__, *recipes} - {*listed} == set()


def test_the_page_of_variables_has_all_of_ours():
    source = "".join(path.read_text() for path in ROOT.glob("pipes/**/*.py"))
    page = (ROOT / "docs/reference/environment.md").read_text()
    read, listed = (set(re.findall(r"SHARDPIPES_\w+", text)) for text in (source, page))
    assert read - {"SHARDPIPES_IN_COMMAND"} == listed  # which the commands set themselves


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
