"""Bytes computed from a shard, such as its index or its decompressed form, kept in the cache."""

from typing import BinaryIO

import numpy as np

from .._util.arrays import Bytes
from .cache import key_of
from .cache.entry import CacheEntry, Make
from .cache.maps import Maps
from .file import File
from .shard import Shard, open_file, settings_of


def derived_file(shard: Shard, label: str, make: Make) -> File:
    """Open the cached bytes that `make` derives from `shard`, once per machine and `label`.

    `make` runs again if they have been evicted or damaged, and must then write the same bytes. Put
    the version of their format into `label`.
    """
    return _DerivedFile(shard, label, make)


class _DerivedFile(File):
    """A cache entry as a `File`. Parts are verified on first read, so opening is cheap."""

    def __init__(self, shard: Shard, label: str, make: Make) -> None:
        self.path, self._make = shard.path, make
        self._original = open_file(shard)
        self._cache = settings_of(shard).cache()
        self._key = key_of("derived", label, self._original.stamp, shard.size)
        self._maps: Maps[tuple[CacheEntry, Bytes]] = Maps()
        self.stamp, self.size = self._key >> 64, len(self._load(0, 1)[1])

    def _read(self, offset: int, size: int) -> Bytes:
        kept, stop = self._maps.get(0), offset + size
        if kept is None or not kept[0].is_sound(offset, stop):
            kept = self._load(offset, stop)
        return kept[1][offset:stop]

    def check(self) -> None:
        self._original.check()

    def _load(self, start: int, stop: int) -> tuple[CacheEntry, Bytes]:
        def make(out: BinaryIO) -> None:
            self._make(out)
            self.check()  # a newer file's bytes must not be kept under the older one's key

        def get() -> CacheEntry:
            return self._cache.get(self._key, make, accept=lambda old: old.is_sound(start, stop))

        self._maps.clear()
        entry = self._original.checked(get)
        kept = entry, np.frombuffer(entry.data, np.uint8)
        return self._maps.put(0, kept, len(entry.data), self._cache.room_to_map(entry))
