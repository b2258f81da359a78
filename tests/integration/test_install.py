"""The package as users get it."""

import ast
import os
import re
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


def gpu_session():
    """What `nox -s gpu` installs."""
    source = (ROOT / "noxfile.py").read_text()
    assert 'install(session, *TESTING, ".[gds]")' in source
    nodes = ast.parse(source).body
    named = {ast.unparse(n.targets[0]): n.value for n in nodes if isinstance(n, ast.Assign)}
    extras, torch = (ast.literal_eval(named[name]) for name in ("EXTRAS", "TORCH"))
    groups = tomllib.loads((ROOT / "pyproject.toml").read_text())["dependency-groups"]
    return [extras, torch["newest"], *groups["test"], ".[gds]"]


def resolved(*wanted):
    command = ["uv", "pip", "compile", "--python-platform=x86_64-manylinux_2_28", "-q", "-"]
    pins = subprocess.check_output(command, cwd=ROOT, input="\n".join(wanted), text=True)
    return dict(re.findall(r"^(\S+)==(\S+)", pins, re.M))


@pytest.mark.slow
def test_the_gds_extras_resolve_as_documented_and_in_the_gpu_session():
    manual = (ROOT / "docs/reference/gpu.md").read_text()
    rows = re.findall(r"`pip install '(\S+)' (torch==\S+)` \| (\d+) \| ([\d.]+) \|", manual)
    assert {row[0] for row in rows} == {".[gds]", ".[gds-cu12]"}
    for extra, torch, cuda, kvikio in rows:
        pins = resolved(extra, torch)
        assert pins[f"kvikio-cu{cuda}"].startswith(f"{kvikio}.") and f"cupy-cuda{cuda}x" in pins
        assert f"nvidia-cudnn-cu{cuda}" in pins  # so torch is built for the same CUDA
    assert set(rows[0][:2]) <= set(gpu_session())
    assert {"kvikio-cu13", "cupy-cuda13x"} <= resolved(*gpu_session()).keys()
