"""Compressed shards. Each is unpacked whole into the machine's cache, never beside the dataset."""

import hashlib
from collections.abc import Iterator
from functools import partial
from typing import Any, BinaryIO

import numpy as np
import xxhash

from ..._util.validate import import_optional
from ...errors import DataError
from ...storage import File, Shard
from ...storage.derived import derived_file
from ..compressed import Inflated, undecodable
from .index import INDEX, MdsEntry

CODECS = ("br", "bz2", "gz", "snappy", "zstd")
_PIECE = 1 << 20
# A shard may unpack to this many bytes, or to this many times its size, whichever is more.
_ANY_RATIO_BYTES, _MAX_RATIO = 256 << 20, 1000
_QUICKEST_FIRST = ("xxh3_64", "xxh3_128", "xxh128", "xxh64", "xxh32", "sha1", "sha256", "md5")


def check_packing(shard: Shard, entry: MdsEntry) -> None:
    if entry.compression not in CODECS:
        raise DataError(
            f"{shard.path} has the unknown compression {entry.compression!r}. Write it again "
            f"with one of {', '.join(CODECS)}."
        )
    if entry.plain.size > max(_ANY_RATIO_BYTES, _MAX_RATIO * shard.size):
        raise DataError(
            f"{shard.path} would grow from {shard.size} to {entry.plain.size} bytes, past the "
            f"limit of {_MAX_RATIO} times. If that is right, replace it by the unpacked file."
        )


def unpacked(shard: Shard, entry: MdsEntry) -> File:
    return derived_file(shard, "mds", partial(_unpack, shard, entry))


def _unpack(shard: Shard, entry: MdsEntry, out: BinaryIO) -> None:
    hashes = entry.plain.hashes
    known = (*_QUICKEST_FIRST, *sorted(hashlib.algorithms_guaranteed - {"shake_128", "shake_256"}))
    algorithm = next((name for name in known if name in hashes), None)
    digest = algorithm and getattr(xxhash if algorithm.startswith("xxh") else hashlib, algorithm)()
    left = entry.plain.size
    with shard.open() as stream:
        for piece in _pieces(stream, shard.path, entry):
            left -= len(piece)
            if left < 0:
                break
            out.write(piece)
            if digest:
                digest.update(piece)
    if left:
        cause = f"it does not hold the {entry.plain.size} bytes that {INDEX} announces"
        raise undecodable(shard.path, entry.compression, cause)
    if algorithm and digest and digest.hexdigest() != hashes[algorithm]:
        raise undecodable(shard.path, entry.compression, f"its {algorithm} differs from {INDEX}'s")


def _pieces(stream: BinaryIO, path: str, entry: MdsEntry) -> Iterator[Any]:
    codec = entry.compression
    if codec not in ("br", "snappy"):
        yield from iter(partial(Inflated(stream, codec, path).read, _PIECE), b"")
        return
    # These cannot be read in pieces, but they stop at the end of the buffer that they are given.
    cramjam = import_optional("cramjam", "mds", f"{path}, compressed with {codec},")
    into = cramjam.brotli.decompress_into if codec == "br" else cramjam.snappy.decompress_raw_into
    try:
        whole = np.empty(entry.plain.size, np.uint8)
        size = into(stream.read(), whole)
    except (cramjam.DecompressionError, OSError, MemoryError) as error:
        raise undecodable(path, codec, error) from error
    yield whole[:size].data
