"""Environments for the contenders whose pins clash with those of the other peers."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from .isolated import ContenderError

_PYTHONS = {"lerobot": "3.12"}
"""For modules of contenders/. Each has a file requirements-MODULE.txt."""


def python_of(job: str, data: Path) -> Path | None:
    """The Python that runs `job`, unless it is this one. uv installs it under `data`, once."""
    module = job.partition(".")[0]
    if module not in _PYTHONS:
        return None
    wanted = Path(__file__).with_name(f"requirements-{module}.txt")
    home = data / f"{module}-environment"
    installed = home / wanted.name
    if not (installed.exists() and installed.read_text() == wanted.read_text()):
        uv = shutil.which("uv", path=f"{Path(sys.executable).parent}:{os.environ['PATH']}") or "uv"
        create = ["venv", "--clear", "--no-project", "-p", _PYTHONS[module], home]
        for command in (create, ["pip", "install", "-p", home, "-r", wanted]):
            if subprocess.run([uv, "-q", *command]).returncode:
                raise ContenderError(f"uv could not make an environment from {wanted}.")
        shutil.copy(wanted, installed)
    return home / "bin/python"
