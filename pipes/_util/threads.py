"""Threads: how many to use, and ordered work on them."""

import contextlib
import math
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from torch.utils.data import get_worker_info

from . import ranks

T = TypeVar("T")
U = TypeVar("U")

_CGROUPS = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")


def cores() -> int:
    """The cores that this process may use, within its affinity and its container's quota."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min([count or 1, *_quotas()])


def _quotas() -> Iterator[int]:
    """The CPU quotas, in cores, of this process's control groups and of those above them."""
    groups = {Path()}  # a container may see its own group as the root
    with contextlib.suppress(OSError):
        for line in _OWN_CGROUPS.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or "cpu" in controllers.split(","):
                own = Path(path.lstrip("/"))
                groups |= {own, *own.parents}
    for group in groups:
        v1 = [_CGROUPS / "cpu" / group / f"cpu.cfs_{name}_us" for name in ("quota", "period")]
        for files in (v1, [_CGROUPS / group / "cpu.max"]):
            with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
                quota, period = (int(word) for file in files for word in file.read_text().split())
                if quota > 0:
                    yield math.ceil(quota / period)


def fair_share() -> int:
    """The cores of this process, when the machine's ranks and their workers divide them evenly."""
    shared = own = cores()
    if ranks.of_scheduler():  # it may have bound each rank to cores of its own already
        machine = int(os.environ.get("SLURM_CPUS_ON_NODE") or os.cpu_count() or 1)
        shared = min([machine, *_quotas()])
    worker = get_worker_info()
    return max(1, min(own, shared // ranks.on_machine()) // (worker.num_workers if worker else 1))


def ordered_map(fn: Callable[[T], U], items: Iterable[T], threads: int) -> Iterator[U]:
    """`map` on `threads` threads, a few items ahead. Errors surface in order, too."""
    if not threads:
        yield from (fn(item) for item in items)  # `map` would end silently on a StopIteration
        return
    pending: deque[Future[U]] = deque()
    source = iter(items)
    executor = ThreadPoolExecutor(threads, "shardpipes")
    try:
        while True:
            try:
                item = next(source)
            except StopIteration:
                break
            except Exception as error:
                pending.append(Future())
                pending[-1].set_exception(error)
                break
            pending.append(executor.submit(fn, item))
            if len(pending) > 2 * threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        executor.shutdown(wait=False, cancel_futures=True)


def for_each(fn: Callable[[int], None], count: int, threads: int) -> None:
    """Call `fn(0)` to `fn(count - 1)` on `threads` threads, the caller's among them.

    Of several errors the first by index is raised, so timing cannot change it.
    """
    indexes = iter(range(count))
    lock = threading.Lock()  # without the GIL, a shared iterator may repeat or skip values
    errors: dict[int, Exception] = {}

    def take() -> int | None:
        with lock:
            return next(indexes, None)

    def work() -> None:
        for index in iter(take, None):
            try:
                fn(index)
            except Exception as error:
                errors[index] = error
            if errors:
                return

    helpers = [threading.Thread(target=work) for _ in range(min(threads, count) - 1)]
    for helper in helpers:
        helper.start()
    try:
        work()
    finally:
        for helper in helpers:
            helper.join()
    if errors:
        raise errors[min(errors)]
