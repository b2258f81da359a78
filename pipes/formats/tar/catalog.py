"""Gets an index for every tar: from a file beside it, or by a scan if that is cheap."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, BinaryIO

import xxhash

from ...errors import DataError, UsageError
from ...storage import File, Shard, list_files
from ...storage.derived import derived_file
from ...storage.file import MemoryFile
from ...storage.folder import open_folder
from ...storage.names import is_url, split_url
from ...storage.shard import is_command, map_shards, name_of, open_file, sibling
from . import dali
from .index import SUFFIX, TarSummary, build, scan, summary_of, unusable
from .left_out import LeftOut, Reporter
from .members import BLOCK, members, reader_of
from .stream import compression_of

# A scan is cheap if the unindexed files cost no more than this, by their listed sizes alone.
_SCAN_BUDGET = 1 << 30
_FILE_COST = 1 << 20  # the least that a file costs
_REMOTE_FACTOR = 32
_DALI_BUDGET = 1 << 20  # bytes of DALI indexes parsed up front; the rest is parsed on first read
_COMPRESSED = (".gz", ".tgz", ".bz2", ".tbz", ".tbz2", ".xz", ".txz", ".zst", ".zstd", ".tzst")


class NoIndex(Exception):
    """The files must be streamed. The message says why, and how to index them."""


@dataclass(frozen=True)
class TarIndex:
    """One tar's index: our index file, the same in memory, or a DALI file not yet converted."""

    tar: Shard
    source: Shard | bytes
    samples: int
    fields: tuple[str, ...]
    """The field names. Empty until a DALI file is converted."""
    identity: int
    dotted_keys: bool
    left_out: LeftOut | None = None

    def open(self) -> tuple[File, TarSummary]:
        if isinstance(self.source, bytes):
            file: File = MemoryFile(self.tar.path, self.source)
        elif self.fields:
            file = open_file(self.source)
        else:  # converted once for the machine, so that no process holds a table for each shard
            label = f"tar index 1 {self.tar.size} {self.dotted_keys}"
            file = derived_file(self.source, label, self._write_converted)
        summary = summary_of(file)
        if summary.samples != self.samples:
            raise DataError(
                f"{self.tar.path} has {summary.samples} samples where DALI's index counts "
                f"{self.samples}, as it groups members otherwise. Run `shardpipes index` on it."
            )
        return file, summary

    def converted(self) -> bytes:
        assert isinstance(self.source, Shard)
        return dali.convert(open_file(self.source), self.tar.path, self.tar.size, self.dotted_keys)

    def _write_converted(self, out: BinaryIO) -> None:
        out.write(self.converted())


def indexes_of(shards: Sequence[Shard], *, always_scan: bool, dotted_keys: bool) -> list[TarIndex]:
    """Get an index for each shard, or raise NoIndex. The result is the same on every rank."""
    for shard in shards:
        _check_seekable(shard)
    found, cost = [], 0
    lookups = map_shards(partial(_beside, dotted_keys=dotted_keys), shards)
    for shard, index in zip(shards, lookups, strict=True):
        found.append(index)
        if index is None:
            cost += max(_FILE_COST, shard.size * (_REMOTE_FACTOR if is_url(shard.path) else 1))
            if cost > _SCAN_BUDGET and not always_scan:
                option = " --dotted-keys" if dotted_keys else ""
                raise NoIndex(
                    f"{shard.path} has no index, and the files are too large to scan at every "
                    f"start. Run `shardpipes index{option}` on them once, or pass index=True."
                )
    indexes, parsed = [], 0
    for shard, index in zip(shards, found, strict=True):
        if index is None:
            index = _held(shard, _scan(shard, dotted_keys))
        elif isinstance(index.source, Shard) and not index.fields and parsed < _DALI_BUDGET:
            parsed += index.source.size
            index = _held(shard, index.converted())
        indexes.append(index)
    return indexes


def without_links(index: TarIndex) -> TarIndex:
    """Rebuild a scanned index without the tar's links. An index from a file is returned as is."""
    if not isinstance(index.source, bytes) or index.left_out is None:
        return index
    tar = index.tar
    files = [m for m in members(reader_of(open_file(tar)), tar.path) if m.type == "file"]
    return _held(tar, build(files, tar.path, tar.size, index.dotted_keys))


def index_tar(
    tar: Shard | str | os.PathLike[str],
    *,
    dotted_keys: bool = False,
    storage_options: Mapping[str, Any] | None = None,
) -> int:
    """Write the index of one uncompressed tar file beside it, atomically; count its samples.

    Args:
        tar: Its path or URL, or an item of `list_shards`.
        dotted_keys: A key ends at the last dot of a member's name, as in `read_tar`.
        storage_options: Settings and credentials for remote storage.

    >>> import pathlib, tarfile, shardpipes as sp
    >>> _ = pathlib.Path("cat.txt").write_text("a cat")
    >>> with tarfile.open("a.tar", "w") as tar:
    ...     tar.add("cat.txt")
    >>> sp.index_tar("a.tar"), pathlib.Path("a.tar.sp.idx").exists()
    (1, True)
    """
    if not isinstance(tar, Shard):
        tar, *others = list_files(tar, storage={"storage_options": storage_options})
        if others:
            raise UsageError("index_tar takes one file; call it for each of list_shards(...)")
    try:
        _check_seekable(tar)
        data = _scan(tar, dotted_keys)
    except NoIndex as why:
        raise UsageError(str(why)) from None
    folder = split_url(tar.path)[0] if is_url(tar.path) else os.path.dirname(tar.path)
    open_folder(folder, storage_options).put(name_of(tar) + SUFFIX, data)
    index = _held(tar, data)
    Reporter().report({tar.path: index.left_out or LeftOut()})
    return index.samples


def _check_seekable(shard: Shard) -> None:
    if is_command(shard):
        raise NoIndex(f"{shard.path} is a command. Save its output and run `shardpipes index`.")
    if name_of(shard).lower().endswith(_COMPRESSED):
        raise _compressed(shard)


def _compressed(shard: Shard) -> NoIndex:
    return NoIndex(f"{shard.path} is compressed. Decompress it and run `shardpipes index`.")


def _scan(shard: Shard, dotted_keys: bool) -> bytes:
    file = open_file(shard)
    if compression_of(reader_of(file)(0, BLOCK)):
        raise _compressed(shard)
    return scan(file, dotted_keys)


def _held(shard: Shard, data: bytes) -> TarIndex:
    return _ours(shard, data, summary_of(MemoryFile(shard.path, data)))


def _ours(shard: Shard, source: Shard | bytes, s: TarSummary) -> TarIndex:
    return TarIndex(shard, source, s.samples, s.fields, s.identity, s.dotted_keys, s.left_out)


def _beside(shard: Shard, dotted_keys: bool) -> TarIndex | None:
    name = name_of(shard)
    if ours := sibling(shard, name + SUFFIX):
        summary = summary_of(open_file(ours))
        if summary.tar_size != shard.size:
            raise unusable(
                ours.path,
                f"it is stale, or the tar is cut short: it was made for {summary.tar_size} bytes, "
                f"and {name} has {shard.size}",
            )
        if summary.dotted_keys == dotted_keys:
            return _ours(shard, ours, summary)
    for candidate in dict.fromkeys([name.removesuffix(".tar") + ".idx", name + ".idx"]):
        if (theirs := sibling(shard, candidate)) and dali.is_dali(file := open_file(theirs)):
            identity = xxhash.xxh3_64_intdigest(reader_of(file)(0, 4096), shard.size)
            return TarIndex(shard, theirs, dali.stated_count(file), (), identity, dotted_keys)
    return None
