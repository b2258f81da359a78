"""A contender's process, seen from outside. It is stopped whenever it has nothing to answer."""

import contextlib
import functools
import gc
import importlib
import multiprocessing
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import psutil

from .environments import python_of
from .isolated import PATIENCE, ContenderError, over_tree, rollup
from .turns import serve
from .workloads import Workload

ENVIRONMENT = {
    # No peer may call out, for a version check or for credentials.
    "LITDATA_DISABLE_VERSION_CHECK": "1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "NUMBA_NUM_THREADS": "4",  # the most that FFCV is tried with
}


class Process:
    """Runs a job of turns.py in a fork, or in another Python, with its own process group.

    The first `wait` returns once the job's imports are done.
    """

    def __init__(self, mode: str, job: str, workload: Workload, *arguments: Any) -> None:
        _import_once()
        python = python_of(job, workload.folder.parent)
        self._connection, theirs = multiprocessing.Pipe()
        self._log = tempfile.TemporaryFile("w+")  # noqa: SIM115

        def main() -> None:
            os.setpgid(0, 0)
            self._connection.close()  # so that it sees the parent's death
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            os.dup2(self._log.fileno(), 1)
            os.dup2(self._log.fileno(), 2)
            if python:
                os.set_inheritable(theirs.fileno(), True)
                os.chdir(Path(__file__).parents[1])
                os.execv(python, [python, "-m", "benchmarks.turns", str(theirs.fileno())])
            serve(theirs, mode, job, workload, *arguments)

        self._child = multiprocessing.get_context("fork").Process(target=main)
        self._child.start()
        theirs.close()
        if python:
            self._connection.send((mode, job, workload, *arguments))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """Leave the child time to remove its shared memory, then end whatever remains."""
        try:
            with contextlib.suppress(OSError):
                self._connection.send(("exit",))
                self._signal(signal.SIGCONT)
                self._connection.poll(3)
        finally:  # even when interrupted, or Python would wait for the child for ever at exit
            self._signal(signal.SIGKILL)
            self._child.kill()
            self._child.join()
            self._connection.close()
            self._log.close()

    def ask(self, method: str, *arguments: Any, meanwhile: Callable[[], Any] | None = None) -> Any:
        self._connection.send((method, *arguments))
        self._signal(signal.SIGCONT)
        return self.wait(meanwhile)

    def wait(self, meanwhile: Callable[[], Any] | None = None) -> Any:
        deadline = time.monotonic() + PATIENCE
        while not (answered := self._connection.poll(0.1 if meanwhile else 1)):
            if not self._child.is_alive() or time.monotonic() > deadline:
                break
            if meanwhile:
                meanwhile()
        self._signal(signal.SIGSTOP)
        with contextlib.suppress(EOFError, ConnectionError):
            if answered:
                error, result = self._connection.recv()
                if error:
                    raise ContenderError(error)
                return result
        self._log.seek(0)
        raise ContenderError(f"{self._log.read()[-2000:]}\nThe process died or hung.")

    def _signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._child.pid, number)

    def cpu_seconds(self) -> float:
        """User and system time of the whole tree, ended workers included."""
        return sum(over_tree(self._child.pid, lambda each: sum(each.cpu_times()[:4])))

    def memory(self) -> list[int]:
        """Of each process, the main one first, without the page cache.

        Of a worker, only pages that it does not share are counted.
        """

        def size(process: psutil.Process) -> int:
            sizes = rollup(process)
            own = "Anonymous" if process.pid == self._child.pid else "Private_Dirty"
            return sizes.get(own, 0) + sizes.get("Pss_Shmem", 0)

        return over_tree(self._child.pid, size)

    def gil_held(self, seconds: int) -> float | None:
        """The share of a turn in which the main process holds its GIL, if py-spy can attach."""
        spy = shutil.which("py-spy", path=f"{Path(sys.executable).parent}:{os.environ['PATH']}")
        if not spy:
            return None
        rate = 200
        options = f"--gil --nonblocking --format raw --rate {rate} --duration {seconds}".split()
        with tempfile.NamedTemporaryFile() as out:
            command = [spy, "record", *options, "--output", out.name, "--pid", str(self._child.pid)]
            with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as run:
                while run.poll() is None:
                    self.ask("turn", 0.5)
                counts = re.search(rb"Samples: (\d+) Errors: (\d+)", run.stdout.read())
        # An error is a stack that changed while it was read, so its thread held the GIL.
        return (int(counts[1]) + int(counts[2])) / (rate * seconds) if counts else None


@functools.cache
def _import_once() -> None:
    """Forks inherit what nearly every contender needs, which saves seconds for each."""
    os.environ.update(ENVIRONMENT)
    sys.dont_write_bytecode = False
    warnings.simplefilter("ignore")
    for name in ("torch", "torchvision"):
        with contextlib.suppress(ImportError):
            importlib.import_module(name)
    gc.freeze()
