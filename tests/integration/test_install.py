"""The package as users get it."""

import os
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def test_every_folder_of_code_is_a_listed_package():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    folders = {path.parent.relative_to(ROOT / "pipes") for path in ROOT.glob("pipes/**/*.py")}
    found = [".".join(["shardpipes", *folder.parts]) for folder in folders]
    assert sorted(listed) == sorted([*found, "shardpipes.recipes"])


@pytest.mark.slow
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_install_outside_the_checkout_runs_the_main_job(origin, tmp_path):
    def python(*arguments, **env):
        command = [sys.executable, *map(str, arguments)]
        return subprocess.check_output(command, cwd=tmp_path, env=os.environ | env, text=True)

    source, site = f"git+{ROOT.as_uri()}", tmp_path / "site"
    if origin == "wheel":
        python("-m", "pip", "wheel", "--no-deps", source)
        (source,) = tmp_path.glob("shardpipes-*-py3-none-any.whl")
        assert "shardpipes/py.typed" in zipfile.ZipFile(source).namelist()
    python("-m", "pip", "install", "--no-deps", "--target", site, source)
    where = "import shardpipes.recipes.imagenet as m; print(m.__file__)"
    assert python("-c", where, PYTHONPATH=str(site)).startswith(str(site))
    assert "accuracy" in python("-m", "shardpipes", "demo", PYTHONPATH=str(site))
