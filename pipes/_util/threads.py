"""Threads: how many to use, and ordered work on them."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from torch.utils.data import get_worker_info

T = TypeVar("T")
U = TypeVar("U")


def cores() -> int:
    """The cores that this process may use, within its affinity and its container's quota."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    try:
        with open("/sys/fs/cgroup/cpu.max") as file:
            quota, period = map(int, file.read().split())
    except (OSError, ValueError):
        return count or 1
    return max(1, min(count or 1, -(-quota // period)))


def local_ranks() -> int:
    """How many ranks share this machine."""
    return max(1, int(os.environ.get("LOCAL_WORLD_SIZE") or 1))


def fair_share() -> int:
    """The cores of this process, when the machine's ranks and their workers divide them evenly."""
    worker = get_worker_info()
    return max(1, cores() // local_ranks() // (worker.num_workers if worker else 1))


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
    errors: dict[int, Exception] = {}

    def work() -> None:
        for index in indexes:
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
