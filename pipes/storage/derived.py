"""Bytes computed from a shard, such as its index or its decompressed form, kept in the cache."""

from collections.abc import Callable
from typing import BinaryIO

import numpy as np

from .._util.arrays import Bytes, Ints, Range, distinct, ranges, starts_of
from .cache import key_of
from .cache.entry import PART, CacheEntry, Make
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

    is_mapped = True

    def __init__(self, shard: Shard, label: str, make: Make) -> None:
        self.path, self._make = shard.path, make
        self._original = open_file(shard)
        self._cache = settings_of(shard).cache()
        self._key = key_of("derived", label, self._original.stamp, shard.size)
        self._maps: Maps[tuple[CacheEntry, Bytes]] = Maps()
        self.stamp, self.size = self._key >> 64, len(self._sound([(0, 1)]))

    def _read(self, offset: int, size: int) -> Bytes:
        kept, stop = self._maps.get(0), offset + size
        if kept and kept[0].is_sound(offset, stop):  # the usual case, for each sample
            return kept[1][offset:stop]
        return self._sound([(offset, stop)])[offset:stop]

    def mapping(self, offsets: Ints, ends: Ints) -> Bytes:
        if self.size <= len(offsets) * PART // 4:  # these ranges touch nearly all parts
            return self._sound([(0, self.size)])
        first = offsets // PART
        counts = (ends - 1) // PART + 1 - first
        parts = distinct(ranges(first, starts_of(counts)) if counts.max() > 1 else first)
        return self._sound([(part * PART, part * PART + 1) for part in parts])

    def is_cached(self, offset: int) -> bool:
        return True  # there is nothing to prefetch from

    def check(self) -> None:
        self._original.check()

    def _sound(self, wanted: list[Range]) -> Bytes:
        """View all the bytes, and make them anew if one of the `wanted` ranges is damaged."""

        def is_sound(entry: CacheEntry) -> bool:
            return all(entry.is_sound(*each) for each in wanted)

        kept = self._maps.get(0)
        return (kept if kept and is_sound(kept[0]) else self._load(is_sound))[1]

    def _load(self, accept: Callable[[CacheEntry], bool]) -> tuple[CacheEntry, Bytes]:
        def make(out: BinaryIO) -> None:
            self._make(out)
            self.check()  # a newer file's bytes must not be kept under the older one's key

        def get() -> CacheEntry:
            return self._cache.get(self._key, make, accept=accept)

        self._maps.clear()
        entry = self._original.checked(get)
        kept = entry, np.frombuffer(entry.data, np.uint8)
        return self._maps.put(0, kept, len(entry.data), self._cache.room_to_map(entry))
