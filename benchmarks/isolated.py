"""Running a function in a fork of this process, which should have done nothing but its imports."""

import contextlib
import multiprocessing
import re
import time
import traceback
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import psutil

PATIENCE = 600  # seconds


class ContenderError(Exception):
    pass


def isolated(fn: Callable[[], Any], meanwhile: Callable[[int], None] | None = None) -> Any:
    """The result of `fn`. `meanwhile` is called again and again with the id of its process."""
    receiver, sender = multiprocessing.Pipe(duplex=False)

    def main() -> None:
        try:
            sender.send((None, fn()))
        except Exception:
            sender.send((traceback.format_exc(), None))

    process = multiprocessing.get_context("fork").Process(target=main)
    process.start()
    deadline = time.monotonic() + PATIENCE
    while not receiver.poll(0.02) and process.is_alive() and time.monotonic() < deadline:
        if meanwhile:
            meanwhile(process.pid)
    # A large result fills the pipe, so the process cannot end before it is read.
    answer = receiver.recv() if receiver.poll() else None
    process.join(10 if answer else 0)
    process.kill()
    if answer is None:
        raise ContenderError(f"The process hung or died, with exit code {process.exitcode}.")
    error, result = answer
    if error:
        raise ContenderError(error)
    return result


def first_batch_seconds(make_loader: Callable[[], Iterable[Any]]) -> float:
    """From building the chain to its first batch."""

    def timed() -> float:
        start = time.perf_counter()
        batches = iter(make_loader())
        next(batches)
        return time.perf_counter() - start

    return isolated(timed)


def private_bytes(fn: Callable[[], Any]) -> int:
    """The most memory beyond the imports that is seen in the process of `fn`, or in any worker."""
    imports, seen = rollup(psutil.Process())["Anonymous"], [0]

    def beyond_imports(process: psutil.Process) -> int:
        # The first counts memory that workers still share, the second the imports' copied pages.
        sizes = rollup(process)
        return max(sizes.get("Anonymous", 0) - imports, sizes.get("Private_Dirty", 0))

    isolated(fn, lambda pid: seen.extend(over_tree(pid, beyond_imports)))
    return max(seen)


def rollup(process: psutil.Process) -> dict[str, int]:
    text = Path(f"/proc/{process.pid}/smaps_rollup").read_text()
    return {name: 1024 * int(size) for name, size in re.findall(r"(\w+): +(\d+) kB", text)}


def over_tree(pid: int, measure: Callable[[psutil.Process], Any]) -> list[Any]:
    """A measure of a process and of each descendant, but for those that end meanwhile."""
    values = []
    with contextlib.suppress(psutil.Error):
        root = psutil.Process(pid)
        for each in [root, *root.children(recursive=True)]:
            with contextlib.suppress(psutil.Error, OSError):
                values.append(measure(each))
    return values
