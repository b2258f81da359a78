"""Compressed files, read in pieces so that the caller can bound what they unpack to."""

import bz2
import contextlib
import io
import lzma
import re
import sys
from collections.abc import Iterator
from typing import Any, BinaryIO

from isal import igzip, isal_zlib

from .._util.validate import import_optional
from ..errors import DataError
from ..storage import Shard

ENDINGS = (".gz", ".bz2", ".xz", ".zst", ".zstd")
_MAGIC = re.compile(
    rb"(?P<gz>\x1f\x8b\x08)|(?P<bz2>BZh)|(?P<xz>\xfd7zXZ\0)"
    rb"|(?P<zstd>\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18)"  # pzstd starts with a skippable frame
)
ZSTD_MODULE = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
_ZSTD_WINDOW_LOG = 31  # the most that `zstd --long` writes
_BUFFER_BYTES = 256 << 10
_PIECE = 64 << 10
_ERRORS: tuple[Any, ...] = (OSError, EOFError, MemoryError, isal_zlib.error, lzma.LZMAError)


def codec_of(head: bytes) -> str | None:
    """Detect the compression from a file's first six bytes. None if it is not compressed."""
    return match.lastgroup if (match := _MAGIC.match(head)) else None


def decompressed(
    stream: BinaryIO | io.BufferedIOBase, codec: str, path: str = "data"
) -> tuple[Any, tuple[type[Exception], ...]]:
    """Return a decompressing reader for a stream, and the errors by which it reports damage."""
    if codec != "zstd":
        openers: dict[str, Any] = {"gz": igzip.open, "bz2": bz2.open, "xz": _Xz, "zlib": _Zlib}
        return openers[codec](stream), _ERRORS
    zstd = import_optional(ZSTD_MODULE, "mds", f"{path}, compressed with zstd,")
    options = {zstd.DecompressionParameter.window_log_max: _ZSTD_WINDOW_LOG}
    return zstd.open(stream, options=options), (*_ERRORS, zstd.ZstdError)


@contextlib.contextmanager
def open_inflated(shard: Shard) -> Iterator[Any]:
    """Open a file as a buffered stream, which is decompressed if its first bytes say so."""
    with shard.open() as stored:
        stream: Any = stored
        if codec := codec_of(stream.peek(6)):
            stream = io.BufferedReader(Inflated(stored, codec, shard.path), _BUFFER_BYTES)
        yield stream


class Inflated(io.RawIOBase):
    """Decompresses a gz, bz2, xz or zstd stream, which may have several concatenated parts."""

    def __init__(self, stream: BinaryIO | io.BufferedIOBase, codec: str, path: str) -> None:
        self._codec, self._path = codec, path
        self._inner, self._errors = decompressed(stream, codec, path)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def read(self, size: int) -> bytes:  # type: ignore[override]
        try:
            data: bytes = self._inner.read(size)
        except self._errors as error:
            raise undecodable(self._path, self._codec, error) from error
        return data


class _Xz:
    """Reads concatenated xz streams. `lzma.open` fails or stops at the zeros between them."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream, self._part = stream, lzma.LZMADecompressor(lzma.FORMAT_XZ)

    def read(self, size: int) -> bytes:
        while True:
            data = b""
            if self._part.eof:
                data = self._part.unused_data
                while not (data := data.lstrip(b"\0")):
                    if not (data := self._stream.read(_PIECE)):
                        return b""
                self._part = lzma.LZMADecompressor(lzma.FORMAT_XZ)
            elif self._part.needs_input and not (data := self._stream.read(_PIECE)):
                raise EOFError("it ends within a stream")
            if unpacked := self._part.decompress(data, size):
                return unpacked


class _Zlib:
    """Reads a zlib stream. Like gzip's reader, it returns a short read only at the end."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream, self._inner = stream, isal_zlib.decompressobj()

    def read(self, size: int) -> bytes:
        parts = []
        while size and not self._inner.eof:
            data = self._inner.unconsumed_tail or self._stream.read(_PIECE)
            parts.append(self._inner.decompress(data, size))
            if not (data or parts[-1]):
                raise EOFError("it ends within a stream")
            size -= len(parts[-1])
        return b"".join(parts)


def undecodable(path: str, codec: str, cause: object) -> DataError:
    return DataError(
        f"{path} cannot be decompressed as {codec}: {cause}. It is cut short or damaged; restore "
        "it from a copy."
    )
