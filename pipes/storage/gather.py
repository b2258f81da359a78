"""One copy for a whole batch, from any number of mapped files."""

import ctypes
import functools
import os
import time
import warnings
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from .._util.arrays import Bytes, Ints, ranges
from .._util.threads import fair_share, for_each, serial_torch

Copy = Callable[[int, int, Bytes], None]
"""A function that copies the ranges from a start up to a stop into the rows of an array."""

_WIDEST = 32_767  # torch copies narrower rows with memcpy, which is quicker than its own loop
_NARROW = 256
_SHARE = 512 << 10  # the least that is worth waking a thread for
_MOST_THREADS = 8  # more would only wait for memory


def copier(addresses: Ints, width: int, owner: object) -> Copy:
    """Prepare to copy rows of `width` bytes from addresses that are valid while `owner` lives.

    The memory between the lowest and the highest address is viewed as a matrix in which a row
    starts at every byte. `index_select` then copies the rows, free of the GIL, and touches nothing
    else; numpy's `take` would first copy such a view. All else is done here, once for many batches:
    after a large copy the caches are cold, and every call costs several times what it should.
    """
    if not _index_select_is_safe():
        return functools.partial(_one_by_one, owner, addresses)
    piece = _piece(width)
    each, low = width // piece, int(addresses.min())
    index = addresses - low
    if each > 1:
        index = (index[:, None] + np.arange(0, width, piece)).ravel()
    matrix = _matrix(low, int(index.max()) + 1, piece, owner)

    def copy(start: int, stop: int, out: Bytes) -> None:
        wanted, rows = index[start * each : stop * each], out.reshape(-1, piece)
        threads = copying_threads(out.size)
        shares = max(1, min(out.size // _SHARE, threads, len(rows)))

        def copy_share(number: int) -> None:
            part = slice(len(rows) * number // shares, len(rows) * (number + 1) // shares)
            target = torch.from_numpy(rows[part])
            with serial_torch():
                torch.index_select(matrix, 0, torch.from_numpy(wanted[part]), out=target)

        for_each(copy_share, shares, threads)

    return copy


def copying_threads(nbytes: int) -> int:
    """How many threads should share a copy of this size."""
    return _threads(os.getpid(), int(time.monotonic())) if nbytes >= 2 * _SHARE else 1


@functools.lru_cache(1)
def _threads(process: int, second: int) -> int:
    """Count the threads for copying. That reads several files, so it is cached for a second."""
    return min(fair_share(), _MOST_THREADS)


def gather_columns(bases: Ints, part: Ints, row: Ints, out: NDArray[Any]) -> None:
    """Fill `out[c, i]` with element `row[i]` of the array at the address `bases[c, part[i]]`.

    The caller keeps the arrays alive, and has checked that they are aligned and hold those rows.
    """
    low, size = int(bases.min()), out.itemsize
    firsts = (bases - low) // size
    memory = _memory(low, (int(firsts.max()) + int(row.max()) + 1) * size, None).view(out.dtype)
    # Where columns are equally far apart in all parts, one index serves them all.
    shifts = firsts.min(axis=1)
    firsts -= shifts[:, None]
    changed = [True, *(firsts[1:] != firsts[:-1]).any(axis=1).tolist()]
    for column, shift in enumerate(shifts.tolist()):
        if changed[column]:
            index = firsts[column].take(part) + row
        memory[shift:].take(index, out=out[column], mode="wrap")  # "raise" would copy twice


def gather_runs(arrays: list[NDArray[Any]], part: Ints, first: Ints, offsets: Ints) -> NDArray[Any]:
    """Lay the runs that start at `arrays[part[i]][first[i]]` end to end, at `offsets`.

    The caller has checked that the arrays are aligned, of one dtype, and hold those runs.
    """
    dtype, bases = arrays[0].dtype, np.array([array.ctypes.data for array in arrays])
    low = int(bases.min())
    size = (
        max(base + array.nbytes for base, array in zip(bases.tolist(), arrays, strict=True)) - low
    )
    index = ranges(((bases - low) // dtype.itemsize).take(part) + first, offsets)
    return _memory(low, size, arrays).view(dtype).take(index)


def _memory(address: int, size: int, owner: object) -> Bytes:
    interface = {"version": 3, "shape": (size,), "typestr": "|u1", "data": (address, False)}
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner))


def _matrix(address: int, rows: int, width: int, owner: object) -> torch.Tensor:
    """A view in which row `i` starts at `address + i`. It keeps `owner` alive."""
    memory = _memory(address, rows + width - 1, owner)
    return torch.from_numpy(memory).as_strided((rows, width), (1, 1))


@functools.cache
def _index_select_is_safe() -> bool:
    """Whether `index_select` takes overlapping rows, and leaves the other rows untouched."""
    data = np.arange(2 * _NARROW).astype(np.uint8)
    wanted = torch.from_numpy(np.array([7, 2]))
    out = torch.from_numpy(np.zeros((2, _NARROW), np.uint8))
    try:
        # No machine has the memory for a copy of this view, so an attempt at one raises.
        torch.index_select(torch.from_numpy(data).expand(1 << 48, -1), 0, wanted)
        torch.index_select(_matrix(data.ctypes.data, _NARROW, _NARROW, data), 0, wanted, out=out)
        if np.array_equal(out.numpy(), [data[7:][:_NARROW], data[2:][:_NARROW]]):
            return True
    except (RuntimeError, MemoryError, TypeError, ValueError):
        pass
    warnings.warn(
        f"index_select of torch {torch.__version__} cannot copy straight from mapped files, so "
        "shardpipes copies rows one by one, which is slower. Upgrade shardpipes.",
        stacklevel=1,
    )
    return False


def _one_by_one(owner: object, addresses: Ints, start: int, stop: int, out: Bytes) -> None:
    first, width = out.ctypes.data, out.shape[1]
    rows = range(first, first + out.size, width)
    for row, address in zip(rows, addresses[start:stop].tolist(), strict=True):
        ctypes.memmove(row, address, width)


@functools.lru_cache(256)
def _piece(width: int) -> int:
    """Find the widest piece that divides a row evenly, or else return the row's width."""
    sizes = np.arange(min(width, _WIDEST), min(width, _NARROW) - 1, -1)
    return int(sizes[width % sizes == 0].max(initial=0)) or width
