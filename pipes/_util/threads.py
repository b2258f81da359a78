"""Threads: how many to use, and ordered work on them."""

import contextlib
import ctypes
import functools
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import TypeVar

import torch
from torch.utils.data import get_worker_info

from . import cgroups, global_rng, ranks
from .executor import Executor

T = TypeVar("T")
U = TypeVar("U")


def cores() -> int:
    """The cores that this process may use, within its affinity and its container's quota."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min([count or 1, *cgroups.cpu_quotas()])


def fair_share() -> int:
    """Count this process's cores, if the machine's ranks and workers divide them evenly."""
    shared = own = cores()
    if ranks.of_scheduler():  # it may have bound each rank to cores of its own already
        machine = int(os.environ.get("SLURM_CPUS_ON_NODE") or os.cpu_count() or 1)
        shared = min([machine, *cgroups.cpu_quotas()])
    worker = get_worker_info()
    return max(1, min(own, shared // ranks.on_machine()) // (worker.num_workers if worker else 1))


@contextlib.contextmanager
def serial_torch() -> Iterator[None]:
    """Run this thread's torch operations on one thread, inside this block.

    torch's own threads spin, wait for the slowest among them, and hang in a forked process once
    its parent has used them. `torch.set_num_threads` would change the model's threads too, but
    OpenMP keeps a count for each thread.
    """
    threads, set_threads = torch.get_num_threads(), _openmp_setter()
    set_threads(1)
    try:
        yield
    finally:
        set_threads(threads)


@functools.cache
def _openmp_setter() -> Callable[[int], object]:
    try:
        return ctypes.PyDLL(torch._C.__file__).omp_set_num_threads  # of the OpenMP that torch links
    except (AttributeError, OSError):  # a build without OpenMP
        return lambda threads: None


def ordered_map(fn: Callable[[T], U], items: Iterable[T], threads: int) -> Iterator[U]:
    """`map` on `threads` threads, a few items ahead. Errors surface in order, too."""
    if not threads or global_rng.is_held():
        yield from (fn(item) for item in items)  # `map` would end silently on a StopIteration
        return
    pending: deque[Future[U]] = deque()
    source = iter(items)
    executor = Executor(threads)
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
            pending.append(executor.start(fn, item))
            if len(pending) > 2 * threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        executor.close()


def for_each(fn: Callable[[int], None], count: int, threads: int) -> None:
    """Call `fn(0)` to `fn(count - 1)` on `threads` threads, the caller's among them.

    Each thread starts with its own range of the indexes, and then helps with the longest other one.
    So it writes the same part of a reused batch each time, which its core still has in its cache.
    Of several errors the first by index is raised, so timing cannot change it.
    """
    if threads < 2 or count < 2 or global_rng.is_held():
        for index in range(count):
            fn(index)
        return
    threads = min(threads, count)
    todo = [deque(range(count * n // threads, count * (n + 1) // threads)) for n in range(threads)]
    errors: dict[int, BaseException] = {}
    to_call, end = [fn], [count]  # no index from `min(end)` on is called

    def work(own: deque[int], working: threading.Lock) -> None:
        with working:
            while any(todo):
                try:
                    index = own.popleft() if own else max(todo, key=len).pop()
                except IndexError:  # another thread was quicker
                    continue
                try:
                    if index < min(end):
                        to_call[0](index)
                except BaseException as error:
                    errors[index] = error
                    end.append(index if isinstance(error, Exception) else 0)

    own, *others = (threading.Lock() for _ in todo)
    executor = Executor(len(others))
    try:
        for indexes, working in zip(todo[1:], others, strict=True):
            executor.submit(functools.partial(work, indexes, working))
        work(todo[0], own)
    except BaseException:
        executor.close()
        end.append(0)
        raise
    finally:
        for working in others:  # wait only for helpers that have started
            with working:
                pass
        to_call.clear()  # helpers that start late must not keep the caller's memory
    if errors:
        # Raise a KeyboardInterrupt before any other error.
        raise errors[min(errors, key=lambda index: (isinstance(errors[index], Exception), index))]
