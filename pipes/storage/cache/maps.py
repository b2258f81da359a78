"""Limits how much of the cache this process keeps mapped, with one budget for all readers."""

from __future__ import annotations

import contextlib
import math
import mmap
import time
import weakref
from collections.abc import Hashable
from dataclasses import dataclass
from itertools import count
from typing import Any, Generic, TypeVar

from ...memory.memory_map import address_limit

V = TypeVar("V")

MEMORY_BYTES = 512 << 20
"""The most bytes that a process may keep in memory, of entries that did not fit on the disk."""
_MOST = 16_384  # a quarter of the maps that a process may hold
_LOW_WATER = 0.75  # drop many values at once, since each sweep must sort them
_TRIFLE = 1 / 64  # idle values below this share of the budget are kept
_IDLE_SECONDS = 10.0
_ADDRESS_SHARE = 3  # maps may take a third of what `ulimit -v` has left

_turns = count()
_owners: dict[int, weakref.ref[Maps[Any]]] = {}


@dataclass(slots=True)
class _Kept(Generic[V]):
    value: V
    share: float
    on_disk: bool
    turn: int


class Maps(Generic[V]):
    """An LRU dict of values that hold mapped cache entries.

    All instances share the process's budget. There is no lock, which a fork could copy in a held
    state; a race costs only one more map.
    """

    def __init__(self) -> None:
        self._kept: dict[Hashable, _Kept[V]] = {}
        number, owners = id(self), _owners
        owners[number] = weakref.ref(self, lambda _: owners.pop(number, None))

    def __reduce__(self) -> tuple[Any, ...]:
        return Maps, ()

    def get(self, key: Hashable) -> V | None:
        if kept := self._kept.get(key):
            kept.turn = next(_turns)
            return kept.value
        return None

    def put(self, key: Hashable, value: V, size: int, room: float | None) -> V:
        """Keep a value of `size` bytes, and return it.

        `room` is the byte budget for values that map files on the disk. None means that this value
        is in memory.
        """
        # A batch may need several entries that each exceed the memory budget.
        share = min(size / MEMORY_BYTES, 1 / 4) if room is None else size / max(room, 1)
        share = max(share, size * _ADDRESS_SHARE / _spare_addresses())
        _Budget.taken, _Budget.count = _Budget.taken + share, _Budget.count + 1
        if _Budget.taken > 1 or _Budget.count > _MOST or time.monotonic() > _Budget.due:
            _sweep(share)
        self._kept[key] = _Kept(value, share, room is not None, next(_turns))
        return value

    def clear(self) -> None:
        self._kept.clear()


class _Budget:
    """An upper bound on what all `Maps` hold: the total after the last sweep, plus later puts."""

    taken, count = 0.0, 0
    due, idle_before = 0.0, 0


def _everything() -> list[tuple[_Kept[Any], Maps[Any], Hashable]]:
    owners = filter(None, [owner() for owner in _owners.copy().values()])
    return [(kept, maps, key) for maps in owners for key, kept in maps._kept.copy().items()]


def _sweep(coming: float) -> None:
    """Drop the values that are idle or over the budget, oldest first."""
    everything = sorted(_everything(), key=lambda each: each[0].turn)
    taken, left = coming + sum(each[0].share for each in everything), len(everything) + 1
    idle_before = 0
    if (now := time.monotonic()) > _Budget.due:
        idle_before, _Budget.idle_before = _Budget.idle_before, next(_turns)
        _Budget.due = now + _IDLE_SECONDS
    for kept, maps, key in everything:
        if taken <= (_TRIFLE if kept.turn < idle_before else _LOW_WATER) and (
            left <= _MOST * _LOW_WATER
        ):
            break
        maps._kept.pop(key, None)
        taken, left = taken - kept.share, left - 1
    _Budget.taken, _Budget.count = taken, left


def release() -> None:
    """Drop all values that map files on the disk, so that those can be evicted."""
    for kept, maps, key in _everything():
        if kept.on_disk:
            maps._kept.pop(key, None)


def _spare_addresses() -> float:
    if (limit := address_limit()) is None:
        return math.inf
    with contextlib.suppress(OSError), open("/proc/self/statm", "rb") as sizes:
        limit -= int(sizes.read().split()[0]) * mmap.PAGESIZE
    return max(limit, 1)
