"""The inside of a contender's process: what one turn is, in each mode."""

import atexit
import gc
import importlib
import itertools
import math
import shutil
import sys
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from . import page_cache
from .isolated import first_batch_seconds
from .rows import Setting
from .verify import verify
from .workloads import Workload

Timed = tuple[int, float]
"""Samples, and the seconds that they took."""


class Job:
    """A function of contenders/, imported but not yet called."""

    def __init__(self, job: str, workload: Workload, folder: Path, setting: Setting) -> None:
        module, name = job.split(".")
        function = getattr(importlib.import_module(f".contenders.{module}", __package__), name)
        self.call: Callable[[], Any] = lambda: function(workload, folder, **setting)
        self.workload, self.folder, self.setting = workload, folder, setting

    def start(self) -> float | None:
        """Get ready for turns. A loader returns the seconds to its first batch."""
        return None

    def exit(self) -> None:
        """Let libraries clean up before the process is killed."""
        atexit._run_exitfuncs()


class Stream(Job):
    """Turns are consecutive pieces of one endless run, as the process is stopped between them."""

    def start(self) -> float:
        start = time.perf_counter()
        self.epochs = self.call()
        self.batches = self._endless()
        next(self.batches)
        return time.perf_counter() - start

    def _endless(self) -> Iterator[Any]:
        while True:
            yield from self.epochs()

    def turn(self, seconds: float, most: float = math.inf) -> Timed:
        # Workers finish their batches together, so a turn holds whole rounds of them.
        step = max(self.setting.get("workers", 0), 1)
        samples, start = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - start) < seconds and samples < most:
            samples += _count(itertools.islice(self.batches, step))
        return samples, elapsed

    def feed(self, step: float, rounds: int, seconds: float) -> list[tuple[float, float, float]]:
        """Sleep for `step` after each batch, as a trainer does while its GPU works.

        A round is whole epochs' worth of batches, so it has its share of their boundaries. For each
        it gives the time between steps, in which the last batch is freed and the next is fetched;
        the time by which steps ran over, as when a loader's thread holds the GIL; and the total.
        """
        clock, epoch = time.perf_counter, -(-self.workload.count // self.workload.batch)

        def run(batches: Iterable[Any]) -> tuple[float, float]:
            stepping, start = 0.0, clock()
            for _ in batches:
                before = clock()
                time.sleep(step)
                stepping += clock() - before
            return stepping, clock() - start

        tries = math.ceil(0.2 / step)
        alone = run(range(tries))[0] / tries  # a sleep is late even on an idle machine
        run(itertools.islice(self.batches, 2 * tries + 2))
        count = epoch * math.ceil(seconds / (epoch * alone))
        times = [run(itertools.islice(self.batches, count)) for _ in range(rounds)]
        return [(total - stepping, stepping - count * alone, total) for stepping, total in times]

    def warm_up(self, seconds: float) -> None:
        """One epoch, in which files are mapped, or as much of it as fits."""
        self.turn(seconds, self.workload.count)

    def check(self) -> None:
        """In place of `start`: a loader left in mid-epoch may go on from there."""
        verify(self.workload, self.call()())


class Cold(Job):
    """A turn opens files that are not in the page cache, and reads one epoch."""

    def turn(self, seconds: float) -> Timed:
        gc.collect()  # pages that the last turn's pipe still maps could not be dropped
        page_cache.drop(self.folder)
        start = time.perf_counter()
        samples = _count(self.call()())
        return samples, time.perf_counter() - start


class Write(Job):
    """A turn writes the whole dataset, and lasts until it is on the disk."""

    def write(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
        self.folder.mkdir(parents=True)
        self.call()
        page_cache.flush(self.folder)

    def turn(self, seconds: float) -> Timed:
        start = time.perf_counter()
        self.write()
        elapsed = time.perf_counter() - start
        shutil.rmtree(self.folder)
        return self.workload.count, elapsed


class First(Job):
    """A turn builds a loader and takes one batch, in a process that has only done its imports."""

    def turn(self, seconds: float) -> Timed:
        return self.workload.batch, first_batch_seconds(lambda: self.call()())


class Memory(Job):
    """A turn is one more epoch of the same loader."""

    def start(self) -> None:
        self.epochs = self.call()

    def turn(self, seconds: float) -> Timed:
        start = time.perf_counter()
        return _count(self.epochs()), time.perf_counter() - start


MODES = {"stream": Stream, "cold": Cold, "write": Write, "first": First, "memory": Memory}


def _count(batches: Iterable[dict[str, Any]]) -> int:
    return sum(len(batch.get("label", next(iter(batch.values())))) for batch in batches)


def serve(connection: Connection, mode: str, *description: Any) -> None:
    """Answer each `(method, *arguments)` with `(error, result)`."""
    atexit._clear()  # the parent's
    try:
        job = MODES[mode](*description)
        connection.send((None, None))
        while True:
            method, *arguments = connection.recv()
            connection.send((None, getattr(job, method)(*arguments)))
    except Exception:
        connection.send((traceback.format_exc(), None))


if __name__ == "__main__":
    parent = Connection(int(sys.argv[1]))
    serve(parent, *parent.recv())
